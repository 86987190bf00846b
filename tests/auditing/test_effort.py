"""When an attack may stop early, and that at `thorough` none does."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

import mtd_tf
from mtd_tf.attacks.base import EFFORTS, Attack
from mtd_tf.attacks.gradient.apgd import APGD
from mtd_tf.attacks.gradient.search import Gradients
from mtd_tf.auditing import comparing
from mtd_tf.auditing.attacking import open_audit, open_board
from mtd_tf.measuring import plans
from mtd_tf.measuring.settings import AuditSettings
from mtd_tf.threats.settings import ThreatSettings
from tests.networks import linear, task_for


def task_of(distances, members=1):
    """Rows of class 0 at these distances from the boundary, with a budget of 1."""
    models = [linear(np.array([[1.0, 0], [0, 0]]), np.zeros(2)) for _ in range(members)]
    model = mtd_tf.RandomSubsetVotingModel(models, 2) if members > 1 else models[0]
    data = np.c_[distances, np.zeros(len(distances))].astype("float32"), np.zeros(len(distances), int)
    return task_for(model, data, ThreatSettings(epsilon=1), AuditSettings(), modality="signal")


@dataclass(frozen=True, kw_only=True)
class Push(Attack):
    name = "push"

    def propose(self, target, batch, rng):
        return batch.x - np.float32([0.99, 0])


@pytest.mark.parametrize(
    ("distances", "tried"),
    [
        (np.linspace(5, 6, 300), 32),  # The next is over twice as far as any has moved.
        (np.linspace(1.1, 1.5, 300), 128),  # All are near, but a long run of them brings no gain.
        (np.linspace(0.1, 0.9, 300), 300),
    ],
)
def test_an_attack_stops_early_only_with_patience_and_where_it_gains_nothing(distances, tried):
    task = task_of(distances)
    assert open_board(task).run(Push(), EFFORTS["standard"].patience) == tried
    assert open_board(task).run(Push(), EFFORTS["thorough"].patience) == 300


def test_a_climb_gives_up_on_a_hopeless_input_only_if_it_may(monkeypatch):
    board, steps, at = open_board(task_of(np.full(4, 50.0))), [], Gradients.at
    monkeypatch.setattr(Gradients, "at", lambda *arguments: steps.append(1) or at(*arguments))
    board.run(APGD(steps=20, full_climbs=0))
    early = len(steps)
    board.run(APGD(steps=20))
    assert early <= 6 and len(steps) - early >= 20


@pytest.fixture(scope="module")
def pool_task():
    return task_of(np.linspace(0.5, 3, 8), members=3)


def test_thorough_gives_up_on_nothing(pool_task):
    board, effort = open_board(pool_task), EFFORTS["thorough"]
    for target in (board.target, board.target.only([0])):
        stages = [*plans.compared_attacks(target, effort), *plans.escalation(target, effort, board.x)]
        assert "square" in {stage.attack.name for stage in stages}
        for stage in stages:
            assert stage.patience is None and getattr(stage.attack, "full_climbs", None) is None
            assert not getattr(stage.attack, "gives_up", False)
        assert max(stage.attack.rivals for stage in stages if type(stage.attack) is APGD) == 9


@pytest.mark.parametrize("effort", EFFORTS.values(), ids=EFFORTS)
def test_every_compared_model_gets_the_pools_attacks(pool_task, effort, monkeypatch):
    audit, given = replace(open_audit(pool_task), effort=effort), []
    board = audit.board

    def record(jobs):
        given.append(jobs)
        return [side for side, _ in jobs]

    monkeypatch.setattr(comparing, "side_by_side", record)
    comparing.ways_to_answer(audit, None)
    *on_the_weights, again_on_the_vote = plans.white_box_attacks(board.target, effort)
    assert len(given[-1]) == 3
    for side, stages in given[-1]:
        shares_climbs = side.target.members is board.target.members and effort.patience is not None
        left_out = {stage.attack.name for stage in on_the_weights if stage not in stages}
        assert left_out == ({"fgsm", "bim", "pgd", "apgd"} if shares_climbs else set())
        assert (again_on_the_vote in stages) == (side.target.n > 1)
