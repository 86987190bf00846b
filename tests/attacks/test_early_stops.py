"""A search spends nothing on an input that has fallen, and leaves one that stands only where it says so."""

from functools import cache

import numpy as np
import pytest

import mtd_tf
from mtd_tf.attacks.base import Batch
from mtd_tf.attacks.catalog import APGD, BIM, EditSearch, LabelOnly, Square, VoteAttack
from mtd_tf.attacks.discrete_search import DiscreteSearch
from mtd_tf.attacks.goal import Best, Goal, Score
from mtd_tf.attacks.gradient.search import Gradients
from mtd_tf.attacks.target import Target
from mtd_tf.defense.vote_rule import VoteRule
from mtd_tf.threats.base import EditThreat
from mtd_tf.threats.box import BoxThreat
from tests.networks import linear


class Steps(BoxThreat, EditThreat):
    """Each edit adds `epsilon` to the second value, which the members ignore."""

    depth = 9

    def edits(self, x, current, *, most, rng, guide=None):
        return current + np.float32([0, self.epsilon]), np.arange(len(x))


@cache
def target():
    """Two of three members vote. Each answers 0 for as long as the first value is above 0."""
    members = [linear(np.array([[1.0, 0], [0, 0]]), np.zeros(2)) for _ in range(3)]
    return Target.of(mtd_tf.RandomSubsetVotingModel(members, 2), Steps(1.0), at(1, 2, 3))


def at(*distances):
    return np.float32([[distance, 0] for distance in distances])


def goal(rows):
    return Goal(np.zeros(rows, int), 2)


@pytest.fixture
def calls(monkeypatch):
    """Runs an attack at one distance from the boundary, and counts its calls of `owner.name`."""

    def count(attack, distance, owner, name):
        pool, made, function = target(), [], getattr(owner, name)
        batch, rng = Batch(at(distance), goal(1), at(distance)), np.random.default_rng(0)
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, lambda *given, **named: made.append(1) or function(*given, **named))
            attack.prepared(pool, batch, rng).propose(pool, batch, rng)
        return len(made)

    return count


def test_each_row_keeps_its_most_harmful_candidate_and_is_retired_once_it_falls():
    search = DiscreteSearch(target(), goal(3), at(5, 5, 5))
    rounds = search.rounds(9)
    assert next(rounds)[1].tolist() == [0, 1, 2]
    ranking = search.offer(np.array([2, 0, 1, 0, 2, 0]), at(-1, 4, 6, 2, 3, 3))
    assert ranking.best(2).tolist() == [3, 5, 2, 0, 4]
    assert search.result()[:, 0].tolist() == [2, 5, -1]
    assert next(rounds)[1].tolist() == [0, 1]
    search.offer(np.arange(2), at(-1, -1))
    assert list(rounds) == []


@pytest.mark.parametrize(("patience", "rounds"), [(2, 4), (np.inf, 7)])
def test_patience_counts_only_the_offers_since_the_last_gain(patience, rounds):
    search, offers = DiscreteSearch(target(), goal(1), at(5)), [6, 4, 6, 6, 6, 6, 6]
    done = [search.offer(rows, at(offers[number])) for number, rows in search.rounds(7, patience=patience)]
    assert len(done) == rounds


def test_only_a_warm_edit_search_leaves_a_row_that_stalls(calls):
    assert calls(EditSearch(extra_steps=0, warm=True), 50, Steps, "edits") == 2
    assert calls(EditSearch(extra_steps=0), 50, Steps, "edits") == Steps.depth


@pytest.mark.parametrize(
    ("attack", "owner", "name"),
    [
        (BIM(steps=40), Gradients, "at"),
        (APGD(steps=40), Gradients, "at"),
        (VoteAttack(steps=40, rivals=0), Gradients, "at"),
        (Square(steps=40), Target, "score"),
        (LabelOnly(steps=200), Target, "ask"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_an_attack_stops_when_the_input_falls_and_else_takes_every_step(attack, owner, name, calls):
    assert calls(attack, 0.1, owner, name) < attack.steps / 2
    assert calls(attack, 50, owner, name) >= attack.steps


def test_square_starts_again_only_while_the_input_stands(calls):
    restarted = Square(steps=40, restarts=3)
    assert calls(restarted, 0.1, Target, "score") < 20
    assert calls(restarted, 50, Target, "score") >= 120 and restarted.queries() == 123


def test_for_transfer_pgd_goes_on_after_the_input_falls(calls):
    assert calls(BIM(steps=40, stop_early=False), 0.1, Gradients, "at") == 40


def test_the_vote_attack_may_give_up_where_the_gradient_promises_too_little(calls):
    assert calls(VoteAttack(steps=40, rivals=0, gives_up=True), 50, Gradients, "at") < 10


def test_an_input_is_attacked_until_no_draw_is_right():
    ballots = np.array([[0, 0, 0, 0, 0], [0, 0, 0, 1, 1], [0, 0, 1, 1, 1], [0, 1, 1, 1, 1]])
    score = Score.of(ballots, np.eye(2)[ballots.T], Goal(np.zeros(4, int), 2), VoteRule(3))
    assert score.chance == pytest.approx([1, 0.7, 0.3, 0])
    assert Best(np.zeros((4, 1)), score).standing.tolist() == [0, 1, 2]
