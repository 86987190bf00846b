"""What to do about the verdict, in a sentence or two."""

from mtd_tf.auditing.doubts import ABOUT_USEFULNESS
from mtd_tf.auditing.report import ONLY_CHOSEN, UNDEFENDED, Report
from mtd_tf.auditing.task import AuditTask
from mtd_tf.measuring.section import Audit, ReportSection
from mtd_tf.reports.blocks import percent

WEAK = 0.5
"""A model is weak if attacks leave less than this share of what it gets right."""
_NEAR_PROOF, _NOTICEABLE, _WIDEST_INTERVAL = 0.05, 0.01, 0.2


class NextStep(ReportSection):
    name = "next_step"
    place = 0

    def measure(self, audit: Audit[AuditTask]) -> None:
        audit.attachments[self.name] = audit.task.method

    def advice(self, report: Report) -> list[str]:
        if {*report.doubt_codes} & {*ABOUT_USEFULNESS}:
            return ["Follow the first point below. Until then, the figures under attack say little."]
        # A doubt can only mean that the truth is lower, so a low figure stands.
        if _is_weak(report):
            remedy = _remedy(report, report.attachments.get(self.name))
            return ["Do not rely on this model where such an attacker can reach it.", remedy]
        if report.status != "ok":
            return [f"Do not rely on the {percent(report.worst_case_accuracy)} yet.", _way_to_settle(report)]
        if _lead(report, UNDEFENDED, report.worst_case_accuracy) > _NOTICEABLE:
            return ["Do not replace the undefended model with this one: the defense gained nothing here."]
        return [
            "Check that the threat below covers your attacker: no figure holds beyond it.",
            _basis(report),
        ]


def _is_weak(report: Report) -> bool:
    """A common class can hold the accuracy up while the others fall."""
    clean, attacked = (report.metrics[when]["macro_recall"] for when in ("clean", "attacked"))
    return report.worst_case_accuracy < WEAK * report.clean_accuracy or attacked < WEAK * clean


def _lead(report: Report, name: str, ours: float) -> float:
    """How far the compared model of that name is ahead. A detector counts only at equal false alarms."""
    for row in report.comparisons:
        if row.name == name and (row.detection is None or row.detection["equal_false_alarms"]):
            return row.worst_case_accuracy - ours
    return 0.0


def _remedy(report: Report, method: str | None) -> str:
    if method is None:
        return "To train a hardened one, give `mtd-tf run` your data and the same threat."
    if method == "plain" and (report.proof is None or report.proof["method"] not in ("split", "masks")):
        return "It was trained without attacks, so train a new run with training.method: pgd."
    return "Train for this threat if you have not, or limit what an attacker can change."


def _way_to_settle(report: Report) -> str:
    codes = report.doubt_codes
    if ONLY_CHOSEN in codes:
        return "Run the whole audit, without choosing attacks."
    if "only_queries" in codes or "random_answers" in codes:
        return (
            "If the model is a network, boosted trees or a pool, audit its file or run folder. Any other can only "
            "be queried, so the figure stays an upper limit: a higher effort shows whether it falls further."
        )
    if "failed_check" in codes:
        return "Look for a step in the model that hides its gradients, and audit the model without it."
    return "The first point below says what stands in the way."


def _basis(report: Report) -> str:
    """The figure to decide by, or the step that comes before deciding."""
    worst, proved = report.figure(attempts=100), report.figure(attempts=100, proved=True)
    is_proved = proved >= worst - _NEAR_PROOF and report.proof is not None
    if report.effort == "quick" and not is_proved:
        return "Then repeat this quick audit with --effort standard, which attacks harder."
    low, high = report.confidence_interval
    if high - low > _WIDEST_INTERVAL:
        return f"Then audit more inputs (--samples, or more test data): {report.samples} are too few to decide by."
    if report.detection is None and (lead := _lead(report, "full vote", worst)) > _NOTICEABLE:
        return (
            f"If callers can resend an input, let all members vote (pool.k: {report.n}), which keeps "
            f"{percent(worst + lead)} against {percent(worst)}."
        )
    resent = " at 100 attempts" if report.is_random else ""
    alarms = "its false alarms and " if report.false_alarm_rate else ""
    if is_proved:
        return f"Then judge it by {alarms}the {percent(proved)} that is certain on these inputs{resent}."
    return (
        f"Then judge it by {alarms}the {percent(worst)}{resent}, with a margin for better attacks than ours."
    )
