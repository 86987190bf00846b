"""The `table` section of a config."""

from typing import Any, Literal

from pydantic import Field, model_validator

from mtd_tf.core.section import Section
from mtd_tf.data.settings import DateOrder

_DENSE = ("mlp", "mlp_deep", "mlp_wide", "residual", "gated", "cross")
NETWORKS = (*_DENSE, "binned", "tabm", "piecewise", "periodic", "anchored", "cnn", "lstm", "gru")
TREES = "trees"
ARCHITECTURES = (*NETWORKS, TREES)

MAX_COLUMNS = 2000
"""The most input columns that a table may have."""
MAX_CATEGORIES = 1000
"""The most categories of one column that a threat chooses among: the commonest."""
ENCODED_CATEGORIES = 256
"""The most categories of one column that members tell apart: the commonest."""
MAX_MAGNITUDE = 1e30
"""The largest number that a cell may hold. Differences between such numbers still fit in float32."""

ColumnType = Literal["number", "category", "date", "ignore"]
Spelling = Literal["loose", "exact"]

DATE_RANGES = {"weekday": (0, 6), "hour": (0, 23), "month": (1, 12)}
"""The parts of a date that members read, with the lowest and highest value of each."""
DATE_PARTS = tuple(DATE_RANGES)


def part_name(column: str, part: str) -> str:
    return f"{column} ({part})"


class TableSettings(Section):
    """How tables are read and encoded."""

    columns: dict[str, ColumnType] = Field(default={})
    """Each column's type: number, category, date or ignore. At most 2,000 may be inputs."""
    other_columns: Literal["infer", "ignore"] = "infer"
    """For columns that are not listed above: infer their types from the data, or ignore them."""
    infer_dates: bool = True
    """Infer columns of dates. An audit of your model does not: it takes its columns as they are written."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. Unset: that which each file shows. One whose numbers all read both ways needs it."""
    date_order: dict[str, DateOrder] = Field(default={})
    """For each column of dates such as 03/04/2024: dmy, mdy or ymd. Unset: the only one that the training data fits."""
    spelling: Spelling = "loose"
    """With `loose`, categories that differ only in letter case, spacing or how accents are encoded are one."""
    scaling: Literal["quantiles", "range"] | None = None
    """How members read a number: by its quantile, or from minimum to maximum. Unset: `range` under an L2 threat."""
    infinity: Literal["clip", "refuse"] = "clip"
    """With `clip`, an infinity counts as the highest or lowest number of its column in training."""

    @model_validator(mode="before")
    @classmethod
    def _without_retired_key(cls, given: Any) -> Any:
        """Stored runs and `.keras` files hold `infer_mixed`. They list their columns, so it decides nothing."""
        if isinstance(given, dict) and (given.get("infer_mixed") or given.get("other_columns") == "ignore"):
            return {key: value for key, value in given.items() if key != "infer_mixed"}
        return given

    @property
    def inputs(self) -> dict[str, ColumnType]:
        """What members take. A date is there as its parts."""
        return {name: kind for name, kind in self.columns.items() if kind in ("number", "category")}

    @property
    def date_parts(self) -> dict[str, tuple[str, str]]:
        """For each input that is part of a date: that column, and which part."""
        dates = [name for name, kind in self.columns.items() if kind == "date"]
        parts = {part_name(name, part): (name, part) for name in dates for part in DATE_PARTS}
        return {name: source for name, source in parts.items() if self.columns.get(name) == "number"}

    @property
    def dates(self) -> dict[str, str]:
        """For each input that is part of a date: that column."""
        return {name: column for name, (column, _) in self.date_parts.items()}

    @property
    def file_columns(self) -> dict[str, ColumnType]:
        """What a file or a request must hold."""
        dates = self.dates
        names = (dates.get(name, name) for name in self.inputs)
        return {name: self.columns[name] for name in names}
