"""What a new run assumes of the attacker where its config is silent, and the training that suits that."""

from typing import Any

import numpy as np

from mtd_tf.modalities.table.reader import Columns
from mtd_tf.modalities.table.settings import TableSettings
from mtd_tf.threats.settings import ThreatSettings

_COLUMNS_AT_ONCE = 3


def for_threat(stated: ThreatSettings, table: TableSettings, x: Columns) -> dict[str, Any]:
    """Config values. The attacker nudges a few numbers, since a category or a yes/no column has no small change."""
    threat: dict[str, Any] = {"benign_attacks": False}
    if stated.norm == "l2":
        # Behind quantiles, a tiny share of a skewed column's range would pass most of its values.
        scaling = {"scaling": table.scaling or "range"}
        return {
            "threat": threat | {"epsilon": 0.5},
            "table": scaling,
            "pool": {"architectures": ["anchored"]},
        }
    if stated.columns is None and stated.max_columns != "all":
        graded = {name for name, column in x.items() if _is_graded(column)}
        threat["max_columns"] = _COLUMNS_AT_ONCE if graded else 1
        threat["columns"] = {name: {"direction": "any" if name in (graded or x) else "none"} for name in x}
    return {"threat": threat}


def _is_graded(column: np.ndarray) -> bool:
    return column.dtype != object and len(np.unique(column[np.isfinite(column)])) > 2
