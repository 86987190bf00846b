"""A table's export: one named input per column. It reads dates as `data/dates.py` reads them from a file."""

import re

import numpy as np
import tensorflow as tf

from mtd_tf.data.dates import BLANK, STANDARD, in_words, rewrites
from mtd_tf.data.settings import DateOrder
from mtd_tf.modalities.table.members.layers import tidied
from mtd_tf.modalities.table.reading.dates import order_of
from mtd_tf.modalities.table.settings import TableSettings
from mtd_tf.serving.signature import Signature, demand, demand_shape

_DAYS = (31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)


def parts_in_graph(name: str, text: tf.Tensor, order: DateOrder | None = None) -> dict[str, tf.Tensor]:
    """Each part as float32, and NaN where the date is empty."""
    message = f"`{name}` must hold dates {in_words(order)}, or be empty."
    is_empty = tf.strings.regex_full_match(text, BLANK)
    text = tf.where(is_empty, "2001-01-01", text)
    for pattern, replacement in rewrites(order):
        text = tf.strings.regex_replace(text, pattern, replacement)
    text = demand(tf.strings.regex_full_match(text, STANDARD), message, text)
    groups = re.compile(STANDARD).groupindex
    year, month, day, hour = (
        tf.strings.to_number(tf.strings.regex_replace(text, STANDARD, f"0\\{groups[part]}"), tf.int32)
        for part in ("year", "month", "day", "hour")
    )
    half = tf.strings.lower(tf.strings.regex_replace(text, STANDARD, f"\\{groups['half']}"))
    hour = demand(hour < tf.where(half == "a", 13, 24), message, hour)
    hour = tf.where(half == "", hour, hour % 12 + tf.where(half == "p", 12, 0))
    is_leap = (year % 4 == 0) & ((year % 100 != 0) | (year % 400 == 0))
    days = tf.gather(_DAYS, (month - 1) % 12) + tf.cast(is_leap & (month == 2), tf.int32)
    day = demand((month >= 1) & (month <= 12) & (day >= 1) & (day <= days), message, day)
    # Zeller's congruence, in which a year starts in March. Monday is 0.
    year -= tf.cast(month < 3, tf.int32)
    weekday = (day + 13 * ((month + 9) % 12 + 4) // 5 + year + year // 4 - year // 100 + year // 400 + 5) % 7
    parts = {"weekday": weekday, "hour": hour, "month": month}
    return {part: tf.where(is_empty, np.nan, tf.cast(value, tf.float32)) for part, value in parts.items()}


def dates_with(parts: dict[str, np.ndarray]) -> np.ndarray:
    """Dates that have those parts, for a request."""
    first = next(iter(parts.values()))
    weekday, hour, month = (
        np.nan_to_num(parts.get(part, np.ones(len(first))), nan=1).astype(int)
        for part in ("weekday", "hour", "month")
    )
    starts = (np.datetime64("2023-12") + month).astype("datetime64[D]")
    days = starts + (weekday - 3 - starts.astype(int)) % 7  # Day 0 was a Thursday.
    written = np.datetime_as_string(days + 60 * hour.astype("m8[m]"))
    return np.where(np.isnan(first), "", written).astype(object)


def column_signature(spec: dict[str, tf.TensorSpec], settings: TableSettings) -> Signature:
    parts = {name: source for name, source in settings.date_parts.items() if name in spec}
    dates = dict.fromkeys((date for date, _ in parts.values()), tf.TensorSpec([None], tf.string))
    plain = {
        name: tf.TensorSpec([None], tf.string if part.dtype == tf.string else tf.float32)
        for name, part in spec.items()
        if name not in parts
    }
    specs = plain | dates

    def prepare(request: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        columns = {name: demand_shape(request[name], (), name) for name in specs}
        first = next(iter(columns))
        read = {date: parts_in_graph(date, columns[date], order_of(date, settings)) for date in dates}
        columns |= {name: read[date][part] for name, (date, part) in parts.items()}
        rows = tf.size(columns[first])
        return {name: _checked(name, columns[name], spec[name], first, rows, settings) for name in spec}

    def as_request(x: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        request = {name: x[name].ravel().astype(part.dtype.as_numpy_dtype) for name, part in plain.items()}
        for date in dates:
            of_date = {part: x[name].ravel() for name, (source, part) in parts.items() if source == date}
            request[date] = dates_with(of_date)
        return request

    return Signature(specs, prepare, as_request)


def _checked(
    name: str, column: tf.Tensor, spec: tf.TensorSpec, first: str, rows: tf.Tensor, settings: TableSettings
) -> tf.Tensor:
    column = demand(tf.size(column) == rows, f"`{name}` must have as many rows as `{first}`.", column)
    if spec.dtype.is_integer:
        in_range = (column >= float(spec.dtype.min)) & (column <= float(spec.dtype.max))
        fits = (column == tf.round(column)) & in_range
        column = demand(fits, f"`{name}` must hold whole numbers that fit in {spec.dtype.name}.", column)
    elif spec.dtype == tf.string:
        # A run may hold members that were stored before they did this themselves.
        column = tidied(column) if settings.spelling == "exact" else column
    elif settings.infinity == "refuse":
        message = f"`{name}` must not hold infinity. Send NaN for a missing number."
        column = demand(~tf.math.is_inf(column), message, column)
    return tf.reshape(tf.cast(column, spec.dtype), (-1, *spec.shape[1:]))
