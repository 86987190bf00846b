"""The physical attack of training, on linear networks, whose worst case is known."""

import keras
import numpy as np
import pytest
from keras import layers

from mtd_tf.core.errors import InputError
from mtd_tf.data.splits import Split
from mtd_tf.defense.keyed_xor import KeyedXOR
from mtd_tf.defense.member import build_member
from mtd_tf.modalities.catalog import MODALITIES
from mtd_tf.modalities.image.layers import ScalePixels
from mtd_tf.modalities.image.physical import stickers
from mtd_tf.threats.settings import ThreatSettings
from mtd_tf.training.fitting import trainer_for
from mtd_tf.training.settings import TrainingSettings

RNG = np.random.default_rng(0)
ROWS = Split(RNG.integers(80, 170, (16, 6, 6, 1), np.uint8), np.zeros(16, int))
SLOPES = RNG.normal(size=36).astype(np.float32)


def linear(*first):
    pixels = keras.Input((6, 6, 1), dtype="uint8")
    encoded = pixels
    for layer in (*first, ScalePixels()):
        encoded = layer(encoded)
    member = build_member(keras.Model(pixels, encoded), layers.Flatten(), 2, "linear")
    member.body.set_weights([np.stack([0 * SLOPES, SLOPES], 1), np.zeros(2)])
    return member


def trainer(member, limits, **settings):
    threat = MODALITIES["image"].threat(ThreatSettings(**limits), ROWS.x)
    return trainer_for(member, threat, ROWS, TrainingSettings(**settings), keras.optimizers.SGD(0.0))


def harm(member, x):
    return np.asarray(member(x))[:, 1]


def trained_on(member, limits, share=1.0, seed=0, **settings):
    """The wrong class's logit on what is trained on, from the loss."""
    return np.log(
        np.expm1(trainer(member, limits, **settings).train(ROWS, share, np.random.default_rng(seed)))
    )


def test_the_sticker_is_the_worst_one_even_behind_a_key():
    key = RNG.integers(256, size=(6, 6, 1), dtype=np.uint8)
    member, worst = linear(KeyedXOR(key)), np.where(SLOPES > 0, 255, 0).astype(np.uint8).reshape(1, 6, 6, 1)
    every = [
        stickers.paste(ROWS.x, stickers.cut(worst ^ key, place[None], 2), np.tile(place, (16, 1)))
        for place in stickers.places((6, 6), 2)
    ]
    expected = np.max([harm(member, x) for x in every], axis=0)
    np.testing.assert_allclose(trained_on(member, {"sticker": 2}, attack_steps=1), expected, atol=1e-3)


@pytest.mark.parametrize("method", ["pgd", "n-fgsm"])
def test_the_pixel_budget_comes_on_top_of_the_worst_view(method):
    member, limits = linear(), {"brightness": 0.2, "epsilon": 10 / 255}
    most = harm(member, ROWS.x) + 0.2 * abs(SLOPES.sum()) + 10 / 255 * np.abs(SLOPES).sum()
    found = trainer(member, limits, method=method).logits(ROWS, np.random.default_rng(0), attacked=True)
    np.testing.assert_allclose(found[:, 1], most, atol=0.02 * abs(SLOPES.sum()))


def test_views_grow_with_the_ramp_and_repeat_with_the_seed():
    member, limits = linear(), {"brightness": 0.2}
    first, again, other = (trained_on(member, limits, 0.5, seed) for seed in (0, 0, 1))
    shares = (first - harm(member, ROWS.x)) / (0.2 * abs(SLOPES.sum()))
    assert 0.4 < shares.max() < 0.52
    assert shares.mean() > 0.15
    assert (first == again).all()
    assert (first != other).any()


@pytest.mark.parametrize("settings", [{"method": "plain"}, {"clean_weight": 1 - 1e-6}])
def test_the_clean_loss_is_taken_on_the_image_as_it_was(settings):
    member = linear()
    found = trained_on(member, {"rotation": 90}, attack_steps=1, **settings)
    np.testing.assert_allclose(found, harm(member, ROWS.x), atol=1e-2)


def test_interval_training_is_refused():
    with pytest.raises(InputError, match=r"interval .* cannot harden against stickers"):
        trainer(linear(), {"shift": 1}, method="interval")
