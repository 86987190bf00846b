from collections import Counter
from itertools import combinations, permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import hypergeom

from mtd_tf.defense.odds import chance_right
from mtd_tf.defense.vote_rule import VoteRule


def by_brute_force(labels, answer, k):
    shares = []
    for subset in combinations(labels, k):
        counts = Counter(subset)
        tied = [label for label, count in counts.items() if count == max(counts.values())]
        shares.append((answer in tied) / len(tied))
    return np.mean(shares)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=10), st.data())
def test_the_odds_equal_brute_force_over_all_subsets(labels, data):
    k = data.draw(st.integers(1, len(labels)))
    expected = [by_brute_force(labels, answer, k) for answer in range(5)]
    assert VoteRule(k).odds(np.array([labels]), 5)[0] == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("k", [1, 4, 33, 50, 100])
def test_the_odds_of_a_hundred_members_sum_to_one(k):
    labels = np.random.default_rng(0).integers(10, size=(5, 100))
    assert VoteRule(k).odds(labels, 10).sum(axis=1) == pytest.approx(1)


def test_two_classes_follow_the_hypergeometric_law():
    assert chance_right([[0] * 55 + [1] * 45], [0], 31)[0] == pytest.approx(hypergeom.sf(15, 100, 55, 31))


def polled(ballots, k):
    """The vote on labels that are given in the order in which they are drawn."""
    ballots = np.array(ballots, np.int32)
    voters = [lambda rows, own=own: own[rows.numpy()] for own in ballots.T]
    turns = np.tile(np.arange(len(voters), dtype=np.int32), (len(ballots), 1))
    return (part.numpy() for part in VoteRule(k).poll(voters, turns, 4))


@pytest.mark.parametrize("k", [2, 3, 4, 5])
def test_giving_ties_to_the_first_voter_is_a_uniform_tie_break(k):
    labels = [0, 0, 1, 1, 2, 3]
    winners, _ = polled(list(permutations(labels)), k)
    assert np.bincount(winners, minlength=4) / len(winners) == pytest.approx(
        VoteRule(k).odds(np.array([labels]), 4)[0]
    )


def test_a_vote_is_settled_once_the_rest_cannot_change_it():
    winners, needed = polled([[0, 0, 1, 1], [0, 1, 0, 1], [0, 1, 1, 0], [0, 1, 2, 2]], 4)
    assert (winners.tolist(), needed.tolist()) == ([0, 0, 0, 2], [2, 3, 4, 4])


def test_a_k_past_the_members_is_refused():
    with pytest.raises(ValueError, match="from 1 to the number of members, 2"):
        chance_right([[0, 1]], [0], 3)
