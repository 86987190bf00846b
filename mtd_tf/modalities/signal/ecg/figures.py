"""An ECG pool's figures by class and by record. Counts of answers are expected ones, so they need not be whole."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import pandas as pd

from mtd_tf.core.confusion import FEWEST_ROWS
from mtd_tf.core.progress import bar
from mtd_tf.measuring.section import Audit

_MOST_DETECTED_SECONDS = 12 * 3600
_SHOWN_SECONDS = (-3.0, 2.0)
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


def record_figures(audit: Audit[Any]) -> tuple[RecordFigures, list[ExampleStrip]]:
    """Gives the figures and some example strips, for beats of AAMI classes that were read from records."""
    task, beats = audit.task, _TestBeats(audit)
    rare = [task.classes[label] for label in audit.rare_classes]
    by_record = {name: beats.confusion(rows["y"], beats.odds[rows.index]) for name, rows in beats.records}
    annotated = beats.table(*by_record.values())
    few = [name for name in beats.classes if name in rare or not annotated["per_class"][name]["beats"]]
    figures: RecordFigures = {
        "classes": beats.classes,
        "few": few,
        "context": bool(task.modality.settings.context),
        "worst_case_macro_recall": audit.macro_recall(audit.board),
        "annotated": annotated,
        "by_record": {name: beats.table(matrix) for name, matrix in by_record.items()},
        "without_largest": dict(_without_largest(beats, by_record)),
        "detected": _detected(beats, by_record) if audit.is_full else None,
    }
    return figures, list(_strips(beats, few))


class _TestBeats:
    """Every test beat with the odds of each answer, and the attacked ones. Classes are in AAMI's order here."""

    def __init__(self, audit: Audit[Any]) -> None:
        task, board, target = audit.task, audit.board, audit.board.target
        self.settings, self._target = task.modality.settings, target
        self.classes = [name for name in AAMI_CLASSES if name in task.classes]
        self._order = [task.classes.index(name) for name in self.classes]
        self.all = pd.DataFrame(task.test.origins).assign(y=np.argsort(self._order)[task.test.y])
        names = {header: header.stem for header in self.all["header"].unique()}
        self.all["record"] = self.all["header"].map(names)
        self.records = self.all.groupby("record")
        self.odds = self._odds(audit.test_labels)
        rows = task.sample(replace(task.test, x=np.arange(len(task.test)))).x
        self.attacked = self.all.iloc[rows].assign(chance=board.best.chance)
        self.attacked_odds = self._odds(board.labels)

    def odds_of(self, x: np.ndarray) -> np.ndarray:
        if not len(x):
            return np.zeros((0, len(self.classes)))
        return self._odds(self._target.labels(x))

    def _odds(self, labels: np.ndarray) -> np.ndarray:
        return self._target.rule.odds(labels, len(self.classes))[:, self._order]

    def confusion(self, y: np.ndarray, odds: np.ndarray) -> np.ndarray:
        """As in `BeatTable`. A `y` of -1 is a beat that only the detector saw."""
        matrix = np.zeros((len(self.classes) + 1,) * 2)
        np.add.at(matrix[:, :-1], np.asarray(y), odds)
        return matrix

    def table(self, *matrices: np.ndarray) -> BeatTable:
        matrix = np.sum(matrices, axis=0)

        def figures(place: int) -> BeatClass:
            hits, beats, answers = float(matrix[place, place]), matrix[place].sum(), matrix[:, place].sum()
            recall, precision = (float(hits / total) if total else None for total in (beats, answers))
            return {"beats": round(beats), "recall": recall, "precision": precision}

        return {
            "accuracy": float(matrix.trace() / matrix.sum()),
            "per_class": {name: figures(place) for place, name in enumerate(self.classes)},
            "confusion": matrix.round(3).tolist(),
        }


def _without_largest(beats: _TestBeats, by_record: dict[str, np.ndarray]) -> Iterator[tuple[str, Without]]:
    """A class of which one record holds over half says more about that patient than about the pool."""
    for place, name in enumerate(beats.classes):
        counts = beats.all["record"][beats.all["y"] == place].value_counts()
        if len(counts) > 1 and 2 * counts.iloc[0] > counts.sum() >= FEWEST_ROWS:
            record = counts.index[0]
            rest = beats.table(*(matrix for other, matrix in by_record.items() if other != record))
            attacked = beats.attacked
            left = attacked["chance"][(attacked["y"] == place) & (attacked["record"] != record)]
            worst = float(left.mean()) if len(left) else None
            yield name, {**rest["per_class"][name], "record": record, "worst_case_recall": worst}


def _detected(beats: _TestBeats, annotated: dict[str, np.ndarray]) -> Detected:
    # wfdb takes a second to import, and other audits do not need it.
    from mtd_tf.modalities.signal.ecg.strips import redetected

    found, seconds = {}, 0.0
    with bar("Detecting beats") as show:
        for name, rows in beats.records:
            y, matrices = rows["y"].to_numpy(), []
            for header, places in rows.groupby("header").indices.items():
                seen = redetected(header, rows["sample"].to_numpy()[places], beats.settings)
                truths = np.append(y[places], -1)[seen.matches]
                matrices.append(beats.confusion(truths, beats.odds_of(seen.x)))
                np.add.at(matrices[-1][:, -1], np.delete(y[places], seen.matches[seen.matches >= 0]), 1)
                seconds += seen.seconds
            found[name] = np.sum(matrices, axis=0)
            show(min(1.0, max(len(found) / len(annotated), seconds / _MOST_DETECTED_SECONDS)))
            if seconds >= _MOST_DETECTED_SECONDS:
                break
    same = beats.table(*map(annotated.__getitem__, found))["per_class"]
    return {**beats.table(*found.values()), "records": list(found), "annotated": same}


def _strips(beats: _TestBeats, few: list[str]) -> Iterator[ExampleStrip]:
    """For each class a random beat that is found, one that is missed, and one that only the attack loses."""
    answers, rng = beats.odds.argmax(axis=1), np.random.default_rng(0)
    clean = beats.all.assign(answer=answers, is_attacked=False)
    attacked = beats.attacked.assign(answer=beats.attacked_odds.argmax(axis=1), is_attacked=True)
    # An attack on plain windows gives a real signal, which the page shows with the other examples.
    is_lost = (answers[attacked.index] == attacked["y"]) & (attacked["answer"] != attacked["y"])
    is_right = answers == clean["y"]
    kinds = clean[is_right], clean[~is_right], attacked[is_lost & bool(beats.settings.context)]
    for place in (place for place, name in enumerate(beats.classes) if name not in few):
        for kind in kinds:
            if len(rows := kind[kind["y"] == place]):
                beat = rows.iloc[rng.integers(len(rows))]
                yield _strip(beat["header"], beat, clean[clean["header"] == beat["header"]], beats)


def _strip(header: Path, beat: pd.Series, others: pd.DataFrame, beats: _TestBeats) -> ExampleStrip:
    from mtd_tf.modalities.signal.ecg.strips import leads_in

    signal, _, rate = leads_in(header, beats.settings)
    start, stop = (int(np.clip(beat["sample"] + rate * end, 0, len(signal))) for end in _SHOWN_SECONDS)
    near, names = others[others["sample"].between(start, stop - 1)], beats.classes
    return ExampleStrip(
        record=beat["record"],
        lead=beats.settings.leads[0],
        times=np.arange(start, stop) / rate,
        millivolts=signal[start:stop, 0].copy(),
        beats=[(row.sample / rate, names[row.y], names[row.answer]) for row in near.itertuples()],
        time=beat["sample"] / rate,
        truth=names[beat["y"]],
        answer=names[beat["answer"]],
        is_attacked=bool(beat["is_attacked"]),
    )
