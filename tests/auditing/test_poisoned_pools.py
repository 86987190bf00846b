from itertools import combinations

import numpy as np
import pytest

from mtd_tf.auditing.poisoning import sweep
from mtd_tf.defense.vote_rule import VoteRule, chance_right


@pytest.mark.parametrize("wanted", [False, True])
def test_the_attacker_gets_the_best_choice_of_members(wanted):
    rng, y = np.random.default_rng(0), np.zeros(60, int)
    clean, twins = (rng.choice(3, (60, 5), p=[right, *[(1 - right) / 2] * 2]) for right in (0.9, 0.4))
    for point in sweep(np.eye(3)[clean.T], np.eye(3)[twins.T], y, VoteRule(3), wanted=wanted):
        found = []
        for chosen in combinations(range(5), point["poisoned"]):
            labels = clean.copy()
            labels[:, chosen] = twins[:, chosen]
            found.append(chance_right(labels, y, 3).mean())
        assert point["pool"] == pytest.approx(max(found) if wanted else min(found))
        assert point["pool_on_average"] == pytest.approx(np.mean(found))


def test_a_run_off_is_scored_by_both_of_its_rounds():
    rng, y = np.random.default_rng(0), np.zeros(80, int)
    clean, twins = (rng.normal(size=(5, 80, 4)) + lead * np.eye(4)[0] for lead in (1.0, 0.0))

    def winner(ratings):
        votes = np.bincount(ratings.argmax(axis=1), minlength=4)
        first, second = np.argsort(-votes, kind="stable")[:2]
        return first if (ratings[:, first] > ratings[:, second]).sum() >= 3 else second

    def accuracy(chosen):
        logits = np.stack([(twins if member in chosen else clean)[member] for member in range(5)], axis=1)
        return np.mean([winner(ratings) == 0 for ratings in logits])

    exact = [min(map(accuracy, combinations(range(5), size))) for size in range(6)]
    twice, once = (sweep(clean, twins, y, VoteRule(5, runoff=runoff)) for runoff in (True, False))
    assert (
        [point["pool"] for point in twice] == [point["full_vote"] for point in twice] == pytest.approx(exact)
    )
    assert [point["pool"] for point in once] != pytest.approx(exact)
    assert [point["one_member"] for point in twice] == [point["one_member"] for point in once]
