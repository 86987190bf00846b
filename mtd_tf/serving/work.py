"""How much work a request may ask for, and running it in slices of bounded memory: in a server and in a graph."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from mtd_tf.core.errors import InputError
from mtd_tf.serving.rest import MOST_ROWS, Arrays, Specs, TooLarge
from mtd_tf.serving.signature import MAX_REQUEST_PIXELS, demand, file_pixels

MOST_CHARACTERS = 4_000_000
# A slice's size counts input values. A character takes the memory of several, and a file's pixel of less than one.
_SLICE_SIZE, _CHARACTER_SIZE, _PIXEL_SIZE = 1_000_000, 8, 0.25
_MOST_ROWS_A_SLICE, _MOST_FILES_A_SLICE = 512, 32
# TF Serving may have a GPU, which larger slices keep busy.
_GRAPH_SLICE_SIZE = 4 * _SLICE_SIZE


class Plan(NamedTuple):
    slices: list[slice]
    is_light: bool
    """Whether it all fits in one slice of the usual size. A single row may be larger than that."""


def planned(inputs: Arrays, specs: Specs, member_shape: tuple[int, ...], scale: float) -> Plan:
    """Cuts a request into slices, or refuses it. It decodes no file.

    Args:
        inputs: The request.
        specs: Those of its signature.
        member_shape: That of the members' input. Where it has a height, a width and channels, strings are files.
        scale: A factor on the limits of characters and pixels.
    """
    rows, *others = set(map(len, inputs.values()))
    if others:
        raise InputError("Every input must have the same number of rows.")
    sizes, characters = np.zeros(rows), np.zeros(rows)
    for name, values in inputs.items():
        if values.dtype != object:
            sizes += _number_sizes(name, values, specs[name])
        elif len(member_shape) == 3:
            sizes += _file_sizes(values, member_shape, scale)
        else:
            lengths = [len(text.decode(errors="replace")) for text in values.flat]
            characters = np.maximum(characters, np.reshape(lengths, (rows, -1)).sum(axis=1))
    _check_total(characters.sum(), MOST_CHARACTERS * scale, "characters")
    sizes += _CHARACTER_SIZE * characters
    slices = list(_slices(sizes))
    return Plan(slices, len(slices) == 1 and sizes.max() <= _SLICE_SIZE)


def _number_sizes(name: str, values: np.ndarray, spec: tf.TensorSpec) -> float:
    if spec.dtype.is_floating or spec.shape[1:].is_fully_defined():
        return values[0].size
    # Whole numbers of a free length are positions in a row, each of which gets an answer.
    if values.size > MOST_ROWS:
        raise InputError(f"`{name}` must hold from 1 to {MOST_ROWS:,} positions in all.")
    return values[0].size * _SLICE_SIZE / _MOST_ROWS_A_SLICE


def _file_sizes(files: np.ndarray, member_shape: tuple[int, ...], scale: float) -> np.ndarray:
    try:
        pixels = np.maximum(_file_pixels(files).numpy(), np.prod(member_shape[:2]))
    except tf.errors.InvalidArgumentError:
        raise InputError("A JPEG's header is damaged.") from None
    _check_total(pixels.sum(), MAX_REQUEST_PIXELS * scale, "pixels")
    return np.maximum(_PIXEL_SIZE * pixels, np.prod(member_shape)).clip(_SLICE_SIZE / _MOST_FILES_A_SLICE)


_file_pixels = tf.function(file_pixels, input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)


def _check_total(total: float, most: float, unit: str) -> None:
    if total > most:
        raise TooLarge(f"The request holds {total:,.0f} {unit}, and the limit is {most:,.0f}.")


def _slices(sizes: np.ndarray) -> Iterator[slice]:
    """Every row counts as the largest of its slice, since a model may pad the others to that."""
    start = 0
    while start < len(sizes):
        largest = np.maximum.accumulate(sizes[start : start + _MOST_ROWS_A_SLICE])
        fitting = np.count_nonzero(largest * np.arange(1, len(largest) + 1) <= _SLICE_SIZE)
        yield slice(start, start := start + max(1, int(fitting)))


def in_slices(answer: Callable[[Any], dict[str, tf.Tensor]], x: Any, outputs: Specs) -> dict[str, tf.Tensor]:
    """In a graph: `answer(x)`, a slice at a time. `outputs` describes what it gives for one row."""
    columns = tf.nest.flatten(x)
    rows = tf.shape(columns[0])[0]
    characters = tf.zeros([rows], tf.int64)
    for column in (column for column in columns if column.dtype == tf.string):
        lengths = tf.cast(tf.strings.length(column, "UTF8_CHAR"), tf.int64)
        characters = tf.maximum(characters, tf.reduce_sum(lengths, axis=list(range(1, column.shape.rank))))
    message = f"A request may hold at most {MOST_CHARACTERS:,} characters. Send fewer rows."
    characters = demand(tf.reduce_sum(characters) <= MOST_CHARACTERS, message, characters)
    sizes = sum(column.shape[1:].num_elements() for column in columns) + _CHARACTER_SIZE * characters
    descending, order = tf.math.top_k(sizes, rows)

    def step(start: tf.Tensor, found: dict[str, tf.Tensor]) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        count = tf.clip_by_value(_GRAPH_SLICE_SIZE // descending[start], 1, _MOST_ROWS_A_SLICE)
        chosen = order[start : start + tf.cast(count, tf.int32)]
        answers = answer(tf.nest.map_structure(lambda column: tf.gather(column, chosen), x))
        found = {
            name: tf.tensor_scatter_nd_update(found[name], chosen[:, None], answers[name]) for name in found
        }
        return start + tf.size(chosen), found

    blank = {name: tf.zeros([rows, *spec.shape], spec.dtype) for name, spec in outputs.items()}
    return tf.while_loop(lambda start, _: start < rows, step, (0, blank), parallel_iterations=1)[1]
