"""The XOR paper's generative attack, which makes inputs from noise."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from scipy.special import expit

from mtd_tf.attacks.base import AimedAttack, Batch
from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.gradient.search import Gradients
from mtd_tf.attacks.target import Target
from mtd_tf.core.inputs import Inputs
from mtd_tf.core.seeding import seeded_layers

_NOISE = 100
_BATCH = 32


@dataclass(frozen=True, kw_only=True)
class Generator(AimedAttack):
    """From "Adversarial Attacks Neutralization via Data Set Randomization", Tables VII and VIII: a generator is
    trained until the frozen model gives its outputs a chosen class. They resemble no clean input.

    One generator serves all classes, and is told which to make. The paper does not say how long an epoch is;
    here it is one batch of 32. At the paper's learning rate of 0.01 the outputs saturate, so the default is
    lower. Inputs other than images get a dense generator.

    Args:
        epochs: Updates of the generator.
        learning_rate: For Adam.
    """

    name = "generator"
    bounded = False
    epochs: int = 128
    learning_rate: float = 0.001
    network: keras.Model | None = field(default=None, repr=False)

    def prepared(self, target: Target, whole: Batch, rng: np.random.Generator) -> Generator:
        aimed, example = super().prepared(target, whole, rng), whole.take(slice(_BATCH))
        region = target.continuous.unbounded(example.x).region(example.x)
        low, span = region.low[:1], region.high[:1] - region.low[:1]
        with seeded_layers(rng):
            network = _network(span.shape[1:], target.classes)
        optimizer = keras.optimizers.Adam(self.learning_rate)

        @tf.function(autograph=False)
        def update(code: tf.Tensor, downhill: tf.Tensor) -> None:
            with tf.GradientTape() as tape:
                made = network(code)
            weights = network.trainable_weights
            optimizer.apply(tape.gradient(made, weights, downhill), weights)

        for _ in range(self.epochs):
            wanted = rng.integers(target.classes, size=_BATCH)
            code, goal = _code(wanted, target.classes, rng), Goal(wanted, target.classes, wanted)
            made = low + span * network(code).numpy()
            found = Gradients.at(target.only(aimed.aimed(rng)), made, goal.sides(), 1.0)
            update(code, -span * found.combined(expit(-goal.margins(found.logits))))
        return replace(self, members=aimed.members, network=network)

    def propose(self, target: Target, batch: Batch, rng: np.random.Generator) -> Inputs:
        assert self.network is not None
        threat = target.continuous.unbounded(batch.x)
        region, wanted = threat.region(batch.x), replace(self, targeted=True).goal_for(batch.goal, rng).wanted
        assert wanted is not None
        made = self.network(_code(wanted, target.classes, rng)).numpy()
        return threat.realise(batch.x, region.project(region.low + made * (region.high - region.low)))


def _code(wanted: np.ndarray, classes: int, rng: np.random.Generator) -> np.ndarray:
    """Noise, then the wanted class, made as loud as the noise."""
    told = math.sqrt(_NOISE) * (np.arange(classes) == wanted[:, None])
    return np.hstack([rng.standard_normal((len(wanted), _NOISE)), told]).astype(np.float32)


def _network(shape: tuple[int, ...], classes: int) -> keras.Model:
    code = keras.Input((_NOISE + classes,))
    if len(shape) != 3:
        hidden = layers.Dense(256, activation="relu")(code)
        flat = layers.Dense(math.prod(shape), activation="sigmoid")(hidden)
        return keras.Model(code, layers.Reshape(shape)(flat))
    height, width = (-(-side // 4) for side in shape[:2])
    x = layers.Reshape((height, width, 28))(layers.Dense(height * width * 28, activation="relu")(code))
    for filters in (32, 64):
        x = layers.UpSampling2D()(x)
        for _ in range(2):
            x = layers.Conv2DTranspose(filters, 3, padding="same", activation="relu")(x)
    x = layers.Conv2DTranspose(shape[2], 3, padding="same", activation="sigmoid")(x)
    return keras.Model(code, x[:, : shape[0], : shape[1]])
