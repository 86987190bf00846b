"""Delimited text, as people and spreadsheets save it: the separator, the header, and the rows as columns of text."""

import csv
import gzip
import re
import unicodedata
import zlib
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import TextIO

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
MAX_CELL_CHARACTERS = 50_000_000

_SEPARATORS = ("\t", ";", ",", "|")
_NO_SEPARATOR = "\x1f"
_SAMPLE_ROWS = 200
_CHARACTERS_AT_ONCE = 1_000_000
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")

Record = tuple[int, list[str]]
"""A row's number and cells."""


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


class _BadQuote(InputError):
    pass


def name_key(name: object) -> str:
    """What two spellings of one column's name have in common."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", str(name))).casefold()


def open_delimited(path: Path, expected: Collection[str], most_rows: int | None) -> Sheet:
    """A CSV or TSV file, whose separator and header are found from its first rows."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    layout = _find_layout(path, expected)
    last_row = None if most_rows is None else layout.header_row + most_rows
    quote: str | None = '"'

    def chunks(note: Note) -> Iterator[Chunk]:
        return body_chunks(path, layout, _batches(path, layout, quote, last_row), note)

    # TSV proper has no quoting. One bare quotation mark changes how all are read, so look ahead for it.
    if layout.separator == "\t" and (last_row or _has_quotes(path)):
        try:
            deque(chunks(lambda _: None), maxlen=0)
        except _BadQuote:
            quote = None
    return Sheet(layout.header, chunks, layout.separator)


def open_grid(path: Path, grid: list[Record], expected: Collection[str]) -> Sheet:
    """As `open_delimited`, for rows that are already split into cells."""
    sample = list(islice((row for row in grid if used_width(row[1])), _SAMPLE_ROWS))
    if not sample:
        raise InputError(f"{path} is empty.")
    layout = Layout(None, *(header_naming(sample, expected) or _first_header(path, sample)))
    rows = pa.array([cells for _, cells in grid], ROWS)
    return Sheet(layout.header, lambda note: body_chunks(path, layout, [rows], note))


def header_naming(rows: list[Record], expected: Collection[str]) -> Record | None:
    """The first row near the top that has all the `expected` names."""
    wanted = set(map(name_key, expected))
    return next((row for row in rows[:20] if wanted and wanted <= set(map(name_key, row[1]))), None)


@contextmanager
def reading_text(path: Path, how: str = "with the encoding UTF-8") -> Iterator[None]:
    """Names the cause where reading a text file fails. `how` says how to save it instead."""
    try:
        yield
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it {how}.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    how = "as 'CSV UTF-8', or with the encoding UTF-8"
    with reading_text(path, how), opener(path, "rt", encoding="utf-8-sig", newline="") as file:
        yield file


def _has_quotes(path: Path) -> bool:
    with _opened(path) as file:
        return any('"' in block for block in iter(lambda: file.read(_CHARACTERS_AT_ONCE), ""))


def _batches(path: Path, layout: Layout, quote: str | None, last_row: int | None) -> Iterator[pa.ListArray]:
    """The file's rows. The CSV readers of Arrow and pandas would let a stray quotation mark join rows."""
    separator, done = layout.separator or _NO_SEPARATOR, 0
    # Each column of each batch has a fixed cost, so wide files are read in larger batches.
    characters = _CHARACTERS_AT_ONCE * min(1 + len(layout.header) // 50, 16)
    with _opened(path) as file:
        while done != last_row and (lines := file.readlines(characters)):
            count = min(len(lines), last_row - done) if last_row else len(lines)
            # A quoted cell may run on past these lines.
            reader = csv.reader(
                chain(lines, file), delimiter=separator, quotechar=quote, skipinitialspace=True, strict=True
            )
            rows: list[tuple[str, ...]] = []
            try:
                # Tuples of strings, unlike lists, give the garbage collector no work.
                rows.extend(map(tuple, islice(reader, count)))
            except csv.Error:
                yield pa.array(rows, ROWS)  # A fault in an earlier row is named first.
                raise _BadQuote(
                    f"{path}, row {done + len(rows) + 1}: a quoted cell does not end where it should, or a "
                    f"cell has more than {MAX_CELL_CHARACTERS:,} characters. Put the whole cell in quotation "
                    "marks, and double those inside it."
                ) from None
            yield pa.array(rows, ROWS)
            done += len(rows)


def _sample(path: Path, separator: str) -> list[Record]:
    rows: list[list[str]] = []
    with _opened(path) as file, suppress(csv.Error):
        rows.extend(islice(csv.reader(file, delimiter=separator, skipinitialspace=True), _SAMPLE_ROWS))
    return [(number, cells) for number, cells in enumerate(rows, 1) if used_width(cells)]


def _commonest(values: Iterable[int]) -> int:
    counts = Counter(values)
    return max(counts, key=lambda value: (counts[value], value))


def _find_layout(path: Path, expected: Collection[str]) -> Layout:
    samples = {separator: _sample(path, separator) for separator in (*_SEPARATORS, _NO_SEPARATOR)}
    if not all(samples.values()):
        raise InputError(f"{path} is empty, or its first {_SAMPLE_ROWS} rows are.")
    named = [
        Layout(separator if len(row[1]) > 1 else _NO_SEPARATOR, *row)
        for separator, sample in samples.items()
        if (row := header_naming(sample, expected))
    ]
    if named:
        layout = min(named, key=lambda layout: layout.header_row)
        if _is_like_its_rows(layout.header, samples[layout.separator or _NO_SEPARATOR]):
            raise _no_header(path, layout.header_row)
        return layout

    def regularity(separator: str) -> tuple[float, int]:
        widths = [len(cells) for _, cells in samples[separator]]
        usual = _commonest(widths)
        if separator == _NO_SEPARATOR:
            return 0.0, 1
        # A separator that the first row agrees with is better than one that makes a title of that row.
        return ((widths.count(usual) / len(widths) + (widths[0] >= usual)) * (usual > 1), -(usual == 1))

    separator = max(samples, key=regularity)
    return Layout(separator, *_first_header(path, samples[separator]))


def _first_header(path: Path, sample: list[Record]) -> Record:
    usual = _commonest(used_width(cells) for _, cells in sample)
    number, header = next(row for row in sample if not _is_title(row[1], usual))
    if _is_data(header) or _is_like_its_rows(header, sample):
        raise _no_header(path, number)
    return number, header


def _no_header(path: Path, number: int) -> InputError:
    return InputError(
        f"{path} has no header: row {number} holds values, not column names. Add a header row above it."
    )


def _is_like_its_rows(header: list[str], sample: list[Record]) -> bool:
    """Whether every cell could be one of its column's values, and some cell is."""
    rows = [cells for _, cells in sample if len(cells) == len(header) and cells != header]
    recurs = False
    for cell, column in zip(map(str.strip, header), zip(*rows, strict=True), strict=False):
        values = [value.strip() for value in column if value.strip()]
        is_varied = len(set(values)) > len(values) / 2
        has_digits = all(re.search(r"\d", text) for text in (cell, *values))
        is_alike = _NUMBER.fullmatch(cell) or (is_varied and (has_digits or len(cell.split()) > 3))
        if cell and cell not in values and not is_alike:
            return False
        recurs |= cell in values
    return recurs and len(header) > 1 and not all(_NUMBER.fullmatch(cell.strip()) for cell in header)


def _is_title(cells: list[str], usual: int) -> bool:
    return used_width(cells) < usual and used_width(cells) <= max(2, usual // 2)


def _is_data(cells: list[str]) -> bool:
    """Numbers may name columns, as years or positions do, but then they ascend."""
    numbers = [float(cell.replace(",", ".")) for cell in cells if _NUMBER.fullmatch(cell.strip())]
    return len(numbers) > len(cells) / 2 and any(a >= b for a, b in pairwise(numbers))
