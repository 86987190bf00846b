"""From a frame, a file or its chunks to typed columns. This module imports no TensorFlow."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.data.sheets import find_column, is_named_like_an_id, read_sheet_in_blocks
from mtd_tf.modalities.table.reading.dates import with_date_parts
from mtd_tf.modalities.table.reading.numerals import Numerals, shown_mark
from mtd_tf.modalities.table.schema import category_key
from mtd_tf.modalities.table.settings import (
    ENCODED_CATEGORIES,
    MAX_CATEGORIES,
    MAX_COLUMNS,
    MAX_MAGNITUDE,
    ColumnType,
    TableSettings,
)

Columns = dict[str, np.ndarray]
"""A table's raw form: float32 with NaN for numbers, and objects of `str` with "" for categories."""

_ROWS_TO_TELL_AN_ID = 20
_LEAST_COVERED = 0.1


def positional_names(width: int) -> list[str]:
    return [f"x{place}" for place in range(width)]


def as_frame(x: Any) -> pd.DataFrame:
    """A DataFrame, a dict of columns or a matrix, with text for names and rows counted from 0."""
    if isinstance(x, pd.DataFrame):
        frame = x.reset_index(drop=True)
    elif hasattr(x, "keys"):
        arrays = {name: np.asarray(x[name]) for name in x}
        shapes = {name: array.shape for name, array in arrays.items()}
        are_columns = all(shape and shape[1:] in ((), (1,)) for shape in shapes.values())
        if not are_columns or len({shape[0] for shape in shapes.values()}) != 1:
            raise InputError(f"A table's columns must each hold one value per row. Received shapes: {shapes}")
        frame = pd.DataFrame({name: array.ravel() for name, array in arrays.items()})
    else:
        matrix = np.asarray(x)
        if matrix.ndim not in (1, 2):
            raise InputError(f"A table must have the shape (rows, columns). Received: {matrix.shape}")
        frame = pd.DataFrame(matrix)
        frame.columns = positional_names(frame.shape[1])
    if frame.empty:
        raise InputError(f"The table is empty: it has {len(frame)} rows and {frame.shape[1]} columns.")
    names = [str(name) for name in frame.columns]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"The table has more than one column named {repeated[0]!r}. Rename all but one.")
    return frame.set_axis(names, axis=1)


def rounded(x: Columns) -> Columns:
    """The columns as members take them, with the numbers in float32."""
    return {
        name: column if column.dtype == object else column.astype(np.float32) for name, column in x.items()
    }


def typed_columns(frame: pd.DataFrame, settings: TableSettings, origin: str) -> tuple[Columns, TableSettings]:
    """Every row of `frame` with its numbers in float64, and the settings that bring other tables to the same form."""
    separator = frame.attrs.get("separator")
    frame, settings = with_date_parts(frame, settings, origin)
    if settings.other_columns == "infer":
        _check_width(frame.shape[1] - (len(settings.columns) - len(settings.inputs)), origin)
        declared = {find_column(frame, name, origin): name for name in settings.columns}
        sources = {declared.get(source, source): source for source in frame.columns}
    else:
        sources = {name: find_column(frame, name, origin) for name in settings.inputs}
    columns = {name: _Column(frame[source], origin) for name, source in sources.items()}
    types = {name: settings.columns.get(name) or column.inferred_type() for name, column in columns.items()}
    if settings.other_columns == "infer":
        settings = settings.model_copy(update={"columns": types, "other_columns": "ignore"})
    if not settings.inputs:
        raise InputError(f"{origin} has no column to learn from. Set the types in table.columns.")
    _check_width(len(settings.inputs), origin)
    if {"class_name", "config"} <= set(settings.inputs):
        raise InputError(f"{origin}: Keras cannot reload inputs named 'class_name' and 'config'. Rename one.")

    written = [c.numerals for name, c in columns.items() if types[name] == "number" and not c.is_numeric]
    mark = settings.decimal or shown_mark(written)
    for name, column in columns.items():
        if settings.decimal and types[name] == "number":
            column.demand_mark(settings.decimal)
    # Semicolons are what spreadsheets write where 1.234 may mean over a thousand.
    trusts_points = separator != ";"
    x = {
        name: columns[name].numbers(mark, trusts_points, settings.infinity == "clip")
        if kind == "number"
        else columns[name].categories()
        for name, kind in settings.inputs.items()
    }
    return x, settings


def _check_width(width: int, origin: str) -> None:
    if width > MAX_COLUMNS:
        raise InputError(
            f"{origin} has {width:,} input columns, and a table may have at most {MAX_COLUMNS:,}. "
            "Leave some out, or give images and signals as such."
        )


def _spelled(cell: Any) -> str:
    return (cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)).strip()


class _Column:
    def __init__(self, cells: pd.Series, origin: str) -> None:
        self.cells, self.origin = cells, origin
        self.is_numeric = cells.dtype.kind in "biuf"

    @cached_property
    def _factors(self) -> tuple[np.ndarray, pd.Series]:
        """Each row's place among the distinct cells, and those cells as text."""
        codes, distinct = pd.factorize(self.cells)
        spelled = str.strip if isinstance(distinct.dtype, pd.StringDtype) else _spelled
        text = pd.Series([*map(spelled, distinct.to_numpy(object)), ""], dtype="string[pyarrow]")
        return (codes % len(text)).astype(np.int32), text

    @cached_property
    def numerals(self) -> Numerals:
        return Numerals.of(*self._factors)

    def _fault(self, faulty: np.ndarray, problem: str) -> InputError:
        place = int(faulty.argmax())
        cell = _spelled(self.cells.iloc[place])[:60]
        return InputError(
            f"{self.origin}, row {self.cells.index[place]}, column {self.cells.name!r}: {cell!r} {problem}"
        )

    def inferred_type(self) -> ColumnType:
        is_declared_category = isinstance(self.cells.dtype, pd.CategoricalDtype)
        is_number = self.is_numeric or (not is_declared_category and self.numerals.mostly_numbers)
        reason = self._why_no_number() if is_number else self._why_no_category()
        if reason is None:
            return "number" if is_number else "category"
        name = self.cells.name
        log.warning("Left out column %r: %s. To use it, set its type in table.columns", name, reason)
        return "ignore"

    def _why_no_number(self) -> str | None:
        values = self._values(None if self.is_numeric else self.numerals.best_mark)
        if np.isnan(values).all():
            return "it is empty"
        values = values[np.isfinite(values)]
        if len(values) < _ROWS_TO_TELL_AN_ID or (values % 1).any():
            return None
        if (np.diff(values) == 1).all():
            return "it counts the rows, like an id"
        if is_named_like_an_id(self.cells.name) and len(np.unique(values)) > 0.9 * len(values):
            return "it looks like an id"
        return None

    def _why_no_category(self) -> str | None:
        codes, text = self._factors
        is_filled = (text != "").to_numpy(bool)[codes]
        filled = int(is_filled.sum())
        # Members tell only the commonest categories apart, so those must cover enough rows to learn from.
        common = np.sort(np.bincount(codes, is_filled))[-ENCODED_CATEGORIES:].sum()
        most = len(text) if common >= _LEAST_COVERED * filled else MAX_CATEGORIES
        if len(text) - 1 > min(most, max(_ROWS_TO_TELL_AN_ID, filled / 2)):
            return f"with {len(text) - 1:,} different values it looks like an id, a date or free text"
        return None

    def _values(self, mark: str | None) -> np.ndarray:
        if mark is None:
            return self.cells.to_numpy(float, na_value=np.nan)
        return self.numerals.readings[mark][self.numerals.codes]

    def demand_mark(self, mark: str) -> None:
        if not self.is_numeric and self.numerals.marks and mark not in self.numerals.marks:
            unread = self.numerals.unread(mark)[self.numerals.codes]
            raise self._fault(
                unread, f"is not a number with {mark!r} as its decimal mark. Correct it, or table.decimal."
            )

    def numbers(self, file_mark: str | None, trusts_points: bool, takes_infinity: bool) -> np.ndarray:
        values = self._values(None if self.is_numeric else self._mark(file_mark, trusts_points))
        if (too_large := (np.abs(values) > MAX_MAGNITUDE) & ~(np.isinf(values) & takes_infinity)).any():
            raise self._fault(too_large, f"is beyond {MAX_MAGNITUDE:g}. Correct it, or leave the cell empty.")
        return values

    def _mark(self, file_mark: str | None, trusts_points: bool) -> str:
        numerals = self.numerals
        if not numerals.marks:
            raise self._fault(
                numerals.unread(numerals.best_mark)[numerals.codes],
                "is not a number like the rest of the column. Correct it, or leave the cell empty. "
                "To train on the column as categories, set its type in table.columns.",
            )
        if len(numerals.marks) == 1 or not numerals.ambiguous.any():
            return numerals.marks[0]
        if file_mark is None and (not trusts_points or self._factors[1].str.contains(",").any()):
            raise self._fault(
                numerals.ambiguous[numerals.codes],
                "could have a decimal mark or a thousands separator. Give the decimal mark in "
                "table.decimal, or save the numbers with a decimal point in a file separated by commas.",
            )
        return file_mark or "."

    def categories(self) -> np.ndarray:
        codes, text = self._factors
        return np.array([category_key(cell, "exact") for cell in text], object)[codes]


def frames_with_evidence(path: Path, settings: TableSettings) -> Iterator[tuple[pd.DataFrame, int]]:
    """Each chunk, and its length. After that come the rows from elsewhere in the file that show a column's decimal
    mark, so that a chunk reads 1.234 as the whole file would."""
    expected = list(settings.file_columns)
    evidence, has_looked_ahead = None, False
    for frame in read_sheet_in_blocks(path, expected):
        if evidence is None:
            numbers = [name for name, kind in settings.file_columns.items() if kind == "number"]
            evidence = _Evidence(frame, [find_column(frame, name, path) for name in numbers])
        if not has_looked_ahead and evidence.gather(frame):
            has_looked_ahead = True
            for other in read_sheet_in_blocks(path, expected, quietly=True):
                evidence.gather(other)
        yield pd.concat([frame, evidence.rows]), len(frame)


class _Evidence:
    """For each column of numbers, the first row whose cell is a number under only one decimal mark."""

    def __init__(self, frame: pd.DataFrame, columns: list[str]) -> None:
        self.rows, self._undecided = frame.iloc[:0], columns

    def gather(self, frame: pd.DataFrame) -> bool:
        """Keeps the frame's evidence, and says whether it has a cell that only other rows can decide."""
        is_in_doubt, found = False, set()
        for name in list(self._undecided):
            cells = frame[name].str
            if not (has_mark := cells.contains(".", regex=False) | cells.contains(",", regex=False)).any():
                continue
            marked = frame[name][has_mark].drop_duplicates()
            numerals = Numerals.of(np.arange(len(marked)), marked.astype("string[pyarrow]"))
            if (shows := numerals.unread(".") != numerals.unread(",")).any():
                found.add(marked.index[shows.argmax()])
                self._undecided.remove(name)
            else:
                is_in_doubt |= bool(numerals.ambiguous.any())
        if found:
            self.rows = pd.concat([self.rows, frame.loc[sorted(found)]])
        return is_in_doubt
