"""How the model came about: which rows were held out, what its members share, and their training curves."""

import numpy as np
from matplotlib.axes import Axes

from mtd_tf.auditing.report import SEEN_TEST_ROWS, Backbone, HeldOut, Report
from mtd_tf.auditing.task import AuditTask
from mtd_tf.defense.member import shared_backbone
from mtd_tf.measuring.section import Audit, ReportSection
from mtd_tf.reports import plots
from mtd_tf.reports.blocks import Block, Chart, Heading, Remark, SideBySide

_MANY_REPEATS = 0.05
"""If a larger share of the audited rows occurs in training, the summary says so."""


class HeldOutSection(ReportSection):
    name = "held_out"
    place = 20

    def measure(self, audit: Audit[AuditTask]) -> HeldOut | None:
        task = audit.task
        if task.train is None:
            return None
        repeated = int(np.isin(task.test.hashes, task.train.hashes).sum())
        return {
            "method": task.split_method,
            "rows": len(task.test),
            "also_in_training": repeated,
            "may_be_known": task.is_test_known,
        }

    def sentences(self, report: Report) -> list[str]:
        if (found := report.held_out) is None:
            return []
        said = [SEEN_TEST_ROWS] if found["may_be_known"] else []
        return [*said, _how_held_out(found, report.split)] if _repeats_many(found) else said

    def blocks(self, report: Report) -> list[Block]:
        if (found := report.held_out) is None or _repeats_many(found):
            return []
        if not (self.modality.always_states_split or found["also_in_training"]):
            return []
        return [Heading(f"The {report.split} rows"), Remark(_how_held_out(found, report.split))]


def _repeats_many(found: HeldOut) -> bool:
    return found["also_in_training"] > _MANY_REPEATS * found["rows"]


def _how_held_out(found: HeldOut, split: str) -> str:
    repeated = f"{found['also_in_training']:,} of the {found['rows']:,} also occur in training"
    return f"The {split} rows are {found['method']}; {repeated}."


class BackboneSection(ReportSection):
    name = "backbone"
    place = 20

    def measure(self, audit: Audit[AuditTask]) -> Backbone | None:
        members = [member.model for member in audit.board.target.members]
        if len(members) < 2 or (backbone := shared_backbone(members)) is None:
            return None
        share = backbone.count_params() / members[0].count_params()
        return {"layer": backbone.body.layers[-2].name, "share": share}

    def sentences(self, report: Report) -> list[str]:
        if (found := report.backbone) is None:
            return []
        return [
            f"All members share the layers up to {found['layer']!r}, which hold {found['share']:.0%} of a member's "
            "weights. A rotation renews only the rest, unless it is for a leak or for new data."
        ]


class Training(ReportSection):
    name = "training"
    place = 90

    def measure(self, audit: Audit[AuditTask]) -> dict[str, list[dict[str, float]]]:
        return audit.task.histories

    def blocks(self, report: Report) -> list[Block]:
        if not (histories := [history for history in report.training.values() if history]):
            return []
        loss = _curves(histories, "Loss", "loss", "validation_loss")
        accuracy = _curves(
            histories, "Validation accuracy", "validation_accuracy", "validation_robust_accuracy"
        )
        return [Heading("Training"), SideBySide([loss, accuracy])]


def _curves(histories: list[list[dict[str, float]]], title: str, *keys: str) -> Chart:
    """Draws one line per member for each key: solid for the first, dashed for the second."""

    def draw(axes: Axes) -> None:
        for key, style, colour in zip(keys, ("-", "--"), (plots.BLUE, plots.ORANGE), strict=False):
            for number, history in enumerate(history for history in histories if key in history[0]):
                label = key.replace("_", " ") if number == 0 else None
                series = ([point[name] for point in history] for name in ("epoch", key))
                axes.plot(*series, style, color=colour, alpha=0.6, linewidth=1, label=label)
        axes.set_xlabel("epoch")
        axes.legend(frameon=False)
        if "accuracy" in keys[0]:
            plots.accuracy_axis(axes)

    return Chart(draw, f"{title}, one line per member.")
