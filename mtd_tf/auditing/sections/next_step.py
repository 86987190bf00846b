"""What to do about the verdict, in a sentence or two."""

from mtd_tf.auditing.doubts import ABOUT_USEFULNESS
from mtd_tf.auditing.report import ONLY_CHOSEN, UNDEFENDED, Comparison, Report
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
        if _gained_nothing(report):
            return ["Do not replace the undefended model with this one: the defense gained nothing here."]
        return [
            "Check that the threat below covers your attacker: no figure holds beyond it.",
            _basis(report),
        ]


def verdict_metric(report: Report) -> str:
    """A detector is judged by what it catches. With one harmful class, which alone attacks, that is its accuracy."""
    is_accuracy = report.detection is None or (report.exempt is not None and len(report.classes) == 2)
    return "accuracy" if is_accuracy else "detection-rate"


def misses_most(report: Report) -> bool:
    """Whether attacks take a detector's catch down as far as makes a model weak."""
    found = report.detection
    return found is not None and found["detection_rate"] < WEAK * found["clean_detection_rate"]


def _is_weak(report: Report) -> bool:
    """A common class can hold the accuracy up while the others fall."""
    clean, attacked = (report.metrics[when]["macro_recall"] for when in ("clean", "attacked"))
    is_low = report.worst_case_accuracy < WEAK * report.clean_accuracy or attacked < WEAK * clean
    return is_low or misses_most(report)


def _gained_nothing(report: Report) -> bool:
    """Whether the undefended model is better under attack, or as good there and better without."""
    if (plain := _compared(report, UNDEFENDED)) is None:
        return False
    lead = plain.worst_case_accuracy - report.worst_case_accuracy
    return lead > _NOTICEABLE or (lead >= 0 and plain.clean_accuracy - report.clean_accuracy > _NOTICEABLE)


def _compared(report: Report, name: str) -> Comparison | None:
    """The compared model of that name. A detector counts only at equal false alarms."""
    rows = (row for row in report.comparisons if row.detection is None or row.detection["equal_false_alarms"])
    return next((row for row in rows if row.name == name), None)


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
    metric = verdict_metric(report)
    worst, proved = report.figure(metric, 100), report.figure(metric, 100, proved=True)
    is_proved = proved >= worst - _NEAR_PROOF and report.proof is not None
    if report.effort == "quick" and not is_proved:
        return "Then repeat this quick audit with --effort standard, which attacks harder."
    low, high = report.confidence_interval
    if high - low > _WIDEST_INTERVAL:
        return f"Then audit more inputs (--samples, or more test data): {report.samples} are too few to decide by."
    full = _compared(report, "full vote")
    if report.detection is None and full is not None and full.worst_case_accuracy - worst > _NOTICEABLE:
        return (
            f"If callers can resend an input, let all members vote (pool.k: {report.n}), which keeps "
            f"{percent(full.worst_case_accuracy)} against {percent(worst)}."
        )
    resent = " at 100 attempts" if report.is_random else ""
    alarms = "its false alarms and " if report.false_alarm_rate else ""
    if is_proved:
        return f"Then judge it by {alarms}the {percent(proved)} that is certain on these inputs{resent}."
    return (
        f"Then judge it by {alarms}the {percent(worst)}{resent}, with a margin for better attacks than ours."
    )
