"""The rows below a header as columns of text, a chunk at a time."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mtd_tf.core.errors import InputError

TEXT = pa.large_string()
ROWS = pa.list_(TEXT)

Chunk = tuple[Sequence[int] | np.ndarray, list[pa.Array]]
"""Some rows' numbers, counted from 1 as a spreadsheet shows them, and their cells by column."""

Note = Callable[[str], object]
"""Receives a message on what was skipped or filled in."""

_NOTES = {
    "repeats": "skipped {:,} repeats of the header, the first in row {}",
    "short": "{:,} rows have fewer cells than the header, the first in row {}. "
    "Their last columns are read as empty",
}


@dataclass(frozen=True)
class Sheet:
    header: list[str]
    chunks: Callable[[Note], Iterator[Chunk]]
    """Each call reads the file from its start."""
    separator: str | None = None


@dataclass(frozen=True)
class Layout:
    separator: str | None
    """`None` where the file keeps its cells apart by other means."""
    header_row: int
    header: list[str]


def used_width(cells: list[str]) -> int:
    """The length of a row without its empty cells at the end."""
    return next((place for place in range(len(cells), 0, -1) if cells[place - 1].strip()), 0)


def is_filled(cells: pa.Array) -> np.ndarray:
    """Which cells hold more than white space."""
    return np.asarray(pc.not_equal(pc.utf8_trim_whitespace(cells), ""))


def body_chunks(path: Path, layout: Layout, batches: Iterable[pa.ListArray], note: Note) -> Iterator[Chunk]:
    """The rows below the header, padded to its width. `batches` are the file's rows from the first on."""
    width, done = len(layout.header), 0
    counts: Counter[str] = Counter()
    first_rows: dict[str, int] = {}
    for batch in batches:
        above = batch[: max(0, layout.header_row - 1 - done)]
        counts["title"] += is_filled(above.flatten()).sum()
        rows = batch[max(0, layout.header_row - done) :]
        done += len(batch)
        numbers = np.arange(done - len(rows), done) + 1
        _refuse_long_rows(path, layout, rows, numbers)

        starts, lengths = np.asarray(rows.offsets)[:-1], np.asarray(rows.value_lengths())
        places = (pa.array(starts + place, mask=lengths <= place) for place in range(width))
        columns = [rows.values.take(place).fill_null("") for place in places]
        # A blank line is no row, except in a file of one column, where it is an empty cell.
        blank = (width > 1) & (lengths <= 1) & ~is_filled(columns[0])
        repeats = (width > 1) & (lengths == width) & np.asarray(pc.equal(columns[0], layout.header[0]))
        repeats[repeats] = [cells == layout.header for cells in rows.filter(repeats).to_pylist()]
        short = ~blank & (lengths > 0) & (lengths < used_width(layout.header))
        for kind, found in (("repeats", numbers[repeats]), ("short", numbers[short])):
            if len(found):
                counts[kind] += len(found)
                first_rows.setdefault(kind, found[0])
        kept = pa.array(~blank & ~repeats)
        yield numbers[np.asarray(kept)], [column.filter(kept) for column in columns]

    if counts["title"]:
        note(f"took row {layout.header_row} as the header, and skipped the title above it")
    for kind in sorted(first_rows):
        note(_NOTES[kind].format(counts[kind], first_rows[kind]))


def _refuse_long_rows(path: Path, layout: Layout, rows: pa.ListArray, numbers: np.ndarray) -> None:
    surplus = pc.list_slice(rows, len(layout.header))
    long_rows = np.asarray(surplus.value_parent_indices())[is_filled(surplus.flatten())]
    if len(long_rows):
        raise InputError(
            f"{path}, row {numbers[long_rows[0]]} has {used_width(rows[long_rows[0]].as_py())} cells, but "
            f"the header in row {layout.header_row} has {len(layout.header)}. Put a cell that holds "
            f"{layout.separator!r} in quotation marks."
        )
