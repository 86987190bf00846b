"""Numbers as people write them: with either decimal mark, grouped digits, or a currency or percent sign."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

_MISSING_WORDS = ("na", "n/a", "#n/a", "#div/0!", "<na>", "nan", "null", "none")
_MISSING_MARKS = ("", "?", "-", "--", ".", "\u2013", "\u2014")
_WORDS = {"true": 1.0, "false": 0.0} | {
    sign + word: float(f"{sign}inf") for sign in ("", "+", "-") for word in ("inf", "infinity", "\u221e")
}
_GAPS = " '\u00a0\u202f\u2019"
_PLAIN = r"^-?[0-9]{1,30}(\.[0-9]{1,30})?$"
_GROUPED = r"^-?[1-9][0-9]{0,2}\.[0-9]{3}$"


@dataclass(frozen=True)
class Numerals:
    """A column of text, read as numbers under each decimal mark. Each distinct cell is read once."""

    codes: np.ndarray
    """For each row, its place in the arrays below."""
    missing: np.ndarray
    readings: dict[str, np.ndarray]
    """By decimal mark. NaN where a cell is missing or is no number."""

    @classmethod
    def of(cls, codes: np.ndarray, distinct: pd.Series) -> Self:
        """Most cells are plain numbers, which Arrow reads many times as fast."""
        cells = pa.array(distinct, pa.large_string())
        is_plain = pc.and_not(*(pc.match_substring_regex(cells, form) for form in (_PLAIN, _GROUPED)))
        values = np.asarray(pc.if_else(is_plain, cells, "nan").cast(pa.float64())).copy()
        readings = {".": values, ",": np.where(np.asarray(pc.match_substring(cells, ".")), np.nan, values)}
        missing = np.asarray(pc.equal(cells, "")).copy()
        if (others := ~np.asarray(is_plain) & ~missing).any():
            found = cls._of_any(codes, distinct[others])
            missing[others] = found.missing
            for mark in readings:
                readings[mark][others] = found.readings[mark]
        return cls(codes, missing, readings)

    @classmethod
    def _of_any(cls, codes: np.ndarray, distinct: pd.Series) -> Self:
        text = distinct.str.lower()
        missing = text.isin(_MISSING_WORDS + _MISSING_MARKS).to_numpy(bool)
        words = text.map(_WORDS).to_numpy(float, na_value=np.nan)
        text = text.str.replace("\u2212", "-").str.replace("[ \u00a0]?[$€£¥][ \u00a0]?", "", regex=True)
        text = text.str.replace(r"^\((.+)\)$", r"-\1", regex=True)
        divisor = np.where(text.str.endswith("%").to_numpy(bool), 100, 1)
        text = text.str.replace("[ \u00a0]?%$", "", regex=True)
        readings = {mark: np.where(np.isnan(words), _read(text, mark) / divisor, words) for mark in ".,"}
        return cls(codes, missing, readings)

    def unread(self, mark: str) -> np.ndarray:
        """For each distinct cell, whether it holds something other than a number."""
        return np.isnan(self.readings[mark]) & ~self.missing

    @property
    def best_mark(self) -> str:
        return min(".,", key=lambda mark: self.unread(mark)[self.codes].sum())

    @property
    def marks(self) -> list[str]:
        """The decimal marks under which every cell is a number."""
        return [mark for mark in ".," if not self.unread(mark).any()]

    @property
    def ambiguous(self) -> np.ndarray:
        """For each distinct cell, whether it is another number under each mark."""
        return np.abs(np.nan_to_num(self.readings["."]) - np.nan_to_num(self.readings[","])) > 0

    @property
    def mostly_numbers(self) -> bool:
        unread, filled = self.unread(self.best_mark), ~self.missing
        most_rows_read = unread[self.codes].sum() <= 0.2 * filled[self.codes].sum()
        return bool(most_rows_read and unread.sum() <= filled.sum() / 3)


def _read(text: pd.Series, mark: str) -> np.ndarray:
    groups = f"[{',' if mark == '.' else '.'}{_GAPS}]"
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{groups}[0-9]{{3}})+)"
    fits = text.str.fullmatch(rf"[-+]?(?:{whole}(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:e[-+]?[0-9]+)?")
    plain = text.where(fits, "nan").str.replace(groups, "", regex=True).str.replace(",", ".")
    return plain.to_numpy(object).astype(float)


def shown_mark(columns: Iterable[Numerals]) -> str | None:
    """The decimal mark that a file's columns leave no doubt about, if they agree on one."""
    shown = {column.marks[0] for column in columns if len(column.marks) == 1}
    return shown.pop() if len(shown) == 1 else None
