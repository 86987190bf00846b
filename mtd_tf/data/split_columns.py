"""The columns that decide a row's split: its group, the split's name, or its time.

A group, such as a customer's id, stays in one split, or the test would flatter the model.
"""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd

from mtd_tf.core.errors import InputError
from mtd_tf.data.dates import Dates, in_words, shown_order
from mtd_tf.data.delimited import name_key
from mtd_tf.data.labels import as_text, label_key
from mtd_tf.data.rows import Rows
from mtd_tf.data.settings import DataSettings, DateOrder
from mtd_tf.data.sheets import find_column, name_words

_OWNER = re.compile(
    "(customer|cust|client|user|patient|subject|account|person|participant|author|speaker|email)"
    "(id|uuid|guid|no|nr|num|nbr|number|key|code|name)?"
)
_ID_WORDS = {"id", "uid", "uuid", "guid"}
_KIND_WORDS = {"type", "kind", "category", "class", "status", "level", "country", "region", "state", "city"}
_CODE = r"^([^\W\d_]{1,8}[-_ ]?)\d{3,}$"
_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_MOST_KINDS = 12
_FEWEST_OWNERS = 20
_FEWEST_IDS = 50
_MOST_ROWS_AN_ID = 50
_STRAY_REPEATS = 0.02
_PARTS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}
_USUAL_NAMES = {"split", "datasplit", "set", "subset", "dataset", "partition", "fold"}


def group_names(cells: pd.Series) -> np.ndarray:
    """Each row's group, however it is spelled. A row that names none has the empty string."""
    codes, names = pd.factorize(as_text(cells))
    return np.array([*map(label_key, names)], object)[codes]


def find_group(details: pd.DataFrame, declared: Collection[str]) -> str | None:
    """The id column that repeats. Where that is unclear it is an error, unless the column is a `declared` input."""
    inputs, found = set(map(name_key, declared)), {}
    for name in details.columns:
        kind = _kind_of_id(name, details[name])
        if kind is None:
            continue
        groups = pd.Series(group_names(details[name]))
        groups = groups[groups != ""]
        role = _role(kind, groups.nunique(), len(groups))
        if role == "group":
            found[name] = groups
        elif role == "unclear" and name_key(name) not in inputs:
            raise InputError(
                f"Column {name!r} has {groups.nunique():,} values in {len(groups):,} rows, so it could be an id "
                f"or a category. If the model will meet new values, split by it with --set 'data.group={name}'. "
                "If not, give its type in table.columns, or use --set data.group=false."
            )
    often = {name: ids for name, ids in found.items() if ids.duplicated().mean() > _STRAY_REPEATS}
    repeating = often or found
    for name, groups in repeating.items():
        # An order belongs to one customer, so keeping customers together keeps orders together too.
        if all((groups.groupby(other).nunique() <= 1).all() for other in repeating.values()):
            return name
    if repeating:
        raise InputError(
            f"Several id columns repeat: {', '.join(repeating)}. Name the one whose values the model will not "
            "have seen before with --set data.group=NAME, or use --set data.group=false."
        )
    return None


def _kind_of_id(name: str, cells: pd.Series) -> Literal["owner", "other"] | None:
    words = name_words(name)
    sample = pd.Series(as_text(cells.iloc[:: max(1, len(cells) // 2000)]), dtype=object)
    sample = sample[sample != ""].str.lower()
    if sample.empty or sample.str.fullmatch(r"-?\d*[.,]\d+").any() or _KIND_WORDS.intersection(words):
        return None
    if owner := _OWNER.fullmatch("".join(words)):
        # Without a word such as "id", `subject` or `account` may well name a kind.
        return "owner" if owner[2] or sample.nunique() > _MOST_KINDS else None
    if _ID_WORDS.intersection(words[:1] + words[-1:]) or sample.str.fullmatch(_UUID).all():
        return "other"
    is_code = sample.str.extract(_CODE)[0].nunique(dropna=False) == 1 and re.match(_CODE, sample.iloc[0])
    return "other" if is_code and sample.nunique() >= _FEWEST_IDS else None


def _role(kind: str, values: int, rows: int) -> Literal["group", "unclear"] | None:
    """A few values make a category, and many with few rows each make ids. In between, the user must say."""
    if values == rows or values <= (1 if kind == "owner" else _MOST_KINDS):
        return None
    if kind == "owner":
        return "group" if values >= _FEWEST_OWNERS else "unclear"
    is_id = values > rows / 2 or values >= max(_FEWEST_IDS, rows / _MOST_ROWS_AN_ID)
    return "group" if is_id else "unclear"


def grouped_by(rows: Rows, column: str) -> Rows:
    """`rows` with the groups that `column` names."""
    if rows.details is None or rows.details.columns.empty:
        raise InputError(f"data.group names the column {column!r}, and this data has no columns.")
    column = find_column(rows.details, column, "data.group: the data")
    groups = group_names(rows.details[column])
    if rows.part is not None:
        shared = set(groups[rows.part == "test"]) & set(groups[rows.part != "test"]) - {""}
        if shared:
            raise InputError(
                f"The data's own split has {len(shared):,} values of {column!r} both in and outside the test "
                "rows, which would flatter the model. Draw a split by that column with --set data.split=false, "
                "or keep yours with --set data.group=false."
            )
    return replace(rows, groups=groups, group_column=column)


def find_split(details: pd.DataFrame, declared: Collection[str]) -> str | None:
    """The column that holds words such as `train` and `test`, unless it is a `declared` input."""
    inputs, found = set(map(name_key, declared)), []
    for name in details.columns:
        if name_key(name) in inputs or details[name].dtype.kind != "O":
            continue
        # Mostly such words are enough under a usual name, so that a typo is reported and not learned from.
        least = 0.5 if name_key(name) in _USUAL_NAMES else 1
        if _parts(details[name].iloc[:: max(1, len(details) // 200)]).notna().mean() < least:
            continue
        parts = _parts(details[name])
        if parts.notna().mean() >= least and parts.nunique() > 1 and (parts == "train").any():
            found.append(name)
    if len(found) > 1:
        raise InputError(
            f"Several columns could be the split: {', '.join(found)}. Choose one with --set data.split=NAME."
        )
    return found[0] if found else None


def _parts(cells: pd.Series) -> pd.Series:
    return pd.Series(group_names(cells), cells.index).map(_PARTS)


def split_by(rows: Rows, column: str) -> Rows:
    """`rows` with the split that `column` gives."""
    assert rows.details is not None
    cells = rows.details[column]
    parts = _parts(cells)
    if (faulty := np.flatnonzero(parts.isna().to_numpy() & (rows.labels != ""))).size:
        raise InputError(
            f"Row {cells.index[faulty[0]]}, column {column!r}: {str(cells.iloc[faulty[0]])[:60]!r} is not train, "
            "validation or test. Correct it, or have a split drawn with --set data.split=false."
        )
    return replace(rows, part=parts.fillna("train").to_numpy(object), split_column=column)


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
    start = earlier[test] * (1 - settings.validation_share)
    validation = np.clip(np.abs(earlier - start).argmin(), 1, test - 1)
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
