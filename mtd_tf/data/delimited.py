"""Delimited text, as people and spreadsheets save it: the separator, the header and the cells."""

import csv
import gzip
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path

import pyarrow as pa

from mtd_tf.core.errors import InputError

MAX_CELL_CHARACTERS = 1_000_000

_SEPARATORS = ("\t", ";", ",", "|")
_NO_SEPARATOR = "\x1f"
_SAMPLE_ROWS = 200
_CELLS_AT_ONCE = 200_000
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")


@dataclass(frozen=True)
class Layout:
    separator: str | None
    """`None` where the file keeps its cells apart by other means."""
    header_row: int
    """Counted from 1, as a spreadsheet shows it."""
    header: list[str]


@dataclass(frozen=True)
class Cells:
    layout: Layout
    columns: list[pa.ChunkedArray]
    row_numbers: list[int]
    notes: list[str]
    """What was skipped or filled in, as sentences."""


Record = tuple[int, list[str]]
"""A row's number and cells."""


class _BadQuote(InputError):
    pass


def name_key(name: object) -> str:
    """What two spellings of one column's name have in common."""
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", str(name))).casefold()


def read_cells(path: Path, expected: Collection[str], most_rows: int | None) -> Cells:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
    layout = _find_layout(path, expected)
    assert layout.separator is not None
    try:
        return _read_body(path, layout, _records(path, layout.separator), most_rows)
    except _BadQuote:
        if layout.separator != "\t":
            raise
        # TSV proper has no quoting: a quotation mark is a character like any other.
        return _read_body(path, layout, _records(path, "\t", quoted=False), most_rows)


def grid_cells(path: Path, grid: list[Record], expected: Collection[str]) -> Cells:
    """As `read_cells`, for rows that are already split into cells."""
    sample = list(islice((row for row in grid if _used(row[1])), _SAMPLE_ROWS))
    if not sample:
        raise InputError(f"{path} is empty.")
    number, header = header_naming(sample, expected) or _first_header(path, sample)
    return _read_body(path, Layout(None, number, header), iter(grid), None)


def header_naming(rows: list[Record], expected: Collection[str]) -> Record | None:
    """The first row near the top that has all the `expected` names."""
    wanted = set(map(name_key, expected))
    return next((row for row in rows[:20] if wanted and wanted <= set(map(name_key, row[1]))), None)


def _records(
    path: Path, separator: str, *, quoted: bool = True, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    quotechar = '"' if quoted else None
    number = 0
    try:
        with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
            reader = csv.reader(
                file, delimiter=separator, quotechar=quotechar, skipinitialspace=True, strict=strict
            )
            for number, cells in enumerate(reader, 1):
                yield number, cells
    except UnicodeDecodeError:
        raise InputError(
            f"{path} is not UTF-8 text. Save it as 'CSV UTF-8', or with the encoding UTF-8."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    except csv.Error:
        if strict:
            raise _BadQuote(
                f"{path}, row {number + 1}: a quoted cell does not end where it should, or a cell has more "
                f"than {MAX_CELL_CHARACTERS:,} characters. Put the whole cell in quotation marks, and "
                "double those inside it."
            ) from None


def _used(cells: list[str]) -> int:
    """The length of a row without its empty cells at the end."""
    return next((place for place in range(len(cells), 0, -1) if cells[place - 1].strip()), 0)


def _commonest(values: Iterable[int]) -> int:
    counts = Counter(values)
    return max(counts, key=lambda value: (counts[value], value))


def _find_layout(path: Path, expected: Collection[str]) -> Layout:
    samples = {
        separator: [
            (number, cells)
            for number, cells in islice(_records(path, separator, strict=False), _SAMPLE_ROWS)
            if _used(cells)
        ]
        for separator in (*_SEPARATORS, _NO_SEPARATOR)
    }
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
    usual = _commonest(_used(cells) for _, cells in sample)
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
    return _used(cells) < usual and _used(cells) <= max(2, usual // 2)


def _is_data(cells: list[str]) -> bool:
    """Numbers may name columns, as years or positions do, but then they ascend."""
    numbers = [float(cell.replace(",", ".")) for cell in cells if _NUMBER.fullmatch(cell.strip())]
    return len(numbers) > len(cells) / 2 and any(a >= b for a, b in pairwise(numbers))


def _read_body(path: Path, layout: Layout, records: Iterator[Record], most_rows: int | None) -> Cells:
    width = len(layout.header)
    chunks: list[list[pa.Array]] = [[] for _ in range(width)]
    waiting: list[list[str]] = []
    numbers, short, repeats = [], [], []

    def flush() -> None:
        for chunk, cells in zip(chunks, zip(*waiting, strict=True), strict=False):
            chunk.append(pa.array(cells, pa.large_string()))
        waiting.clear()

    titles = sum(bool(_used(cells)) for _, cells in islice(records, layout.header_row)) - 1
    for number, cells in islice(records, most_rows):
        if len(cells) != width:
            if _used(cells) > width:
                raise InputError(
                    f"{path}, row {number} has {_used(cells)} cells, but the header in row "
                    f"{layout.header_row} has {width}. Put a cell that holds {layout.separator!r} in "
                    "quotation marks."
                )
            # A blank line is no row, except in a file of one column, where it is an empty cell.
            if width > 1 and len(cells) <= 1 and not _used(cells):
                continue
            if 0 < len(cells) < _used(layout.header):
                short.append(number)
            cells = (cells + [""] * width)[:width]
        elif width > 1 and cells == layout.header:
            repeats.append(number)
            continue
        numbers.append(number)
        waiting.append(cells)
        if len(waiting) * width >= _CELLS_AT_ONCE:
            flush()
    flush()

    notes = [f"took row {layout.header_row} as the header, and skipped the title above it"] * (titles > 0)
    if repeats:
        notes.append(f"skipped {len(repeats):,} repeats of the header, the first in row {repeats[0]}")
    if short:
        notes.append(
            f"{len(short):,} rows have fewer cells than the header, the first in row {short[0]}. "
            "Their last columns are read as empty"
        )
    return Cells(layout, [pa.chunked_array(chunk, pa.large_string()) for chunk in chunks], numbers, notes)
