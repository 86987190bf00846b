"""Hardening against a physical threat. Our trainer and `Hardened` both run this attack before the one on pixels."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.core.errors import InputError
from mtd_tf.core.tracing import Traced
from mtd_tf.data.splits import Split
from mtd_tf.defense.classifiers import spec_of
from mtd_tf.defense.member import as_member
from mtd_tf.threats.box import FewFeaturesThreat, byte_table
from mtd_tf.threats.scenes import Scenes
from mtd_tf.training.methods import Gradients, NoAttack, method_for
from mtd_tf.training.settings import TrainingSettings
from mtd_tf.training.steps import OneStepTrainer, RegionTrainer, Trainer

_FEWEST_VALIDATION_TRIES = 24
_CONTENT_STEPS = (0.6, 0.4)
"""In shares of the pixel range."""


def check_method(settings: TrainingSettings) -> None:
    if settings.method == "interval":
        raise InputError(
            "The method interval bounds small changes to each pixel, so it cannot harden against stickers, turns "
            "or light. Use pgd. For a proof against stickers, set pool.split to masks."
        )


def validation_tries(settings: TrainingSettings) -> int:
    return max(_FEWEST_VALIDATION_TRIES, 4 * settings.attack_steps)


class LossOnly(NoAttack):
    """A method's loss, where there is no pixel budget for its attack to spend."""

    def loss(self, *arguments: Any) -> tf.Tensor:
        return method_for(self.settings).loss(*arguments)


class PhysicalAttack:
    """The worst of a few random views, and then the worst of a few stickers on it. It runs in a graph.

    The views follow Engstrom et al., "Exploring the Landscape of Spatial Robustness".

    Args:
        scenes: What is allowed.
        gradients: Those of the network that is trained.
        row: The shape of an input, which may be flat.
        encoder: From bytes to that network's input, if it does not take the images themselves.
    """

    def __init__(
        self, scenes: Scenes, gradients: Gradients, row: Sequence[int], encoder: keras.Model | None = None
    ) -> None:
        self._scenes, self._gradients, self._row, self._encoder = scenes, gradients, row, encoder
        self._bytes_by_rank = None
        if encoder is not None and scenes.sticker:
            self._bytes_by_rank = np.argsort(byte_table(encoder), axis=0, kind="stable").T.astype(np.float32)

    def __call__(
        self,
        x: tf.Tensor,
        y: tf.Tensor,
        share: tf.Tensor,
        seed: tf.Tensor,
        tries: int,
        *,
        or_clean: bool = False,
    ) -> tf.Tensor:
        """The attacked images, within `share` of the limits. With `or_clean`, the clean view is tried too."""
        x, y = tf.ensure_shape(tf.cast(x, tf.float32), (None, *self._row)), tf.cast(y, tf.int32)
        x = tf.reshape(x, (-1, *self._scenes.shape))
        seeds = iter(tf.unstack(tf.random.split(seed, 4 * tries)))
        if (view := self._scenes.random_view) is not None:
            x = self._worst([(x,)] * or_clean + [(view(x, share, next(seeds)),) for _ in range(tries)], y)[0]
        if self._scenes.sticker:
            x = self._with_sticker(x, y, tf.minimum(share, 1.0), seeds, tries)
        return tf.reshape(x, (-1, *self._row))

    def _encoded(self, x: tf.Tensor) -> tf.Tensor:
        x = tf.reshape(x, (-1, *self._row))
        return x if self._encoder is None else self._encoder(tf.cast(tf.round(x), tf.uint8))

    def _worst(self, candidates: Iterable[tuple[tf.Tensor, ...]], y: tf.Tensor) -> list[tf.Tensor]:
        """For each row, the candidate whose image, which comes first, gives the label the least lead."""
        parts = [*zip(*candidates, strict=True)]
        if len(parts[0]) == 1:
            return [part[0] for part in parts]
        logits = tf.stack([self._gradients.logits(self._encoded(image)) for image in parts[0]], 1)
        worst = tf.argmin(leads(logits, y), 1)
        return [tf.gather(tf.stack(part, 1), worst, batch_dims=1) for part in parts]

    def _painted(self, content: tf.Tensor) -> tf.Tensor:
        """From 0 to 1, to the pixels that the network sees as ever brighter. A key shuffles those."""
        if self._bytes_by_rank is None:
            low, high = self._scenes.value_range
            return low + content * (high - low)
        ranks = tf.reshape(tf.cast(tf.round(255 * content), tf.int32), (-1, len(self._bytes_by_rank)))
        found = tf.gather(self._bytes_by_rank.ravel(), ranks + 256 * tf.range(len(self._bytes_by_rank)))
        return tf.reshape(found, tf.shape(content))

    def _with_sticker(
        self, x: tf.Tensor, y: tf.Tensor, opacity: tf.Tensor, seeds: Iterator[tf.Tensor], tries: int
    ) -> tf.Tensor:
        """Tries the sticker that the gradient suggests and some random ones, and then refines the worst."""

        def slopes(images: tf.Tensor) -> tf.Tensor:
            return tf.reshape(self._gradients.from_label(self._encoded(images), y)[0], tf.shape(x))

        def pasted(content: tf.Tensor, covered: tf.Tensor) -> tuple[tf.Tensor, ...]:
            return tf.where(covered, x + opacity * (self._painted(content) - x), x), content, covered

        def at_best(merits: tf.Tensor) -> tf.Tensor:
            place = tf.argmax(tf.reshape(merits, (tf.shape(x)[0], -1)), 1, tf.int32)
            return self._scenes.under_sticker(x, tf.transpose(tf.unravel_index(place, tf.shape(merits)[1:3])))

        def drawn(like: tf.Tensor) -> tf.Tensor:
            return tf.random.stateless_uniform(tf.shape(like), next(seeds), -0.5, 0.5)

        gradient = slopes(x)
        steepest = tf.cast(gradient > 0, tf.float32)
        change = self._encoded(self._painted(steepest)) - self._encoded(x)
        gains = gradient * tf.reshape(tf.cast(change, tf.float32), tf.shape(x))
        gains = tf.nn.avg_pool2d(tf.reduce_sum(gains, 3, keepdims=True), self._scenes.sticker, 1, "VALID")
        candidates = [pasted(steepest, at_best(gains))]
        for _ in range(tries):
            colour = 0.5 + 3 * drawn(x[:, :1, :1])
            content = tf.clip_by_value(colour + drawn(x), 0, 1)
            candidates.append(pasted(content, at_best(drawn(gains))))
        path = [tuple(self._worst(candidates, y))]
        for size in _CONTENT_STEPS:
            image, content, covered = path[-1]
            path.append(pasted(tf.clip_by_value(content + size * tf.sign(slopes(image)), 0, 1), covered))
        return self._worst(path, y)[0]


def leads(logits: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """For logits of shape (rows, tries, classes): how far the label's is ahead of every other."""
    is_true = tf.one_hot(y, logits.shape[2], True, False)[:, None]
    own, other = tf.where(is_true, logits, -np.inf), tf.where(is_true, -np.inf, logits)
    return tf.reduce_max(own, 2) - tf.reduce_max(other, 2)


class PhysicalTrainer(Trainer):
    """Changes the scenes a few batches ahead, and hands them to the trainer for the pixel budget."""

    batches_at_once = 4

    def __init__(
        self, member: keras.Model, scenes: Scenes, example: Split, settings: TrainingSettings, optimizer: Any
    ) -> None:
        check_method(settings)
        self._has_pixel_budget = scenes.pixels is not None
        is_one_step = self._has_pixel_budget and settings.method == "n-fgsm"
        kind = OneStepTrainer if is_one_step else RegionTrainer
        # Without a budget, this threat only says which part of the member is trained.
        pixels = scenes.pixels or FewFeaturesThreat(1, value_range=scenes.value_range)
        self._pixels = kind(member, pixels, example, settings, optimizer)
        if not self._has_pixel_budget:
            self._pixels.method = LossOnly(settings)
        super().__init__(self._pixels.network, settings, optimizer)
        parts = None if self.network is member else as_member(member)
        attack = PhysicalAttack(scenes, self._pixels.gradients, example.x.shape[1:], parts and parts.encoder)
        specs = spec_of(example.x), spec_of(example.y), tf.TensorSpec(()), tf.TensorSpec([2], tf.int64)
        self._for_training = Traced(partial(attack, tries=settings.attack_steps), *specs)
        self._for_validation = Traced(
            partial(attack, tries=validation_tries(settings), or_clean=True), *specs
        )

    def _changed(
        self, attack: Callable[..., tf.Tensor], rows: Split, share: float, rng: np.random.Generator
    ) -> Split:
        x = attack(np.asarray(rows.x), rows.y, share, rng.integers(2**31, size=2)).numpy()
        return Split((np.rint(x) if rows.x.dtype.kind in "iu" else x).astype(rows.x.dtype), rows.y)

    def train(self, rows: Split, share: float, rng: np.random.Generator) -> np.ndarray:
        if not self.hardens:
            return self._pixels.train(rows, share, rng)
        changed = self._changed(self._for_training, rows, share * self.settings.overshoot, rng)
        return self._pixels.train(changed, share * self._has_pixel_budget, rng, clean=rows.x)

    def logits(self, rows: Split, rng: np.random.Generator, *, attacked: bool) -> np.ndarray:
        rows = self._changed(self._for_validation, rows, 1.0, rng) if attacked else rows
        return self._pixels.logits(rows, rng, attacked=attacked and self._has_pixel_budget)

    def has_overfitted(self, rows: Split, rng: np.random.Generator) -> bool:
        return self._pixels.has_overfitted(self._changed(self._for_training, rows, 1.0, rng), rng)
