import keras
import numpy as np
import pytest

from mtd_tf.attacks.base import Batch
from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.target import Target
from mtd_tf.modalities.signal.attack import Smooth, smoothed
from mtd_tf.modalities.signal.threat import AmplitudeThreat
from mtd_tf.threats.box import BoxThreat

SAMPLES = 96


def linear_model(weights):
    """Answers 1 where the weighted sum of the samples is above 0."""
    model = keras.Sequential([keras.Input((SAMPLES,)), keras.layers.Dense(2, use_bias=False)])
    model.set_weights([np.column_stack([np.zeros(SAMPLES), weights])])
    return model


def attacked(model, threat, x):
    batch = Batch(x, Goal(np.zeros(len(x), int), 2), x)
    return Smooth().propose(Target.of(model, threat, x), batch, np.random.default_rng(0))


def test_blurring_is_its_own_transpose_and_enlarges_nothing():
    matrix = smoothed(np.eye(40))
    np.testing.assert_allclose(matrix, matrix.T, atol=1e-12)
    np.testing.assert_allclose(np.abs(matrix).sum(axis=1), 1)


@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2)])
def test_it_fools_a_linear_model_exactly_where_a_smooth_change_can(norm, dual):
    weights = np.random.default_rng(0).standard_normal(SAMPLES)
    most = 0.1 * np.linalg.norm(smoothed(np.eye(SAMPLES)) @ weights, dual)
    margins = most * np.array([0.3, 0.97, 1.03, 1.5])
    x = np.outer(-margins, weights / (weights @ weights)).astype(np.float32)
    threat = AmplitudeThreat(0.1, norm, over_time=True)
    x_adv = attacked(linear_model(weights), threat, x)
    assert threat.allows(x, x_adv).all()
    assert list(x_adv @ weights > 0) == [True, True, False, False]


def test_the_change_has_no_jumps_even_where_jumps_would_win():
    weights = np.resize([1.0, -1.0], SAMPLES)
    x = np.outer([-0.02, -0.05], weights).astype(np.float32)
    x_adv = attacked(linear_model(weights), AmplitudeThreat(0.1, over_time=True), x)
    assert np.abs(np.diff(x_adv - x)).max() < 0.04


def test_it_declines_inputs_that_are_not_signals():
    target = Target.of(linear_model(np.ones(SAMPLES)), BoxThreat(0.1), np.ones((2, SAMPLES), np.float32))
    assert "needs signals" in Smooth().obstacle(target)
