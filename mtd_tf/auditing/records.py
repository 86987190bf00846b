"""An ECG pool's figures by class and by record, with annotated and with detected beats."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from mtd_tf.attacks.target import Target
from mtd_tf.auditing.record_sections import (
    AAMI_CLASSES,
    BeatClass,
    BeatTable,
    Detected,
    ExampleStrip,
    RecordFigures,
    Without,
)
from mtd_tf.auditing.result import Report
from mtd_tf.auditing.task import AuditTask
from mtd_tf.core.progress import bar
from mtd_tf.measuring.metrics import FEWEST_ROWS

_MOST_DETECTED_SECONDS = 12 * 3600
_SHOWN_SECONDS = (-3.0, 2.0)


def with_records(report: Report, task: AuditTask, target: Target, *, detects: bool) -> Report:
    """`report` with its section on records, if its inputs are beats of AAMI classes that were read from some."""
    if task.test.origins is None or task.figure_only or not set(task.classes) <= set(AAMI_CLASSES):
        return report
    beats = _TestBeats(task, target, report)
    by_record = {name: beats.confusion(rows["y"], beats.odds[rows.index]) for name, rows in beats.records}
    annotated = beats.table(*by_record.values())
    few = [
        name
        for name in beats.classes
        if name in report.rare_classes or not annotated["per_class"][name]["beats"]
    ]
    figures: RecordFigures = {
        "classes": beats.classes,
        "few": few,
        "context": bool(task.modality.settings.context),
        "worst_case_macro_recall": report.figure("macro-recall"),
        "annotated": annotated,
        "by_record": {name: beats.table(matrix) for name, matrix in by_record.items()},
        "without_largest": dict(_without_largest(beats, by_record)),
        "detected": _detected(beats, by_record) if detects else None,
    }
    return replace(report, records=figures, strips=list(_strips(beats, few)))


class _TestBeats:
    """Every test beat with the odds of each answer, and the attacked ones. Classes are in AAMI's order here."""

    def __init__(self, task: AuditTask, target: Target, report: Report) -> None:
        self.settings, self._target = task.modality.settings, target
        self.classes = [name for name in AAMI_CLASSES if name in task.classes]
        self._order = [task.classes.index(name) for name in self.classes]
        self.all = pd.DataFrame(task.test.origins).assign(y=np.argsort(self._order)[task.test.y])
        names = {header: header.stem for header in self.all["header"].unique()}
        self.all["record"] = self.all["header"].map(names)
        self.records = self.all.groupby("record")
        self.odds = self.odds_of(task.test.x)
        rows = task.sample(replace(task.test, x=np.arange(len(task.test)))).x
        self.attacked = self.all.iloc[rows].assign(chance=report.chances)
        self.attacked_odds = report.odds[1][:, self._order]

    def odds_of(self, x: np.ndarray) -> np.ndarray:
        if not len(x):
            return np.zeros((0, len(self.classes)))
        return self._target.rule.odds(self._target.labels(x), len(self.classes))[:, self._order]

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
            left = beats.attacked["chance"][
                (beats.attacked["y"] == place) & (beats.attacked["record"] != record)
            ]
            worst = float(left.mean()) if len(left) else None
            yield name, {**rest["per_class"][name], "record": record, "worst_case_recall": worst}


def _detected(beats: _TestBeats, annotated: dict[str, np.ndarray]) -> Detected:
    # wfdb takes a second to import, and other audits do not need it.
    from mtd_tf.modalities.signal.ecg.detection import redetected

    found, seconds = {}, 0.0
    with bar("Detecting beats") as show:
        for name, rows in beats.records:
            y, matrices = rows["y"].to_numpy(), []
            for header, own in rows.groupby("header").indices.items():
                seen = redetected(header, rows["sample"].to_numpy()[own], beats.settings)
                matrices.append(beats.confusion(np.append(y[own], -1)[seen.matches], beats.odds_of(seen.x)))
                np.add.at(matrices[-1][:, -1], np.delete(y[own], seen.matches[seen.matches >= 0]), 1)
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
    kinds = (
        clean[answers == clean["y"]],
        clean[answers != clean["y"]],
        attacked[is_lost & bool(beats.settings.context)],
    )
    for place in (place for place, name in enumerate(beats.classes) if name not in few):
        for kind in kinds:
            if len(rows := kind[kind["y"] == place]):
                beat = rows.iloc[rng.integers(len(rows))]
                yield _strip(beat["header"], beat, clean[clean["header"] == beat["header"]], beats)


def _strip(header: Path, beat: pd.Series, others: pd.DataFrame, beats: _TestBeats) -> ExampleStrip:
    from mtd_tf.modalities.signal.ecg.detection import leads_in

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
