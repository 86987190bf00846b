"""Several features for each number, so that a network can bend sharply at one value, as a tree does."""

from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf


@keras.saving.register_keras_serializable(package="mtd_tf")
class EmbedNumbers(keras.layers.Layer):
    """After Gorishniy et al., "On Embeddings for Numerical Features in Tabular Deep Learning".

    Args:
        kind: `piecewise` gives how far a number is through each of `size` equal bins. `periodic` gives cosines of
            1 to `size` half turns, the faster the fainter, so that smooth functions are learnt first.
        size: Features for each number.
        numbers: How many of the inputs, from the first on, are numbers from 0 to 1. The rest are left out.
    """

    def __init__(
        self, kind: Literal["piecewise", "periodic"], size: int, numbers: int, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.kind, self.size, self.numbers = kind, size, numbers

    def call(self, x: tf.Tensor) -> tf.Tensor:
        x, steps = x[:, None, : self.numbers], np.arange(self.size, dtype=np.float32)[:, None]
        if self.kind == "piecewise":
            # Unlike a ReLU, this has a slope at 0, where most rows of a sparse column lie.
            features = tf.clip_by_value(self.size * x - steps, 0.0, 1.0) - 0.5
        else:
            features = tf.cos(x * (np.pi * (steps + 1))) / np.sqrt(steps + 1)
        return tf.reshape(features, (-1, self.size * self.numbers))

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[0], self.size * self.numbers

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "kind": self.kind, "size": self.size, "numbers": self.numbers}
