from itertools import combinations

import numpy as np
import pytest

from mtd_tf.auditing.poisoned_pools import sweep
from mtd_tf.defense.odds import chance_right


@pytest.mark.parametrize("wanted", [False, True])
def test_the_attacker_gets_the_best_choice_of_members(wanted):
    rng, y = np.random.default_rng(0), np.zeros(60, int)
    clean, twins = (rng.choice(3, (60, 5), p=[right, *[(1 - right) / 2] * 2]) for right in (0.9, 0.4))
    for point in sweep(clean, twins, y, 3, wanted=wanted):
        found = []
        for chosen in combinations(range(5), point["poisoned"]):
            labels = clean.copy()
            labels[:, chosen] = twins[:, chosen]
            found.append(chance_right(labels, y, 3).mean())
        assert point["pool"] == pytest.approx(max(found) if wanted else min(found))
        assert point["pool_on_average"] == pytest.approx(np.mean(found))
