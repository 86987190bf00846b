import numpy as np
import pytest

from mtd_tf.attacks.poisoning import flipped
from mtd_tf.data.splits import Split


@pytest.mark.parametrize(("randomly", "shifts"), [(False, {0, 1}), (True, {0, 1, 2, 3})])
def test_exactly_the_share_is_flipped_and_the_data_is_left_alone(randomly, shifts):
    rows = Split(np.arange(400.0)[:, None], np.arange(400) % 4)
    poisoned = flipped(rows, 4, 0.3, np.random.default_rng(0), randomly=randomly)
    assert (poisoned.y != rows.y).sum() == 120
    assert set((poisoned.y - rows.y) % 4) == shifts
    assert poisoned.x is rows.x and (rows.y == np.arange(400) % 4).all()
