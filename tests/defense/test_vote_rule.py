"""The vote as it is served, against brute force over every draw."""

from itertools import combinations, permutations, product

import numpy as np
import pytest

from mtd_tf.defense.vote_rule import VoteRule, certified_radius
from tests.networks import vote_by_brute_force

MEMBERS, CLASSES = 5, 3
EVERY_ROW = np.array(list(product(range(CLASSES), repeat=MEMBERS)), np.int32)
EVERY_K = pytest.mark.parametrize("k", range(1, MEMBERS + 1))


def polled(labels, turns, k):
    voters = [lambda rows, own=own: own[rows.numpy()] for own in labels.T]
    return VoteRule(k).poll(voters, np.int32(turns), CLASSES).numpy()


def winner(ballots):
    """`max` keeps the first of equals, which is the class whose voter was drawn first."""
    return max(ballots, key=list(ballots).count)


@EVERY_K
def test_over_every_draw_each_answer_comes_as_often_as_the_odds_say(k):
    draws = np.array(list(permutations(range(MEMBERS))))
    answers = polled(EVERY_ROW.repeat(len(draws), axis=0), np.tile(draws, (len(EVERY_ROW), 1)), k)
    shares = np.eye(CLASSES)[answers].reshape(len(EVERY_ROW), len(draws), CLASSES).mean(axis=1)
    assert shares == pytest.approx(VoteRule(k).odds(EVERY_ROW, CLASSES))


@EVERY_K
def test_a_poll_gives_the_winner_of_the_first_k_voters(k):
    turns = VoteRule.draw(len(EVERY_ROW), MEMBERS, np.random.default_rng(k))
    drawn = np.take_along_axis(EVERY_ROW, turns.argsort(axis=1), axis=1)[:, :k].tolist()
    assert polled(EVERY_ROW, turns, k).tolist() == [*map(winner, drawn)]


def lowest_chances(k, changed):
    """For each row, the lowest chance of class 0 among the rows that differ in at most `changed` members."""
    chances = np.array([vote_by_brute_force(row, 0, k) for row in EVERY_ROW.tolist()])
    distances = (EVERY_ROW[:, None] != EVERY_ROW).sum(axis=2)
    return np.where(distances <= changed, chances, 1).min(axis=1)


@EVERY_K
@pytest.mark.parametrize("changed", range(3))
def test_the_guarantee_holds_whatever_the_changed_members_say_and_is_tight_for_two_classes(k, changed):
    bound = VoteRule(k).guaranteed_chance(np.eye(3)[EVERY_ROW.T], np.zeros(len(EVERY_ROW), int), changed)
    lowest, has_two_classes = lowest_chances(k, changed), EVERY_ROW.max(axis=1) < 2
    assert (bound <= lowest + 1e-12).all()
    assert bound[has_two_classes] == pytest.approx(lowest[has_two_classes])


@pytest.mark.parametrize("changed", range(3))
def test_the_certified_radius_is_exactly_what_the_full_vote_withstands(changed):
    radius = certified_radius(EVERY_ROW, np.zeros(len(EVERY_ROW), int))
    assert ((radius >= changed) == (lowest_chances(MEMBERS, changed) == 1)).all()


@EVERY_K
def test_an_attack_is_told_to_fool_the_fewest_members_that_lower_the_chance(k):
    chances = [vote_by_brute_force(np.arange(MEMBERS) < count, False, k) for count in range(MEMBERS + 1)]
    for count in np.flatnonzero(chances):
        fewest = next(more for more in range(MEMBERS + 1) if chances[more] < chances[count])
        fooled = np.array([np.isin(range(MEMBERS), some) for some in combinations(range(MEMBERS), count)])
        assert (VoteRule(k).quorum(fooled) == fewest).all()


@pytest.mark.parametrize("k", [1, 3, 4, 7])
def test_the_radius_of_every_draw_is_the_most_changes_that_leave_the_answer_certain(k):
    rule, y = VoteRule(k), np.zeros(4, int)
    logits = np.eye(2)[(np.arange(7)[:, None] < np.arange(4)).astype(int)]
    is_certain = [rule.guaranteed_chance(logits, y, changed) > 1 - 1e-9 for changed in range(4)]
    assert rule.radius_of_every_draw(logits, y).tolist() == (np.sum(is_certain, axis=0) - 1).tolist()
