"""Files of rows and columns as cells of text, for tables and texts. This module imports no TensorFlow."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from mtd_tf.core.errors import InputError, suggest
from mtd_tf.core.progress import log
from mtd_tf.data import delimited
from mtd_tf.data.delimited import TEXT, Chunk, Note, Sheet, is_filled, name_key, reading_text

# A name of the first group wins over those of the second, which may also be ordinary columns.
_LABEL_NAMES = (
    {"label", "labels", "target", "class"},
    {"y", "category", "sentiment", "outcome", "species", "diagnosis", "survived", "churn", "fraud", "spam"},
)
_LABEL_ENDINGS = {"label", "target", "sentiment"}
_TEXT_NAMES = {"text", "tweet", "review", "message", "sentence", "comment", "body", "content"}
_ID_WORDS = {"id", "uuid", "guid", "index", "idx", "rowid", "unnamed"}
_SAMPLE_ROWS = 2000
_BLOCK_BYTES = 16_000_000
_INDEX = "__index_level_"
_PARQUET_ROWS_AT_ONCE = 32_768
_JSON_LINES_AT_ONCE = 5000
# Numbers stay as written: pandas would round a long id once its column has a gap.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str)


def read_sheet(path: Path, expected: Collection[str] = ()) -> pd.DataFrame:
    """A file's cells as text, without the spaces around them. An empty cell is the empty string.

    The index is each row's number, as a spreadsheet shows it. Rows of only empty cells are kept, and so are
    blank lines in a file of one column. `attrs["separator"]` is the separator, if the format has one.

    Args:
        path: A CSV, TSV, .xlsx, .jsonl or Parquet file. The first two may be gzipped.
        expected: Columns that the file should have, if any are known. They settle which row is the header,
            and whether the commas in a file of one column are part of its text.
    """
    return pd.concat(read_sheet_in_chunks(path, expected))


def read_sheet_in_chunks(path: Path, expected: Collection[str] = ()) -> Iterator[pd.DataFrame]:
    """The rows of `read_sheet`, as frames that all have the same columns and at least one row.

    Memory does not grow with the file, unless it is a workbook. A faulty row may raise its error after
    earlier frames were given, and notes on what was skipped are logged after the last frame.

    Args:
        path: As for `read_sheet`.
        expected: As for `read_sheet`.

    Example:
        rows = sum(len(frame) for frame in read_sheet_in_chunks(Path("orders.csv.gz")))
    """
    notes: list[str] = []
    yield from _frames(Path(path), expected, None, notes.append)
    for note in notes:
        log.warning("%s: %s", Path(path).name, note)


def read_sheet_in_blocks(
    path: Path, expected: Collection[str] = (), *, quietly: bool = False
) -> Iterator[pd.DataFrame]:
    """As `read_sheet_in_chunks`, in frames so large that a fixed cost for each column no longer counts."""
    frames = (
        _frames(path, expected, None, lambda _: None) if quietly else read_sheet_in_chunks(path, expected)
    )
    block, size = [], 0
    for frame in frames:
        block.append(frame)
        size += frame.memory_usage(deep=True).sum()
        if size >= _BLOCK_BYTES:
            yield pd.concat(block)
            block, size = [], 0
    if block:
        yield pd.concat(block)


def _frames(
    path: Path, expected: Collection[str], most_rows: int | None, note: Note
) -> Iterator[pd.DataFrame]:
    sheet = _open(path, expected, most_rows)
    names = _column_names(sheet)
    repeated = [name for name, count in Counter(names.values()).items() if count > 1]
    has_rows = False
    for numbers, columns in sheet.chunks(note):
        has_rows |= len(numbers) > 0
        # A faulty row is named first: it may be why the wrong row was taken for the header.
        if repeated or len(numbers) == 0:
            continue
        table = pa.table({name: pc.utf8_trim_whitespace(columns[place]) for place, name in names.items()})
        frame = table.to_pandas().set_axis(pd.Index(numbers))
        frame.attrs["separator"] = sheet.separator
        yield frame
    if not has_rows:
        raise InputError(f"{path} has no rows below its header.")
    if repeated:
        raise InputError(f"{path} has more than one column named {repeated[0]!r}. Rename all but one.")


def _open(path: Path, expected: Collection[str], most_rows: int | None) -> Sheet:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give a .csv, .tsv, .xlsx, .jsonl or .parquet file.")
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".pq"):
        return open_parquet(path, most_rows)
    if suffix == ".jsonl":
        return open_json_lines(path, most_rows)
    return (open_workbook if suffix == ".xlsx" else delimited.open_delimited)(path, expected, most_rows)


def _column_names(sheet: Sheet) -> dict[int, str]:
    """Each column's name by its place. One without a name is kept only if some row fills it."""
    names = {place: " ".join(name.split()) for place, name in enumerate(sheet.header)}
    unused = {place for place, name in names.items() if not name}
    chunks = sheet.chunks(lambda _: None)
    while unused and (chunk := next(chunks, None)):
        unused = {place for place in unused if not is_filled(chunk[1][place]).any()}
    return {place: name or f"unnamed {place + 1}" for place, name in names.items() if place not in unused}


def find_column(frame: pd.DataFrame, name: str, path: Path | str) -> str:
    """The frame's own spelling of `name`. Letter case, spaces and underscores may differ."""
    if name in frame.columns:
        return name
    matches = [column for column in frame.columns if name_key(column) == name_key(name)]
    if len(matches) > 1:
        raise InputError(f"{path} has several columns that could be {name!r}: {matches}. Rename all but one.")
    if not matches:
        raise InputError(f"{path} has no column {name!r}. {suggest(name, map(str, frame.columns))}")
    return matches[0]


def find_label(frame: pd.DataFrame, label: str | None, path: Path | str) -> str:
    """The column named `label`, or else the one that has a usual name for a label."""
    if label is not None:
        return find_column(frame, label, path)
    candidates = _label_candidates(frame)
    if len(candidates) > 1:
        raise InputError(
            f"{path} has several columns that could hold the class: {', '.join(candidates)}. "
            "Choose one with --label."
        )
    if not candidates:
        names = [*map(str, frame.columns)]
        shown = names if len(names) <= 30 else [*names[:20], "...", *names[-9:]]
        raise InputError(
            f"Cannot tell which column of {path} holds the class. Name it with --label. "
            f"The columns are: {', '.join(shown)}."
        )
    return candidates[0]


def _label_candidates(frame: pd.DataFrame) -> list[str]:
    keys = {column: name_key(column) for column in frame.columns}
    coordinates = {"y"} if "x" in keys.values() else set()
    for names in _LABEL_NAMES:
        if found := [column for column, key in keys.items() if key in names - coordinates]:
            return found
    return [column for column in frame.columns if _LABEL_ENDINGS.intersection(name_words(column)[-1:])]


def name_words(name: object) -> list[str]:
    """The words of a column's name, whether it is in snake case, in camel case or spaced."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)).casefold())


def is_named_like_an_id(name: object) -> bool:
    words = name_words(name)
    return bool(_ID_WORDS.intersection(words[:1] + words[-1:]))


def looks_like_text(frame: pd.DataFrame) -> bool:
    """Whether the inputs are mainly one column of free text. `frame` should not hold the label."""
    frame = frame.iloc[:: max(1, len(frame) // _SAMPLE_ROWS)]
    features = [name for name in frame.columns if not is_named_like_an_id(name)]
    for name in features:
        cells = [cell for cell in frame[name] if isinstance(cell, str) and any(map(str.isalpha, cell))]
        if 2 * len(cells) <= len(frame):
            continue
        words = sum(len(cell.split()) for cell in cells) / len(cells)
        is_varied = len(set(cells)) > min(100, len(cells) // 4)
        is_named = bool(_TEXT_NAMES.intersection(name_words(name)))
        # Beside several measurements, prose is a remark on the row. A text may have a few counts beside it.
        if sum(_holds_numbers(frame[other]) for other in features) >= (5 if is_named else 2):
            continue
        # Names and addresses have a few words too, so short texts count only when little else is there.
        if (is_varied and words >= 8) or (len(features) == 1 and (is_named or (is_varied and words >= 2))):
            return True
        if is_named and is_varied and words >= 2 and len(features) <= 4:
            return True
    return False


def _holds_numbers(cells: pd.Series) -> bool:
    return cells.astype(str).str.fullmatch(r"\W*\d[\d.,]*\W*").mean() > 0.5 and cells.nunique() > 5


def holds_text(path: Path, label: str | None) -> bool:
    """Whether a file holds texts and not a table, judged from its first rows."""
    frame = pd.concat(_frames(path, [label] if label else [], _SAMPLE_ROWS, lambda _: None))
    labels = _label_candidates(frame) if label is None else [find_column(frame, label, path)]
    return looks_like_text(frame.drop(columns=labels))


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
        [name for name, grid in grids.items() if delimited.header_naming(grid, expected)]
        or [name for name, grid in grids.items() if len(grid[0][1]) > 1]
        or list(grids)
    )
    if len(chosen) > 1:
        raise InputError(
            f"{path} has several sheets that could hold the data: {', '.join(map(str, chosen))}. "
            "Save the one that you mean as a file of its own."
        )
    return delimited.open_grid(path, grids[chosen[0]], expected)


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
