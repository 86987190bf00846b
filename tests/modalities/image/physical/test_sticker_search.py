"""On a linear model, the worst sticker at each place has a closed form."""

from dataclasses import replace

import keras
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from mtd_tf.attacks.base import EFFORTS
from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.target import Target
from mtd_tf.modalities.image.physical.sticker_search import StickerSearch
from mtd_tf.modalities.image.physical.stickers import span
from mtd_tf.modalities.image.threat import PixelThreat

SHAPE, SIDE, ROWS, CLASSES = (7, 9, 3), 2, 40, 3


class WithoutGradients(Target):
    has_gradients = False


def linear_case(form, top):
    """A target, its images and goal, and which rows no sticker can turn."""
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((*SHAPE, CLASSES))
    leaning = np.moveaxis(weights, -1, 0)[rng.integers(CLASSES, size=ROWS)]
    x = (rng.random((ROWS, *SHAPE)) * 0.8 + 0.1 + 0.08 * leaning).clip(0, 1) * top
    x = x.astype(np.uint8 if top == 255 else np.float32)
    logits = np.tensordot(x / top, weights, 3)
    y, holds = logits.argmax(axis=1), []
    for image, scores, label in zip(x / top, logits, y, strict=True):
        pull = weights - weights[..., [label]]
        gain = (np.maximum(pull, 0) - pull * image[..., None]).sum(axis=2)
        most = sliding_window_view(gain, (SIDE, SIDE), (0, 1)).sum(axis=(3, 4)).max(axis=(0, 1))
        holds.append((scores + most).argmax() == label)
    layers = [keras.layers.Rescaling(1 / top), keras.layers.Flatten(), keras.layers.Dense(CLASSES)]
    model = keras.Sequential([keras.Input(form, dtype=x.dtype.name), *layers])
    model.set_weights([weights.reshape(-1, CLASSES), np.zeros(CLASSES)])
    x, threat = x.reshape(ROWS, *form), PixelThreat(1.0, value_range=(0, top), whole=top == 255)
    return Target.of(model, threat, x), x, Goal(y, CLASSES), np.array(holds)


@pytest.mark.parametrize(("form", "top"), [(SHAPE, 255), ((7 * 9 * 3,), 1)])
def test_the_climbs_turn_every_image_that_a_sticker_can_turn(form, top):
    target, x, goal, holds = linear_case(form, top)
    search = StickerSearch(SIDE, (0, top), replace(EFFORTS["standard"], queries=0), SHAPE)

    attacked = search.run(target, x, goal, np.random.default_rng(0)).on(x)

    assert 0.2 < holds.mean() < 0.8
    assert np.array_equal(target.score(attacked, goal).chance, holds)
    assert (span((attacked != x).reshape(ROWS, *SHAPE)) <= SIDE).all()
    assert attacked.dtype == x.dtype
    assert 0 <= attacked.min() <= attacked.max() <= top


def test_without_gradients_the_random_search_closes_most_of_the_gap_that_plain_stickers_leave():
    target, x, goal, holds = linear_case(SHAPE, 255)

    def missed(queries):
        search = StickerSearch(SIDE, (0, 255), replace(EFFORTS["standard"], queries=queries), SHAPE)
        found = search.run(WithoutGradients(**vars(target)), x, goal, np.random.default_rng(0))
        return target.score(found.on(x), goal).chance.sum() - holds.sum()

    assert 0 <= missed(400) < missed(0) / 3
