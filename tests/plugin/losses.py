"""Another package's report section: how many inputs of each class the attacks took."""

import numpy as np

from mtd_tf.measuring.section import ReportSection
from mtd_tf.reports.blocks import Chart, Heading, Pictures, Table


class Losses(ReportSection):
    name = "losses"

    def measure(self, audit):
        board = audit.board
        is_lost = board.best.chance < board.clean.chance
        audit.attachments["lost_rows"] = 255 * is_lost[None].astype(np.uint8)
        return {name: int(is_lost[board.goal.y == c].sum()) for c, name in enumerate(audit.task.classes)}

    def sentences(self, report):
        return [f"The attacks took {sum(report.sections['losses'].values())} inputs."]

    def blocks(self, report):
        losses = report.sections["losses"]
        return [
            Heading("Losses by class"),
            Table("", ("Class", "lost"), [(f"<b>{name}\x1b", str(count)) for name, count in losses.items()]),
            Chart(lambda axes: axes.bar([*losses], [*losses.values()]), "Lost inputs."),
            Pictures({"lost rows": report.attachments["lost_rows"]}),
        ]
