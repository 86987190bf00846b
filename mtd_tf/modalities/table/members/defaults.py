"""The threat that training proposes where the config is silent, and the training that suits that."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mtd_tf.core import inputs
from mtd_tf.modalities.table.reading.reader import Columns
from mtd_tf.modalities.table.settings import TableSettings
from mtd_tf.threats.settings import ThreatSettings

_MOST_AT_ONCE, _SHARE_AT_ONCE = 3, 1 / 4
_ROWS_FOR_LARGE_BATCHES = 2000
_POOL = ("piecewise", "periodic", "tabm")
_RARE = 10


def for_labels(y: np.ndarray) -> dict[str, Any]:
    """Config values, whatever the threat."""
    counts = np.bincount(y)
    # Favouring a class moves the boundary to where rows are dense, and an attacker tips them over it.
    balance = 0.5 if counts.max() > _RARE * counts[counts > 0].min() else 0.0
    return {
        "threat": {"epsilon": 0.05},
        "pool": {"architectures": list(_POOL)},
        # A threat may leave little that is robust to learn from. The clean share
        # keeps the pool useful then, and the audit shows how little it holds.
        "training": {"clean_weight": 0.7, "balance": balance},
    }


def for_pool(architectures: Sequence[str], rows: int) -> dict[str, Any]:
    """`training` values. The default members learn quickly, and would soon know a small table by heart."""
    if set(architectures) != set(_POOL):
        return {}
    shared = {"weight_decay": 0.3, "attack_steps": 2}
    if rows >= _ROWS_FOR_LARGE_BATCHES:
        return shared | {"batch_size": 256, "learning_rate": 0.015}
    return shared | {"epochs": int(np.clip(20_000 // rows, 25, 100)), "learning_rate": 0.007}


def for_threat(stated: ThreatSettings, table: TableSettings, x: Columns) -> dict[str, Any]:
    """Config values. The attacker nudges a few numbers, since a category or a yes/no column has no small change."""
    threat: dict[str, Any] = {"benign_attacks": False}
    is_large = inputs.count(x) >= _ROWS_FOR_LARGE_BATCHES
    found = {"threat": threat, "training": {"batch_size": 128, "learning_rate": 0.005} if is_large else {}}
    if stated.norm == "l0":
        return found | {"threat": threat | {"epsilon": 1}}
    if stated.norm == "l2":
        # Behind quantiles, a tiny share of a skewed column's range would pass most of its values.
        scaling = {"scaling": table.scaling or "range"}
        pool = {"architectures": ["anchored"]}
        return found | {"threat": threat | {"epsilon": 0.5}, "table": scaling, "pool": pool}
    if stated.columns is None and stated.max_columns != "all":
        graded = {name for name, column in x.items() if _is_graded(column)}
        dates = table.dates
        sent = {dates.get(name, name) for name in graded}
        graded |= {name for name, date in dates.items() if date in sent}
        threat["max_columns"] = int(np.clip(np.ceil(_SHARE_AT_ONCE * len(sent)), 1, _MOST_AT_ONCE))
        threat["columns"] = {name: {"direction": "any" if name in (graded or x) else "none"} for name in x}
    return found


def _is_graded(column: np.ndarray) -> bool:
    return column.dtype != object and len(np.unique(column[np.isfinite(column)])) > 2
