"""Pixel ranges: reading one from data, and finding the one that a user's model expects."""

from __future__ import annotations

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.defense.classifiers import logits_of, members_of, scores_of
from mtd_tf.errors import InputError
from mtd_tf.modalities.base import Range
from mtd_tf.progress import log

_USUAL_RANGES: tuple[Range, ...] = ((0, 1), (-1, 1), (0, 255))
_TOO_DARK_FOR_BYTES = 32


def range_of(x: np.ndarray, stated: Range | None = None) -> Range:
    """The stated range, checked; or the usual range that fits the data; or else the data's own."""
    low, high = float(x.min()), float(x.max())
    if stated is not None:
        if np.float32(low) < np.float32(stated[0]) or np.float32(high) > np.float32(stated[1]):
            raise InputError(
                f"The pixels run from {low:g} to {high:g}, outside the range {stated[0]:g} to {stated[1]:g}."
            )
        return stated
    if x.dtype.kind in "iu" and low >= 0 and high <= 255:
        return (0, 255)
    if low >= 0 and 1 < high <= _TOO_DARK_FOR_BYTES:
        return (0, high)
    fits = (usual for usual in _USUAL_RANGES if usual[0] <= low and high <= usual[1])
    return next(fits, (low, high))


def to_bytes(x: np.ndarray, value_range: Range) -> np.ndarray:
    low, high = value_range
    return np.rint(np.clip((x.astype(np.float32) - low) * (255 / (high - low)), 0, 255)).astype(np.uint8)


def to_floats(pixels: np.ndarray, value_range: Range) -> np.ndarray:
    low, high = value_range
    return (low + pixels * ((high - low) / 255)).clip(low, high).astype(np.float32)


def takes_floats(model: keras.Model, pixels: np.ndarray) -> bool:
    """For a model that declares no input: only one that insists on bytes does not."""
    try:
        model(pixels[:1])
    except (TypeError, ValueError, tf.errors.InvalidArgumentError):
        return True
    try:
        model(pixels[:1].astype(np.float32))
    except (TypeError, ValueError, tf.errors.InvalidArgumentError):
        return False
    return True


def expected_range(model: keras.Model, pixels: np.ndarray, y: np.ndarray, *also: Range) -> Range:
    """The range that a float model wants its pixels in: the one on which its loss is lowest."""
    rows = np.linspace(0, len(y) - 1, min(len(y), 256)).astype(int)
    members = members_of(model)

    @tf.function(autograph=False)
    def loss(x: tf.Tensor) -> tf.Tensor:
        logits = logits_of(scores_of(members[0], x))
        truth = tf.one_hot(y[rows], logits.shape[-1])
        return tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(truth, logits))

    best = min((*also, *_USUAL_RANGES), key=lambda usual: float(loss(to_floats(pixels[rows], usual))))
    log.info(
        "The model takes floats, and does best on pixels from %g to %g. To overrule, set threat.range.", *best
    )
    return best
