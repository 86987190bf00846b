"""Several inputs as one matrix, with a model behind that matrix and a threat around it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.core.errors import InputError
from mtd_tf.defense.classifiers import input_spec
from mtd_tf.threats.array_view import ArrayView
from mtd_tf.threats.base import ContinuousThreat, EncoderView
from mtd_tf.threats.box import BoxThreat
from mtd_tf.threats.geometry import LinfRegion, Region


@dataclass(frozen=True)
class Layout:
    """The inputs' values side by side in float32, in the order of `tf.nest.flatten`."""

    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]

    @classmethod
    def of(cls, names: Sequence[str], parts: Sequence[np.ndarray]) -> Self:
        return cls(tuple(names), tuple(part.shape[1:] for part in parts), tuple(part.dtype for part in parts))

    @property
    def columns(self) -> list[slice]:
        """Where each input lies in the matrix."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes]).tolist()
        return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]

    def join(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        for name, part in zip(self.names, parts, strict=True):
            if part.dtype.kind in "iu" and (part.astype(np.float32) != part).any():
                raise InputError(
                    f"The input {name!r} holds whole numbers past {2**24:,}, which is the limit."
                )
        flat = [part.reshape(len(part), math.prod(part.shape[1:])) for part in parts]
        return np.concatenate(flat, axis=1, dtype=np.float32, casting="unsafe")

    def split(self, x: Any) -> list[Any]:
        """Each input's part of an array or tensor, still in float32."""
        reshape = tf.reshape if tf.is_tensor(x) else np.reshape
        return [reshape(x[:, at], (-1, *shape)) for at, shape in zip(self.columns, self.shapes, strict=True)]

    def arrays(self, x: np.ndarray) -> list[np.ndarray]:
        """What `join` was given."""
        return [part.astype(dtype) for part, dtype in zip(self.split(x), self.dtypes, strict=True)]


class JoinedModel(keras.Model):
    """`network` as a model of one matrix."""

    def __init__(self, network: keras.Model, layout: Layout) -> None:
        super().__init__(name=network.name, autocast=False)
        self.network, self.layout = network, layout
        self.built = True

    def answer(self, parts: list[tf.Tensor]) -> Any:
        spec = input_spec(self.network)
        typed = map(tf.cast, parts, [declared.dtype for declared in tf.nest.flatten(spec)])
        return self.network(tf.nest.pack_sequence_as(spec, [*typed]), training=False)

    def call(self, x: tf.Tensor) -> Any:
        return self.answer(self.layout.split(x))

    def on_floats(self) -> "JoinedModel":
        """The same layers with floats in place of bytes, so that those have gradients, if they accept floats."""

        def placeholder(raw: keras.KerasTensor) -> keras.KerasTensor:
            return keras.Input(raw.shape[1:], dtype="float32" if raw.dtype == "uint8" else raw.dtype)

        if all(raw.dtype != "uint8" for raw in self.network.inputs):
            return self
        try:
            floats = tf.nest.map_structure(placeholder, self.network.input)
            clone = keras.models.clone_model(self.network, floats, clone_function=lambda layer: layer)
            relaxed = JoinedModel(clone, self.layout)
            relaxed(tf.zeros((1, self.layout.columns[-1].stop)))
        except (ValueError, TypeError, tf.errors.InvalidArgumentError):
            return self
        return relaxed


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
