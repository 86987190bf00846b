"""The figures on ECG records, as ANSI/AAMI EC57 lays them out, for the terminal and the page alike."""

from typing import Any

import numpy as np

from mtd_tf.auditing.record_sections import AAMI_CLASSES, BeatClass, RecordFigures
from mtd_tf.auditing.result import Report
from mtd_tf.measuring.metrics import FEWEST_ROWS
from mtd_tf.reports.blocks import percent

Table = list[list[str]]
_BY_RECORD = "NSV"


def _share(figure: float | None) -> str:
    return "-" if figure is None else percent(figure)


def _cells(figures: BeatClass) -> list[str]:
    return [f"{figures['beats']:,}", _share(figures["recall"]), _share(figures["precision"])]


def class_table(report: Report) -> Table:
    """A header, and a row for each class and for the accuracy. It is empty without records."""
    if (found := report.records) is None:
        return []
    detected, whole = found["detected"], found["annotated"]
    rows = [["Class", "beats", "recall", "precision", "attacked recall", "detected: recall", "precision"]]
    for name, figures in whole["per_class"].items():
        worst = report.per_class[name]["worst_case_recall"] if name in report.per_class else None
        seen = _cells(detected["per_class"][name])[1:] if detected else []
        rows.append([name + " (few)" * (name in found["few"]), *_cells(figures), _share(worst), *seen])
        if rest := found["without_largest"].get(name):
            rows.append(
                [f"{name} without {rest['record']}", *_cells(rest), _share(rest["worst_case_recall"]), "", ""]
            )
    beats = sum(figures["beats"] for figures in whole["per_class"].values())
    rows.append(
        [
            "Accuracy",
            f"{beats:,}",
            percent(whole["accuracy"]),
            "",
            "",
            _share(detected and detected["accuracy"]),
            "",
        ]
    )
    return [row[: 7 if detected else 5] for row in rows]


def notes(report: Report) -> list[str]:
    """What a reader of `class_table` must know."""
    if (found := report.records) is None:
        return []
    said = []
    if found["few"]:
        said.append(
            f"There are under {FEWEST_ROWS} beats of {' and of '.join(found['few'])}, too few to judge by. The "
            f"other classes' mean recall under attack is {percent(found['worst_case_macro_recall'])}."
        )
    if detected := found["detected"]:
        matrix, used, records = (
            np.array(detected["confusion"]),
            len(detected["records"]),
            len(found["by_record"]),
        )
        where = f"In the first {used} of the {records} records, the" if used < records else "The"
        said.append(
            f"{where} detector that `predict` uses without annotations misses {matrix[:, -1].sum():,.0f} beats and "
            f"adds {matrix[-1].sum():,.0f}. Both count as errors. The detector is not attacked."
        )
    return said


def _record_table(found: RecordFigures) -> Table:
    """A row for each record, then all their beats together, and then the mean over the records."""
    names = [name for name in found["classes"] if name in _BY_RECORD]
    rows = [
        [
            record,
            *(cell for name in names for cell in _cells(table["per_class"][name])),
            percent(table["accuracy"]),
        ]
        for record, table in [*found["by_record"].items(), ("Gross", found["annotated"])]
    ]
    tables: list[Any] = list(found["by_record"].values())

    def mean(name: str, key: str) -> str:
        shares = [share for table in tables if (share := table["per_class"][name][key]) is not None]
        return _share(float(np.mean(shares)) if shares else None)

    means = (cell for name in names for cell in ("", mean(name, "recall"), mean(name, "precision")))
    return [*rows, ["Average", *means, percent(np.mean([table["accuracy"] for table in tables]))]]


def section(report: Report) -> dict[str, Any] | None:
    """What `ecg.html.j2` shows."""
    if (found := report.records) is None:
        return None
    return {
        "meanings": {name: AAMI_CLASSES[name] for name in found["classes"]},
        "classes": class_table(report),
        "notes": [note.replace("`", "") for note in notes(report)],
        "record_classes": [name for name in found["classes"] if name in _BY_RECORD],
        "records": _record_table(found),
    }
