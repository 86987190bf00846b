"""The report's section on ECG records, laid out as in ANSI/AAMI EC57, with strips on standard paper."""

from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from mtd_tf.core.confusion import FEWEST_ROWS
from mtd_tf.measuring.result import Result
from mtd_tf.measuring.section import Audit, ModalityAudit, ReportSection
from mtd_tf.modalities.signal.ecg.figures import (
    AAMI_CLASSES,
    BeatClass,
    ExampleStrip,
    RecordFigures,
    record_figures,
)
from mtd_tf.reports import plots
from mtd_tf.reports.blocks import Block, Cards, Chart, Heading, HeatMap, Note, SideBySide, Table, percent

_BY_RECORD = "NSV"
_SECONDS, _MILLIVOLTS = 0.2, 0.5
"""A large square at 25 mm a second and 10 mm a millivolt. It holds five small ones each way."""
_COLUMNS, _FEWEST_ROWS = 27, 7
_PULSE_COLUMNS = 2
_MOST_MILLIVOLTS = 6
_INK, _INCHES = "#1c2330", 5.4


class Records(ReportSection):
    name = "records"

    def measure(self, audit: Audit[Any]) -> RecordFigures | None:
        task = audit.task
        if task.test.origins is None or task.figure_only or not set(task.classes) <= set(AAMI_CLASSES):
            return None
        figures, audit.attachments["strips"] = record_figures(audit)
        return figures

    def sentences(self, report: Result) -> list[str]:
        if (found := report.sections.get(self.name)) is None:
            return []
        said = []
        if found["few"]:
            said.append(
                f"There are under {FEWEST_ROWS} beats of {' and of '.join(found['few'])}, too few to judge by. The "
                f"other classes' mean recall under attack is {percent(found['worst_case_macro_recall'])}."
            )
        if detected := found["detected"]:
            matrix = np.array(detected["confusion"])
            used, records = len(detected["records"]), len(found["by_record"])
            where = f"In the first {used} of the {records} records, the" if used < records else "The"
            said.append(
                f"{where} detector that mtd-tf predict uses without annotations misses "
                f"{matrix[:, -1].sum():,.0f} beats and adds {matrix[-1].sum():,.0f}. Both count as errors. "
                "The detector is not attacked."
            )
        return said

    def blocks(self, report: Result) -> list[Block]:
        if (found := report.sections.get(self.name)) is None:
            return []
        blocks = [
            Heading("Beat by beat"),
            _class_table(report, found),
            SideBySide(_matrices(found)),
            Note("Annotations down, answers across. The counts are the vote's expected ones, rounded."),
            _record_table(found),
        ]
        if strips := report.attachments["strips"]:
            note = (
                "Drawn at random from each kind. A large square is 0.2 s by 0.5 mV. Annotations are above the trace, "
                "and the likeliest answers below."
            )
            if any(strip.is_attacked for strip in strips):
                note += " An orange band shows how far the attacker may move the trace."
            cards = [(_on_paper(strip, report.epsilon), _caption(strip)) for strip in strips]
            blocks += [Heading("Example strips", 3), Note(note), Cards(cards)]
        return blocks


class SignalAudit(ModalityAudit):
    sections = (Records,)

    def recalls_in_words(self, report: Result) -> str | None:
        if (found := report.sections.get(Records.name)) is None:
            return None
        judged = (name for name in found["classes"] if name not in found["few"] and name in report.per_class)
        recalls = (f"{percent(report.per_class[name]['worst_case_recall'])} of {name}" for name in judged)
        return f"these shares of beats stay right: {', '.join(recalls)}."

    def example(self, report: Result, clean: Any, attacked: Any) -> Block | None:
        # A beat with its context is no signal to draw. The strips show those attacks.
        has_context = report.sections.get(Records.name, {}).get("context")
        return None if has_context else super().example(report, clean, attacked)


def _share(figure: float | None) -> str:
    return "-" if figure is None else percent(figure)


def _cells(figures: BeatClass) -> list[str]:
    return [f"{figures['beats']:,}", _share(figures["recall"]), _share(figures["precision"])]


def _class_table(report: Result, found: RecordFigures) -> Table:
    detected, whole = found["detected"], found["annotated"]
    rows = [["Class", "beats", "recall", "precision", "attacked recall", "detected: recall", "precision"]]
    for name, figures in whole["per_class"].items():
        worst = report.per_class[name]["worst_case_recall"] if name in report.per_class else None
        seen = _cells(detected["per_class"][name])[1:] if detected else []
        title = f"{name} (few)" if name in found["few"] else name
        rows.append([title, *_cells(figures), _share(worst), *seen])
        if rest := found["without_largest"].get(name):
            title = f"{name} without {rest['record']}"
            rows.append([title, *_cells(rest), _share(rest["worst_case_recall"]), "", ""])
    beats = sum(figures["beats"] for figures in whole["per_class"].values())
    with_detector = _share(detected["accuracy"] if detected else None)
    rows.append(["Accuracy", f"{beats:,}", percent(whole["accuracy"]), "", "", with_detector, ""])
    header, *cells = (row[: 7 if detected else 5] for row in rows)
    meanings = ", ".join(f"{name} is {AAMI_CLASSES[name]}" for name in found["classes"])
    note = (
        f"{meanings}. Recall is sensitivity (Se), and precision is positive predictivity (+P). Both are on every "
        f"{report.split} beat, without attack. The attacked recall is on the audit's sample."
    )
    return Table("", header, cells, note, highlighted=[len(cells) - 1])


def _matrices(found: RecordFigures) -> list[Block]:
    truths, answers, written = found["classes"], [name.lower() for name in found["classes"]], "{:,.0f}".format
    annotated = [row[:-1] for row in found["annotated"]["confusion"][:-1]]
    matrices: list[Block] = [HeatMap.of_counts("With annotated beats", truths, answers, annotated, written)]
    if detected := found["detected"]:
        truths, answers, counts = [*truths, "no beat"], [*answers, "missed"], detected["confusion"]
        matrices.append(HeatMap.of_counts("With detected beats", truths, answers, counts, written))
    return matrices


def _record_table(found: RecordFigures) -> Table:
    """A row for each record, then all their beats together, and then the mean over the records."""
    names = [name for name in found["classes"] if name in _BY_RECORD]
    rows = []
    for record, table in [*found["by_record"].items(), ("Gross", found["annotated"])]:
        cells = (cell for name in names for cell in _cells(table["per_class"][name]))
        rows.append([record, *cells, percent(table["accuracy"])])
    tables: list[Any] = list(found["by_record"].values())

    def mean(name: str, key: str) -> str:
        shares = [share for table in tables if (share := table["per_class"][name][key]) is not None]
        return _share(float(np.mean(shares)) if shares else None)

    means = (cell for name in names for cell in ("", mean(name, "recall"), mean(name, "precision")))
    rows.append(["Average", *means, percent(np.mean([table["accuracy"] for table in tables]))])
    header = ["Record", *(cell for name in names for cell in (f"{name} beats", "Se", "+P")), "accuracy"]
    note = (
        "Laid out as in ANSI/AAMI EC57: gross figures weigh each beat alike, and averages each record. Unlike there, "
        "a record's first five minutes count, and so does an F or Q beat that is answered S or V."
    )
    return Table("By record", header, rows, note, only_in="page", highlighted=[len(rows) - 2, len(rows) - 1])


def _caption(strip: ExampleStrip) -> str:
    minutes, seconds = divmod(int(strip.time), 60)
    what = " is found" if strip.answer == strip.truth else f", read as {strip.answer}"
    attack = " under attack" if strip.is_attacked else ""
    where = f"Record {strip.record}, lead {strip.lead}, at {minutes}:{seconds:02d}"
    return f"{strip.truth}{what}{attack}. {where}."


def _on_paper(strip: ExampleStrip, epsilon: float) -> Chart:
    """The chart, with annotations above the trace and answers below. A band shows the attacker's budget."""
    trace = (strip.millivolts - np.median(strip.millivolts)).clip(-_MOST_MILLIVOLTS, _MOST_MILLIVOLTS)
    # The labels take a row of squares at each edge, and the 1 mV calibration pulse must fit.
    low, high = np.floor(trace.min() / _MILLIVOLTS) - 1, np.ceil(max(trace.max(), 1) / _MILLIVOLTS) + 1
    rows = int(max(_FEWEST_ROWS, high - low))
    bottom, top = low * _MILLIVOLTS, (low + rows) * _MILLIVOLTS
    left = strip.times[0] - _PULSE_COLUMNS * _SECONDS
    right = left + _COLUMNS * _SECONDS

    def draw(axes: Axes) -> None:
        for parts, colour, width in ((5, "#f8d9d9", 0.35), (1, "#eda3a3", 0.7)):
            axes.vlines(np.linspace(left, right, parts * _COLUMNS + 1), bottom, top, colour, linewidth=width)
            axes.hlines(np.linspace(bottom, top, parts * rows + 1), left, right, colour, linewidth=width)
        axes.axvspan(strip.time - 0.14, strip.time + 0.14, color=plots.BLUE, alpha=0.1, linewidth=0)
        if strip.is_attacked:
            band = trace - epsilon, trace + epsilon
            axes.fill_between(strip.times, *band, color=plots.ORANGE, alpha=0.35, linewidth=0, zorder=2)
        pulse = left + np.array([0.04, 0.1, 0.1, 0.3, 0.3, 0.36]), [0, 0, 1, 1, 0, 0]
        axes.plot(*pulse, strip.times, trace, color=_INK, linewidth=0.8)
        for time, truth, usual in strip.beats:
            answer = strip.answer if time == strip.time else usual
            colour = plots.BLUE if answer == truth else plots.ORANGE
            write = partial(axes.text, time, ha="center", va="center")
            write(top - _MILLIVOLTS / 2, truth, color=_INK)
            write(bottom + _MILLIVOLTS / 2, answer.lower(), color=colour, weight="bold")
        axes.set(xlim=(left, right), ylim=(bottom, top), aspect=_SECONDS / _MILLIVOLTS)
        axes.set_axis_off()

    return Chart(draw, "", (_INCHES, _INCHES * rows / _COLUMNS + 0.1))
