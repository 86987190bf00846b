"""Inputs and labels as they were read, before they are split."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs
from mtd_tf.core.section import Section

_ABOUT_EACH_ROW = ("labels", "part", "groups", "details", "origins")


@dataclass(frozen=True)
class Rows:
    """What a reader found."""

    x: Inputs
    settings: Section
    """The modality's settings with everything that was inferred filled in. With them, the reader brings
    other files to the same form."""
    labels: np.ndarray | None = None
    """Each row's label, as text."""
    label_column: str | None = None
    part: np.ndarray | None = None
    """"train", "validation" or "test" for each row, where the source comes split."""
    groups: np.ndarray | None = None
    """Rows of one group, such as a patient, stay in one split."""
    ids: pd.DataFrame | None = None
    """Columns that `predict` writes before each label, such as the file's name."""
    details: pd.DataFrame | None = None
    """Whatever else is known of each labelled row, such as its source."""
    classes: list[str] | None = None
    """The classes in order, where the source lists them."""
    split_column: str | None = None
    """The column of `details` that `part` came from."""
    group_column: str | None = None
    """The column of `details` that `groups` came from."""
    time_column: str | None = None
    """The column of `details` by which `part` runs from the past to the future."""
    origins: np.ndarray | None = None
    """For ECG beats: each row's `header` file, and its `sample` in that record."""
    unrounded: Inputs | None = None
    """For tables: `x` with its numbers in float64, for models that read more digits than members do."""
    too_long: np.ndarray | None = None
    """For `predict`: marks the rows that were not read. `x` holds a blank for each."""

    def take(self, is_kept: np.ndarray) -> Self:
        """The labelled rows of a mask."""
        unrounded = self.unrounded and inputs.take(self.unrounded, is_kept)
        return replace(self.take_metadata(is_kept), x=inputs.take(self.x, is_kept), unrounded=unrounded)

    def take_metadata(self, is_kept: np.ndarray) -> Self:
        """As `take`, where the inputs already lack the other rows."""
        about = ((name, getattr(self, name)) for name in _ABOUT_EACH_ROW)
        taken: dict[str, Any] = {
            name: None if values is None or not len(values) else values[is_kept] for name, values in about
        }
        return replace(self, **taken)

    def followed_by_test(self, test: Self) -> Self:
        """These rows, and then those of `test` as the test split."""
        part = np.full(inputs.count(self.x), "train", object) if self.part is None else self.part
        joined: dict[str, Any] = {"part": np.append(part, ["test"] * inputs.count(test.x))}
        for name in ("x", "unrounded", "labels", "groups", "origins"):
            first, second = getattr(self, name), getattr(test, name)
            joined[name] = None if first is None or second is None else inputs.join([first, second])
        details = None if self.details is None else pd.concat([self.details, test.details])
        return replace(self, details=details, **joined)
