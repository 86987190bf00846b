"""A plausible row for an example request. It is put together column by column, and copies no rare value."""

import numpy as np
import pandas as pd

_LEAST_ROWS = 5
"""A value that fewer rows share could tell of one person."""


def typical_row(x: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """One row of each column's median or commonest category."""
    return {
        name: np.array([_category(column) if column.dtype == object else _number(column)], column.dtype)
        for name, column in x.items()
    }


def _category(column: np.ndarray) -> str:
    counts = pd.Series(column[column != ""]).value_counts()
    return str(counts.index[0]) if (counts >= _LEAST_ROWS).any() else ""


def _number(column: np.ndarray) -> float:
    """A rare median is rounded to two digits, which keeps a whole number whole."""
    if not len(known := column[np.isfinite(column)]):
        return 0.0
    median = np.quantile(known, 0.5, method="lower")
    return float(median if (known == median).sum() >= _LEAST_ROWS else f"{median:.2g}")
