import keras
import numpy as np
import pytest
import tensorflow as tf

from mtd_tf.data.splits import Split
from mtd_tf.threats.box import BoxThreat
from mtd_tf.training.fitting import TrainingTask, fit
from mtd_tf.training.optimizers import Muon
from mtd_tf.training.settings import TrainingSettings


@pytest.mark.parametrize("misleads", [False, True])
def test_a_member_that_misleads_one_step_is_trained_against_several(misleads, caplog):
    """The budget crosses the boundary. The member has a ripple that points the wrong way at the clean inputs only."""
    y = np.arange(256) % 2
    rows = Split(np.float32(np.tile(2 * y[:, None] - 1, 4) / 4), y)
    ripple = keras.layers.Lambda(
        lambda x: x - misleads * 0.004 * tf.sin(320 * np.pi * x) * tf.exp(-((1e3 * (abs(x) - 0.25)) ** 2))
    )
    member = keras.Sequential([keras.Input((4,)), ripple, keras.layers.Dense(2, kernel_initializer="zeros")])
    settings = TrainingSettings(method="n-fgsm", epochs=10, noise=0, overshoot=0.3, averaging=0.1)
    with caplog.at_level("INFO", "mtd_tf"):
        task = TrainingTask(rows, rows, BoxThreat(0.4), lambda x, y, rng: x, may_collapse=True)
        history = fit(member, task, settings, np.random.default_rng(0), lambda done: None)
    assert ("learnt to mislead a single step" in caplog.text) == misleads
    assert history[-1]["validation_accuracy"] == 1


def test_muon_steps_as_far_along_every_direction_of_a_kernel():
    rng = np.random.default_rng(0)
    kernel = keras.Variable(np.zeros((3, 3, 8, 32), np.float32))
    gradient = rng.normal(size=kernel.shape) * np.geomspace(0.1, 1, 32)
    Muon(1.0, weight_decay=0).apply([tf.constant(gradient, tf.float32)], [kernel])
    lengths = np.linalg.svd(kernel.numpy().reshape(-1, 32), compute_uv=False)
    assert lengths.max() < 2 * lengths.min() and (kernel.numpy() * gradient).sum() < 0
