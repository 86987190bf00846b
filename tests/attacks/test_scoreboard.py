"""The scoreboard keeps what was claimed, and refuses to go on once an attack disproves it."""

import numpy as np
import pytest

from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.target import Target
from mtd_tf.measuring.scoreboard import ProofBroken, Scoreboard
from mtd_tf.threats.box import BoxThreat
from tests.networks import linear


def test_an_exact_figure_that_rests_on_no_proof_is_still_a_floor():
    x = np.float32([[0.5, 0]])
    target = Target.of(linear(np.array([[1.0, 0], [0, 0]]), np.zeros(2)), BoxThreat(1.0), x)
    board = Scoreboard(target, x, Goal(np.zeros(1, int), 2), np.random.default_rng(0))
    board.declare_exact()
    board.submit_all(np.float32([[0.1, 0]]))
    assert board.accuracy == 1
    with pytest.raises(ProofBroken, match="below the exact"):
        board.submit_all(np.float32([[-0.1, 0]]))
