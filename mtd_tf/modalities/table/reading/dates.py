"""A column of dates gives its weekday, hour and month. This module imports no TensorFlow."""

import re

import numpy as np
import pandas as pd

from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.data.dates import Dates, cells_as_text, in_words, may_be_dates, read_in_orders, shown_order
from mtd_tf.data.delimited import name_key
from mtd_tf.data.settings import DateOrder
from mtd_tf.data.sheets import find_column, is_named_like_an_id, name_words
from mtd_tf.modalities.table.settings import DATE_PARTS, ColumnType, TableSettings, part_name

_LEAST_FILLED = 0.98
_LEAST_READ = 0.9
"""With this share of dates in a column, any other cell is a typo to report."""
_SAMPLE_ROWS = 200
_SMALLEST_AS_NUMBER = 1_011_900
_DATE_WORD = re.compile(r"(?!update$|candidate$)\w*date|dat(um|etime)|day|dob|dt|time(stamp)?|when|yyyymmdd")
_SERIAL = r"([2-5][0-9]{4}|1[0-9]{9}|1[0-9]{12})([.,][0-9]+)?"
_DAYS_TO_TELL, _MONTHS_TO_TELL = 20, 2
_VERSION, _VERSION_WORDS = r"\d\d?\.\d\d?\.\d\d?", {"version", "ver", "release", "build", "firmware"}


def with_date_parts(
    frame: pd.DataFrame, settings: TableSettings, origin: str
) -> tuple[pd.DataFrame, TableSettings]:
    """`frame` with a column of numbers for each part of a date, and settings that name those and each date's order."""
    columns, orders = dict(settings.columns), dict(settings.date_order)
    infers = settings.other_columns == "infer"
    if infers:
        declared = set(map(name_key, columns))
        stated = {find_column(frame, name, f"table.date_order: {origin}") for name in orders}
        for name in (name for name in frame if name_key(name) not in declared):
            if name in stated:
                columns[name] = "date"
            elif settings.infer_dates and (kind := _type_of_dates(frame[name], origin)):
                columns[name] = kind
    added = {}
    for name in (name for name, kind in list(columns.items()) if kind == "date"):
        wanted = [part for part in DATE_PARTS if part_name(name, part) in columns]
        # A run's copy of data from memory holds the parts, and no longer the date.
        if wanted and all(part_name(name, part) in frame for part in wanted):
            continue
        text, order = cells_as_text(frame[find_column(frame, name, origin)]), order_of(name, settings)
        # Only training settles the order. Later rows must not be read in another.
        is_training = infers or not wanted
        if is_training and order is None and (order := shown_order(text, origin)):
            orders[name] = order
        times = _times(text, order, origin)
        for part in dict.fromkeys(wanted + _useful_parts(times) if is_training else wanted):
            added[part_name(name, part)] = getattr(times.dt, part).astype(float)
            columns.setdefault(part_name(name, part), "number")
    settings = settings.model_copy(update={"columns": columns, "date_order": orders})
    return frame.assign(**added) if added else frame, settings


def order_of(column: str, settings: TableSettings) -> DateOrder | None:
    orders = (order for name, order in settings.date_order.items() if name_key(name) == name_key(column))
    return next(orders, None)


def _type_of_dates(cells: pd.Series, origin: str) -> ColumnType | None:
    """`None` unless the column holds dates."""
    is_named = any(map(_DATE_WORD.fullmatch, name_words(cells.name)))
    if cells.dtype.kind in "biuf" and not is_named and not (cells >= _SMALLEST_AS_NUMBER).any():
        return None
    sample = cells_as_text(cells.iloc[:: max(1, len(cells) // _SAMPLE_ROWS)])
    sample = sample[sample != ""]
    if is_named and len(sample) and sample.str.fullmatch(_SERIAL).all():
        log.warning(
            "Column %r is read as numbers. If they are a spreadsheet's day numbers or Unix times, write them as "
            "dates, such as 2024-01-31 14:05",
            cells.name,
        )
    if not may_be_dates(sample) or _share_of_dates(sample) < _LEAST_READ / 2:
        return None
    text = cells_as_text(cells)
    filled = text[text != ""]
    if _share_of_dates(filled) < _LEAST_READ:
        return None
    is_version = not is_named and _VERSION_WORDS.intersection(name_words(cells.name))
    if is_version and sample.str.fullmatch(_VERSION).all():
        return None
    if not is_named and sample.str.fullmatch(rf"[0-9]+(\.0)?|{_VERSION}").all() and not _span_months(filled):
        raise InputError(
            f"{origin}, column {cells.name!r}: values such as {sample.iloc[0]!r} could be dates, or numbers or codes. "
            f"Give the type (date, number, category or ignore), as in --set 'table.columns.{cells.name}=date'."
        )
    if len(filled) < _LEAST_FILLED * len(text):
        log.warning(
            "Left out column %r: its dates have gaps, so they may be filled in only after the label is known. If "
            "they are known when you predict, set the column to `date` in table.columns",
            cells.name,
        )
        return "ignore"
    return "date"


def _share_of_dates(text: pd.Series) -> float:
    return float(np.any([*read_in_orders(text).values()], axis=0).mean())


def _span_months(text: pd.Series) -> bool:
    """Whether numbers such as 20240304 keep to the calendar too often for a count or a code."""
    days = np.unique((dates := Dates.read(text, None)).hours[dates.is_read])
    is_varied = len(days) >= _DAYS_TO_TELL and len(np.unique(days.astype("datetime64[M]"))) >= _MONTHS_TO_TELL
    return is_varied and not is_named_like_an_id(text.name)


def _times(text: pd.Series, order: DateOrder | None, origin: str) -> pd.Series:
    dates = Dates.read(text, order)
    if (faulty := ~dates.is_read & (text != "").to_numpy(bool)).any():
        raise InputError(
            f"{origin}, row {text.index[faulty.argmax()]}, column {text.name!r}: {text.iloc[faulty.argmax()][:60]!r} "
            f"is not a date {in_words(order)}. Correct it or leave the cell empty. To train without the column, "
            "set it to `ignore` in table.columns."
        )
    return pd.Series(dates.hours.astype("datetime64[s]"), text.index)


def _useful_parts(times: pd.Series) -> list[str]:
    """Within one year, the month says only how late a row is, which the future will not repeat."""
    has_seasons = times.max() - times.min() > np.timedelta64(365, "D")
    is_useful = {"weekday": True, "hour": times.dt.hour.nunique() > 1, "month": has_seasons}
    return [part for part in is_useful if is_useful[part]]
