"""Why an audit may not say `ok`."""

from collections.abc import Iterator

from mtd_tf.auditing.black_box import BlackBoxTarget
from mtd_tf.auditing.result import ONLY_CHOSEN, Report
from mtd_tf.auditing.scoreboard import Scoreboard

NO_BETTER_THAN_MAJORITY = (
    "Without attack, the model is not clearly better than always answering the commonest class. Check that its "
    "inputs are prepared as in its training, its labels, and that there are enough test inputs."
)
_READS_ITS_BATCH = (
    "The model's answer to an input depends on the rest of its batch, as when batch normalisation runs in "
    "training mode. Each input was scored alone. An attacker who fills the batch can do more."
)
_NOTHING_TO_OVERSTATE = 0.01


def doubts_about(report: Report, board: Scoreboard, *, is_full: bool) -> list[str]:
    """Those about the model always stand. Those about the attacks stand unless nothing is left to overstate."""
    doubts = [NO_BETTER_THAN_MAJORITY] * (not report.beats_majority)
    doubts += [_READS_ITS_BATCH] * board.target.depends_on_batch
    metrics = ["accuracy", "macro-recall", *["detection-rate"] * (report.detection is not None)]
    if max(map(report.figure, metrics)) > _NOTHING_TO_OVERSTATE:
        doubts += [*[ONLY_CHOSEN] * (not is_full), *_about_attacks(report, board)]
    return doubts


def _about_attacks(report: Report, board: Scoreboard) -> Iterator[str]:
    for check in report.checks:
        if not check.passed:
            yield f"Self-check failed: {check.name.lower()}. {check.detail}"
    for name, count in board.refused.items():
        yield f"The threat refused {count} proposals of {name}."
    if isinstance(board.target, BlackBoxTarget):
        yield "A SavedModel can only be queried. For the worst case, audit its run folder or .keras file."
    if any(member.is_random for member in board.target.members):
        yield "A member is random itself, so its answers cannot be scored exactly."
