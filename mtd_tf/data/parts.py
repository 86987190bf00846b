"""The column that says which split each row belongs to."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from mtd_tf.core.errors import InputError
from mtd_tf.data.delimited import name_key
from mtd_tf.data.groups import group_names
from mtd_tf.data.rows import Rows

_PARTS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}
_USUAL_NAMES = {"split", "datasplit", "set", "subset", "dataset", "partition", "fold"}


def find_split(details: pd.DataFrame, declared: Collection[str]) -> str | None:
    """The column that holds words such as `train` and `test`, unless it is a `declared` input."""
    inputs, found = set(map(name_key, declared)), []
    for name in details.columns:
        if name_key(name) in inputs or details[name].dtype.kind != "O":
            continue
        # Mostly such words are enough under a usual name, so that a slip is reported and not learned from.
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
