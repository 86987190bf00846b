import keras
import numpy as np
import pytest
import tensorflow as tf

from mtd_tf.data.splits import Split
from mtd_tf.threats.box import BoxThreat
from mtd_tf.training.fitting import Muon, TrainingTask, fit
from mtd_tf.training.settings import TrainingSettings
from mtd_tf.training.steps import OneStepTrainer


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


@pytest.mark.parametrize(("elsewhere", "kept"), [(0.5, 10), (1.0, 7)])
def test_a_checkpoint_that_leads_on_a_few_rows_is_kept_only_if_it_leads_on_more(elsewhere, kept, monkeypatch):
    """A member's one weight counts its updates. After seven it is right on the curves' 32 rows, and on a share
    `elsewhere` of the rest. At any other time it is right on 70% of all rows."""
    rows = Split(np.arange(400, dtype=np.float32)[:, None], np.zeros(400, int))
    member = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2, kernel_initializer="zeros")])
    counter, attacked_rows = member.layers[0].bias, []

    def train(self, batch, share, rng):
        counter.assign_add([1.0, 0.0])
        return np.ones(len(batch))

    def logits(self, batch, rng, *, attacked):
        attacked_rows.append(attacked * len(batch))
        place = np.arange(len(batch)) % 10 / 10
        is_lucky = np.isin(batch.x[:, 0], rows.sample(32).x) | (place < elsewhere)
        return np.eye(2)[1 - (is_lucky if counter.numpy()[0] == 7 else place < 0.7)]

    monkeypatch.setattr(OneStepTrainer, "train", train)
    monkeypatch.setattr(OneStepTrainer, "logits", logits)
    monkeypatch.setattr(OneStepTrainer, "has_overfitted", lambda *_: False)
    task = TrainingTask(rows, rows, BoxThreat(0.1), lambda x, y, rng: x)
    settings = TrainingSettings(method="n-fgsm", epochs=1, batch_size=40)
    fit(member, task, settings, np.random.default_rng(0), lambda done: None)
    assert counter.numpy()[0] == kept
    assert sum(attacked_rows) == 10 * 32 + 2 * 256


def test_muon_steps_as_far_along_every_direction_of_a_kernel():
    rng = np.random.default_rng(0)
    kernel = keras.Variable(np.zeros((3, 3, 8, 32), np.float32))
    gradient = rng.normal(size=kernel.shape) * np.geomspace(0.1, 1, 32)
    Muon(1.0, weight_decay=0).apply([tf.constant(gradient, tf.float32)], [kernel])
    lengths = np.linalg.svd(kernel.numpy().reshape(-1, 32), compute_uv=False)
    assert lengths.max() < 2 * lengths.min() and (kernel.numpy() * gradient).sum() < 0
