"""Excel workbooks, Parquet and JSON Lines as cells of text. This module imports no TensorFlow."""

import json
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.data.delimited import TEXT, Chunk, Note, Sheet, header_naming, open_grid, reading_text

_INDEX = "__index_level_"
_PARQUET_ROWS_AT_ONCE = 32_768
_JSON_LINES_AT_ONCE = 5000
# Numbers stay as written: pandas would round a long id once its column has a gap.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str)


def open_workbook(path: Path, expected: Collection[str], most_rows: int | None) -> Sheet:
    """The one sheet that holds a table, or the one that has the `expected` columns."""
    try:
        sheets = pd.read_excel(
            path, None, header=None, dtype=str, na_filter=False, nrows=most_rows, engine="openpyxl"
        )
    except ImportError:
        raise
    except Exception:  # A damaged workbook fails in zipfile, in the XML parser or in openpyxl.
        raise InputError(
            f"{path} is damaged, has a password, or is not an Excel workbook. Save it again as .xlsx."
        ) from None
    grids = {
        name: list(enumerate(sheet.fillna("").to_numpy(object).tolist(), 1))
        for name, sheet in sheets.items()
        if len(sheet) > 1
    }
    if not grids:
        raise InputError(f"{path} has no sheet with a header and rows below it.")
    chosen = (
        [name for name, grid in grids.items() if header_naming(grid, expected)]
        or [name for name, grid in grids.items() if len(grid[0][1]) > 1]
        or list(grids)
    )
    if len(chosen) > 1:
        raise InputError(
            f"{path} has several sheets that could hold the data: {', '.join(map(str, chosen))}. "
            "Save the one that you mean as a file of its own."
        )
    return open_grid(path, grids[chosen[0]], expected)


def open_parquet(path: Path, most_rows: int | None) -> Sheet:
    """The columns that can be written as text, without an index that pandas stored."""
    fields, left_out = [], set()
    for batch in _parquet_batches(path, most_rows):
        fields = list(batch.schema)
        left_out |= {place for place, cells in enumerate(batch.columns) if not _can_be_text(cells)}
    names = {place: field.name for place, field in enumerate(fields) if not field.name.startswith(_INDEX)}
    for place in sorted(left_out & names.keys()):
        log.warning("%s: left out column %r, which holds %s", path.name, names.pop(place), fields[place].type)

    def chunks(note: Note) -> Iterator[Chunk]:
        done = 0
        for batch in _parquet_batches(path, most_rows) if names else ():
            columns = batch.select(list(names)).columns
            texts = [pc.if_else(cells.is_null(nan_is_null=True), "", cells.cast(TEXT)) for cells in columns]
            yield range(done + 1, done + len(batch) + 1), texts
            done += len(batch)

    return Sheet(list(names.values()), chunks)


def _parquet_batches(path: Path, most_rows: int | None) -> Iterator[pa.RecordBatch]:
    try:
        with pq.ParquetFile(path, buffer_size=2**16, pre_buffer=False) as file:
            yield from islice(file.iter_batches(most_rows or _PARQUET_ROWS_AT_ONCE), 1 if most_rows else None)
    except (pa.ArrowException, OSError):
        raise InputError(f"{path} is damaged, or is not a Parquet file.") from None


def _can_be_text(cells: pa.Array) -> bool:
    try:
        if not pa.types.is_floating(cells.type) and not pa.types.is_integer(cells.type):
            cells.cast(TEXT)
    except pa.ArrowException:
        return False
    return True


def open_json_lines(path: Path, most_rows: int | None) -> Sheet:
    """An object on each line. A nested object's keys become columns such as `card.country`."""
    # Any line may bring a new key, so the columns are known only after a first reading.
    holds_lists: dict[str, bool] = {}
    for frame in _json_frames(path, most_rows):
        for name in frame:
            holds_lists[name] = holds_lists.get(name) or list in map(type, np.asarray(frame[name]))
    header = [name for name in holds_lists if not holds_lists[name]]
    if not header:
        raise InputError(f"{path} is empty, or holds no plain values.")

    def chunks(note: Note) -> Iterator[Chunk]:
        for frame in _json_frames(path, most_rows):
            columns = frame.reindex(columns=header).to_numpy(object, na_value="").T
            with reading_text(path):  # JSON can spell half of a surrogate pair.
                texts = [pa.array([*map(str, cells)], TEXT) for cells in columns]
            yield frame.index.to_numpy(), texts
        for name in filter(holds_lists.get, holds_lists):
            note(f"left out column {name!r}, which holds lists")

    return Sheet(header, chunks)


def _json_frames(path: Path, most_rows: int | None) -> Iterator[pd.DataFrame]:
    with reading_text(path), path.open(encoding="utf-8-sig") as file:
        lines = ((number, line) for number, line in islice(enumerate(file, 1), most_rows) if line.strip())
        while batch := dict(islice(lines, _JSON_LINES_AT_ONCE)):
            records = [_record(path, number, line) for number, line in batch.items()]
            yield pd.json_normalize(records).set_axis(list(batch))


def _record(path: Path, number: int, line: str) -> dict[str, Any]:
    try:
        record = _JSON.decode(line)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise InputError(f'{path}, line {number} is not one JSON object, such as {{"amount": 5}}.')
    return record
