from itertools import product

import numpy as np
import pytest

from mtd_tf.threats.listing import combinations, other_numbers


@pytest.mark.parametrize("most", range(5))
def test_combinations_are_the_rows_with_that_few_changes_each_once(most):
    others = [np.arange(1, size + 1) for size in (2, 0, 3, 1)]
    changes = combinations([np.zeros(1, int)] * 4, others, most, np.column_stack)
    wanted = [row for row in product(*([0, *own] for own in others)) if np.count_nonzero(row) <= most]
    assert sorted(map(tuple, np.concatenate([*changes.batches]))) == wanted
    assert changes.size == len(wanted)


@pytest.mark.parametrize("seed", range(20))
def test_one_whole_number_stands_for_each_stretch_between_cuts(seed):
    rng = np.random.default_rng(seed)
    cuts, own = np.unique(rng.integers(-4, 44, 8) / 2).astype(np.float32), rng.integers(20)
    low, high = np.sort(rng.integers(20, size=2))
    tried = other_numbers(own, low, high, cuts, whole=True)
    stretches = np.searchsorted(cuts, [own, *range(low, high + 1)], "right")
    assert sorted(np.searchsorted(cuts, [own, *tried], "right")) == sorted(set(stretches))
    assert set(tried) <= set(range(low, high + 1))


def test_numbers_that_cannot_be_counted_are_not_listed():
    assert other_numbers(0.5, 0, 1, None, whole=False) is None
    assert other_numbers(2**25, 2**25, 2**25 + 8, None, whole=True) is None
