"""The worst case under each kind of edit alone."""

from typing import Any, TypedDict

import numpy as np

from mtd_tf.attacks.base import Stage
from mtd_tf.attacks.query.local_search import LocalSearch
from mtd_tf.measuring import plans
from mtd_tf.measuring.result import Result
from mtd_tf.measuring.scoreboard import Scoreboard, attacked, new_scoreboard
from mtd_tf.measuring.section import Audit, ReportSection
from mtd_tf.modalities.text.every_edit import EveryEdit
from mtd_tf.modalities.text.threat.edits import TextThreat
from mtd_tf.reports.blocks import Block, Heading, Table, needed_columns, percent


class EditKind(TypedDict):
    """The worst case under one kind of edit to a text. It is `exact` if every allowed text was covered.

    `detection_rate` is `None` unless there are two classes, one of them benign.
    """

    accuracy: float
    macro_recall: float
    detection_rate: float | None
    exact: bool


class ByEdit(ReportSection):
    """Attacks with each kind of edit alone. What that finds counts toward the worst case too."""

    name = "by_edit"
    needs_weights = False

    def attack(self, audit: Audit[Any]) -> dict[str, EditKind] | None:
        board, effort, benign = audit.board, audit.effort, audit.benign
        threat, y = board.target.threat, board.goal.y
        if not isinstance(threat, TextThreat):
            return None
        found: dict[str, EditKind] = {}
        is_floor = has_had_every_edit(board)
        for kind in threat.kinds:
            side = new_scoreboard(board, np.arange(len(y)), threat.only(kind))
            side.submit_all(board.best.x)
            stages = plans.short_attacks(side.target, effort)
            if not side.target.members and side.target.threat.epsilon:
                stages = [Stage(LocalSearch(steps=effort.queries))]
            # Where one kind has done all the harm that all of them could, a search has no more to find.
            # That makes an exact figure only if the figure for all of them is exact.
            may_change = side.best.may_change
            needs_all = not is_floor and EveryEdit().covers(side.target, side.x)
            side.best.may_change = may_change & (needs_all | (side.best.chance > board.best.chance))
            attacked(side, stages).best.may_change = may_change
            is_exact = self.modality.make_exact(side, effort)
            board.submit_all(side.best.x)
            # With more classes, passing as benign would take further attacks.
            has_detection = benign is not None and side.target.classes == 2 and (y != benign).any()
            found[kind] = {
                "accuracy": side.accuracy,
                "macro_recall": audit.macro_recall(side),
                "detection_rate": float(side.best.chance[y != benign].mean()) if has_detection else None,
                "exact": is_exact,
            }
        return found

    def blocks(self, report: Result) -> list[Block]:
        if not (kinds := report.sections.get(self.name)):
            return []
        has_rate = any(row["detection_rate"] is not None for row in kinds.values())
        rates = report.detection if has_rate else None
        clean_rate, worst_rate = (rates and rates[key] for key in ("clean_detection_rate", "detection_rate"))
        clean = (report.clean_accuracy, report.metrics["clean"]["macro_recall"], clean_rate)
        rows = [("none", clean, True)]
        for kind, row in kinds.items():
            rows.append((kind, (row["accuracy"], row["macro_recall"], row["detection_rate"]), row["exact"]))
        if len(kinds) > 1:
            worst = (report.worst_case_accuracy, report.figure("macro-recall"), worst_rate)
            rows.append(("all together", worst, report.exhaustive))
        shown = 3 if rates else 2
        header = ["Kind of edit", *("accuracy", "macro-recall", "detected")[:shown], "figure"]
        cells = [
            [kind, *map(percent, shares[:shown]), "exact" if exact else "at most"]
            for kind, shares, exact in rows
        ]
        note = (
            "A figure is exact if every allowed text was covered. Otherwise a better attack could lower it, "
            "but not below the true figure for all kinds together."
        )
        columns = needed_columns(header, cells, dict.fromkeys(("macro-recall", "detected"), "accuracy"))
        return [Heading("By kind of edit"), Table("", *columns, note)]


def has_had_every_edit(board: Scoreboard) -> bool:
    """A worst edit that the threat refused may have hidden the worst allowed one."""
    return EveryEdit().covers(board.target, board.x) and EveryEdit.name not in board.refused
