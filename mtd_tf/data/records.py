"""Excel workbooks and JSON Lines as cells of text. This module imports no TensorFlow."""

import json
from collections.abc import Collection
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from mtd_tf.core.errors import InputError
from mtd_tf.data.delimited import Cells, Layout, grid_cells, header_naming


def read_workbook(path: Path, expected: Collection[str], most_rows: int | None) -> Cells:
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
    return grid_cells(path, grids[chosen[0]], expected)


def read_json_lines(path: Path, most_rows: int | None) -> Cells:
    """An object on each line. A nested object's keys become columns such as `card.country`."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = islice(enumerate(file, 1), most_rows)
            records = {number: _record(path, number, line) for number, line in lines if line.strip()}
        frame = pd.json_normalize(list(records.values())).astype(object).fillna("")
        nested = [name for name in frame if any(isinstance(cell, list) for cell in frame[name])]
        frame = frame.drop(columns=nested)
        columns = [pa.chunked_array([[*map(str, frame[name])]], pa.large_string()) for name in frame]
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it with the encoding UTF-8.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if not columns:
        raise InputError(f"{path} is empty, or holds no plain values.")
    notes = [f"left out column {name!r}, which holds lists" for name in nested]
    return Cells(Layout(None, 0, list(frame.columns)), columns, list(records), notes)


def _record(path: Path, number: int, line: str) -> dict[str, Any]:
    # Numbers stay as written: pandas would round a long id once its column has a gap.
    try:
        record = json.loads(line, parse_int=str, parse_float=str)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise InputError(f'{path}, line {number} is not one JSON object, such as {{"amount": 5}}.')
    return record
