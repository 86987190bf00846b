"""What stands beside the pool: other ways to answer, each under attacks aimed at it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from mtd_tf.attacks.base import Effort, Stage
from mtd_tf.attacks.target import Target
from mtd_tf.auditing.attacking import attack_and_check, open_audit
from mtd_tf.auditing.detection import EqualAlarms, evade
from mtd_tf.auditing.doubts import doubts_about_figures
from mtd_tf.auditing.proving import Proofs
from mtd_tf.auditing.report import Comparison, MemberTransfer
from mtd_tf.auditing.task import AuditTask
from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs
from mtd_tf.defense.vote_rule import VoteRule
from mtd_tf.measuring import metrics, plans
from mtd_tf.measuring.scoreboard import Scoreboard, attacked, share_examples, side_by_side, toward_benign
from mtd_tf.measuring.section import Audit, Baseline
from mtd_tf.measuring.trees import search_trees
from mtd_tf.subjects.black_box import BlackBox
from mtd_tf.trees.forest import TreeModel

_MOST_SOURCES = 12


def ways_to_answer(audit: Audit[AuditTask], alarms: EqualAlarms | None) -> list[Comparison]:
    """Attacks the undefended model, the best member and other values of k as hard as the pool was attacked.

    Each starts from the pool's examples. This also gives the audit its `transfer` and `by_k` figures.
    """
    task, board, target, effort = audit.task, audit.board, audit.board.target, audit.effort
    others: dict[str | int, Target] = {}
    if task.undefended is not None:
        others[task.undefended_name] = _undefended(board, task.undefended)
    if target.n > 1:
        audit.figures["transfer"] = transfer = _member_transfer(board, effort)
        others["best single member"] = target.only([best_member(board, transfer)])
    ks = sorted(set(range(1, target.n + 1) if task.settings.all_k else (1, target.n)) - {target.rule.k})
    others |= {k: target.voting(k) for k in ks}
    sides = {name: _beside(board, other, alarms) for name, other in others.items()}

    def stages(other: Target) -> list[Stage]:
        harder = plans.escalation(other, effort, board.x) if audit.escalated else []
        usual = plans.compared_attacks(other, effort)
        if effort.patience is not None and other.members is target.members and target.has_gradients:
            usual = plans.at_another_k(usual)
        if effort.black_box_first and effort.patience is not None and other.members[0] in target.members:
            # Searches on their exact scores do more here, and the section `callers` runs `label-only` on them.
            usual = [stage for stage in usual if stage.attack.name != "label-only"]
        return usual + _possible(harder, other)

    # What is proved for one random member settles most rows of the others.
    for name in sorted(sides, key=lambda name: name != 1):
        if 1 in sides:
            inherit_proof(sides[name], sides[1])
        search_trees(sides[name], effort)
    side_by_side([(side, stages(side.target)) for side in sides.values()])
    evading = {}
    for name, side in sides.items():
        if audit.is_exact:
            task.modality.auditing.make_exact(side, effort)
        if alarms and target.classes > 2:
            evading[name] = evade(side, alarms.benign, plans.evasion_attacks(side.target, effort))
    share_examples([board, *sides.values()])
    rows = {name: compared(str(name), side, alarms, evading.get(name)) for name, side in sides.items()}
    titles = {1: "plain MTD (one random member)", target.n: "full vote"}
    named = [row for name, row in rows.items() if isinstance(name, str)]
    named += [replace(rows[k], name=title) for k, title in titles.items() if k in rows]
    audit.figures["by_k"] = [replace(rows[k], name=f"k = {k}") for k in ks if task.settings.all_k]
    return named


def compared(
    name: str, board: Scoreboard, alarms: EqualAlarms | None, evading: Scoreboard | None = None
) -> Comparison:
    k, resend = board.target.rule.k, metrics.resend(board.best.chance[board.counted])
    found = None if alarms is None else alarms.figures(board, evading)
    return Comparison(name, k, board.clean_accuracy, board.accuracy, resend, float(k), detection=found)


def _possible(stages: Sequence[Stage], target: Target) -> list[Stage]:
    return [stage for stage in stages if stage.attack.obstacle(target) is None]


def _beside(board: Scoreboard, target: Target, alarms: EqualAlarms | None) -> Scoreboard:
    """A board for another target on the same inputs, which starts from what `board` has found."""
    target = alarms.matched(target) if alarms else target
    side = Scoreboard(target, board.x, board.goal, board.rng)
    inherit_proof(side, board)
    side.submit_all(board.best.x)
    return side


def inherit_proof(side: Scoreboard, board: Scoreboard) -> None:
    """Settles `side` with what `board` has proved of its members, on the same inputs and under the same threat."""
    places = [place for place, member in enumerate(board.target.members) if member in side.target.members]
    if board.proof is None or not places or side is board:
        return
    proof = board.proof.only(places)
    # In a runoff, a member's ballot need not be its own answer.
    if board.has_searched_trees and not (board.target.rule.runoff or side.target.rule.runoff):
        # The members that are left out may be among those that are right.
        together = np.maximum(board.proof.together - (board.target.n - len(places)), 0)
        proof = replace(proof, together=np.maximum(together, side.proof.together if side.proof else 0))
    elif side.proof is not None:
        return
    side.settle(proof, spot_checks=0)


def _undefended(board: Scoreboard, model: keras.Model) -> Target:
    known, threat = [member for member in board.target.members if member.model is model], board.target.threat
    return Target(known, VoteRule(1), threat) if known else Target.of(model, threat, board.x)


def _member_transfer(board: Scoreboard, effort: Effort) -> MemberTransfer:
    """Attacks each member alone, and scores every member on the result."""
    target, rows = board.target, board.counted_rows(effort.side_rows)
    x, goal = inputs.take(board.x, rows), board.goal.take(rows)
    alone = [target.only([place]) for place in range(min(target.n, _MOST_SOURCES))]
    table = []
    jobs = [(Scoreboard(one, x, goal, board.rng), plans.short_attacks(one, effort)) for one in alone]
    for side, _ in jobs:
        search_trees(side, effort)
    for side in side_by_side(jobs):
        board.submit(rows, side.best.x)
        labels = target.voting(target.n).labels(side.best.x)
        table.append((labels == goal.y[:, None]).mean(axis=0).tolist())
    return {"samples": len(rows), "members": [member.name for member in target.members], "accuracy": table}


def best_member(board: Scoreboard, transfer: MemberTransfer) -> int:
    """The member that held best when attacked alone and with the pool; on a tie, the most accurate."""
    alone = np.diagonal(transfer["accuracy"])
    in_pool, clean = (
        (labels == board.goal.y[:, None])[board.counted].mean(axis=0)[: len(alone)]
        for labels in (board.labels, board.clean.labels)
    )
    return int(np.lexsort((clean, alone + in_pool))[-1])


class _TrainedBaseline(BlackBox):
    def __init__(self, baseline: Baseline, classes: Sequence[str]) -> None:
        self.name, self._baseline = baseline.name, baseline
        self.expect(classes)

    def reply(self, x: Any) -> np.ndarray:
        return self._baseline.chances(x)

    def trees(self, x: Inputs, *, thresholded: bool = True) -> TreeModel | None:
        return self._baseline.trees


def modality_baseline(audit: Audit[AuditTask], alarms: EqualAlarms | None, baseline: Baseline) -> Comparison:
    """Attacks a modality's usual model through its trees or by queries, starting from the pool's examples."""
    board, classes = audit.board, audit.task.classes
    model = _TrainedBaseline(baseline, classes)
    target = model.target(audit.task.threat, board.x, len(classes))
    side = _beside(board, target, alarms)
    stages = _possible(baseline.stages, target)
    boards = [side]
    search_trees(side, audit.effort)
    attacked(side, stages)
    if alarms and len(classes) > 2:
        evading, rows = toward_benign(side, alarms.benign)
        search_trees(evading, audit.effort)
        side.submit_all(attacked(evading, stages).best.x, rows)
        boards.append(evading)
    is_exact = all(one.is_settled for one in boards) and side.has_searched_trees
    return replace(
        compared(baseline.name, side, alarms, *boards[1:]), basis="exhaustive" if is_exact else "queries"
    )


def given_baseline(audit: Audit[AuditTask], alarms: EqualAlarms | None, name: str) -> Comparison:
    """Gives one of the task's baselines a whole audit on the same inputs, starting from the pool's examples."""
    task, (subject, test) = audit.task, audit.task.baselines[name]
    settings = task.settings.with_values(benign=alarms and task.classes[alarms.benign])
    task = replace(task, subject=subject, test=test, settings=settings, train=None, figure_only=True)
    other = open_audit(task, alarms)
    other.board.submit_all(audit.board.best.x)
    sections = [kind(task.modality.auditing) for kind in task.modality.auditing.sections]
    attack_and_check(other, Proofs(other.board, is_wanted=False), sections)
    row = compared(name, other.board, alarms, other.evading)
    if not subject.has_weights:
        return replace(row, basis="exhaustive" if other.is_exact else "queries")
    other.figures["detection"] = row.detection
    return replace(row, basis="in doubt" if doubts_about_figures(other) else "weights")
