"""A column of dates gives its weekday, hour and month. This module imports no TensorFlow."""

import numpy as np
import pandas as pd

from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.data.delimited import name_key
from mtd_tf.data.sheets import find_column
from mtd_tf.modalities.table.settings import DATE_PARTS, TableSettings, part_name

DATE = r"^\s*([0-9]{4})[-/]([0-9]{2})[-/]([0-9]{2})(?:[T ]([0-9]{1,2}):[0-9]{2}[0-9:.,+Z -]*(?:UTC)?)?\s*$"
"""The year, month, day and hour as they are written. An offset is passed over: the local hour tells more."""
_LEAST_FILLED = 0.98
_SAMPLE_ROWS = 200


def with_date_parts(
    frame: pd.DataFrame, settings: TableSettings, origin: str
) -> tuple[pd.DataFrame, TableSettings]:
    """`frame` with a column of numbers for each part of a date, and settings that name those."""
    columns, infers = dict(settings.columns), settings.other_columns == "infer"
    if infers and settings.infer_mixed:
        declared = set(map(name_key, columns))
        columns |= {
            name: "date" for name in frame if name_key(name) not in declared and _holds_dates(frame[name])
        }
    added = {}
    for name in (name for name, kind in list(columns.items()) if kind == "date"):
        wanted = [part for part in DATE_PARTS if part_name(name, part) in columns]
        # A run's copy of data from memory holds the parts, and no longer the date.
        if wanted and all(part_name(name, part) in frame for part in wanted):
            continue
        times = _times(frame[find_column(frame, name, origin)], origin)
        for part in dict.fromkeys(wanted + _telling_parts(times) * (infers or not wanted)):
            added[part_name(name, part)] = getattr(times.dt, part).astype(float)
            columns.setdefault(part_name(name, part), "number")
    if not added:
        return frame, settings
    return frame.assign(**added), settings.model_copy(update={"columns": columns})


def _text(cells: pd.Series) -> pd.Series:
    """A cell without a digit, such as `NA`, is empty."""
    text = cells.astype(object).map(str).astype("string")
    return text.where(text.str.contains("[0-9]"), "").str.strip()


def _holds_dates(cells: pd.Series) -> bool:
    if cells.dtype.kind in "biuf":
        return False
    if not _text(cells.iloc[:: max(1, len(cells) // _SAMPLE_ROWS)]).str.match(DATE).any():
        return False
    text = _text(cells)
    if not text[text != ""].str.match(DATE).all():
        return False
    if (text != "").mean() < _LEAST_FILLED:
        log.warning(
            "The dates in column %r have gaps, so they may be filled in only after the label is known. If they are "
            "known when you predict, set the column to `date` in table.columns",
            cells.name,
        )
        return False
    return True


def _times(cells: pd.Series, origin: str) -> pd.Series:
    text = _text(cells)
    year, month, day, hour = (part for _, part in text.str.extract(DATE).items())
    times = pd.to_datetime(year + month + day + " " + hour.fillna("0"), format="%Y%m%d %H", errors="coerce")
    if (faulty := (times.isna() & (text != "")).to_numpy(bool)).any():
        raise InputError(
            f"{origin}, row {cells.index[faulty.argmax()]}, column {cells.name!r}: {text.iloc[faulty.argmax()][:60]!r} "
            "is not a date with the year first, such as 2024-01-31 or 2024-01-31 14:05. Correct it, leave the cell "
            "empty, or set the column to `ignore` in table.columns."
        )
    return times


def _telling_parts(times: pd.Series) -> list[str]:
    """Within one year, the month says only how late a row is, which the future will not repeat."""
    has_seasons = times.max() - times.min() > np.timedelta64(365, "D")
    return ["weekday", *["hour"] * (times.dt.hour.nunique() > 1), *["month"] * bool(has_seasons)]
