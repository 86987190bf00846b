"""A set that holds every allowed input, in a form that bounds can be carried from."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import tensorflow as tf

ENCODING_ERROR = 1e-6
"""How far rounding may take an encoded number, from 0 to 1, off its curve."""
_PRICES = np.geomspace(1 / 64, 1, 7)


class NoProof(Exception):
    """The model cannot be bounded. The message completes "There is no proof, because ..." or, if the `op` is
    given, "Its layer ..."."""

    def __init__(self, reason: str, op: tf.Operation | None = None) -> None:
        super().__init__(reason)
        self.op = op


@dataclass(frozen=True)
class Cover:
    """A box around each row, which a shared budget may cut. It may hold more than the threat allows, never less."""

    network: Callable[[tf.Tensor], tf.Tensor]
    """In a graph: from a point of the box, in `dtype`, to the member's scores."""
    dtype: tf.DType
    centre: np.ndarray
    """The clean inputs. Like the edges, they are float32."""
    low: np.ndarray
    high: np.ndarray
    most: int | None = None
    """How many features of a row may change."""
    owners: np.ndarray | None = None
    """With `most`: the feature of each value of a flattened row, or -1 for a value that does not count."""
    length: np.ndarray | float | None = None
    """The L2 budget, in the unit of each value of a flattened row. It is infinite for one that does not count."""

    def take(self, rows: np.ndarray | slice) -> Self:
        return replace(self, centre=self.centre[rows], low=self.low[rows], high=self.high[rows])

    def least(self, slope: np.ndarray, origin: np.ndarray) -> np.ndarray:
        """For each row, a lower bound on `sum(slope * (z - origin))` over its points `z`."""
        slope, origin, centre, low, high = (
            array.reshape(len(array), -1).astype(float)
            for array in (slope, origin, self.centre, self.low, self.high)
        )
        down, up = np.minimum(low - centre, 0), np.maximum(high - centre, 0)
        harm = np.minimum(slope * down, slope * up)
        bounds = [harm.sum(axis=1)]
        if self.most is not None and self.owners is not None:
            by_feature = np.zeros((self.owners.max() + 2, len(harm)))
            np.add.at(by_feature, self.owners, harm.T)
            bounds.append(by_feature[-1] + np.sort(by_feature[:-1], axis=0)[: self.most].sum(axis=0))
        if self.length is not None:
            # Weak duality: whatever the price on a squared change, paying it in place of the budget is a bound.
            reach = np.linalg.norm(slope * (harm < 0) * np.nan_to_num(self.length, posinf=0), axis=1)
            for price in _PRICES[:, None] * np.maximum(reach, 1e-30) / 2:
                each = price[:, None] / np.square(self.length)
                change = np.clip(-slope / np.maximum(2 * each, 1e-200), down, up)
                paid = slope * change + each * change**2 - ENCODING_ERROR * np.abs(slope) * (harm < 0)
                bounds.append(paid.sum(axis=1) - price * (1 + 1e-5))
        return (slope * (centre - origin)).sum(axis=1) + np.max(bounds, axis=0)
