import keras
import numpy as np
from scipy.special import log_softmax, rel_entr, softmax

from mtd_tf.data.splits import Split
from mtd_tf.modalities.catalog import MODALITIES
from mtd_tf.threats.settings import ThreatSettings
from mtd_tf.training.fitting import trainer_for
from mtd_tf.training.settings import TrainingSettings


def test_the_loss_is_cross_entropy_plus_the_divergence_that_the_attack_climbed():
    rng = np.random.default_rng(0)
    rows = Split(rng.random((16, 2, 2, 1), np.float32), rng.integers(3, size=16))
    model = keras.Sequential([keras.Input((2, 2, 1)), keras.layers.Flatten(), keras.layers.Dense(3)])
    model.set_weights([kernel := rng.normal(0, 3, (4, 3)), np.zeros(3)])
    threat = MODALITIES["image"].threat(ThreatSettings(epsilon=0.1), rows.x)
    settings = TrainingSettings(method="trades", beta=6, attack_steps=8)
    trainer = trainer_for(model, threat, rows, settings, keras.optimizers.SGD(0.0))
    found = trainer.train(rows, 1.0, np.random.default_rng(1))

    # Algorithm 1 of Zhang et al., with finite differences for the gradient.
    region = trainer.space.region(rows.x, 1.0)
    x, low, high, radius = (np.float64(array).reshape(16, 4) for array in region.arrays)
    clean = softmax(x @ kernel, axis=1)

    def divergence(z):
        return rel_entr(clean, softmax(z @ kernel, axis=1)).sum(axis=1)

    noise = np.random.default_rng(1).standard_normal((16, 4), np.float32)
    z = np.clip(x + radius * noise / 31, low, high)
    for _ in range(8):
        slopes = np.stack([divergence(z + step) - divergence(z - step) for step in 1e-5 * np.eye(4)], axis=1)
        z = np.clip(z + 0.4 * radius * np.sign(slopes), low, high)
    entropy = -log_softmax(x @ kernel, axis=1)[np.arange(16), rows.y]
    assert divergence(z).mean() > 0.02
    np.testing.assert_allclose(found, entropy + 6 * divergence(z), rtol=1e-3, atol=1e-4)
