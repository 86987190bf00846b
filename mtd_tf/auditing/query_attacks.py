"""The attacks on a model that can only be queried: transfer, searches, and then every allowed input if possible."""

import time
from dataclasses import replace
from functools import partial

from mtd_tf.attacks.base import Effort, Stage
from mtd_tf.attacks.gradient.transfer import Transfer
from mtd_tf.attacks.query.label_only import LabelOnly
from mtd_tf.attacks.query.local_search import LocalSearch
from mtd_tf.attacks.query.random_search import Noise, Square
from mtd_tf.auditing.surrogates import surrogates_for
from mtd_tf.auditing.task import AuditTask
from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import Show
from mtd_tf.measuring import plans
from mtd_tf.measuring.attack_log import AttackLog
from mtd_tf.measuring.exhaustive import exhaust, searches_for, spot_check
from mtd_tf.measuring.scoreboard import Scoreboard, toward_benign
from mtd_tf.measuring.section import Audit
from mtd_tf.subjects.black_box import DRAWS, BlackBoxTarget, OutOfQueries
from mtd_tf.threats.base import ContinuousThreat, Cuts, StagedThreat

# In units of the effort's queries: for each input, and then for all of them together.
_LOCAL_STEPS, _LONG_STEPS = 8, 4
_SURVEY_STEPS, _EXHAUSTIVE_STEPS = 75, 20_000
_STAGED_STEPS = 16
_REPEATS = 8


def attack_by_queries(audit: Audit[AuditTask], show: Show) -> None:
    """Attacks the model. The audit is exact only if every input that stands was tried with every allowed change."""
    if isinstance(audit.task.threat, StagedThreat):
        audit.effort = _within_cap(audit.board, audit.effort)
    log, effort, benign = audit.log, audit.effort, audit.benign
    for stage in (Stage(Noise()), Stage(Transfer(surrogates=surrogates_for(audit.task, effort)))):
        log.cumulative(stage)
    if "transfer" in log.not_run:
        log.levels["data"] = None  # Noise alone is no figure for that attacker.
    is_covered = _search(log, effort, show)
    if _proves_random(log):
        _search(log, effort, show)
    # With two classes, the benign answer is the only wrong one.
    if benign is not None and len(audit.task.classes) > 2 and (log.board.goal.y != benign).any():
        side, rows = toward_benign(log.board, benign)
        is_covered &= _search(AttackLog(side), effort, lambda share: None)
        log.board.submit_all(side.best.x, rows)
        audit.evading = side
    target = _target(log.board)
    audit.is_exact = is_covered and not (target.box.is_random or target.box.doubts or target.depends_on_batch)
    if audit.is_exact:
        log.board.declare_exact()
    if audit.is_exact or log.board.has_searched_trees:
        spot_check(log.board, effort)


def _target(board: Scoreboard) -> BlackBoxTarget:
    assert isinstance(board.target, BlackBoxTarget)
    return board.target


def _within_cap(board: Scoreboard, effort: Effort) -> Effort:
    """A staged attack gives nothing for a batch until it ends, so it must end before the queries do."""
    target = _target(board)
    share = target.box.queries_left / (len(board.goal) * target.draws * _STAGED_STEPS)
    return replace(effort, queries=max(1, int(min(effort.queries, share))))


def _search(log: AttackLog, effort: Effort, show: Show) -> bool:
    """Runs the query attacks, and says whether they covered every allowed input."""
    board, target = log.board, _target(log.board)
    if staged := plans.specialists(target, "staged", effort):
        for stage in [*staged, *plans.added_attacks()]:
            log.cumulative(stage)
        return False
    if log.search_trees(effort, "queries") and board.is_settled:
        return True
    cuts = target.box.cuts(board.x)
    if _exhaust(log, cuts, _LOCAL_STEPS * effort.queries * len(board.best.standing), in_part=False):
        return True  # That was cheaper than searching.
    for stage in plans.specialists(target, "extra"):
        log.cumulative(stage)
    searches = _searches(board, effort)
    for done, search in enumerate(searches):
        # Under a cap, each search gets an even share, and a little is kept for the last steps.
        share = target.box.queries_left / (len(searches) - done + 0.25)
        if isinstance(search, LocalSearch) and not target.has_scores:
            search = replace(search, survey=int(min(search.survey, share / 3)))
            share -= search.survey
        steps = int(min(search.steps, share / max(1, len(board.best.standing)) - target.draws - 1))
        try:
            if steps > 0:
                log.cumulative(Stage(replace(search, steps=steps)))
            else:
                log.not_run[search.name] = "the cap on queries leaves too few"
        except InputError as error:
            if isinstance(error, OutOfQueries) or not isinstance(search, LabelOnly):
                raise
            log.not_run[search.name] = f"its queries go beyond the threat, and {error}"
        show((done + 1) / (len(searches) + 1))
    if not target.is_costly:
        for stage in plans.specialists(target, "search"):
            log.cumulative(stage)
    for stage in plans.added_attacks():
        log.cumulative(stage)
    return _exhaust(log, cuts, _EXHAUSTIVE_STEPS * effort.queries, in_part=True)


def _searches(board: Scoreboard, effort: Effort) -> list[Square | LabelOnly | LocalSearch]:
    target = _target(board)
    by_corners = Square if target.has_scores else partial(LabelOnly, warm=True)
    if target.draws > 1:
        by_labels = LabelOnly(steps=_LONG_STEPS * effort.queries, warm=True)
        by_scores = replace(by_labels, scores=lambda x: replace(target, draws=1).run(x)[1][0])
        shows_scores = target.box.reader.has_scores and isinstance(target.threat, ContinuousThreat)
        return [by_scores, by_labels] if shows_scores else [by_labels]
    if not LocalSearch.suits(target, board.x):
        return [by_corners(steps=_LONG_STEPS * effort.queries)]
    local = LocalSearch(steps=_LOCAL_STEPS * effort.queries, survey=_SURVEY_STEPS * effort.queries)
    if not isinstance(target.threat, ContinuousThreat):
        return [local]
    # Square moves many columns at once, which gives single steps a good start.
    corners = by_corners(steps=effort.queries // 2)
    return [corners, local] if target.has_scores else [local, corners]


def _exhaust(log: AttackLog, cuts: Cuts | None, allowance: float, *, in_part: bool) -> bool:
    """Says whether every input that stood was searched in full. If not, some are only with `in_part`."""
    board, target, started = log.board, _target(log.board), time.monotonic()
    spare = target.box.queries_left - (_REPEATS + 1 + target.draws) * len(board.goal)
    chosen = searches_for(board, cuts, min(allowance, spare) / target.draws)
    left = len(board.best.standing) - len(chosen)
    if chosen and (in_part or not left):
        target.box.is_random |= not exhaust(board, chosen)
        log.record("exhaustive", len(chosen), started, max(changes.size for _, changes in chosen))
    if left and in_part:
        log.not_run[f"exhaustive, on {left:,} inputs"] = "their allowed changes are too many to try"
    return not left


def _proves_random(log: AttackLog) -> bool:
    """A random vote may agree on every clean input, and not on what the attacks found. That is then scored anew."""
    board, target, started = log.board, _target(log.board), time.monotonic()
    if target.draws > 1 or not (target.box.is_random or target.box.varies_on(board.best.x, _REPEATS)):
        return False
    target.box.is_random = True
    again = Scoreboard(replace(target, draws=DRAWS), board.x, board.goal, board.rng)
    again.submit_all(board.best.x)
    log.board = again
    log.record("the same inputs, sent repeatedly", len(board.goal), started)
    return True
