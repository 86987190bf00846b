"""Pixel ranges: reading one from data, and finding the one that a user's model expects."""

from collections.abc import Callable
from functools import cache

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.core.tracing import Traced
from mtd_tf.defense.classifiers import CALL_OPS, ancestors, logits_of, members_of, scores_of, spec_of
from mtd_tf.modalities.base import Range

SAY_RANGE = (
    "Say which values it takes for black and white: threat={'range': [0, 1]} for mtd_tf.audit, --range 0 1 for "
    "evaluate, or --set 'threat.range=[0, 1]' for training. For a mean and a standard deviation, see --preprocess."
)
_USUAL_RANGES: tuple[Range, ...] = ((0, 1), (-1, 1), (0, 255))
_TOO_DARK_FOR_BYTES = 32
_ROUND_OFF = 1e-3
"""Of a range. It covers float16, and is a quarter of a level."""
_MOST_VALUES = 12_000_000
_BY_CHANCE = 0.01
_SATURATED_MARGIN = 100
_WEIGHS = {"Conv2D", "Conv3D", "DepthwiseConv2dNative", "MatMul", "BatchMatMulV2", "Einsum", *CALL_OPS}
_WIDEST_SCALED, _LOWEST_CENTRED = 16, -64


def fits(x: np.ndarray, value_range: Range) -> bool:
    """Whether `x` lies in a range, but for round-off."""
    slack = _ROUND_OFF * (value_range[1] - value_range[0])
    return value_range[0] - slack <= float(x.min()) and float(x.max()) <= value_range[1] + slack


def usual_range(x: np.ndarray) -> Range | None:
    """The usual range that floats fit, and fill enough of to leave no doubt."""
    if fits(x, (0, 1)):
        return (0, 1)
    if fits(x, (-1, 1)) and min(-x.min(), x.max()) > 0.5 + _ROUND_OFF:
        return (-1, 1)
    return (0, 255) if fits(x, (0, 255)) and x.max() > _TOO_DARK_FOR_BYTES else None


def range_of(x: np.ndarray, stated: Range | None = None) -> Range:
    """The stated range, checked; or the usual range that fits the data; or else the data's extremes."""
    low, high = float(x.min()), float(x.max())
    if stated is not None:
        if not fits(x, stated):
            raise InputError(
                f"The pixels run from {low:g} to {high:g}, outside the range {stated[0]:g} to {stated[1]:g}."
            )
        return stated
    if x.dtype.kind in "iu" and low >= 0 and high <= 255:
        return (0, 255)
    if not fits(x, (0, 1)) and high <= _TOO_DARK_FOR_BYTES and high > 1 and fits(x, (0, high)):
        return (0, high)
    return next((usual for usual in _USUAL_RANGES if fits(x, usual)), (low, high))


def to_bytes(x: np.ndarray, value_range: Range) -> np.ndarray:
    low, high = value_range
    return np.rint(np.clip((x.astype(np.float32) - low) * (255 / (high - low)), 0, 255)).astype(np.uint8)


def to_floats(pixels: np.ndarray, value_range: Range) -> np.ndarray:
    low, high = value_range
    return (low + pixels * ((high - low) / 255)).clip(low, high).astype(np.float32)


def takes_floats(model: keras.Model, pixels: np.ndarray) -> bool:
    """For a model that declares no input: only one that insists on bytes does not."""

    def runs_on(x: np.ndarray) -> bool:
        try:
            model(x)
        except (TypeError, ValueError, tf.errors.InvalidArgumentError):
            return False
        return True

    return not runs_on(pixels[:1]) or runs_on(pixels[:1].astype(np.float32))


def float_logits(model: keras.Model) -> Callable[[np.ndarray], np.ndarray]:
    """The logits of a classifier of floats, or of a pool's first member."""
    traced = cache(lambda spec: Traced(lambda x: logits_of(scores_of(members_of(model)[0], x)), spec))
    return lambda x: traced(spec_of(x))(x).numpy()


def scales_bytes(model: keras.Model, row: tuple[int, ...]) -> bool:
    """Whether a network of floats is built for pixels from 0 to 255, as MobileNetV3, EfficientNet and ConvNeXt are.

    It is read from what reaches the first weights, so nesting, augmentation and the kind of layer do not matter.
    """

    def before_weights(x: tf.Tensor) -> tf.Tensor:
        reached = {x.ref()}
        for op in ancestors(tf.nest.flatten(model(x, training=False))[0], x):
            if from_pixels := [tensor for tensor in op.inputs if tensor.ref() in reached]:
                if op.type in _WEIGHS:
                    return tf.cast(from_pixels[0], tf.float32)
                reached |= {tensor.ref() for tensor in op.outputs}
        return x

    traced = Traced(before_weights, tf.TensorSpec((1, *row)))
    noise = np.random.default_rng(0).random((1, *row), np.float32)
    black, dark, bright = (traced(white * noise).numpy() for white in (0, 1, 255))
    small, large = np.abs(dark - black).max(), np.abs(bright - black).max()
    # One that normalises each image, or clips it to 1, does not respond in proportion.
    is_proportional = large > 200 * small > 0
    is_scaled = large < _WIDEST_SCALED or (large < 300 and black.min() < _LOWEST_CENTRED)
    return bool(is_proportional and is_scaled)


def working_ranges(
    logits: Callable[[np.ndarray], np.ndarray], pixels: np.ndarray, y: np.ndarray, *also: Range
) -> list[Range]:
    """The usual ranges on which a float model beats the commonest class, and is not clearly worse than on another.

    The loss is no guide: it rewards whichever range happens to give logits of a good size.
    """
    from scipy.stats import binom

    # Where one class dominates, no range could beat it by much, so it is cut to the size of the next.
    counts = np.bincount(y, minlength=2)
    surplus = np.flatnonzero(y == counts.argmax())[max(20, np.sort(counts)[-2]) :]
    rows = np.random.default_rng(0).permutation(np.delete(np.arange(len(y)), surplus))
    rows = rows[: int(np.clip(_MOST_VALUES // pixels[0].size, 100, 1000))]
    pixels, y = np.asarray(pixels[rows]), y[rows]
    ranges = list(dict.fromkeys([*also, *_USUAL_RANGES]))
    # A model that does better still on standardised pixels takes none of the usual ranges.
    mean, spread = float(pixels.mean()), float(pixels.std()) or 1.0
    right, margin = {}, {}
    for tried in (*ranges, (-mean / spread, (255 - mean) / spread)):
        batches = inputs.batches(len(y), inputs.batch_size(pixels))
        scores = np.concatenate([logits(to_floats(pixels[batch], tried)) for batch in batches])
        right[tried] = scores.argmax(axis=1) == y
        margin[tried] = np.median(np.diff(np.sort(scores, axis=1)[:, -2:]))

    def is_clearly_better(one: np.ndarray, other: np.ndarray) -> bool:
        """McNemar's exact test, and a gain too large to come from a mere shift of the class boundaries."""
        wins, losses = (one & ~other).sum(), (other & ~one).sum()
        return wins - losses > 0.02 * len(y) and binom.cdf(losses, wins + losses, 0.5) < _BY_CHANCE

    commonest = y == np.bincount(y).argmax()
    working = [
        tried
        for tried in ranges
        if (is_clearly_better(right[tried], commonest) or right[tried].all())
        and not any(is_clearly_better(other, right[tried]) for other in right.values())
    ]
    # A ReLU network gives much the same classes on 255 times its range, with logits that no training leaves.
    if any(1 < margin[tried] < _SATURATED_MARGIN / 4 for tried in working):
        return [tried for tried in working if margin[tried] < _SATURATED_MARGIN]
    return working
