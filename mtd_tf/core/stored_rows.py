"""Rows that are too large for memory, kept in a temporary file and read as they are asked for.

The file has no name, so the system frees it however the process ends.
"""

import math
import os
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from multiprocessing.reduction import DupFd
from pathlib import Path
from typing import Any, Self

import numpy as np

IN_MEMORY_BYTES = 48_000_000
_CHUNK_BYTES = 8_000_000


@dataclass(frozen=True, eq=False)
class StoredRows:
    """Reads like an array. Rows that fit in memory come back as an array, and more as another `StoredRows`.

    A memory map would do the same, but a shuffled epoch makes all of it resident, and taking a split copies it.
    """

    file: "_OpenFile"
    places: np.ndarray
    row_shape: tuple[int, ...]
    dtype: np.dtype

    def __reduce__(self) -> tuple[Any, ...]:
        """A local worker reads the same file, which must still be open here when the worker loads this."""
        descriptor = self.file.descriptor
        # Passing a descriptor takes a socket in the temporary folder, which Linux can do without.
        is_linux = sys.platform == "linux"
        handle = Path(f"/proc/{os.getpid()}/fd/{descriptor}") if is_linux else DupFd(descriptor)
        return _reopened, (handle, self.places, self.row_shape, self.dtype)

    def __len__(self) -> int:
        return len(self.places)

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.row_shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def _row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize

    def __getitem__(self, rows: Any) -> Any:
        places = self.places[rows]
        if np.ndim(places) == 0:
            return self[[rows]][0]
        taken = replace(self, places=places)
        fits = len(places) < 2 or len(places) * self._row_bytes <= IN_MEMORY_BYTES
        return np.asarray(taken) if fits else taken

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        for row, place in zip(array, self.places.tolist(), strict=True):
            os.preadv(self.file.descriptor, [row.data], place * self._row_bytes)
        return array if dtype is None else array.astype(dtype)

    def __iter__(self) -> Iterator[np.ndarray]:
        return chain.from_iterable(chunks_of(self))

    def reshape(self, rows: int, *shape: int) -> Self:
        return replace(self, row_shape=np.empty(self.row_shape, bool).reshape(shape).shape)

    def min(self) -> Any:
        return np.min([chunk.min() for chunk in chunks_of(self)])

    def max(self) -> Any:
        return np.max([chunk.max() for chunk in chunks_of(self)])


class _OpenFile:
    """Closes a descriptor once nothing refers to this."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)


def _reopened(handle: Any, *layout: Any) -> StoredRows:
    descriptor = os.open(handle, os.O_RDONLY) if isinstance(handle, Path) else handle.detach()
    return StoredRows(_OpenFile(descriptor), *layout)


def rows_per_chunk(row_bytes: int) -> int:
    return max(1, _CHUNK_BYTES // max(1, row_bytes))


def chunks_of(x: Any) -> Iterator[np.ndarray]:
    """An array whole, and stored rows a few megabytes at a time."""
    size = rows_per_chunk(x._row_bytes) if isinstance(x, StoredRows) else max(1, len(x))
    return (np.asarray(x[start : start + size]) for start in range(0, max(1, len(x)), size))


def gathered(chunks: Iterable[np.ndarray]) -> Any:
    """The chunks as one array if they fit in memory, and otherwise as `StoredRows`."""
    chunks, held = iter(chunks), []
    for chunk in chunks:
        held.append(chunk)
        if sum(piece.nbytes for piece in held) > IN_MEMORY_BYTES:
            break
    else:
        return held[0] if len(held) == 1 else np.concatenate(held)
    shape, dtype, count = held[0].shape[1:], held[0].dtype, 0
    with tempfile.TemporaryFile() as file:
        for chunk in chain((held.pop(0) for _ in range(len(held))), chunks):
            if chunk.shape[1:] != shape:
                raise ValueError(f"Rows must have one shape. Received: {shape} and {chunk.shape[1:]}")
            file.write(np.ascontiguousarray(chunk.astype(dtype, casting="safe", copy=False)).data)
            count += len(chunk)
        return StoredRows(_OpenFile(os.dup(file.fileno())), np.arange(count), shape, dtype)


def as_rows(x: Any) -> Any:
    """`np.asarray`, but stored rows stay on disk."""
    return x if isinstance(x, StoredRows) else np.asarray(x)


def mapped(function: Any, x: Any) -> Any:
    """`function` of each chunk of `x`, joined."""
    return gathered(map(function, chunks_of(x)))
