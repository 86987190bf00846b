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


def safe_csv(table: pd.DataFrame) -> str:
    """`table` as CSV. Text that would start a formula gets a leading apostrophe; numbers such as -1 do not."""
    return table.map(as_text).rename(columns=as_text).to_csv(index=False, lineterminator="\n")
