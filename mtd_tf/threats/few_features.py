"""The threat in which a few pixels or values of an array take any value in its range."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import keras
import numpy as np

from mtd_tf.core.errors import InputError
from mtd_tf.defense.member import as_member, features_read
from mtd_tf.threats.base import TrainingSpace
from mtd_tf.threats.box import BoxThreat, byte_table, table_places
from mtd_tf.threats.cover import Cover
from mtd_tf.threats.geometry import L0Region, Region, by_feature


def whole_count(epsilon: float, features: str) -> int:
    if epsilon < 1 or epsilon % 1:
        raise InputError(
            f"With the norm l0, epsilon is a number of {features}, so a whole number from 1. Received: {epsilon:g}"
        )
    return int(epsilon)


@dataclass(frozen=True)
class FewFeaturesThreat(BoxThreat):
    """Lets an attacker set any `epsilon` features to any value in `value_range`. `unit` names a feature."""

    norm: str = "l0"
    unit: str = "value"

    def __post_init__(self) -> None:
        whole_count(self.epsilon, f"{self.unit}s")
        if self.value_range is None:
            raise InputError("With the norm l0, give the lowest and highest valid value as threat.range.")

    @property
    def geometry(self) -> type[Region]:
        return L0Region

    def describe(self) -> str:
        change = self.geometry.in_words(f"{self.epsilon:g}", self.unit, "input")
        return "set {} from {:g} to {:g}".format(change, *self.value_range or ())

    def _length(self, x: np.ndarray, x_adv: np.ndarray) -> np.ndarray:
        return by_feature(x != x_adv).any(axis=2).sum(axis=1).astype(float)

    def scaled(self, factor: float) -> Self | None:
        count = round(self.epsilon * factor)
        return replace(self, epsilon=count) if count else None

    def unbounded(self, x: np.ndarray) -> Self:
        return replace(self, epsilon=by_feature(x).shape[1])

    def region(self, x: np.ndarray) -> Region:
        edges = (*(self.value_range or ()), self.epsilon)
        return L0Region(self.embed(x), *(np.broadcast_to(np.float32(edge), x.shape) for edge in edges))

    def realise(self, x: np.ndarray, z: np.ndarray) -> np.ndarray:
        return (np.rint(z) if x.dtype.kind in "iu" else z).astype(x.dtype)

    def training_space(self, member: keras.Model) -> TrainingSpace:
        """Behind an encoder of bytes, the body is trained on all that a changed pixel can give."""
        if (parts := as_member(member)) is None or parts.encoder.input.dtype != "uint8":
            return super().training_space(member)
        table, shape = byte_table(parts.encoder), parts.body.input.shape[1:]
        edges = [
            np.resize(edge, shape)
            for edge in (table.min(axis=0), table.max(axis=0), np.float32(self.epsilon))
        ]

        def region(x: np.ndarray, share: float) -> Region:
            centre = table.T.ravel()[table_places(table, x)].reshape(len(x), *shape)
            return L0Region(centre, *(np.broadcast_to(edge, centre.shape) for edge in edges)).shrunk(share)

        return TrainingSpace(parts.body, region)

    def cover(self, member: keras.Model, x: np.ndarray) -> Cover:
        _, features, values = by_feature(x).shape
        owners = np.arange(features).repeat(values)
        return replace(super().cover(member, x), most=int(self.epsilon), owners=owners)

    def members_reached(self, members: Sequence[keras.Model], changed: int | None = None) -> int:
        shares = [*map(features_read, members)]
        readers = np.bincount(np.concatenate([[0], *(share + 1 for share in shares if share is not None)]))[
            1:
        ]
        busiest = np.sort(readers)[::-1][: int(changed or self.epsilon)]
        return min(len(members), int(busiest.sum()) + sum(share is None for share in shares))
