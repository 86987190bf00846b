"""The L0 geometry: a few features of an array take any value."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import tensorflow as tf

from mtd_tf.threats.geometry import Region


def by_feature(array: Any) -> Any:
    """An array or tensor as (rows, features, values). An image's feature is a pixel, with all its channels."""
    values = array.shape[-1] if len(array.shape) == 4 else 1
    shape = (-1, int(np.prod(array.shape[1:])) // values, values)
    return tf.reshape(array, shape) if tf.is_tensor(array) else array.reshape(shape)


def _strongest(merit: tf.Tensor, moved: tf.Tensor, centre: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """`moved` in the `count` features of each row that have the most merit, and `centre` in the others."""
    merit = tf.reduce_sum(by_feature(merit), axis=2)
    top = tf.math.top_k(merit, tf.minimum(tf.cast(count, tf.int32), merit.shape[1])).indices
    is_kept = tf.math.bincount(top, minlength=merit.shape[1], maxlength=merit.shape[1], axis=-1) > 0
    return tf.reshape(tf.where(is_kept[..., None], by_feature(moved), by_feature(centre)), tf.shape(centre))


@dataclass(frozen=True)
class L0Region(Region):
    """As many features as `radius` repeats may go anywhere from `low` to `high`. The projection is that of Croce
    and Hein, "Sparse and Imperceivable Adversarial Attacks"."""

    order, per_value = 0, False

    @staticmethod
    def in_words(amount: str, part: str, whole: str) -> str:
        return f"any {amount} {part}{'s' * (amount != '1')} of the {whole} to any value"

    def _kept(self, merit: Any, moved: Any) -> Any:
        merit, moved, centre = (tf.cast(array, tf.float32) for array in (merit, moved, self.centre))
        kept = _strongest(merit, moved, centre, tf.maximum(tf.reduce_max(self.radius[:1]), 0))
        return kept.numpy() if tf.executing_eagerly() else kept

    def project(self, z: Any) -> Any:
        inside = tf.clip_by_value(tf.cast(z, tf.float32), self.low, self.high)
        return self._kept(tf.square(inside - self.centre), inside)

    def random_point(self, rng: np.random.Generator) -> np.ndarray:
        merit, share = rng.random((2, *self.centre.shape), np.float32)
        return self._kept(merit, self.low + share * (self.high - self.low))

    def stride(self, direction: np.ndarray) -> np.ndarray:
        largest = np.abs(direction).max(axis=tuple(range(1, direction.ndim)), keepdims=True)
        return (self.high - self.low) * direction / np.maximum(largest, 1e-30)

    def corner(self, direction: Any) -> Any:
        edge = tf.where(direction > 0, self.high, tf.where(direction < 0, self.low, self.centre))
        return self._kept(direction * (edge - self.centre), edge)

    def shrunk(self, share: float) -> Self:
        return replace(self, radius=np.ceil(np.float32(share) * self.radius))

    def patched(self, z: np.ndarray, signs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A few features of the patch take the place of changed ones, as in Croce et al.'s Sparse-RS."""
        moved = np.where(signs > 0, self.high, np.where(signs < 0, self.low, z))
        luck = rng.random(by_feature(z).shape[:2])[..., None]
        is_new, is_old = by_feature(signs != 0), by_feature(z != self.centre).any(axis=2, keepdims=True)
        luckiest = np.where(is_new, luck, 0).max(axis=(1, 2), keepdims=True)
        merit = np.where(is_new & (luck == luckiest), 3, np.where(is_old, 1 + luck, luck * is_new))
        return self._kept(merit.reshape(z.shape), moved)

    def gradient_step(self, z: tf.Tensor, gradient: tf.Tensor, size: float) -> tf.Tensor:
        """Frank and Wolfe's step, toward the best corner."""
        return tf.convert_to_tensor(self.project(z + min(1, size) * (self.corner(gradient) - z)))
