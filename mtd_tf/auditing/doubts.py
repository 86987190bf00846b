"""Why an audit may not say `ok`. Each doubt has a sentence for people and a code for programs."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mtd_tf.auditing.report import ONLY_CHOSEN
from mtd_tf.auditing.task import AuditTask
from mtd_tf.measuring.section import Audit
from mtd_tf.measuring.settings import ATTEMPTS
from mtd_tf.subjects.black_box import DRAWS, BlackBoxTarget


class Doubt(NamedTuple):
    code: str
    sentence: str


_NO_BETTER_THAN_MAJORITY = Doubt(
    "no_better_than_majority",
    "Without attack, the model is not clearly better than always answering the commonest class. Check that its "
    "inputs are prepared as in its training, its labels, and that there are enough test inputs.",
)
_FLAGS_MOST = Doubt(
    "flags_most",
    "The model raises an alarm on most benign inputs, so what it catches says little. Raise its threshold.",
)
_READS_ITS_BATCH = Doubt(
    "reads_its_batch",
    "The model's answer to an input depends on the rest of its batch, as when batch normalisation runs in "
    "training mode. Each input was scored alone. An attacker who fills the batch can do more.",
)
_ONLY_QUERIES = Doubt(
    "only_queries",
    "The model can only be queried, and not every allowed input could be tried. All can be tried only if they are "
    "few: whole numbers, listed categories, or one swap or typo in a text. For a network, audit its "
    ".keras file.",
)
_RANDOM_ANSWERS = Doubt(
    "random_answers",
    f"The model answers at random and can only be queried, so each input is scored from {DRAWS} answers, too few "
    "for the resend figures. For a pool's exact odds, audit its run folder.",
)
ABOUT_USEFULNESS = (_NO_BETTER_THAN_MAJORITY.code, _FLAGS_MOST.code)
"""The codes that say that the model is of little use, and nothing against the audit's figures."""
_NOTHING_TO_OVERSTATE = 0.01


def doubts_about_usefulness(*, beats_majority: bool, flags_most: bool) -> list[Doubt]:
    if not beats_majority:
        return [_NO_BETTER_THAN_MAJORITY]
    return [_FLAGS_MOST] if flags_most else []


def doubts_about_figures(audit: Audit[AuditTask]) -> list[Doubt]:
    """Gives the reasons why the worst case may be overstated. Weak attacks do not matter if they left nothing."""
    board = audit.board
    doubts = [_READS_ITS_BATCH] if board.target.depends_on_batch else []
    left = [board.accuracy, audit.macro_recall(board)]
    if detection := audit.figures.get("detection"):
        left.append(detection["detection_rate"])
    if review := audit.figures.get("review"):
        left.append(1 - review["wrong_unflagged"])
    if isinstance(board.target, BlackBoxTarget) or max(left) > _NOTHING_TO_OVERSTATE:
        doubts += _about_attacks(audit)
    return doubts


def _is_near_proof(audit: Audit[AuditTask]) -> bool:
    """Whether each figure that a gate can read is within a point of its proved floor. The checks look for weak
    attacks, and no attack could then do much better."""
    board = audit.board
    if board.proof is None:
        return False
    y, chance, floor = board.goal.y, board.best.chance, board.floor
    present = set(y[board.counted])
    judged = present - set(audit.rare_classes) or present
    gaps = []
    for attempts in ATTEMPTS:
        gap = chance**attempts - floor**attempts
        gaps += [board.mean(gap), np.mean([gap[y == label].mean() for label in judged])]
        if detection := audit.figures.get("detection"):
            gaps.append(detection["resend"][str(attempts)] - (floor[y != audit.benign] ** attempts).mean())
        if review := audit.figures.get("review"):
            gaps.append(1 - review["resend"][str(attempts)] - board.mean(floor**attempts))
    return bool(max(gaps) <= _NOTHING_TO_OVERSTATE + 1e-9)


def _about_attacks(audit: Audit[AuditTask]) -> Iterator[Doubt]:
    target = audit.board.target
    if not audit.is_full:
        yield Doubt(ONLY_CHOSEN, "Only the chosen attacks ran, and others may do better.")
    for check in audit.checks:
        if not check.passed and not _is_near_proof(audit):
            yield Doubt("failed_check", f"Self-check failed: {check.name.lower()}. {check.detail}")
    for name, count in audit.board.refused.items():
        yield Doubt("refused_proposals", f"The threat refused {count} proposals of {name}.")
    if isinstance(target, BlackBoxTarget):
        yield from (Doubt("inexact_model", sentence) for sentence in target.box.doubts)
        if not audit.is_exact:
            yield _RANDOM_ANSWERS if target.box.is_random else _ONLY_QUERIES
    if any(member.is_random for member in target.members):
        yield Doubt("random_member", "A member is random itself, so its answers cannot be scored exactly.")
