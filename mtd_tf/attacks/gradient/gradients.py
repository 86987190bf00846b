"""The model under attack, in the search space: its members' logits and gradients at a point."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import tensorflow as tf

from mtd_tf.attacks.target import Target
from mtd_tf.core.inputs import padded_rows, per_row

MARGIN_SHARPNESS = 20.0


@dataclass(frozen=True)
class Gradients:
    """Each member's logits at a point, and its gradient of a margin between two sets of classes."""

    # Nothing here is a `cached_property`: in Python 3.11 that has one lock for all instances, so threads would queue.
    target: Target
    rows: int
    point: tuple[tf.Tensor, ...]
    """The points and the two sides, padded."""
    sharpness: np.ndarray
    logits: np.ndarray
    """Scaled, of shape (members, rows, classes)."""
    _by_member: list[tuple[tf.Tensor, tf.Tensor]]
    """Empty for members on a shared stem, which `combined` differentiates at once."""

    @classmethod
    def at(
        cls,
        target: Target,
        z: np.ndarray,
        sides: tuple[np.ndarray, np.ndarray],
        sharpness: float | np.ndarray = MARGIN_SHARPNESS,
    ) -> Self:
        """`sides` and `sharpness` are as for `margin_gradient`. `sharpness` may hold a value for each member."""
        rows = padded_rows(len(z))
        point = (tf.constant(z[rows], tf.float32), *(tf.constant(side[rows]) for side in sides))
        sharpness = np.broadcast_to(np.float32(sharpness), target.n)
        if (stem := target.stem) is None:
            by_member = _by_member(target, point, sharpness)
            logits = np.stack([logits.numpy() for logits, _ in by_member])
        else:
            by_member, logits = [], stem.logits_at(point[0]).numpy()
        return cls(target, len(z), point, sharpness, np.nan_to_num(logits[:, : len(z)]), by_member)

    @property
    def raw(self) -> list[np.ndarray]:
        """For each member, at each of its encoded tensors: (tensors, rows, ...). They may hold infinity or NaN."""
        by_member = self._by_member or _by_member(self.target, self.point, self.sharpness)
        return [np.asarray(gradient)[:, : self.rows] for _, gradient in by_member]

    @property
    def encoded(self) -> list[np.ndarray]:
        """`raw`, with zeros for what is not finite."""
        return [raw if np.isfinite(raw).all() else np.where(np.isfinite(raw), raw, 0) for raw in self.raw]

    def combined(self, weights: np.ndarray) -> np.ndarray:
        """The gradients in the search space, summed with weights of shape (members, rows)."""
        if (stem := self.target.stem) is not None:
            padded = tf.constant(weights[:, padded_rows(self.rows)], tf.float32)
            return stem.gradient(*self.point, tf.constant(self.sharpness), padded).numpy()[: self.rows]
        total = np.zeros((self.rows, *self.point[0].shape[1:]), np.float32)
        for member, gradient, weight in zip(self.target.members, self.encoded, weights, strict=True):
            total += per_row(weight.astype(np.float32), total) * member.to_search_space(gradient)
        return total


def _by_member(target: Target, point: tuple[tf.Tensor, ...], sharpness: np.ndarray) -> list[Any]:
    return [member.gradient(*point, value) for member, value in zip(target.members, sharpness, strict=True)]


def input_tables(target: Target) -> list[np.ndarray]:
    """The tables of the members that start with XOR, rounding or another one that is not a straight line."""
    views = [member.view for member in target.members] if target.has_gradients else []
    return [view.tables for view in views if view.tables is not None]


def is_keyed(target: Target) -> bool:
    """Whether such a table goes both up and down, as XOR's does."""
    rises = (np.diff(table, axis=1) for table in input_tables(target))
    return any(((rise > 0).any(axis=1) & (rise < 0).any(axis=1)).any() for rise in rises)
