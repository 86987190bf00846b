"""The `threat` section of a config, which is also the format of a `--threat` file."""

from fractions import Fraction
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, field_validator

from mtd_tf.core.section import Section

EditName = Literal["swap", "character", "invisible", "lookalike", "spacing", "leet", "markup", "append"]


def _from_fraction(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        top, _, bottom = value.partition("/")
        return float(Fraction(float(top)) / Fraction(float(bottom or 1)))
    except (ValueError, ZeroDivisionError, OverflowError):
        raise ValueError("must be a number or a fraction, such as 0.3 or 8/255") from None


class ColumnRule(Section):
    """How an attacker may change one column of a table."""

    direction: Literal["any", "up", "down", "none"] = "any"
    """Which way a number may move. With `none`, a column of any type is fixed."""
    by: Annotated[float, Field(gt=0)] | None = None
    """How far a number may move, in its own unit. It takes the place of the quantiles and the training range."""
    min: float | None = None
    """The lowest value that a number may be moved to."""
    max: float | None = None
    """The highest value that a number may be moved to."""
    values: list[str] | None = None
    """The categories or numbers that may be chosen. Unset: any category, even an empty or unseen one."""


def overridden(stored: dict[str, Any], stated: dict[str, Any]) -> dict[str, Any]:
    """A stored threat with the keys that a user states. Under a stated `l0`, epsilon alone counts the columns."""
    return stored | ({"max_columns": None} if stated.get("norm") == "l0" else {}) | stated


class ThreatSettings(Section):
    """What an attacker may change."""

    epsilon: Annotated[float, BeforeValidator(_from_fraction), Field(ge=0)] | None = None
    """The budget: a share of the pixel range, a signal's unit, a shift in quantiles, or a count of edits."""
    norm: Literal["linf", "l2", "l0"] = "linf"
    """With `l0`, epsilon pixels or columns take any value. For a table, `l2` counts a column's range as 1."""
    range: tuple[float, float] | None = None
    """The lowest and highest valid value of a float input. Unset: read from the data."""
    columns: dict[str, ColumnRule] | None = None
    """The table columns that an attacker controls. Unset: all. Training fills in those that hold graded numbers."""
    max_columns: Annotated[int, Field(ge=1)] | Literal["all"] | None = None
    """How many of those may change in one row. Unset: all. Training fills in 1 to 3 along with the columns."""
    one_hot: dict[str, list[str]] = {}
    """Groups of 0/1 columns of which one is set, by a name of your choice. A group changes as one column."""
    relations: list[Annotated[str, Field(max_length=2000)]] = Field(default=[], max_length=500)
    """What every row of a table satisfies, such as `a + 3 * b <= c`, `a > 0 implies b > 0` or `c == a / b`."""
    benign_attacks: bool | None = None
    """Whether table rows of the class audit.benign change too. Unset: they do not, except in a partitioned run."""
    edits: list[EditName] = Field(default=list(get_args(EditName)), min_length=1)
    """The kinds of edit to a text. `epsilon` counts the first two, and `append` needs a benign class."""

    @field_validator("range")
    @classmethod
    def _ascends(cls, value: tuple[float, float] | None) -> tuple[float, float] | None:
        if value is not None and value[0] >= value[1]:
            raise ValueError("must be [lowest, highest], with the lowest below the highest")
        return value

    @field_validator("columns")
    @classmethod
    def _allows_something(cls, value: dict[str, ColumnRule] | None) -> dict[str, ColumnRule] | None:
        if value is not None and not value:
            raise ValueError(
                "is empty, so the attacker could change nothing. Remove it to allow every column"
            )
        return value
