"""Dates as people write them. This module imports no TensorFlow.

The patterns are RE2, which both Arrow and TensorFlow run, so a file and a request to an export are read alike.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from mtd_tf.core.errors import InputError
from mtd_tf.data.settings import DateOrder

ORDERS: dict[DateOrder, str] = {"dmy": "day", "mdy": "month", "ymd": "year"}
"""What comes first in each order."""

_MONTHS = (
    *("jan(?:uary)?", "feb(?:ruary)?", "mar(?:ch)?", "apr(?:il)?", "may", "june?", "july?", "aug(?:ust)?"),
    *("sep(?:t|tember)?", "oct(?:ober)?", "nov(?:ember)?", "dec(?:ember)?"),
)
_ZONE = "(?:utc|[a-z]{1,3}t)?"
_TIME = (
    r"(?:T|:|,? (?:at |- )?)(?P<hour>\d\d?):(?P<minutes>\d\d[\d:.,]*) ?(?:(?P<half>[ap])\.?m\.?)? ?"
    rf"{_ZONE}(?P<offset>[\d:.,+Z -]*){_ZONE}"
)
STANDARD = rf"(?i)^(?P<year>\d{{4}})-(?P<month>\d\d?)-(?P<day>\d\d?)(?:{_TIME})?$"
"""A date after `rewrites`."""
BLANK = r"^\D*$"
"""A cell without a digit, such as `NA`, is empty."""
_ROUGHLY = rf"(?i)\d[-/.年] ?\d+[-/.月] ?\d|^\s*\d{{7,14}}(?:\.0|[T ].*)?\s*$|(?:{'|'.join(_MONTHS)}).*\d"


def rewrites(order: DateOrder | None, *, month_names: bool = True) -> list[tuple[str, str]]:
    """Patterns and their replacements, which in turn bring a date to the `STANDARD` form.

    Without an `order`, only dates that have one reading get there. In between, March is `<3>`, and `@` marks a year
    that may lack its century. The patterns for `month_names` take a twentieth of a second to compile.
    """
    part, year, gap, rest = r"(\d\d?)", r"(\d{4}|\d\d)", "[-/.] ?", "([ Tt,:].*|)$"
    names = _MONTHS if month_names else ()
    space, month = "[-/., ]*", r"<(\d+)>"
    steps = [
        (r"[\s\pZ]+", " "),
        ("^ | $", ""),
        (r"(?i)^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ", ""),
        (r"(?i)(\d)(?:st|nd|rd|th)\b(?: of)?", r"\1"),
        (r"(?i) (\d\d?) ?([ap]\.?m)", r" \1:00 \2"),
        *((rf"(?i)(^|\PL){name}(\PL)", rf"\1<{number}>\2") for number, name in enumerate(names, 1)),
        (r"^(\d{8})\.0$", r"\1"),
        (r"^(\d{8})[T ]?(\d\d)(\d\d)(\d\d)(Z?)(?:\.0)?$", r"\1 \2:\3:\4\5"),
        (r"^(\d{8})[T ]?(\d\d)(\d\d)(Z?)(?:\.0)?$", r"\1 \2:\3\4"),
        (rf"^((?:19|20)\d\d)(0\d|1[0-2])(\d\d){rest}", r"\1-\2-\3\4"),
        (rf"^{part}(\d\d)((?:19|20)\d\d)(?:\.0)?{rest}", r"\1/\2/\3\4"),
        (rf"^(\d{{4}})[-/.年] ?{part}[-/.月] ?{part}[.日]?{rest}", r"\1-\2-\3\4"),
        (rf"^(\d{{4}}){space}{month}{space}{part}{rest}", r"\1-\2-\3\4"),
        (rf"^{month} {part} (\d+:.*) (\d{{4}})$", r"\4-\1-\2 \3"),
        (rf"^{month}{space}{part}[-/., ]+{year}{rest}", r"@\3-\1-\2\4"),
    ]
    if order == "ymd":
        steps.append((rf"^(\d\d){gap}<?{part}>?{gap}{part}{rest}", r"@\1-\2-\3\4"))
    elif order is not None:
        reordered = r"@\3-\2-\1\4" if order == "dmy" else r"@\3-\1-\2\4"
        steps.append((rf"^{part}{gap}{part}{gap}{year}{rest}", reordered))
    steps.append((rf"^{part}{space}{month}{space}{year}{rest}", r"@\3-\2-\1\4"))
    return [*steps, (r"^@(69|[7-9]\d)-", r"19\1-"), (r"^@(\d\d)-", r"20\1-"), ("^@", "")]


def in_words(order: DateOrder | None) -> str:
    """Completes "This is not a date ..."."""
    examples = {"dmy": "31/01/2024", "mdy": "01/31/2024", "ymd": "24/01/31", None: "2024/1/31"}
    return f"with the {ORDERS[order or 'ymd']} first, such as {examples[order]} or 2024-01-31 14:05"


def cells_as_text(cells: pd.Series) -> pd.Series:
    """The cells as text, with the empty string for those that are `BLANK`."""
    codes, distinct = pd.factorize(cells)
    text = pa.array([*map(str, distinct), ""], pa.large_string())
    text = pc.if_else(pc.match_substring_regex(text, BLANK), "", text)
    return pd.Series(np.array(text.to_pylist(), object)[codes], cells.index, object, cells.name)


def may_be_dates(text: pd.Series) -> bool:
    """A quick test on a few filled cells, which most columns fail."""
    return bool(len(text)) and np.mean(pc.match_substring_regex(pa.array(text, pa.string()), _ROUGHLY)) > 0.5


@dataclass(frozen=True)
class Dates:
    """A column of text, read as dates in one order."""

    hours: np.ndarray
    """Each date and its hour as they are written, whatever the offset. NaT where a cell is no date."""
    rest: np.ndarray
    """What follows the hour in ISO 8601: the minutes, and any seconds and offset."""

    @classmethod
    def read(cls, text: pd.Series, order: DateOrder | None) -> Self:
        codes, distinct = pd.factorize(text)
        cells = pa.array(distinct.to_numpy(object), pa.large_string())
        is_other = pc.invert(pc.match_substring_regex(cells, STANDARD))
        others = cells.filter(is_other)
        has_names = pc.any(pc.match_substring_regex(others, "|".join(_MONTHS), ignore_case=True)).as_py()
        for pattern, replacement in rewrites(order, month_names=bool(has_names)):
            others = pc.replace_substring_regex(others, pattern, replacement)
        found = pc.extract_regex(pc.replace_with_mask(cells, is_other, others), STANDARD)
        fields = {key.name: part.fill_null("") for key, part in zip(found.type, found.flatten(), strict=True)}
        year, month, day, hour = (
            np.asarray(pc.utf8_lpad(fields[name], 1, "0").cast(pa.int64()))
            for name in ("year", "month", "day", "hour")
        )
        is_am, is_pm = (np.asarray(pc.equal(pc.utf8_lower(fields["half"]), half)) for half in "ap")
        start = (12 * (year - 1970) + month - 1).astype("datetime64[M]")
        days = start.astype("datetime64[D]") + (day - 1).astype("timedelta64[D]")
        is_day = (month >= 1) & (month <= 12) & (days.astype(start.dtype) == start)
        is_valid = is_day & (hour < np.where(is_am, 13, 24))
        hours = days + np.where(is_am | is_pm, hour % 12 + 12 * is_pm, hour).astype("timedelta64[h]")
        minutes = np.asarray(pc.utf8_lpad(fields["minutes"], 2, "0"), object)
        rest = minutes + np.asarray(fields["offset"], object)
        return cls(np.where(is_valid, hours, np.datetime64("NaT", "h"))[codes], rest[codes])

    @property
    def is_read(self) -> np.ndarray:
        return ~np.isnat(self.hours)


def read_in_orders(text: pd.Series) -> dict[DateOrder | None, np.ndarray]:
    """For no order and for each, which cells are dates."""
    plain = Dates.read(text, None).is_read
    found: dict[DateOrder | None, np.ndarray] = {None: plain}
    for order in ORDERS:
        found[order] = plain.copy()
        found[order][~plain] = Dates.read(text[~plain], order).is_read
    return found


def shown_order(text: pd.Series, origin: str) -> DateOrder | None:
    """The order in which most cells are dates, or `None` if they need none. Where several do, it is an error."""
    found = read_in_orders(text)
    most = max(map(np.sum, found.values()))
    if found[None].sum() == most:
        return None
    first, *others = (order for order in ORDERS if found[order].sum() == most)
    if others:
        cell, orders = text[found[first] & ~found[None]].iloc[0], (first, *others)
        raise InputError(
            f"{origin}, column {text.name!r}: dates such as {cell[:60]!r} could have "
            f"{' or '.join(f'the {ORDERS[order]}' for order in orders)} first. Write them as 2024-01-31, or for a "
            f"table give the order ({' or '.join(orders)}), as in --set 'table.date_order.{text.name}={first}'."
        )
    return first
