"""The figures of each class, and examples of the inputs that got through."""

from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import numpy as np

from mtd_tf.auditing.report import Report
from mtd_tf.core import inputs
from mtd_tf.core.confusion import FEWEST_ROWS
from mtd_tf.measuring.section import ReportSection
from mtd_tf.reports.blocks import Block, Cards, Heading, HeatMap, Note, SideBySide, Table, percent

_MOST_NAMED, _MOST_IN_MATRIX, _MOST_EXAMPLES = 8, 30, 8


class Classes(ReportSection):
    name = "class_figures"
    place = 90

    def sentences(self, report: Report) -> list[str]:
        has_recalls = self.modality.recalls_in_words(report) is not None
        said = [*([] if has_recalls else _imbalance(report)), *_rare_classes(report)]
        return [" ".join(said)] if said else []

    def blocks(self, report: Report) -> list[Block]:
        keys = [f"{when}{key}" for key in ("recall", "precision", "f1") for when in ("", "worst_case_")]
        header = ["Class", "inputs"]
        for title in ("recall", "precision", "F1"):
            header += [title, "under attack"]
        figures: Mapping[str, Any] = report.per_class
        rows = [
            (name, str(row["support"]), *(percent(row[key]) for key in keys)) for name, row in figures.items()
        ]
        blocks = [Heading("Classes"), Table("", header, rows, only_in="page"), _summary_table(report)]
        if len(report.classes) <= _MOST_IN_MATRIX:
            titles = {"clean": "Confusion, clean", "attacked": "Confusion, under attack"}
            names = report.classes
            matrices = [
                HeatMap.of_counts(title, names, names, report.metrics[key]["confusion"] or [], _count)
                for key, title in titles.items()
            ]
            blocks += [SideBySide(matrices), Note("Expected counts: true classes down, answers across.")]
        return blocks


class Examples(ReportSection):
    """Shows the inputs whose chance of a right answer fell most, from as many classes as possible."""

    name = "shown_examples"
    place = 70

    def blocks(self, report: Report) -> list[Block]:
        clean, attacked = report.odds
        harm = clean[np.arange(len(report.y)), report.y] - report.chances
        ranked = [row for row in np.argsort(-harm, kind="stable") if harm[row] > 0]
        firsts = {report.y[row]: row for row in reversed(ranked)}
        cards = []
        for row in sorted(ranked, key=lambda row: firsts[report.y[row]] != row)[:_MOST_EXAMPLES]:
            wrong = np.where(np.arange(len(report.classes)) == report.y[row], -1, attacked[row]).argmax()
            truth, answer, often = report.classes[report.y[row]], report.classes[wrong], attacked[row, wrong]
            before, after = (inputs.each(itemgetter(row), x) for x in report.attacked_form)
            if (view := self.modality.example(report, before, after)) is not None:
                cards.append((view, _caption(truth, answer, often, is_image=report.modality == "image")))
        if not cards:
            return []
        note = self.modality.examples_note(report)
        return [Heading("Inputs that got through"), *([Note(note)] if note else []), Cards(cards)]


def _caption(truth: str, answer: str, often: float, *, is_image: bool) -> str:
    if truth.isdigit():
        is_digit = is_image and len(truth) == 1
        truth = f"{'an' if truth == '8' else 'a'} {truth}" if is_digit else f"class {truth}"
    return f"{truth}, read as {answer}" + (f" {often:.0%} of the time" if often < 0.995 else "")


def _count(count: float) -> str:
    return f"{round(count, 1):g}" if count >= 0.05 else ""


def _summary_table(report: Report) -> Table:
    summaries: dict[str, Any] = {"Clean": report.metrics["clean"], "Under attack": report.metrics["attacked"]}
    left_out = report.left_out("macro-recall")
    note = f"The macro averages are{left_out}. " if left_out else ""
    if report.exempt is None:
        summaries[f"Clean, all {report.whole_test_set['samples']:,} inputs"] = report.whole_test_set
    else:
        note += f"False alarms lower the precision and F1; no other figure here counts the {report.exempt} inputs. "
    note += "A macro average weighs every class equally."
    shares = ("accuracy", "macro_precision", "macro_recall", "macro_f1")
    rows = [(title, *(percent(row[key]) for key in shares)) for title, row in summaries.items()]
    header = ("", "accuracy", "macro-precision", "macro-recall", "macro-F1")
    return Table("Summary", header, rows, note, only_in="page")


def _imbalance(report: Report) -> list[str]:
    is_even = report.whole_test_set["majority_baseline"] < 1.2 / len(report.per_class) + 0.05
    worst = report.worst_case_accuracy
    if is_even and (worst > report.majority_baseline or worst < 0.01):
        return []
    attacked = report.metrics["attacked"]
    left_out = (report.exempt, *report.rare_classes)
    judged = [item for item in report.per_class.items() if item[0] not in left_out]
    if len(judged) < 2:
        return []
    name, weakest = min(judged, key=lambda item: item[1]["worst_case_recall"])
    constant = f"Always answering the commonest class would score {percent(report.majority_baseline)}. "
    return [
        f"{constant if report.majority_baseline else ''}Under attack the "
        f"macro-recall is {percent(attacked['macro_recall'])} and the macro-F1 {percent(attacked['macro_f1'])}; "
        f"the weakest class, {name!r}, keeps {percent(weakest['worst_case_recall'])} of its {weakest['support']:,}."
    ]


def _rare_classes(report: Report) -> list[str]:
    def described(name: str) -> str:
        row = report.per_class.get(name)
        kept = f", which keeps {percent(row['worst_case_recall'])} of its {row['support']}" if row else ""
        return f"{name!r}{kept}"

    if not (rare := report.rare_classes):
        return []
    more = f"; and {len(rare) - _MOST_NAMED} more" if len(rare) > _MOST_NAMED else ""
    return [
        f"The macro averages and their gates leave out classes of under {FEWEST_ROWS} {report.split} inputs: "
        f"{'; '.join(map(described, rare[:_MOST_NAMED]))}{more}."
    ]
