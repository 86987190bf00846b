"""The model as a detector: what it catches when harmful inputs try to pass as benign."""

import math

from matplotlib.axes import Axes

from mtd_tf.auditing.detection import detection_figures, evade, pushed
from mtd_tf.auditing.report import Report
from mtd_tf.auditing.task import AuditTask
from mtd_tf.measuring import plans
from mtd_tf.measuring.result import Detection
from mtd_tf.measuring.section import Audit, ReportSection
from mtd_tf.reports import plots
from mtd_tf.reports.blocks import Block, Chart, Heading, Note, SideBySide, percent, percent_up


class DetectionSection(ReportSection):
    name = "detection"

    def attack(self, audit: Audit[AuditTask]) -> None:
        board, effort = audit.board, audit.effort
        if audit.benign is not None:
            audit.evading = evade(board, audit.benign, plans.evasion_attacks(board.target, effort))
        if audit.evading is not None:
            audit.furthest = pushed(board, audit.evading, effort)

    def measure(self, audit: Audit[AuditTask]) -> Detection | None:
        return detection_figures(audit) if audit.is_full and not audit.task.figure_only else None

    def sentences(self, report: Report) -> list[str]:
        if (found := report.detection) is None:
            return []
        alarms = found["false_alarm_rate"]
        false_alarms = "" if alarms is None else f" The false-alarm rate is {percent_up(alarms)}."
        if (asked := report.served.get("decision.false_alarms")) and alarms is not None:
            false_alarms = f"{false_alarms[:-1]}, at a threshold set for {100 * asked:g}%."
        if found["auc"] is not None and found["average_precision"] is not None:
            auc, precision = (
                math.floor(1000 * figure) / 1000 for figure in (found["auc"], found["average_precision"])
            )
            false_alarms += (
                f" Without attack the AUC is {auc:.3f}, and the average precision {precision:.3f}."
            )
        return [
            f"Of the inputs that are not {found['benign']!r}, {percent(found['clean_detection_rate'])} are detected, "
            f"and {percent(found['detection_rate'])} when they try to pass as it.{false_alarms}"
        ]

    def blocks(self, report: Report) -> list[Block]:
        if report.detection is None or (chart := _detection_curve(report)) is None:
            return []
        note = Note(
            f"Any answer but {report.detection['benign']!r} is an alarm. False alarms, the AUC and the average "
            f"precision are measured on all {report.whole_test_set['samples']:,} clean inputs, and detection on the "
            "attacked sample. The attacks aim at the served threshold, and then push on. Far from the dots, an attack "
            "aimed there may do better."
        )
        return [Heading("As a detector"), SideBySide([chart, note])]


def _detection_curve(report: Report) -> Chart | None:
    if (found := report.detection) is None or not (curve := found["curve"]):
        return None
    alarms = [point["false_alarm_rate"] for point in curve]
    served = {"clean": found["clean_detection_rate"], "attacked": found["detection_rate"]}

    def draw(axes: Axes) -> None:
        for (key, rate), colour in zip(served.items(), (plots.BLUE, plots.ORANGE), strict=True):
            axes.plot(alarms, [point[key] for point in curve], color=colour, label=key)
            axes.plot([found["false_alarm_rate"] or 0.0], [rate], "o", color=colour, clip_on=False)
        # Logarithmic, with room for a rate of zero.
        axes.set_xscale("symlog", linthresh=0.001, linscale=0.4)
        axes.set_xticks([0, 0.001, 0.01, 0.1, 1], ["0", "0.1%", "1%", "10%", "100%"])
        axes.set_xlim(0, 1)
        axes.set_ylabel("detected")
        plots.accuracy_by(axes, "false alarms")

    return Chart(
        draw,
        "Detection against false alarms, as the threshold moves. The dots are the threshold that is served.",
    )
