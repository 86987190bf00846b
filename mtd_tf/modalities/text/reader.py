"""Reads texts: a column of a sheet, the lines of a .txt file, or strings in memory."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.data.delimited import name_key, reading_text
from mtd_tf.data.sheets import find_column, find_label, is_named_like_an_id, read_sheet, read_sheet_in_blocks
from mtd_tf.modalities.text.settings import MAX_CHARACTERS

_USUAL_NAME = re.compile(r"text|tweet|review|message|sentence|comment|body|content", re.IGNORECASE)
_SURROGATE = re.compile("[\ud800-\udfff]")
_QUOTED = re.compile(r'"[^"]*(?:"|\Z)')
_SAMPLE_ROWS = 5000
_LINES_AT_ONCE = 16_384
_FEWEST_ROWS = 10
_TOO_GOOD = 0.99
_MOST_LEFT_OUT = 0.05


@dataclass(frozen=True)
class Texts:
    texts: np.ndarray
    column: str | None
    labels: np.ndarray | None = None
    label_column: str | None = None
    details: pd.DataFrame | None = None
    ids: pd.DataFrame | None = None
    too_long: np.ndarray | None = None


def read_labelled(path: Path, column: str | None, label: str | None, longest: int = MAX_CHARACTERS) -> Texts:
    frame = read_sheet(path, [name for name in (column, label) if name])
    label = find_label(frame, label, path)
    named = None if column is None else find_column(frame, column, path)
    if named == label:
        raise InputError(f"Column {label!r} of {path} cannot be both the text and the label.")
    text = named or _text_column(frame.drop(columns=label), path)
    is_empty = frame[text] == ""
    if is_empty.all():
        raise InputError(
            f"Column {text!r} of {path} is empty. Name the text's column with --set text.column=NAME."
        )
    if is_empty.any():
        log.warning(
            "Left out %d rows that have no text, the first in row %d", is_empty.sum(), is_empty.idxmax()
        )
    frame = frame[~is_empty]
    frame = frame[short_enough(frame[text], longest)]
    if column is None:
        _point_out_unused(frame.drop(columns=[text, label]), frame[label])
    texts = _checked(frame[text], path)
    return Texts(texts, text, frame[label].to_numpy(object), label, frame.drop(columns=label))


def _are_too_long(cells: Iterable[Any], longest: int = MAX_CHARACTERS) -> np.ndarray:
    texts = (cell.decode(errors="replace") if isinstance(cell, bytes) else cell for cell in cells)
    return np.array([isinstance(text, str) and len(text) > longest for text in texts], bool)


def marking_too_long(cells: np.ndarray, column: str | None) -> Texts:
    """As `from_memory`, but a text over the limit is marked and left empty."""
    is_long = _are_too_long(cells)
    texts = [_as_text(cell, row) for row, cell in enumerate(np.where(is_long, "", cells))]
    return Texts(np.array(texts, object), column, too_long=is_long)


def short_enough(cells: pd.Series, longest: int) -> np.ndarray:
    """Marks the texts to keep. If many are too long, all are kept for an error: the rest would be a biased set."""
    is_long = _are_too_long(cells, longest)
    if not 0 < is_long.mean() <= _MOST_LEFT_OUT:
        return np.ones(len(cells), bool)
    limit, first = f"{longest:,}", cells.index[is_long.argmax()]
    message = "Left out %d rows whose text has over %s characters, the first in row %s"
    log.warning(message, is_long.sum(), limit, first)
    return ~is_long


def read_unlabelled(path: Path, column: str | None) -> Texts:
    """Every row is kept. A .txt file has a text on each line, unless its first line is a header with `column`.

    Where no column is known, that is a header with "text".
    """
    chunks = list(unlabelled_chunks(path, column, marks=False))
    ids = None if chunks[0].ids is None else pd.concat([chunk.ids for chunk in chunks], ignore_index=True)
    return Texts(np.concatenate([chunk.texts for chunk in chunks]), chunks[0].column, ids=ids)


def unlabelled_chunks(path: Path, column: str | None, *, marks: bool = True) -> Iterator[Texts]:
    """The texts of `read_unlabelled`, a bounded number at a time. With `marks`, one that is too long is no error."""

    def texts_of(cells: pd.Series, name: str | None) -> Texts:
        return marking_too_long(cells.to_numpy(object), name) if marks else Texts(_checked(cells, path), name)

    if path.suffix.lower() == ".txt":
        lines = _lines(path)
        first = list(islice(lines, _SAMPLE_ROWS))
        if not first:
            raise InputError(f"{path} is empty.")
        if not _has_header(first, column or "text", path):
            lines, done = chain(first, lines), 0
            while texts := _next_lines(lines):
                numbers = np.arange(len(texts)) + done + 1
                yield texts_of(pd.Series(texts, numbers, object), column)
                done += len(texts)
            return
    name = column or _text_column(_even_sample(path), path)
    for frame in read_sheet_in_blocks(path, [column] if column else []):
        texts = frame.pop(find_column(frame, name, path))
        ids = [*filter(is_named_like_an_id, frame.columns)]
        yield replace(texts_of(texts, name), ids=frame[ids] if ids else None)


def _next_lines(lines: Iterator[str]) -> list[str]:
    texts, characters = [], 0
    for line in islice(lines, _LINES_AT_ONCE):
        texts.append(line.strip())
        if (characters := characters + len(line)) > MAX_CHARACTERS:
            break
    return texts


def _even_sample(path: Path) -> pd.DataFrame:
    step = max(1, sum(map(len, read_sheet_in_blocks(path, quietly=True))) // _SAMPLE_ROWS)
    pieces, done = [], 0
    for frame in read_sheet_in_blocks(path, quietly=True):
        pieces.append(frame.take(np.arange(-done % step, len(frame), step)))
        done += len(frame)
    return pd.concat(pieces)


def _has_header(lines: list[str], column: str, path: Path) -> bool:
    """Whether the first line names `column`, alone or among columns that the other lines have too."""
    if name_key(lines[0].strip('" ')) == name_key(column):
        return True
    for separator in "\t;,|":
        names = lines[0].split(separator)
        if name_key(column) not in (name_key(name.strip('" ')) for name in names):
            continue
        rows = _QUOTED.sub("", "\n".join(lines[1:])).split("\n")
        extra = np.array([row.count(separator) + 1 - len(names) for row in rows if row.strip()])
        # A sentence has a space after each comma, and a program writes none.
        is_prose = all(name.startswith(" ") for name in names[1:])
        if not extra.size or (extra < 0).mean() > (0 if is_prose else 0.5):
            continue
        if separator == "\t" or not (is_prose or extra.any()):
            return True
        raise InputError(
            f"Cannot tell whether the first line of {path} is a header or a text. If it is a header, rename the "
            f"file to end in .csv. If each line is a text, add a first line with only the word {column!r}."
        )
    return False


def _lines(path: Path) -> Iterator[str]:
    with reading_text(path), path.open(encoding="utf-8-sig") as file:
        yield from (line.removesuffix("\n") for line in file)


def from_memory(x: Any, column: str | None) -> Texts:
    """Takes strings, bytes, a column of them, or a DataFrame. A missing text is the empty string."""
    cells, column = cells_in_memory(x, column)
    return Texts(np.array([_as_text(cell, row) for row, cell in enumerate(cells)], object), column)


def cells_in_memory(x: Any, column: str | None) -> tuple[np.ndarray, str | None]:
    """One unchecked cell per input, and the column that they came from."""
    if hasattr(x, "keys") and not isinstance(x, pd.Series):
        frame = pd.DataFrame(x).rename(columns=str)
        column = _text_column(frame, "The data") if column is None else find_column(frame, column, "The data")
        x = frame[column]
    cells = np.asarray(x.numpy() if hasattr(x, "numpy") else x, object)
    if cells.ndim == 0 or cells.shape[1:] not in ((), (1,)) or not cells.size:
        raise InputError(f"Expected one string per input. Received: shape={cells.shape}")
    return cells.ravel(), column


def _as_text(cell: Any, row: int) -> str:
    where = f"Input {row} (counted from 0)"
    if isinstance(cell, bytes):
        cell = cell.decode(errors="surrogateescape")
    if not isinstance(cell, str):
        if pd.isna(cell) is not True:
            raise InputError(f"{where} must be a string. Received: {type(cell).__name__}")
        return ""
    if len(cell) > MAX_CHARACTERS:
        raise _too_long(where, len(cell))
    if _SURROGATE.search(cell):
        raise InputError(f"{where} is not valid UTF-8 text.")
    return str(cell)


def _too_long(where: str, length: int) -> InputError:
    return InputError(
        f"{where} has {length:,} characters, and a text may have {MAX_CHARACTERS:,}. Shorten or split it."
    )


def _checked(cells: pd.Series, path: Path) -> np.ndarray:
    lengths = cells.str.len()
    if (too_long := lengths[lengths > MAX_CHARACTERS]).size:
        column = "" if cells.name is None else f", column {cells.name!r}"
        raise _too_long(f"{path}, row {too_long.index[0]}{column}", too_long.iloc[0])
    return cells.to_numpy(object, copy=True)


def _text_column(frame: pd.DataFrame, source: Path | str) -> str:
    """The column with by far the most to read in it, or among near equals the one with a usual name."""
    sample = frame.iloc[:: max(1, len(frame) // _SAMPLE_ROWS)]
    names = [name for name in frame.columns if not is_named_like_an_id(name)] or list(frame.columns)
    letters = {name: _distinct_letters(sample[name].tolist()) for name in names}
    long = [name for name in names if letters[name] and 2 * letters[name] >= max(letters.values())]
    chosen = long if len(long) == 1 else [name for name in long if _USUAL_NAME.search(name)]
    if len(chosen) != 1 and len(names) != 1:
        raise InputError(
            f"{source} has no single column that is clearly the text. Choose among "
            f"{', '.join(long or names) or 'its columns'} with --set text.column=NAME."
        )
    return (chosen or names)[0]


def _distinct_letters(cells: Sequence[Any]) -> int:
    """Repeated cells count once, so that a column of categories counts for little."""
    return sum(sum(map(str.isalpha, cell)) for cell in {cell for cell in cells if isinstance(cell, str)})


def _point_out_unused(others: pd.DataFrame, labels: pd.Series) -> None:
    if len(others.columns):
        log.info("Members read the text alone. Not used: %s", ", ".join(others.columns[:20]))
    rows = np.random.default_rng(0).permutation(np.flatnonzero(labels != ""))[:_SAMPLE_ROWS]
    for name in others.columns:
        if (label := _class_given_away(others[name].iloc[rows], labels.iloc[rows])) is not None:
            log.warning(
                "Column %r gives the label away: it tells %r from the rest. It is not used.", name, label
            )


def _class_given_away(cells: pd.Series, labels: pd.Series) -> str | None:
    """A class that half of the rows' cells teach well enough to pick it out of the other half."""
    for label in labels.value_counts().index[:20]:
        is_it = labels == label
        share = is_it.iloc[::2].groupby(cells.iloc[::2]).mean()
        # A value that was not seen counts as most filled cells do.
        unseen = share.drop("", errors="ignore").mean()
        guess, truth = cells.iloc[1::2].map(share).fillna(unseen) > 0.5, is_it.iloc[1::2]
        is_enough = min(truth.sum(), (~truth).sum()) >= _FEWEST_ROWS
        if is_enough and (guess == truth).groupby(truth).mean().min() >= _TOO_GOOD:
            return label
    return None
