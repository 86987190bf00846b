"""The shape of a budget. Each geometry is a region around a batch, which draws, steps, projects and measures."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import tensorflow as tf
from cleverhans.tf2.utils import clip_eta, optimize_linear

from mtd_tf.core.inputs import per_row, row_norms


@dataclass(frozen=True)
class Region(ABC):
    """The allowed points around each row, as float32 arrays in a threat's search space."""

    order: ClassVar[float]
    """Of the norm that measures a change."""
    per_value: ClassVar[bool]
    """Whether each value has a separate budget, so that moving one takes nothing from the others."""

    centre: np.ndarray
    low: np.ndarray
    high: np.ndarray
    radius: np.ndarray
    """In `centre`'s shape."""

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        return self.centre, self.low, self.high, self.radius

    def take(self, rows: np.ndarray | slice) -> Self:
        return self.with_arrays(*(array[rows] for array in self.arrays))

    def with_arrays(self, *arrays: Any) -> Self:
        """The same geometry around other rows, given as arrays or as tensors."""
        return replace(self, **dict(zip(("centre", "low", "high", "radius"), arrays, strict=True)))

    def only(self, may_change: np.ndarray) -> Self:
        """The same region, in which the other rows stay at their centre."""
        is_free = per_row(may_change, self.centre)
        low, high = (np.where(is_free, edge, self.centre) for edge in (self.low, self.high))
        return self if may_change.all() else replace(self, low=low, high=high)

    def random_point(self, rng: np.random.Generator) -> np.ndarray:
        noise = rng.random(self.centre.shape, np.float32)
        return self.project(self.centre + self.radius * (2 * noise - 1))

    @staticmethod
    @abstractmethod
    def in_words(amount: str, part: str, whole: str) -> str:
        """Completes "The attacker may change ...", for an input called `whole` that is made of `part`s."""

    @abstractmethod
    def project(self, z: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def stride(self, direction: np.ndarray) -> np.ndarray:
        """The step of one radius that goes furthest along `direction`."""

    @abstractmethod
    def corner(self, direction: np.ndarray) -> np.ndarray:
        """The allowed point that goes furthest along `direction`."""

    def shrunk(self, share: float) -> Self:
        """The same region, `share` of the way out from its centre."""
        low, high = (self.centre + share * (edge - self.centre) for edge in (self.low, self.high))
        return replace(self, low=low, high=high, radius=share * self.radius)

    @property
    def limits_count(self) -> bool:
        """Whether only so many features or columns may change at once."""
        return self.order == 0

    def released(self, z: Any, direction: Any, share: float) -> Any:
        """`z`, less `share` of each change that the corner along `direction` lacks.

        Where few features may change, a projection keeps the largest changes. Unless a short step starts from
        here, those of a random start keep their places for good.
        """
        if not self.limits_count:
            return z
        z, centre = tf.cast(z, tf.float32), tf.cast(self.centre, tf.float32)
        return tf.where(tf.equal(self.corner(direction), centre), z + min(1, share) * (centre - z), z)

    @abstractmethod
    def patched(self, z: np.ndarray, signs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A random search's next try: `z`, changed along `signs`, which are 0 outside a patch."""

    @abstractmethod
    def gradient_step(self, z: tf.Tensor, gradient: tf.Tensor, size: float) -> tf.Tensor:
        """CleverHans's projected step of `size` radii. It also works in a graph, on a region of tensors."""


class LinfRegion(Region):
    """Each value moves between its bounds. `radius` is the natural step for each."""

    order, per_value = np.inf, True

    @staticmethod
    def in_words(amount: str, part: str, whole: str) -> str:
        return f"each {part} by up to {amount}"

    def project(self, z: Any) -> Any:
        if tf.is_symbolic_tensor(z):
            return tf.clip_by_value(z, self.low, self.high)
        return np.minimum(np.maximum(z, self.low), self.high)

    def stride(self, direction: np.ndarray) -> np.ndarray:
        return self.radius * np.sign(direction)

    def corner(self, direction: np.ndarray) -> np.ndarray:
        return np.where(direction > 0, self.high, self.low)

    def patched(self, z: np.ndarray, signs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        moved = np.where(signs != 0, self.corner(signs), z)
        is_same = per_row((moved == z).reshape(len(z), -1).all(axis=1), z)
        return np.where(is_same & (signs != 0), self.corner(-signs), moved)

    def gradient_step(self, z: tf.Tensor, gradient: tf.Tensor, size: float) -> tf.Tensor:
        moved = z + optimize_linear(gradient, size * self.radius, np.inf)
        return tf.clip_by_value(moved, self.low, self.high)


class L2Region(Region):
    """The whole change has a bounded length, which `radius` repeats. `low` and `high` cut the ball."""

    order, per_value = 2, False

    @staticmethod
    def in_words(amount: str, part: str, whole: str) -> str:
        return f"the {whole} by an L2 length of up to {amount}"

    def project(self, z: Any) -> Any:
        if tf.is_symbolic_tensor(z):
            return self._projected_tensor(z)
        change = z - self.centre
        length = per_row(np.maximum(row_norms(change), 1e-12), z)
        return np.clip(self.centre + change * np.minimum(1, self.radius / length), self.low, self.high)

    def stride(self, direction: np.ndarray) -> np.ndarray:
        return self.radius * direction / per_row(np.maximum(row_norms(direction), 1e-30), direction)

    def corner(self, direction: np.ndarray) -> np.ndarray:
        return self.project(self.centre + self.stride(direction))

    def shrunk(self, share: float) -> Self:
        return replace(self, radius=share * self.radius)

    def patched(self, z: np.ndarray, signs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        size = per_row(rng.uniform(0.1, 0.6, len(z)).astype(np.float32), z)
        return self.project(z + size * self.stride(signs))

    def gradient_step(self, z: tf.Tensor, gradient: tf.Tensor, size: float) -> tf.Tensor:
        # CleverHans guards its division with 1e-12, which would swallow a small gradient.
        largest = tf.reduce_max(tf.abs(gradient), list(range(1, len(gradient.shape))), keepdims=True)
        moved = z + optimize_linear(tf.math.divide_no_nan(gradient, largest), size * self.radius, 2)
        return self._projected_tensor(moved)

    def _projected_tensor(self, z: tf.Tensor) -> tf.Tensor:
        change = clip_eta(z - self.centre, 2, self.radius)
        return tf.clip_by_value(self.centre + change, self.low, self.high)


GEOMETRIES: dict[str, type[Region]] = {"linf": LinfRegion, "l2": L2Region}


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
        merit, share = (rng.random(self.centre.shape, np.float32) for _ in range(2))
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
