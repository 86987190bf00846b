"""The threat for a model of several arrays: each may change as it could alone, all at once."""

from dataclasses import dataclass, replace
from typing import Any, Self

import keras
import numpy as np

from mtd_tf.threats.array_view import ArrayView
from mtd_tf.threats.base import ContinuousThreat, EncoderView
from mtd_tf.threats.box import BoxThreat
from mtd_tf.threats.geometry import LinfRegion, Region
from mtd_tf.threats.layout import JoinedModel, Layout


@dataclass(frozen=True)
class JointThreat(ContinuousThreat):
    """An L-infinity threat for each input of a `Layout`.

    Args:
        parts: Each input's threat, or `None` for one that stays as it is.
    """

    epsilon: float
    layout: Layout
    parts: tuple[BoxThreat | None, ...]
    norm: str = "linf"

    def _each(self, *matrices: np.ndarray) -> Any:
        return zip(self.parts, *map(self.layout.arrays, matrices), strict=True)

    def describe(self) -> str:
        named = list(zip(self.layout.names, self.parts, strict=True))
        changes = "; and ".join(f"{part.describe()}, in {name!r}" for name, part in named if part)
        return changes + "".join(f"; {name!r} stays as it is" for name, part in named if part is None)

    def allows(self, x: np.ndarray, x_adv: np.ndarray) -> np.ndarray:
        allowed = (self.layout.join(self.layout.arrays(x_adv)) == x_adv).all(axis=1)
        for part, old, new in self._each(x, x_adv):
            allowed &= part.allows(old, new) if part else (old == new).reshape(len(x), -1).all(axis=1)
        return allowed

    def distortion(self, x: np.ndarray, x_adv: np.ndarray) -> np.ndarray:
        return np.max([part.distortion(old, new) for part, old, new in self._each(x, x_adv) if part], axis=0)

    def scaled(self, factor: float) -> Self | None:
        parts = tuple(part and part.scaled(factor) for part in self.parts)
        return replace(self, epsilon=self.epsilon * factor, parts=parts) if any(parts) else None

    def unbounded(self, x: np.ndarray) -> Self:
        parts = tuple(part and part.unbounded(values) for part, values in self._each(x))
        return replace(self, epsilon=max(part.epsilon for part in parts if part), parts=parts)

    def embed(self, x: np.ndarray) -> np.ndarray:
        return x

    def region(self, x: np.ndarray) -> Region:
        regions = [
            part.region(values) if part else LinfRegion(values, values, values, np.zeros_like(values))
            for part, values in self._each(x)
        ]
        edges = ([getattr(region, edge) for region in regions] for edge in ("low", "high", "radius"))
        low, high, radius = map(self.layout.join, edges)
        return LinfRegion(x, low, high, radius)

    def realise(self, x: np.ndarray, z: np.ndarray) -> np.ndarray:
        pairs = zip(self._each(x), self.layout.split(z), strict=True)
        return self.layout.join([part.realise(old, new) if part else old for (part, old), new in pairs])

    def view(self, member: keras.Model, spec: Any) -> EncoderView:
        assert isinstance(member, JoinedModel)
        return ArrayView(member.on_floats(), spec, None)
