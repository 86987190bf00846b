"""The geometry of a budget that a row's columns share: a few of them, an L2 length, or both."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import tensorflow as tf

from mtd_tf.core import inputs
from mtd_tf.modalities.table.reading.reader import Columns
from mtd_tf.threats.geometry import Region

_HALVINGS = 14


@dataclass(frozen=True)
class SharedRegion(Region):
    """A box, cut by the shared budget. Its steps also work in a graph, on a region of tensors."""

    order, per_value = 2, False

    owners: tuple[int, ...]
    """The column of each value, or -1 for a derived one, which does not count toward `most`."""
    most: int | None
    is_l2: bool
    """If so, `radius` repeats the length."""
    rows: Columns | None = None
    """The rows at the centre, where points must be made real before they are scored."""

    @staticmethod
    def in_words(amount: str, part: str, whole: str) -> str:
        return f"the {whole} by up to {amount}"

    def take(self, rows: np.ndarray | slice) -> Self:
        return replace(super().take(rows), rows=self.rows and inputs.take(self.rows, rows))

    def _run(self, function: Any, values: Any) -> Any:
        arrays = (tf.cast(array, tf.float32) for array in (values, *self.arrays))
        result = function(*arrays, self.owners, self.most, self.is_l2)
        return result.numpy() if tf.executing_eagerly() else result

    def project(self, z: Any) -> Any:
        return self._run(_projected, z)

    def corner(self, direction: Any) -> Any:
        return self._run(_furthest, direction)

    def stride(self, direction: np.ndarray) -> np.ndarray:
        change = self.corner(direction) - self.centre
        return change if self.is_l2 else self.radius * np.sign(change)

    def shrunk(self, share: float) -> Self:
        low, high = (self.centre + share * (edge - self.centre) for edge in (self.low, self.high))
        return replace(self, low=low, high=high, radius=share * self.radius)

    def patched(self, z: np.ndarray, signs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        sizes = rng.uniform(0.1, 0.6, z.shape) if self.is_l2 else rng.uniform(1, 3, z.shape)
        return self.project(z + sizes * self.radius * signs)

    def gradient_step(self, z: tf.Tensor, gradient: tf.Tensor, size: float) -> tf.Tensor:
        """Frank and Wolfe's step toward the best corner. A step along the gradient would be spent on columns
        that are already at their bounds."""
        corner = self.corner(gradient)
        if self.is_l2:
            return tf.convert_to_tensor(self.project(z + min(1, size) * (corner - z)))
        return tf.convert_to_tensor(self.project(z + size * self.radius * tf.sign(corner - self.centre)))


def _in_top_columns(merit: tf.Tensor, owners: tuple[int, ...], most: int) -> tf.Tensor:
    """1 for the values of the `most` columns that hold the highest merit, and for derived ones."""
    count = max(owners) + 1
    by_column = tf.transpose(tf.math.unsorted_segment_max(tf.transpose(merit), owners, count))
    chosen = tf.reduce_sum(tf.one_hot(tf.math.top_k(by_column, min(most, count)).indices, count), axis=1)
    return tf.gather(tf.pad(chosen, [(0, 0), (1, 0)], constant_values=1), np.add(owners, 1), axis=1)


def _stretched(change: tf.Tensor, down: tf.Tensor, up: tf.Tensor, length: tf.Tensor, top: float) -> tf.Tensor:
    """The largest multiple of `change`, up to e ** `top`, that is within `length` once clipped to the box."""

    def at(power: tf.Tensor) -> tf.Tensor:
        return tf.minimum(tf.maximum(tf.exp(power) * change, down), up)

    power, span = tf.fill(tf.shape(length), top - 24.0), 24.0
    for step in (span, *(span / 2**halving for halving in range(1, _HALVINGS))):
        tried = tf.minimum(power + step, top)
        power = tf.where(tf.reduce_sum(at(tried) ** 2, axis=1, keepdims=True) <= length**2, tried, power)
    return at(power)


@tf.function(reduce_retracing=True, autograph=False)
def _projected(
    z: Any, centre: Any, low: Any, high: Any, radius: Any, owners: Any, most: Any, is_l2: Any
) -> Any:
    change, down, up = z - centre, low - centre, high - centre
    if most is not None:
        has_room = tf.cast(tf.where(change > 0, up, -down) > 0, tf.float32)
        change *= _in_top_columns(tf.math.divide_no_nan(tf.abs(change), radius) * has_room, owners, most)
    change = _stretched(change, down, up, radius[:, :1], 0.0) if is_l2 else change
    return tf.minimum(tf.maximum(centre + change, low), high)


@tf.function(reduce_retracing=True, autograph=False)
def _furthest(
    direction: Any, centre: Any, low: Any, high: Any, radius: Any, owners: Any, most: Any, is_l2: Any
) -> Any:
    edge = tf.where(direction > 0, high, low)
    direction *= tf.cast(edge != centre, tf.float32)
    direction = tf.math.divide_no_nan(direction, tf.reduce_max(tf.abs(direction), axis=1, keepdims=True))
    if most is not None:
        direction *= _in_top_columns(direction * (edge - centre), owners, most)
    if not is_l2:
        return tf.where(direction != 0, edge, centre)
    change = _stretched(direction, low - centre, high - centre, radius[:, :1], 12.0)
    return tf.minimum(tf.maximum(centre + change, low), high)
