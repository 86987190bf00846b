import numpy as np
import pytest
import tensorflow as tf

from mtd_tf.modalities.table.threat.reach import SharedRegion
from mtd_tf.threats.ascent import Feedback, GradientStep, StepRule, ascend, margin_gradient, margins
from mtd_tf.threats.box import BoxThreat


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_decaying_steps_reach_the_allowed_point_nearest_to_a_peak(norm):
    x, peak = np.zeros((20, 4), np.float32), np.random.default_rng(0).standard_normal((20, 4), np.float32)
    rule, region = GradientStep(60, 0.3, decays=True), BoxThreat(1, norm).region(x)
    _, z = ascend(x, region, rule, lambda z, region, rows: Feedback(peak - z))
    in_ball = peak / np.maximum(1, np.linalg.norm(peak, axis=1, keepdims=True))
    assert z == pytest.approx(peak.clip(-1, 1) if norm == "linf" else in_ball, abs=0.01)


def test_short_steps_in_a_graph_leave_the_columns_of_a_random_start():
    x, gradient = np.zeros((20, 6), np.float32), np.tile(np.float32([1, -2, 3, -6, 5, 4]), (20, 1))
    region = SharedRegion(x, x - 1, x + 1, x + 1, owners=tuple(range(6)), most=2, is_l2=False)

    @tf.function
    def climb(start):
        return ascend(start, region, GradientStep(8, 0.4), lambda *_: Feedback(gradient))[1]

    assert (climb(region.random_point(np.random.default_rng(0))).numpy() == [0, 0, 0, -1, 1, 0]).all()


def test_a_graph_takes_the_same_steps():
    x = np.zeros((2, 2), np.float32)
    region, gradient = BoxThreat(1).region(x), np.float32([[1, -1], [0, 2]])

    def climb(start):
        return ascend(start, region, GradientStep(3, 0.25), lambda *_: Feedback(gradient))[1]

    assert climb(x).tolist() == tf.function(climb)(x).numpy().tolist() == [[0.75, -0.75], [0, 0.75]]


def test_rows_that_are_done_leave_and_the_others_keep_their_own_region_and_state():
    class OwnPace(StepRule):
        def step(self, z, region, feedback, number):
            return z + self.state["pace"]

    x, done_at = np.float32([[0], [100], [200], [300], [400]]), np.array([1, 9, 3, 2, 9])
    rule, visits = OwnPace(4), np.zeros(5, int)
    rule.state["pace"] = np.float32([[1], [2], [3], [4], [5]])

    def evaluate(z, region, rows):
        assert (region.centre == x[rows]).all()
        visits[rows] += 1
        return Feedback(None, visits[rows] == done_at[rows])

    rows, z = ascend(x, BoxThreat(50).region(x), rule, evaluate)
    assert (rows.tolist(), z.tolist(), visits.tolist()) == ([1, 4], [[108], [420]], [1, 4, 3, 2, 4])


def test_the_margins_gradient_points_as_the_cross_entropys_and_never_underflows():
    logits, own = np.random.default_rng(0).standard_normal((6, 4), np.float32), np.eye(6, 4, dtype=bool)
    own[4:, 0] = True
    entropy = tf.nn.softmax(logits).numpy() - own
    assert margin_gradient(logits, ~own, own, 1.0).numpy() == pytest.approx(
        entropy / -entropy[own][:, None], abs=1e-5
    )
    confident, first = np.float32([[9000, 0, 500]]), np.array([[True, False, False]])
    assert margin_gradient(confident, ~first, first, 1.0).numpy().tolist() == [[-1, 0, 1]]
    assert margins(confident, ~first, first).tolist() == [-8500]
