"""Inputs and labels as they were read, before they are split."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from mtd_tf.core.inputs import Inputs
from mtd_tf.core.section import Section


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
    """"train", "validation" or "test" for each row, where the source has its own split."""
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
