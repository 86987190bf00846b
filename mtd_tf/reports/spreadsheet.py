"""CSV that a spreadsheet cannot mistake for formulas."""

import re

import pandas as pd

_STARTS_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?")
# A spreadsheet that expects semicolons would start a new cell there.
_AFTER_SEPARATOR = re.compile(r"(?<=[;\t])(?=[\s\"]*[=+@])")


def as_text(cell: object) -> object:
    if not isinstance(cell, str) or _NUMBER.fullmatch(cell):
        return cell
    return "'" * bool(_STARTS_FORMULA.match(cell)) + _AFTER_SEPARATOR.sub("'", cell)


def safe_csv(table: pd.DataFrame, *, header: bool = True) -> str:
    """`table` as CSV. Text that would start a formula gets a leading apostrophe; numbers such as -1 do not."""
    safe = table.apply(_as_texts).rename(columns=as_text)
    return safe.to_csv(index=False, header=header, lineterminator="\n")


def _as_texts(column: pd.Series) -> pd.Series:
    if column.dtype.kind in "biuf":
        return column
    return column.map({cell: as_text(cell) for cell in column.unique()})
