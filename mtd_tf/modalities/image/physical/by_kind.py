"""The part of a report that says which kind of physical change does the harm."""

from typing import Any

import numpy as np

from mtd_tf.measuring.result import Result
from mtd_tf.measuring.scoreboard import new_scoreboard
from mtd_tf.measuring.section import Audit, ReportSection
from mtd_tf.modalities.image.physical.attack import Physical
from mtd_tf.modalities.image.physical.threat import PhysicalThreat
from mtd_tf.reports.blocks import Block, Heading, Table, percent

_NAMES = {"pixels": "pixel budget", "jpeg": "JPEG", "transforms": "your transforms"}


class ByKind(ReportSection):
    """Attacks with each kind alone. What that finds counts toward the worst case, which is thus never above it."""

    name = "by_kind"
    place = 10
    needs_weights = False

    def attack(self, audit: Audit[Any]) -> dict[str, float] | None:
        board, threat = audit.board, audit.board.target.threat
        if not isinstance(threat, PhysicalThreat) or len(threat.kinds) < 2:
            return None
        attack = Physical(effort=audit.effort.escalated() if audit.escalated else audit.effort)
        alone = {}
        for kind in threat.kinds:
            side = new_scoreboard(board, np.arange(len(board.goal)), threat.only([kind]))
            side.submit_all(board.best.x)
            side.run(attack)
            board.submit_all(side.best.x)
            for name, count in side.refused.items():
                board.refused[name] = board.refused.get(name, 0) + count
            alone[kind] = side.accuracy
        return alone

    def blocks(self, report: Result) -> list[Block]:
        if (alone := report.sections.get(self.name)) is None:
            return []
        rows = [(f"{_NAMES.get(kind, kind)} alone", percent(left)) for kind, left in alone.items()]
        rows.append(("all together", percent(report.worst_case_accuracy)))
        table = Table("", ("The attacker uses", "accuracy"), rows, highlighted=[len(alone)])
        return [Heading("By kind of change"), table]
