"""Splitting by time: training on the past, and testing on the future."""

from dataclasses import replace

import numpy as np
import pandas as pd

from mtd_tf.core.errors import InputError
from mtd_tf.data.dates import Dates, in_words, shown_order
from mtd_tf.data.labels import as_text
from mtd_tf.data.rows import Rows
from mtd_tf.data.settings import DataSettings, DateOrder
from mtd_tf.data.sheets import find_column


def split_by_time(rows: Rows, column: str, settings: DataSettings, order: DateOrder | None = None) -> Rows:
    """The latest rows are for testing, and those before them for validation. Rows of one time stay together."""
    if rows.details is None or rows.details.columns.empty:
        raise InputError(f"data.time names the column {column!r}, and this data has no columns.")
    column, is_used = find_column(rows.details, column, "data.time: the data"), np.asarray(rows.labels) != ""
    _, places, counts = np.unique(
        _times(rows.details[column][is_used], order), return_inverse=True, return_counts=True
    )
    if len(counts) < 3:
        raise InputError(
            f"data.time: {column!r} holds {len(counts)} different times, and three splits need 3."
        )
    earlier, past = (np.cumsum(counts) - counts) / counts.sum(), 1 - settings.test_share
    test = np.clip(np.abs(earlier - past).argmin(), 2, None)
    validation = np.clip(
        np.abs(earlier - earlier[test] * (1 - settings.validation_share)).argmin(), 1, test - 1
    )
    part = np.full(len(is_used), "train", object)
    part[is_used] = np.select([places >= test, places >= validation], ["test", "validation"], "train")
    return replace(rows, part=part, split_column=None, time_column=column)


def _times(cells: pd.Series, order: DateOrder | None) -> np.ndarray:
    """Numbers, or dates as instants."""
    text = pd.Series(as_text(cells), cells.index, object, cells.name)
    times = numbers = pd.to_numeric(text, errors="coerce")
    if order or numbers.isna().any():
        standard = text.str.replace(r"\s*UTC$", "", regex=True).where(text.str.match(r"\d{4}\D"), "")
        instants = _instants(standard)
        if (is_other := instants.isna().to_numpy()).any():
            order = order or shown_order(text[is_other], "data.time")
            dates = Dates.read(text[is_other], order)
            standard[is_other] = np.datetime_as_string(dates.hours).astype(object) + ":" + dates.rest
            instants = _instants(standard)
        times = instants if order or instants.count() > numbers.count() else numbers
    if times.isna().any():
        place = int(times.isna().argmax())
        raise InputError(
            f"Row {cells.index[place]}, column {cells.name!r}: {text.iloc[place][:60]!r} is no time. data.time "
            f"needs a number in every row, or a date {in_words(order)}."
        )
    return times.to_numpy()


def _instants(text: pd.Series) -> pd.Series:
    """From ISO 8601, in UTC."""
    dates = pd.to_datetime(text.str.replace(",", "."), errors="coerce", format="ISO8601", utc=True)
    return dates.dt.tz_localize(None)
