import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import hypergeom

from mtd_tf.defense.vote_rule import VoteRule, chance_right
from tests.networks import vote_by_brute_force


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=10), st.data())
def test_the_odds_equal_brute_force_over_all_subsets(labels, data):
    k = data.draw(st.integers(1, len(labels)))
    expected = [vote_by_brute_force(labels, answer, k) for answer in range(5)]
    assert VoteRule(k).odds(np.array([labels]), 5)[0] == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("k", [1, 4, 33, 50, 100])
def test_the_odds_of_a_hundred_members_sum_to_one(k):
    labels = np.random.default_rng(0).integers(10, size=(5, 100))
    assert VoteRule(k).odds(labels, 10).sum(axis=1) == pytest.approx(1)


def test_two_classes_follow_the_hypergeometric_law():
    assert chance_right([[0] * 55 + [1] * 45], [0], 31)[0] == pytest.approx(hypergeom.sf(15, 100, 55, 31))


def test_a_k_past_the_members_is_refused():
    with pytest.raises(ValueError, match="from 1 to the number of members, 2"):
        chance_right([[0, 1]], [0], 3)
