"""Several inputs as one matrix, and a model behind that matrix, so that attacks see one array."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.core.errors import InputError
from mtd_tf.defense.classifiers import input_spec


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
        typed = [tf.cast(part, own.dtype) for part, own in zip(parts, tf.nest.flatten(spec), strict=True)]
        return self.network(tf.nest.pack_sequence_as(spec, typed), training=False)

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
