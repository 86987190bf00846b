from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtd_tf.defense.vote_rule import VoteRule, certified_radius, chance_right

CLASSES = 3
votes = st.lists(st.sampled_from([0, 0, 0, 1, 2]), min_size=1, max_size=7)


def lowest_chance(labels, k, changed):
    """Over every choice of that many members, and every answer that they could give."""
    pools = []
    for chosen in combinations(range(len(labels)), min(changed, len(labels))):
        for answers in product(range(CLASSES), repeat=len(chosen)):
            pools.append(np.array(labels))
            pools[-1][list(chosen)] = answers
    return chance_right(pools, np.zeros(len(pools), int), k).min()


@settings(derandomize=True, deadline=None, max_examples=150)
@given(votes)
def test_the_radius_is_exactly_the_most_members_that_cannot_turn_the_full_vote(labels):
    safe = [changed for changed in range(5) if lowest_chance(labels, len(labels), changed) == 1]
    assert certified_radius([labels], [0])[0] == max(safe, default=-1)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(votes, st.integers(0, 4), st.data())
def test_the_bound_on_a_random_vote_holds_and_is_tight_against_one_rival(labels, changed, data):
    k = data.draw(st.integers(1, len(labels)))
    bound, lowest = (
        VoteRule(k).guaranteed_chance(np.eye(10)[labels][:, None], np.array([0]), changed)[0],
        lowest_chance(labels, k, changed),
    )
    assert bound <= lowest + 1e-12
    if len(set(labels) - {0}) <= 1:
        assert bound == pytest.approx(lowest)


def test_four_bad_members_of_ten_never_turn_the_full_vote_but_can_turn_a_third_of_the_draws_of_four():
    assert VoteRule(10).guaranteed_chance(np.eye(10)[[7] * 10][:, None], np.array([7]), 4)[0] == 1
    assert VoteRule(4).guaranteed_chance(np.eye(10)[[7] * 10][:, None], np.array([7]), 4)[0] == pytest.approx(
        2 / 3
    )
