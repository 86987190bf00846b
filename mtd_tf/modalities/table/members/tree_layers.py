"""Decision trees as Keras layers, in ops that stock TF Serving has."""

from collections.abc import Iterator
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.trees.forest import Forest

_FLOAT = np.finfo(np.float32)


@keras.saving.register_keras_serializable(package="mtd_tf")
class Leaves(keras.layers.Layer):
    """Walks all trees at once, a level at a time, and gives the values of their leaves: (rows, trees, outputs).

    Args:
        trees: How many there are.
        nodes: How many nodes they have together.
        outputs: The values of a leaf. A single one is the logit of the second of two classes.
        depth: The most splits on the way to a leaf.
        columns: The names of the features, where a user's trees know them.
    """

    def __init__(
        self,
        trees: int,
        nodes: int,
        outputs: int,
        depth: int,
        columns: list[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})
        self.depth, self.columns, self.supports_jit = depth, columns and tuple(columns), False

        def stored(name: str, dtype: str, *shape: int) -> keras.Variable:
            return self.add_weight(shape, "zeros", dtype, trainable=False, name=name)

        self.roots, self.feature = stored("roots", "int32", trees), stored("feature", "int32", nodes)
        self.children, self.gap_left = stored("children", "int32", nodes, 2), stored("gap", "int32", nodes)
        self.threshold = stored("threshold", "float32", nodes)
        self.value = stored("value", "float32", nodes, outputs)
        self.built = True

    @classmethod
    def of(cls, forest: Forest, columns: list[str] | None = None) -> Self:
        """The trees of a forest that splits on numbers alone, without its `base`."""
        value = forest.value[:, 1:] if _has_one_logit(forest) else forest.value
        layer = cls(len(forest.roots), len(value), value.shape[1], forest.depth, columns, name="leaves")
        children = np.column_stack([forest.left, forest.right])
        arrays = forest.roots, forest.feature, children, forest.gap_left, _float32(forest.threshold), value
        layer.set_weights([np.asarray(a, w.dtype) for a, w in zip(arrays, layer.weights, strict=True)])
        return layer

    def forest(self) -> Forest:
        roots, feature, children, gap_left, threshold, value = self.get_weights()
        value = np.pad(value.astype(float), [(0, 0), (int(value.shape[1] == 1), 0)])
        left, right = children.T
        return Forest(roots, feature, threshold.astype(float), left, right, gap_left > 0, value, 0 * value[0])

    def path(self, x: tf.Tensor) -> Iterator[tf.Tensor]:
        """For each level, from the roots to the leaves, the node of each row in each tree."""
        rows, width = tf.shape(x)[0], x.shape[1]
        # Each number is there twice: with a gap above every threshold, and with a gap below.
        is_gap, x = tf.math.is_nan(x), tf.minimum(x, _FLOAT.max)
        cells = tf.reshape(tf.concat([tf.where(is_gap, end, x) for end in (np.inf, -np.inf)], axis=1), [-1])
        starts, places = (
            2 * width * tf.range(rows)[:, None],
            tf.maximum(self.feature, 0) + width * self.gap_left,
        )
        thresholds, children = tf.minimum(self.threshold, _FLOAT.max), tf.reshape(self.children, [-1])
        nodes = tf.tile(self.roots[None], (rows, 1))
        for _ in range(self.depth):
            yield nodes
            goes_right = _at(cells, starts + _at(places, nodes)) > _at(thresholds, nodes)
            nodes = _at(children, 2 * nodes + tf.cast(goes_right, tf.int32))
        yield nodes

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.convert_to_tensor(self.value), [*self.path(x)][-1])

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[0], self.roots.shape[0], self.value.shape[1]


@keras.saving.register_keras_serializable(package="mtd_tf")
class AddLeaves(keras.layers.Layer):
    """Adds up the leaves of each forest. Of two forests, the one that is more alarmed answers.

    Args:
        sizes: The trees of each forest.
        bases: For each forest, what is added to the score of each class.
        benign: With two forests: the class that raises no alarm, 0 or 1.
    """

    def __init__(
        self, sizes: list[int], bases: list[list[float]], benign: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})
        self.sizes, self.bases, self.benign = tuple(sizes), np.array(bases, np.float32), benign

    def call(self, leaves: tf.Tensor) -> tf.Tensor:
        sums = tf.stack([tf.reduce_sum(part, axis=1) for part in tf.split(leaves, self.sizes, axis=1)])
        scores = tf.pad(sums, [(0, 0), (0, 0), (int(leaves.shape[2] == 1), 0)]) + self.bases[:, None]
        return (tf.reduce_min if self.benign else tf.reduce_max)(scores, axis=0)

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[0], self.bases.shape[1]


def leaves_layer(body: keras.Model) -> Leaves | None:
    return next((layer for layer in body.layers if isinstance(layer, Leaves)), None)


def node_means(forest: Forest) -> np.ndarray:
    """For each node, the value that a walk at random from there would reach on average."""
    means = forest.value
    for _ in range(forest.depth):
        means = (means[forest.left] + means[forest.right]) / 2
    return means


def _at(vector: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """`tf.gather`, which takes half as long again for single numbers."""
    return tf.gather_nd(vector, places[..., None])


def _has_one_logit(forest: Forest) -> bool:
    return forest.value.shape[1] == 2 and not forest.value[:, 0].any()


def _float32(thresholds: np.ndarray) -> np.ndarray:
    """Thresholds that part all float32 numbers alike, but for the subnormal ones, which TensorFlow reads as 0."""
    with np.errstate(over="ignore"):
        rounded = thresholds.astype(np.float32)
    rounded = np.where(rounded > thresholds, np.nextafter(rounded, np.float32(-np.inf)), rounded)
    return np.where(np.abs(rounded) < _FLOAT.tiny, np.where(thresholds < 0, -1, 1) * _FLOAT.tiny, rounded)
