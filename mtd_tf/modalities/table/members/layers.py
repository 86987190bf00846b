"""A table member's layers: those that turn columns into floats, and those that its body may have.

Stock TF Serving has no op for Unicode normalisation, so categories are matched by table.
"""

import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.data.spaces import SPACES, trimmed
from mtd_tf.modalities.table.members import tree_layers  # noqa: F401  Loading a model imports this module.
from mtd_tf.modalities.table.schema import WHOLE_CODE, Schema, category_key, folded
from mtd_tf.modalities.table.settings import Spelling

_END_OF_FOLDS = 0x30000
_PADDING = -1


@cache
def _folds() -> dict[str, str]:
    characters = map(chr, range(_END_OF_FOLDS))
    return {character: fold for character in characters if (fold := folded(character)) != character}


def tidied(strings: tf.Tensor, spelling: Spelling = "exact") -> tf.Tensor:
    """Categories without the spaces around them, and with 80 for 80.0."""
    return tf.strings.regex_replace(trimmed(strings), WHOLE_CODE[spelling], r"\1")


class CategoryKeys:
    """Gives a string the key of a known category exactly when `category_key` does.

    Its table holds only the characters that can occur in a spelling of one of `known`.
    """

    def __init__(self, known: Iterable[str], spelling: Spelling | None) -> None:
        self.spelling = spelling
        alphabet = set("".join(category_key(category, spelling) for category in known))
        folds = {character: character for character in alphabet}
        if alphabet and spelling == "loose":
            folds |= {character: fold for character, fold in _folds().items() if alphabet.issuperset(fold)}
        characters = sorted(folds)
        self._characters = np.array([*map(ord, characters), np.iinfo(np.int32).max], np.int32)
        self._folds = np.full((len(folds) + 1, max([1, *map(len, folds.values())])), _PADDING, np.int32)
        self._classes = np.zeros(self._folds.shape, np.int64)
        for place, character in enumerate(characters):
            for step, part in enumerate(folds[character]):
                self._folds[place, step], self._classes[place, step] = ord(part), unicodedata.combining(part)

    def __call__(self, columns: list[tf.Tensor]) -> list[tf.Tensor]:
        if self.spelling is None or not columns:
            return columns
        strings, places = tf.unique(tf.concat(columns, axis=0))
        keys = tidied(strings, self.spelling)
        if self.spelling == "loose":
            keys = self._folded(tf.strings.regex_replace(keys, SPACES, " "))
        return tf.unstack(tf.reshape(tf.gather(keys, places), (len(columns), tf.size(columns[0]))))

    def _folded(self, strings: tf.Tensor) -> tf.Tensor:
        starts, characters = tf.raw_ops.UnicodeDecode(input=strings, input_encoding="UTF-8")
        places = tf.searchsorted(self._characters, characters)
        is_listed = (tf.gather(self._characters, places) == characters)[:, None]
        unchanged = tf.where(np.arange(self._folds.shape[1]) == 0, characters[:, None], _PADDING)
        parts = tf.where(is_listed, tf.gather(self._folds, places), unchanged)
        used = tf.where(parts != _PADDING)
        starts, characters = tf.searchsorted(used[:, 0], starts, out_type=tf.int64), tf.gather_nd(parts, used)
        if len(np.unique(self._classes)) > 2:
            # Unicode's canonical order: the accents of one letter, sorted by their combining class.
            classes = tf.gather_nd(tf.gather(self._classes, places) * tf.cast(is_listed, tf.int64), used)
            owners = tf.searchsorted(starts, tf.range(starts[-1]), "right", tf.int64)
            letters = tf.cumsum(tf.cast(classes == 0, tf.int64)) + owners
            characters = tf.gather(characters, tf.argsort(256 * letters + classes, stable=True))
        return tf.raw_ops.UnicodeEncode(input_values=characters, input_splits=starts, output_encoding="UTF-8")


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
        start, end = (tf.gather(self._knots.ravel(), piece + step) for step in (0, 1))
        bottom, top = (tf.gather(self._heights.ravel(), piece + step) for step in (0, 1))
        return bottom + tf.math.divide_no_nan(x - start, end - start) * (top - bottom)


class _Matcher:
    """For each column of categories, a matrix that marks which of the schema's each row has."""

    def __init__(self, schema: Schema) -> None:
        known = schema.categories.values()
        self._keys_of = CategoryKeys((value for values in known for value in values), schema.spelling)
        self._keys = tuple(np.array([*map(schema.key, values)], object) for values in known)

    def __call__(self, columns: list[tf.Tensor]) -> list[tf.Tensor]:
        pairs = zip(self._keys_of(columns), self._keys, strict=True)
        return [tf.equal(column[:, None], tf.constant(keys, tf.string)) for column, keys in pairs]


@keras.saving.register_keras_serializable(package="mtd_tf")
class EncodeColumns(keras.layers.Layer):
    """Turns a list of columns, in the order of `schema.names`, into floats from 0 to 1.

    A number becomes its position in the training distribution, so no outlier can swamp the others. A missing
    number counts as the median, and raises a flag if training had any. A category becomes one-hot in
    any spelling that the schema allows, and an unseen one all zeros.

    Args:
        schema: A `Schema` as JSON. Keras would lose categories with line breaks from a vocabulary file.
        linear: Scale each number from its training minimum to its maximum instead.
        raw: Leave the numbers as they are, missing ones too. Trees read those.
    """

    def __init__(self, schema: str, linear: bool = False, raw: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.schema, self.linear, self.raw = Schema.from_json(schema), linear, raw
        scales = self.schema.numbers.values()
        curves = [scale.curve(linear) for scale in scales]
        self._curves = Curves([values for values, _ in curves], [positions for _, positions in curves])
        self._medians = np.array([scale.median for scale in scales], np.float32)
        self._matcher = _Matcher(self.schema)
        self.supports_jit = False  # XLA has no strings.

    def positions(self, numbers: tf.Tensor) -> tf.Tensor:
        if self.raw:
            return numbers
        return self._curves.at(tf.where(tf.math.is_nan(numbers), self._medians, numbers))

    def call(self, columns: list[tf.Tensor]) -> tf.Tensor:
        schema = self.schema
        named = dict(zip(schema.names, columns, strict=True))
        marks = [tf.math.is_nan(named[name])[:, None] for name in schema.flagged]
        marks += self._matcher([named[name] for name in schema.categories])
        parts = [tf.cast(mark, tf.float32) for mark in marks]
        if schema.numbers:
            parts.insert(0, self.positions(tf.stack([named[name] for name in schema.numbers], axis=1)))
        return tf.concat(parts, axis=1)

    def compute_output_spec(self, columns: list[keras.KerasTensor]) -> keras.KerasTensor:
        return keras.KerasTensor((columns[0].shape[0], len(self.schema.slots())), "float32")


@keras.saving.register_keras_serializable(package="mtd_tf")
class KeepColumns(keras.layers.Layer):
    """Passes on the columns at `places`, so that a member of a split pool takes whole rows."""

    def __init__(self, places: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.places = tuple(places)
        self.supports_jit = False  # It is given every column, and XLA has no strings.

    def call(self, columns: list[tf.Tensor]) -> list[tf.Tensor]:
        return [columns[place] for place in self.places]

    def compute_output_spec(self, columns: list[keras.KerasTensor]) -> list[keras.KerasTensor]:
        return [keras.KerasTensor(column.shape, column.dtype) for column in self.call(columns)]


@keras.saving.register_keras_serializable(package="mtd_tf")
class FillNumbers(keras.layers.Layer):
    """Stacks columns of numbers into a matrix for a user's network, with nothing missing.

    Args:
        fill: For each column, what stands in for NaN.
        ends: For each column, what stands in for minus and plus infinity. `None`: they pass.
    """

    def __init__(
        self, fill: Sequence[float], ends: Sequence[Sequence[float]] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.fill = np.array(fill, np.float32)
        self.ends = None if ends is None else np.array(ends, np.float32)

    def call(self, columns: list[tf.Tensor]) -> tf.Tensor:
        numbers = tf.stack(columns, axis=1)
        if self.ends is not None:
            numbers = tf.where(tf.math.is_inf(numbers), tf.where(numbers < 0, *self.ends.T), numbers)
        return tf.where(tf.math.is_nan(numbers), self.fill, numbers)

    def compute_output_spec(self, columns: list[keras.KerasTensor]) -> keras.KerasTensor:
        return keras.KerasTensor((columns[0].shape[0], len(columns)), "float32")


@keras.saving.register_keras_serializable(package="mtd_tf")
class SpellCategories(keras.layers.Layer):
    """Gives a user's network each category as the schema spells it.

    Args:
        schema: A `Schema` as JSON. The layer takes a list of its columns of categories.
        closed: The columns in which the network fails at an unseen category. It gets the first instead.
    """

    def __init__(self, schema: str, closed: Sequence[str] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.schema, self.closed = Schema.from_json(schema), tuple(closed)
        self._matcher = _Matcher(self.schema)
        self.supports_jit = False  # XLA has no strings.

    def call(self, columns: list[tf.Tensor]) -> list[tf.Tensor]:
        spelled = []
        for name, column, marks in zip(self.schema.categories, columns, self._matcher(columns), strict=True):
            known = tf.gather(self.schema.categories[name], tf.argmax(tf.cast(marks, tf.int32), axis=1))
            is_replaced = tf.reduce_any(marks, axis=1) | (name in self.closed)
            spelled.append(tf.where(is_replaced, known, tidied(column)))
        return spelled

    def compute_output_spec(self, columns: list[keras.KerasTensor]) -> list[keras.KerasTensor]:
        return [keras.KerasTensor(column.shape, "string") for column in columns]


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
        def through(x: tf.Tensor, per_network: Any) -> tf.Tensor:
            for factor, kernel, bias in zip(self.factors, self.kernels, self.biases, strict=True):
                x = tf.nn.relu((x * per_network(factor)) @ kernel + per_network(bias))
                x = self.dropout(x, training=training)
            return x

        if training:
            drawn = keras.random.randint(tf.shape(x)[:1], 0, self.count, seed=self.seeds)
            chosen = tf.one_hot(drawn, self.count)
            return through(x, lambda weight: chosen @ weight)
        return tf.reduce_mean(through(x[None], lambda weight: weight[:, None]), axis=0)

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], self.widths[-1])


@keras.saving.register_keras_serializable(package="mtd_tf")
class EitherAlarm(keras.layers.Layer):
    """From the two logits of one detector and then those of another, to logits that raise an alarm if either does.

    The odds of an alarm are the sum of the two detectors' odds, so they are never below those of either.

    Args:
        benign: The class that raises no alarm, 0 or 1.
    """

    def __init__(self, benign: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.benign = benign

    def call(self, logits: tf.Tensor) -> tf.Tensor:
        first, second = (logits[:, at + 1 - self.benign] - logits[:, at + self.benign] for at in (0, 2))
        alarm = first + tf.nn.softplus(second - first)
        return alarm[:, None] * np.array([0.5, -0.5] if self.benign else [-0.5, 0.5], np.float32)

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], 2)
