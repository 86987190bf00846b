"""The `threat` section of a config, which is also the format of a `--threat` file."""

from collections.abc import Callable
from fractions import Fraction
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, field_validator, model_validator

from mtd_tf.core.errors import InputError
from mtd_tf.core.section import Section

EditName = Literal["swap", "character", "invisible", "lookalike", "spacing", "leet", "markup", "append"]
PHYSICAL_KEYS = ("sticker", "rotation", "shift", "brightness", "contrast", "blur", "jpeg", "transforms")
DEFAULT_EDITS = ({"swap", "character"}, {*get_args(EditName)} - {"leet", "markup"}, {*get_args(EditName)})
"""Stored configs of every kind of data hold one of these, as their release's default."""
NO_STORED_TRANSFORMS = (
    "A config or a run folder cannot hold your own transforms, so a later audit or rotation would go without them. "
    "Train with mtd_tf.Hardened(network, transforms=...).fit(...), and audit with mtd_tf.audit(..., transforms=...)."
)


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
    """A stored threat with the keys that a user states. Under a stated `l0`, epsilon alone counts the columns.

    A pixel budget that was stored beside a physical key was asked for, so another such key does not drop it.
    """
    stated = stated if _is_physical(stored) else _with_budget(stated)
    return stored | ({"max_columns": None} if stated.get("norm") == "l0" else {}) | stated


def _is_physical(keys: dict[str, Any]) -> bool:
    return any(keys.get(key) for key in PHYSICAL_KEYS)


def _with_budget(stated: dict[str, Any]) -> dict[str, Any]:
    """A physical key without an epsilon means no pixel budget."""
    if not _is_physical(stated) or stated.get("epsilon") is not None:
        return stated
    if (norm := stated.get("norm")) in ("l0", "l2"):
        raise InputError(
            f"Beside a physical key, the norm {norm} needs an epsilon. Give 0 for no pixel budget"
        )
    return stated | {"epsilon": 0.0}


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
    sticker: Annotated[int, Field(ge=1)] | None = None
    """The side in pixels of a square of any content, anywhere. With this or the next six, epsilon defaults to 0."""
    rotation: Annotated[float, Field(gt=0, le=180)] | None = None
    """How many degrees an image may be turned, either way."""
    shift: Annotated[float, Field(gt=0)] | None = None
    """How many pixels an image may be moved, along each axis."""
    brightness: Annotated[float, BeforeValidator(_from_fraction), Field(gt=0, le=1)] | None = None
    """The share of the range that may be added to all pixels, or taken from them."""
    contrast: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share by which an image's contrast may rise or fall."""
    blur: Annotated[float, Field(gt=0)] | None = None
    """The largest standard deviation of a Gaussian blur, in pixels."""
    jpeg: Annotated[int, Field(ge=1, le=100)] | None = None
    """The lowest JPEG quality at which an image may be saved."""

    @property
    def physical(self) -> dict[str, Any]:
        """The physical keys that are set, with their values."""
        return {key: value for key in PHYSICAL_KEYS if (value := getattr(self, key, None))}

    @model_validator(mode="before")
    @classmethod
    def _may_have_no_budget(cls, values: Any) -> Any:
        return _with_budget(values) if isinstance(values, dict) else values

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


class ThreatWithTransforms(ThreatSettings):
    """The threat's keys as Python code may give them. A file cannot hold functions."""

    transforms: tuple[Callable[..., Any], ...] = ()
    """Functions of a batch of images from 0 to 1. An attacker may apply any of them, in this order."""
