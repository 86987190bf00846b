"""What moving does to an attacker who has only answers: accuracy against the number of queries."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from mtd_tf.attacks.base import Batch
from mtd_tf.attacks.query.label_only import Caller, LabelOnly, checkpoints
from mtd_tf.attacks.target import Target
from mtd_tf.auditing.comparing import best_member
from mtd_tf.auditing.report import Report
from mtd_tf.auditing.task import AuditTask
from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.core.inputs import Inputs
from mtd_tf.core.threads import in_threads
from mtd_tf.measuring.result import AttackRow
from mtd_tf.measuring.scoreboard import Scoreboard
from mtd_tf.measuring.section import Audit, ReportSection
from mtd_tf.measuring.trees import search_trees
from mtd_tf.reports import plots
from mtd_tf.reports.blocks import (
    Block,
    Chart,
    Heading,
    Note,
    Remark,
    SideBySide,
    Table,
    needed_columns,
    percent,
)

_STANDARD_ERRORS = 2.5


@dataclass(frozen=True)
class Course:
    """One search. The figures have a row for no queries and one for each checkpoint, and a column for each input."""

    accuracy: np.ndarray
    """The exact chance that a new draw is right on the caller's best input so far."""
    never_wrong: np.ndarray
    """The chance that no allowed query was answered wrongly, if the caller may also turn to resending."""
    best: Inputs
    last: Inputs
    """The last proposals. The search goes on after an input falls, so these transfer better than `best`."""


def follow_caller(
    target: Target, batch: Batch, queries: int, rng: np.random.Generator, is_proved: np.ndarray | None = None
) -> Course:
    """Runs `label-only` from `batch.best`, and scores its proposals at each checkpoint. Proved rows are left."""
    parts, spent = [], np.array([0, *checkpoints(queries)])
    resends = (spent[:, None] - spent).clip(0)[..., None] + 1
    for rows in inputs.batches_of(batch.x):
        part = batch.take(rows)
        board = Scoreboard(target, part.x, part.goal, rng)
        board.submit_all(part.best)
        caller = Caller(lambda x, rows: target.ask(x, rng), target.threat, part, queries)
        caller.is_done = (board.clean.chance == 0) | (is_proved is not None and is_proved[rows])
        chances, seen, last = [board.best.chance.copy()], [caller.was_wrong.copy()], part.best
        for _, last in LabelOnly(warm=True, stop_early=False).search(caller, rng):
            board.submit_all(last)
            if len(new := np.flatnonzero(caller.was_wrong & ~seen[-1])):
                board.submit(new, inputs.take(caller.first_wrong, new))
            chances.append(board.best.chance.copy())
            seen.append(caller.was_wrong.copy())
        resent = [(np.array(chances) ** times)[: at + 1].min(axis=0) for at, times in enumerate(resends)]
        parts.append((np.transpose(chances), np.where(seen, 0, resent).T, board.best.x, last))
    accuracy, never_wrong, best, last = map(inputs.join, zip(*parts, strict=True))
    return Course(accuracy.T, never_wrong.T, best, last)


def times_more_queries(pool: np.ndarray, other: np.ndarray, spent: list[int]) -> float | None:
    """How many times more queries bring `pool` to its last figure than bring `other` there.

    It is 1 unless the pool's lead, paired by input, is beyond noise; and `None` if `other` starts that low.
    """
    lead = (pool - other).mean(axis=0)
    # The second term keeps a few inputs that all agree from passing as certain.
    if lead.mean() <= max(_STANDARD_ERRORS * lead.std() / len(lead) ** 0.5, 1 / len(lead)):
        return 1.0
    ours, theirs = (curve.mean(axis=1) <= pool[-1].mean() + 1e-9 for curve in (pool, other))
    if theirs[0]:
        return None
    return max(1.0, spent[ours.argmax()] / spent[theirs.argmax()]) if theirs.any() else 1.0


def _proved(target: Target, batch: Batch, rows: np.ndarray, audit: Audit[AuditTask]) -> np.ndarray | None:
    """Of some rows of the audit, those on which no allowed query can fool `target`, where that is known."""
    if not audit.board.has_searched_trees:
        # Where every draw is right, so is the full vote.
        is_implied = (
            audit.is_exact and target.n == audit.board.target.n and not audit.board.target.rule.runoff
        )
        return audit.board.floor[rows] == 1 if is_implied else None
    board = Scoreboard(target, batch.x, batch.goal, audit.board.rng)
    search_trees(board, audit.effort)
    return board.floor == 1


class Callers(ReportSection):
    name = "callers"
    place = 55
    needs_weights = False

    def attack(self, audit: Audit[AuditTask]) -> dict[str, Any] | None:
        board, log, asked, started = audit.board, audit.log, audit.task.settings.queries, time.monotonic()
        target, queries = board.target, asked or audit.effort.queries
        if audit.task.figure_only or not (asked or (target.n > 1 and audit.effort.black_box_first)):
            return None
        if obstacle := LabelOnly().obstacle(target):
            log.not_run[self.name] = obstacle
            return None
        rows = board.counted_rows(None if asked else audit.effort.side_rows)
        batch = Batch(board.x, board.goal, log.transferred).take(rows)
        audited = "this pool" if target.n > 1 else "this model"
        models, others = {audited: target}, None
        if target.rule.k < target.n:
            models["full vote"] = target.voting(target.n)
        if target.n > 1:
            chosen = best_member(board, audit.figures["transfer"])
            models["one network"] = target.only([chosen])
            others = target.only([place for place in range(target.n) if place != chosen]).voting(1)
        try:
            jobs = [
                (one, batch, queries, rng, _proved(one, batch, rows, audit))
                for one, rng in zip(models.values(), board.rng.spawn(len(models)), strict=True)
            ]
            each: Any = in_threads if target.has_gradients else map  # Other searches run in Python.
            found = each(lambda job: follow_caller(*job), jobs)
            courses = dict(zip(models, found, strict=True))
        except InputError as error:  # A black box may refuse queries beyond the threat.
            log.not_run[self.name] = str(error)
            return None
        for course in courses.values():
            board.submit(rows, course.best)
        spent, ours, after_rotation = [0, *checkpoints(queries)], courses[audited], None
        if asked:
            left, seconds = float(ours.accuracy[-1].mean()), round(time.monotonic() - started, 2)
            # Whatever was found against a black box was found by queries.
            before = log.levels["queries"] if target.members else board.accuracy
            log.levels["queries"] = left if before is None else min(left, before)
            log.rows.append(
                AttackRow("label-only", "queries", left, False, len(rows), seconds, queries, None, 1.0)
            )
        if others is not None:
            rotated = Scoreboard(others, batch.x, batch.goal, board.rng)
            for examples in (batch.best, courses["one network"].best, courses["one network"].last):
                rotated.submit_all(examples)
            after_rotation = rotated.accuracy
        return {
            "samples": len(rows),
            "queries": spent,
            "accuracy": {name: one.accuracy.mean(axis=1).tolist() for name, one in courses.items()},
            "never_wrong": {name: one.never_wrong.mean(axis=1).tolist() for name, one in courses.items()},
            "times_more_queries": {
                name: times_more_queries(ours.accuracy, one.accuracy, spent)
                for name, one in courses.items()
                if name != audited
            },
            "after_rotation": after_rotation,
        }

    def _in_words(self, report: Report) -> str:
        found = report.sections[self.name]
        left = {name: percent(curve[-1]) for name, curve in found["accuracy"].items()}
        # A few inputs may do worse than all do, so their last figure alone could seem to break a proof.
        start = percent(next(iter(found["accuracy"].values()))[0])
        origin = "" if report.by_knowledge["data"] is None else ", after the attacks that need none"
        caller = (
            f"Of a sample of {found['samples']:,} inputs, {start} are right before any query{origin}. A caller with "
            f"{found['queries'][-1]:,} queries for each"
        )
        if "this model" in left:
            return f"{caller}, who reads only labels, leaves {left['this model']}."
        match times := found["times_more_queries"]["one network"]:
            case None:
                verdict = "That network is as low before any query."
            case 1:
                verdict = "The pool does not clearly cost them more queries."
            case _:
                verdict = f"The pool costs them about {times:.1f} times the queries."
        return f"{caller} leaves the pool {left['this pool']} and its best member {left['one network']}. {verdict}"

    def blocks(self, report: Report) -> list[Block]:
        if not (found := report.sections.get(self.name)):
            return []

        def chart(figure: str, caption: str) -> Chart:
            def draw(axes: Axes) -> None:
                colours = plots.BLUE, plots.GREEN, plots.ORANGE
                for (name, curve), colour in zip(found[figure].items(), colours, strict=False):
                    axes.plot(found["queries"], curve, color=colour, label=name)
                axes.set_xscale("symlog", linthresh=10)
                axes.set_xlim(left=0)
                axes.xaxis.set_major_formatter("{x:,.0f}")
                plots.accuracy_by(axes, "queries for each input")

            return Chart(draw, caption)

        header = ("Model", "no queries", f"{found['queries'][-1]:,} queries", "never wrong")
        rows = [
            (name, percent(curve[0]), percent(curve[-1]), percent(found["never_wrong"][name][-1]))
            for name, curve in found["accuracy"].items()
        ]
        note = (
            f"On {found['samples']:,} inputs, starting from transfer where that ran. --queries N goes further, on "
            "every sampled input."
        )
        if found["after_rotation"] is not None:
            note += (
                " One network is the best member, which had only its share of the training. If another member "
                f"replaced it, as in a rotation, the caller's inputs would leave {percent(found['after_rotation'])}."
            )
        draw = ", at a new draw" if report.is_random else ""
        charts = [chart("accuracy", f"Right on the caller's best input{draw}.")]
        if found["never_wrong"] != found["accuracy"]:
            charts.append(chart("never_wrong", "Never wrong on any allowed query."))
        return [
            Heading("Against a caller"),
            Remark(self._in_words(report)),
            SideBySide(charts),
            Table("", *needed_columns(header, rows, {"never wrong": header[2]}), only_in="page"),
            Note(note),
        ]
