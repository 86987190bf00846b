"""Why an audit may not say `ok`."""

from collections.abc import Iterator

from mtd_tf.auditing.result import ONLY_CHOSEN, Report
from mtd_tf.measuring.scoreboard import Scoreboard
from mtd_tf.subjects.black_box import DRAWS, BlackBoxTarget

NO_BETTER_THAN_MAJORITY = (
    "Without attack, the model is not clearly better than always answering the commonest class. Check that its "
    "inputs are prepared as in its training, its labels, and that there are enough test inputs."
)
FLAGS_MOST = (
    "The model raises an alarm on most benign inputs, so what it catches says little. Raise its threshold."
)
_READS_ITS_BATCH = (
    "The model's answer to an input depends on the rest of its batch, as when batch normalisation runs in "
    "training mode. Each input was scored alone. An attacker who fills the batch can do more."
)
_ONLY_QUERIES = (
    "The model can only be queried, and not every allowed input could be tried. That takes a smaller threat: whole "
    "numbers or a tree ensemble, listed categories, or one swap or typo in a text. For a network, audit its "
    ".keras file."
)
_RANDOM = (
    f"The model answers at random and can only be queried, so each input is scored from {DRAWS} answers, too few "
    "for the resend figures. For a pool's exact odds, audit its run folder."
)
_NOTHING_TO_OVERSTATE = 0.01


def doubts_about(report: Report, board: Scoreboard, *, is_full: bool) -> list[str]:
    """Those about the model always stand. Those about the attacks stand unless nothing is left to overstate."""
    doubts = [] if report.is_useful else [FLAGS_MOST if report.beats_majority else NO_BETTER_THAN_MAJORITY]
    doubts += [_READS_ITS_BATCH] * board.target.depends_on_batch
    metrics = ["accuracy", "macro-recall", *["detection-rate"] * (report.detection is not None)]
    is_queried = isinstance(board.target, BlackBoxTarget)
    held = 0.0 if report.review is None else 1 - report.review["wrong_unflagged"]
    if is_queried or max(held, *map(report.figure, metrics)) > _NOTHING_TO_OVERSTATE:
        doubts += [*[ONLY_CHOSEN] * (not is_full), *_about_attacks(report, board)]
    return doubts


def _about_attacks(report: Report, board: Scoreboard) -> Iterator[str]:
    for check in report.checks:
        if not check.passed:
            yield f"Self-check failed: {check.name.lower()}. {check.detail}"
    for name, count in board.refused.items():
        yield f"The threat refused {count} proposals of {name}."
    if isinstance(board.target, BlackBoxTarget):
        yield from board.target.box.doubts
        if not report.exhaustive:
            yield _RANDOM if board.target.box.is_random else _ONLY_QUERIES
    if any(member.is_random for member in board.target.members):
        yield "A member is random itself, so its answers cannot be scored exactly."
