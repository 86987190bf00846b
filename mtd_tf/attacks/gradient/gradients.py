"""The model under attack, in the search space: its members' logits and gradients at a point."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import tensorflow as tf

from mtd_tf.attacks.target import Target
from mtd_tf.core.inputs import padded_rows, per_row

MARGIN_SHARPNESS = 20.0


@dataclass(frozen=True)
class Gradients:
    """Each member's gradient of a margin between two sets of classes. Each part is worked out when it is asked for."""

    target: Target
    rows: int
    point: tuple[tf.Tensor, ...]
    """The points and the two sides, padded."""
    sharpness: np.ndarray

    @classmethod
    def at(
        cls,
        target: Target,
        z: np.ndarray,
        sides: tuple[np.ndarray, np.ndarray],
        sharpness: float | np.ndarray = MARGIN_SHARPNESS,
    ) -> Self:
        """`sides` and `sharpness` are as for `margin_gradient`. Each member may have a sharpness of its own."""
        rows = padded_rows(len(z))
        point = (tf.constant(z[rows], tf.float32), *(tf.constant(side[rows]) for side in sides))
        return cls(target, len(z), point, np.broadcast_to(np.float32(sharpness), target.n))

    @cached_property
    def _by_member(self) -> list[tuple[tf.Tensor, tf.Tensor]]:
        pairs = zip(self.target.members, self.sharpness, strict=True)
        return [member.gradient(*self.point, tf.constant(own)) for member, own in pairs]

    @cached_property
    def logits(self) -> np.ndarray:
        """Scaled, of shape (members, rows, classes)."""
        stem = self.target.stem
        logits = [own for own, _ in self._by_member] if stem is None else stem.logits_at(self.point[0])
        return np.nan_to_num(np.asarray(logits)[:, : self.rows])

    @property
    def raw(self) -> list[np.ndarray]:
        """For each member, at each of its encoded tensors: (tensors, rows, ...). They may hold infinity or NaN."""
        return [np.asarray(own)[:, : self.rows] for _, own in self._by_member]

    @property
    def encoded(self) -> list[np.ndarray]:
        """`raw`, with zeros for what is not finite."""
        return [own if np.isfinite(own).all() else np.where(np.isfinite(own), own, 0) for own in self.raw]

    def combined(self, weights: np.ndarray) -> np.ndarray:
        """The gradients in the search space, summed with weights of shape (members, rows)."""
        if (stem := self.target.stem) is not None:
            padded = tf.constant(weights[:, padded_rows(self.rows)], tf.float32)
            return stem.gradient(*self.point, tf.constant(self.sharpness), padded).numpy()[: self.rows]
        total = np.zeros((self.rows, *self.point[0].shape[1:]), np.float32)
        for member, own, weight in zip(self.target.members, self.encoded, weights, strict=True):
            total += per_row(weight.astype(np.float32), total) * member.to_search_space(own)
        return total


def input_tables(target: Target) -> list[np.ndarray]:
    """The tables of the members that start with XOR, rounding or another one that is not a straight line."""
    views = [member.view for member in target.members] if target.has_gradients else []
    return [view.tables for view in views if view.tables is not None]


def is_keyed(target: Target) -> bool:
    """Whether such a table goes both up and down, as XOR's does."""
    rises = (np.diff(table, axis=1) for table in input_tables(target))
    return any(((rise > 0).any(axis=1) & (rise < 0).any(axis=1)).any() for rise in rises)
