"""Batches in the form that TensorFlow receives fastest: few tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mtd_tf.core.inputs import Inputs


class Packing:
    """Stacks the columns that have one dtype and shape. `spec` is that of an array, or a dict of them.

    TensorFlow takes longer to receive a table's columns one by one than to run a small network on them.
    """

    def __init__(self, spec: Any) -> None:
        self._names: dict[tf.TensorSpec, list[str]] = {}
        for name in sorted(spec) if isinstance(spec, dict) else ():
            self._names.setdefault(spec[name], []).append(name)
        stacked = [
            tf.TensorSpec((None, len(own), *like.shape[1:]), like.dtype) for like, own in self._names.items()
        ]
        self.specs: list[tf.TensorSpec] = stacked or [spec]

    def pack(self, x: Inputs) -> list[tf.Tensor]:
        arrays = [np.stack([x[name] for name in own], axis=1) for own in self._names.values()] or [x]
        return [
            tf.convert_to_tensor(array, spec.dtype) for array, spec in zip(arrays, self.specs, strict=True)
        ]

    def unpack(self, packed: Sequence[tf.Tensor]) -> Any:
        if not self._names:
            return packed[0]
        columns = (
            zip(own, tf.unstack(stack, axis=1), strict=True)
            for own, stack in zip(self._names.values(), packed, strict=True)
        )
        return {name: column for pairs in columns for name, column in pairs}
