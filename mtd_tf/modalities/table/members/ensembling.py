"""Several networks in the weights of one."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import keras
import tensorflow as tf


@keras.saving.register_keras_serializable(package="mtd_tf")
class SharedEnsemble(keras.layers.Layer):
    """Networks that share their matrices, and differ in the factors and biases around them. After Gorishniy et al.,
    "TabM: Advancing Tabular Deep Learning with Parameter-Efficient Ensembling".

    It gives the mean of their last features. In training each row goes through one of them, drawn at random. That
    is the paper's loss on average, at the cost of one network.

    Args:
        widths: Of the hidden layers.
        count: How many networks there are.
        dropout: The rate after each hidden layer.
    """

    def __init__(self, widths: Sequence[int], count: int, dropout: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.widths, self.count, self.dropout = tuple(widths), count, keras.layers.Dropout(dropout)
        self.seeds = keras.random.SeedGenerator()

    def build(self, shape: tuple[int, ...]) -> None:
        self.kernels, self.biases = [], []
        self.factors: list[keras.Variable] = []
        for before, after in pairwise((shape[-1], *self.widths)):
            first = "ones" if self.factors else keras.initializers.RandomNormal(stddev=1.0)
            self.factors.append(self.add_weight((self.count, before), first))
            self.kernels.append(self.add_weight((before, after), "glorot_uniform"))
            self.biases.append(self.add_weight((self.count, after), "zeros"))

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        def through(x: tf.Tensor, own: Any) -> tf.Tensor:
            for factor, kernel, bias in zip(self.factors, self.kernels, self.biases, strict=True):
                x = self.dropout(tf.nn.relu((x * own(factor)) @ kernel + own(bias)), training=training)
            return x

        if training:
            drawn = tf.one_hot(
                keras.random.randint(tf.shape(x)[:1], 0, self.count, seed=self.seeds), self.count
            )
            return through(x, lambda weight: drawn @ weight)
        return tf.reduce_mean(through(x[None], lambda weight: weight[:, None]), axis=0)

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], self.widths[-1])

    def get_config(self) -> dict[str, Any]:
        own = {"widths": list(self.widths), "count": self.count, "dropout": self.dropout.rate}
        return {**super().get_config(), **own}
