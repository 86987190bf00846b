import numpy as np
import pytest

from mtd_tf.core import inputs


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_a_batch_of_texts_is_bounded_even_if_padded_to_its_longest(shape):
    lengths = np.array([10] * 5000 + [20_000] * 50 + [0] * 5000 + [900] * 2000)
    x = np.array(["a" * length for length in lengths], object).reshape(shape)
    batches = [lengths[rows] for rows in inputs.batches_of(x, 4096)]
    assert np.array_equal(np.concatenate(batches), lengths)
    assert max(len(batch) * batch.max() for batch in batches) <= 400_000
    assert len(batches[0]) == 4096 and len(batches) < 15
    assert inputs.batch_size(x) * lengths.max() <= 400_000


@pytest.mark.parametrize(
    ("x", "size"),
    [
        (np.zeros((1100, 28, 28), np.uint8), 510),
        (np.zeros((9, 400, 400, 3), np.uint8), 4),
        ({"city": np.array(["Oslo"] * 1100, object), "age": np.zeros(1100)}, 512),
    ],
)
def test_rows_of_one_size_come_in_equal_batches(x, size):
    assert inputs.batch_size(x) == size
    assert [*inputs.batches_of(x)] == [*inputs.batches(inputs.count(x), size)]
