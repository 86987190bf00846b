"""`Hardened` against physical threats, on a linear network that compares the mean pixel with a half."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from mtd_tf import Hardened
from mtd_tf.core.errors import InputError
from mtd_tf.modalities.image.physical.stickers import span

LEVELS = np.float32([0.1, 0.32, 0.45, 0.55, 0.68, 0.9] * 4)
X, Y = LEVELS[:, None, None, None] * np.ones((6, 6, 1), np.float32), (LEVELS > 0.5).astype(int)


def hardened(row=(6, 6, 1), **options):
    network = keras.Sequential([keras.Input(row), layers.Flatten(), layers.Dense(2)])
    network.set_weights([np.tile([0, 1 / 36], (36, 1)), np.array([0, -0.5])])
    model = Hardened(network, **{"value_range": (0, 1), "overshoot": 1, "attack_steps": 1} | options)
    model.compile(keras.optimizers.SGD(0.0), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


@pytest.mark.parametrize(("epsilon", "robust"), [(None, 4 / 6), (0.1, 2 / 6)])
def test_robust_accuracy_counts_the_view_and_the_pixel_budget(epsilon, robust):
    model = hardened(epsilon=epsilon, threat={"brightness": 0.14})
    assert model.evaluate(X, Y, verbose=0, return_dict=True)["robust_accuracy"] == pytest.approx(robust)


def test_the_sticker_is_one_square_of_the_other_colour_on_flat_rows_too():
    model, flat = hardened((36,), threat={"sticker": 3}, modality="image"), X.reshape(-1, 36)
    model.prepare(flat, Y)
    attacked = model.attacked(tf.constant(flat), tf.constant(Y)).numpy().reshape(X.shape)
    assert (span(attacked != X) == 3).all()
    np.testing.assert_allclose(attacked.mean((1, 2, 3)), 0.75 * LEVELS + 0.25 * (1 - Y), atol=1e-5)


def test_every_kind_trains_together():
    threat = {"sticker": 2, "rotation": 20, "shift": 1, "contrast": 0.2, "blur": 1, "jpeg": 1}
    model = hardened(epsilon=0.05, threat=threat, method="n-fgsm", overshoot=1.2, ramp=0)
    clean_loss = np.log1p(np.exp(-np.abs(LEVELS - 0.5))).mean()
    assert model.fit(X, Y, verbose=0).history["loss"][0] > clean_loss + 0.03


def test_a_transform_is_trained_against_and_is_not_dropped_by_saving(tmp_path):
    model = hardened(transforms=[lambda images: 1 - images], attack_steps=24)
    assert model.fit(X, Y, verbose=0).history["robust_accuracy"] == [0]
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded(X), model(X))
    with pytest.raises(InputError, match="was not saved"):
        loaded.fit(X, Y, verbose=0)


def test_what_cannot_work_is_refused():
    with pytest.raises(InputError, match=r"interval .* cannot harden against stickers"):
        hardened(threat={"rotation": 10}, method="interval")
    with pytest.raises(InputError, match=r"threat.rotation is for a model of one image"):
        hardened((36, 1), threat={"rotation": 10}, modality="signal").prepare(X.reshape(-1, 36, 1), Y)
