"""The section of a report on ECG records. Counts of answers are expected ones, so they need not be whole."""

from dataclasses import dataclass
from typing import TypedDict

import numpy as np

AAMI_CLASSES = {
    "N": "normal",
    "S": "supraventricular ectopic",
    "V": "ventricular ectopic",
    "F": "fusion",
    "Q": "paced or unknown",
}


class BeatClass(TypedDict):
    """Figures of one class. Each is `None` where it would divide by zero."""

    beats: int
    recall: float | None
    precision: float | None


class BeatTable(TypedDict):
    """Clean figures of some records. `confusion` has a row for each annotated class, and then one for beats that
    only the detector saw; a column for each answer, and then one for beats that it missed. Both count as errors."""

    accuracy: float
    per_class: dict[str, BeatClass]
    confusion: list[list[float]]


class Detected(BeatTable):
    """With the beats that `predict` finds by itself. `annotated` is for the same `records`."""

    records: list[str]
    annotated: dict[str, BeatClass]


class Without(BeatClass):
    """One class, without the `record` that holds most of it."""

    record: str
    worst_case_recall: float | None


class RecordFigures(TypedDict):
    """Beat-by-beat figures, after ANSI/AAMI EC57. `classes` orders the matrices. The classes in `few` have too few
    beats to judge by, and `worst_case_macro_recall` leaves them out."""

    classes: list[str]
    few: list[str]
    context: bool
    worst_case_macro_recall: float
    annotated: BeatTable
    by_record: dict[str, BeatTable]
    without_largest: dict[str, Without]
    detected: Detected | None


@dataclass(frozen=True)
class ExampleStrip:
    """A few seconds of one lead, around a beat of the class `truth`."""

    record: str
    lead: str
    times: np.ndarray
    """Seconds into the record."""
    millivolts: np.ndarray
    beats: list[tuple[float, str, str]]
    """Each test beat's time, its annotation and the likeliest answer."""
    time: float
    truth: str
    answer: str
    is_attacked: bool
    """Whether `answer` is the one under attack."""
