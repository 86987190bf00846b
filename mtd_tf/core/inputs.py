"""Row-wise operations on raw inputs: one array, or a table's dict of columns.

Strings are held in object arrays, so that writing a longer one into a row never cuts it.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from mtd_tf.core.stored_rows import StoredRows, chunks_of, gathered

# An array with a row per input, or a dict of such arrays. Code that knows the modality knows which.
Inputs: TypeAlias = Any

_VALUES_AT_ONCE = 400_000
_FEWEST_ROWS = 4


def each(function: Callable[..., Any], x: Inputs, *others: Inputs) -> Any:
    """Applies `function` to the array, or to every column."""
    if isinstance(x, dict):
        return {name: function(x[name], *(other[name] for other in others)) for name in x}
    return function(x, *others)


def columns(x: Inputs) -> list[np.ndarray]:
    return list(x.values()) if isinstance(x, dict) else [x]


def flat_columns(x: Inputs) -> list[np.ndarray]:
    """A view of each value of an input across the rows, through which `x` can be changed."""
    return [column for part in columns(x) for column in part.reshape(len(part), -1).T]


def count(x: Inputs) -> int:
    return len(columns(x)[0])


def take(x: Inputs, rows: np.ndarray | slice) -> Inputs:
    return each(lambda column: column[rows], x)


def put(x: Inputs, rows: np.ndarray | slice, values: Inputs) -> None:
    each(lambda column, new: column.__setitem__(rows, new), x, values)


def loaded(x: Inputs) -> Inputs:
    """In memory, also if the rows are kept on disk."""
    return each(np.asarray, x)


def copy(x: Inputs) -> Inputs:
    return each(np.array, x)


def join(parts: Sequence[Inputs]) -> Inputs:
    if any(isinstance(part, StoredRows) for part in parts):
        dtype = np.result_type(*(part.dtype for part in parts))
        return gathered(chunk.astype(dtype, copy=False) for part in parts for chunk in chunks_of(part))
    return each(lambda *pieces: np.concatenate(pieces), *parts)


def batches(rows: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, rows)) for start in range(0, rows, size))


def batch_size(x: Inputs, most: int = 512) -> int:
    """How many rows to run at once, whichever they are: fewer for large inputs, so that memory stays bounded."""
    return int(np.clip(_VALUES_AT_ONCE // row_sizes(x).max(initial=1), _FEWEST_ROWS, most))


def batches_of(x: Inputs, most: int = 512) -> Iterator[slice]:
    """The rows in order, in batches of bounded memory. A long text makes only its own batch smaller.

    A batch's size is its rows times its longest text, since a model may pad the others to that.
    """
    sizes, start = row_sizes(x), 0
    while start < len(sizes):
        longest = np.maximum.accumulate(sizes[start : start + most])
        fitting = np.count_nonzero(longest * np.arange(1, len(longest) + 1) <= _VALUES_AT_ONCE)
        stop = start + min(max(int(fitting), _FEWEST_ROWS), len(longest))
        yield slice(start, stop)
        start = stop


def row_sizes(x: Inputs) -> np.ndarray:
    """The values in each row. A text counts its characters, and a table's cell counts as one."""
    if isinstance(x, np.ndarray) and x.dtype.kind in "OSU" and x.size:
        lengths = (len(cell) if isinstance(cell, str | bytes) else 1 for cell in x.flat)
        return np.fromiter(lengths, int, x.size).clip(1).reshape(len(x), -1).sum(axis=1)
    return np.broadcast_to(sum(int(np.prod(column.shape[1:])) for column in columns(x)), count(x))


def padded_rows(rows: int) -> np.ndarray | slice:
    """An index that repeats the last row up to a round size, since oneDNN builds its kernels anew for each size.

    That size is never 1: TensorFlow 2.22 then convolves with a reference kernel, a hundred times slower.
    """
    unit = 2 if rows <= 4 else max(8, 2 ** (rows.bit_length() - 3))
    return np.minimum(np.arange(rows + -rows % unit), rows - 1) if rows % unit else slice(None)


def with_digits_of(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """`new`, with the float64 value of `old` wherever it is only that value rounded to float32."""
    return np.where(new == old.astype(np.float32), old, new)


def per_row(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Reshapes one value per row so that it broadcasts against `like`."""
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))


def row_norms(array: np.ndarray, order: float = 2) -> np.ndarray:
    return np.linalg.norm(array.reshape(len(array), int(np.prod(array.shape[1:]))), ord=order, axis=1)
