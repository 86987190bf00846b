"""The layers that turn a table's columns into floats."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.modalities.table.schema import Schema


class Curves:
    """A piecewise linear function for each column of a matrix. Each is flat beyond its ends."""

    def __init__(self, knots: Sequence[np.ndarray], heights: Sequence[np.ndarray]) -> None:
        size = max([1, *map(len, knots)]) + 1

        def padded(rows: Sequence[np.ndarray]) -> np.ndarray:
            table = [np.pad(row, (0, size - len(row)), "edge") for row in rows]
            return np.array(table, np.float32).reshape(-1, size)

        self._knots, self._heights = padded(knots), padded(heights)

    def at(self, x: tf.Tensor) -> tf.Tensor:
        columns, size = self._knots.shape
        x = tf.minimum(tf.maximum(x, self._knots[:, 0]), self._knots[:, -1])
        after = tf.transpose(tf.searchsorted(self._knots, tf.transpose(x), side="right"))
        piece = tf.clip_by_value(after - 1, 0, size - 2) + np.arange(columns, dtype=np.int32) * size
        start, end, bottom, top = (
            tf.gather(table.ravel(), piece + step)
            for table in (self._knots, self._heights)
            for step in (0, 1)
        )
        return bottom + tf.math.divide_no_nan(x - start, end - start) * (top - bottom)


@keras.saving.register_keras_serializable(package="mtd_tf")
class EncodeColumns(keras.layers.Layer):
    """Turns a list of columns, in the order of `schema.names`, into floats from 0 to 1.

    A number becomes its position in the training distribution, so no outlier can swamp the others. A missing
    number counts as the median, and raises a flag if training had any. A category becomes one-hot, and an
    unseen one all zeros.

    Args:
        schema: A `Schema` as JSON. Keras would lose categories with line breaks from a vocabulary file.
    """

    def __init__(self, schema: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.schema = Schema.from_json(schema)
        scales = self.schema.numbers.values()
        self._curves = Curves([scale.values for scale in scales], [scale.positions() for scale in scales])
        self._medians = np.array([scale.median for scale in scales], np.float32)

    def positions(self, numbers: tf.Tensor) -> tf.Tensor:
        return self._curves.at(tf.where(tf.math.is_nan(numbers), self._medians, numbers))

    def call(self, columns: list[tf.Tensor]) -> tf.Tensor:
        schema = self.schema
        named = dict(zip(schema.names, columns, strict=True))
        marks = [tf.math.is_nan(named[name])[:, None] for name in schema.flagged]
        marks += [tf.equal(named[name][:, None], values) for name, values in schema.categories.items()]
        parts = [tf.cast(mark, tf.float32) for mark in marks]
        if schema.numbers:
            parts.insert(0, self.positions(tf.stack([named[name] for name in schema.numbers], axis=1)))
        return tf.concat(parts, axis=1)

    def compute_output_spec(self, columns: list[keras.KerasTensor]) -> keras.KerasTensor:
        return keras.KerasTensor((columns[0].shape[0], len(self.schema.slots())), "float32")

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "schema": self.schema.to_json()}


@keras.saving.register_keras_serializable(package="mtd_tf")
class FillNumbers(keras.layers.Layer):
    """Stacks columns of numbers into a matrix for a user's network, with nothing missing.

    Args:
        fill: For each column, what stands in for NaN.
    """

    def __init__(self, fill: Sequence[float], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.fill = np.array(fill, np.float32)

    def call(self, columns: list[tf.Tensor]) -> tf.Tensor:
        numbers = tf.stack(columns, axis=1)
        return tf.where(tf.math.is_nan(numbers), self.fill, numbers)

    def compute_output_spec(self, columns: list[keras.KerasTensor]) -> keras.KerasTensor:
        return keras.KerasTensor((columns[0].shape[0], len(columns)), "float32")

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "fill": self.fill.tolist()}
