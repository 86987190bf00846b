"""Running an attack, and the row that the report gives it."""

import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Self

import keras
import numpy as np

from mtd_tf.attacks.base import Attack, Effort, Knowledge, Stage
from mtd_tf.attacks.classifier import Classifier
from mtd_tf.attacks.gradient.pgd import BIM, FGSM
from mtd_tf.attacks.target import Target
from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs, row_norms
from mtd_tf.defense.calibration import Reading
from mtd_tf.defense.classifiers import as_tensors
from mtd_tf.defense.member import as_member
from mtd_tf.defense.vote_rule import VoteRule
from mtd_tf.measuring.plans import unbounded_attacks
from mtd_tf.measuring.result import AttackRow
from mtd_tf.measuring.scoreboard import Scoreboard
from mtd_tf.measuring.trees import search_trees
from mtd_tf.threats.box import BoxThreat

_NOTHING_LEFT = "every input was already broken or proved"
PAPER_EPSILON = 0.1


class NoSurrogates(Exception):
    """No surrogate could be trained on the data at hand."""


class AttackLog:
    """The attacks on one board, in the order they ran, and those that could not."""

    def __init__(self, board: Scoreboard) -> None:
        self.board = board
        self.rows: list[AttackRow] = []
        self.not_run: dict[str, str] = {}
        self.transferred = board.x
        """The best inputs of the attacker who knows only the data."""
        self._chances: list[np.ndarray] = []
        """After each cumulative row."""
        self.levels: dict[str, float | None] = dict.fromkeys(("data", "queries", "everything"))

    def _can_run(self, attack: Attack) -> bool:
        obstacle = attack.obstacle(self.board.target)
        if obstacle is None:
            try:
                if hasattr(attack, "surrogates"):
                    self.board.prepare(attack)
            except NoSurrogates:
                obstacle = "no surrogate could be trained on this data"
        if obstacle is not None:
            self.not_run[attack.title(self.board.target)] = obstacle
        return obstacle is None

    def cumulative(self, stage: Stage, suffix: str = "") -> None:
        """Attacks the inputs that still stand."""
        board, attack, started = self.board, stage.attack, time.monotonic()
        name = attack.title(board.target) + suffix
        # A figure includes all that came before it, so it takes the most that any of those attackers knew.
        known = [attack.knowledge(board.target), *(row.knowledge for row in self.rows if row.cumulative)]
        knowledge = max(known, key=list(self.levels).index)
        if not len(board.best.standing):
            self.levels[knowledge] = board.accuracy
            if all(row.name != name for row in self.rows):
                self.not_run[name] = _NOTHING_LEFT
        elif attack not in board.finished and self._can_run(attack):
            tried = board.run(attack, stage.patience)
            self.rows.append(
                AttackRow(name, knowledge, board.accuracy, True, tried, _since(started), attack.queries())
            )
            self.levels[knowledge] = board.accuracy
            self._chances.append(board.best.chance.copy())
            if knowledge == "data":
                self.transferred = inputs.copy(board.best.x)

    def prepend(self, first: Self) -> None:
        """Takes in the attacks of a weaker attacker on the same inputs, as if they had run before these."""
        board, left = self.board, first.board.best.chance
        board.submit_all(first.board.best.x)
        board.by_search = np.minimum(board.by_search, first.board.by_search)
        board.refused |= first.board.refused
        after = [board.mean(np.minimum(chance, left)) for chance in self._chances]
        self.rows = [
            *first.rows,
            *(replace(row, accuracy=left_over) for row, left_over in zip(self.rows, after, strict=True)),
        ]
        self.not_run, self.transferred = first.not_run | self.not_run, first.transferred
        self.levels = first.levels | {"everything": board.accuracy}

    def alone(self, attack: Attack, most: int | None = None) -> None:
        """Attacks all counted inputs, or `most` of them, and reports this attack's own effect."""
        board, started = self.board, time.monotonic()
        if not self._can_run(attack):
            return
        rows = board.counted_rows(most)
        outcome = board.run_on(attack, rows)
        broke = outcome.chance < board.clean.chance[rows]
        distortion = {board.target.threat.norm: outcome.distortion[broke]}
        if isinstance(board.target.threat, BoxThreat):
            change = (outcome.x_adv[broke] - board.x[rows[broke]].astype(float)) / getattr(
                board.target.threat, "span", 1
            )
            distortion = {
                name: row_norms(change, order) for name, order in (("l0", 0), ("l2", 2), ("linf", np.inf))
            }
        knowledge = attack.knowledge(board.target)
        row = AttackRow(
            name=attack.title(board.target),
            knowledge=knowledge,
            accuracy=float(outcome.chance.mean()),
            cumulative=False,
            inputs=len(rows),
            seconds=_since(started),
            queries=attack.queries(),
            target_success=_target_success(attack, outcome.success, board.goal.y[rows]),
            within_budget=float(outcome.within_budget.mean()),
            distortion={name: float(np.median(sizes)) for name, sizes in distortion.items()}
            if broke.any()
            else None,
        )
        self.rows.append(row)
        self.levels[knowledge] = board.accuracy

    def record(self, name: str, tried: int, started: float, queries: int | None = None) -> None:
        """Adds a row for queries that were not an `Attack`'s."""
        self.rows.append(
            AttackRow(name, "queries", self.board.accuracy, True, tried, _since(started), queries)
        )
        self.levels["queries"] = self.board.accuracy

    def search_trees(self, effort: Effort, knowledge: Knowledge) -> bool:
        """Settles what it can by a search of the model's trees, and says whether it has any."""
        board, started = self.board, time.monotonic()
        if searched := search_trees(board, effort):
            self.rows.append(
                AttackRow("branch and bound", knowledge, board.accuracy, True, searched, _since(started))
            )
            self.levels[knowledge] = board.accuracy
            self._chances.append(board.best.chance.copy())
        return bool(searched)

    @property
    def queries(self) -> int | None:
        """The most that the attacker who can query sent for one input."""
        sent = (row.queries or 0 for row in self.rows if row.knowledge == "queries")
        return None if self.levels["queries"] is None else sum(sent)

    def close(self) -> None:
        """Records what the checks and comparisons found besides the attacks."""
        board, left = self.board, [row.accuracy for row in self.rows if row.cumulative]
        if left and board.accuracy < left[-1]:
            name = "inputs found by the checks and comparisons"
            self.rows.append(
                AttackRow(name, "everything", board.accuracy, True, int(board.counted.sum()), 0.0)
            )
        self.levels["everything"] = board.accuracy

    def in_feature_space(self, effort: Effort) -> None:
        """The papers' attacks on scaled features or embeddings, where the members share an encoder. No real
        input need match their results, so these stay out of the worst case."""
        board = self.board
        rows = board.counted_rows(effort.side_rows)
        members = [member.model for member in board.target.members]
        readings = [member.reading for member in board.target.members]
        if (
            shared := behind_encoder(members, board.target.rule, inputs.take(board.x, rows), readings)
        ) is None:
            return
        target, features = shared
        log = AttackLog(Scoreboard(target, features, board.goal.take(rows), board.rng))
        for attack in (FGSM(aim="four"), BIM(aim="four", steps=10), *unbounded_attacks(effort, features)[:2]):
            log.alone(attack)
        self.rows += [
            replace(row, name=f"{row.name}-on-features", realisable=False, within_budget=0.0)
            for row in log.rows
        ]


def behind_encoder(
    members: Sequence[keras.Model], rule: VoteRule, x: Inputs, readings: Sequence[Reading] = ()
) -> tuple[Target, np.ndarray] | None:
    """The members' bodies as a target, and `x` as they see it. `None` unless they share one encoder.

    `readings` carry a pool's threshold over to the bodies.
    """
    parts = list(filter(None, map(as_member, members)))
    if len(parts) < max(2, len(members)):
        return None
    features, *others = (np.asarray(part.encoder(as_tensors(x)), np.float32) for part in parts)
    if not all(np.array_equal(features, other) for other in others):
        return None
    threat = BoxThreat(PAPER_EPSILON)
    bodies = [
        Classifier(part.body, threat, features, reading) for part, reading in zip_longest(parts, readings)
    ]
    return Target(bodies, rule, threat), features


def _target_success(attack: Attack, success: np.ndarray, y: np.ndarray) -> float | None:
    """Inputs that belong to the targeted class anyway are left out."""
    counted = success[y != attack.target_class]
    return float(counted.mean()) if attack.targeted and len(counted) else None


def _since(started: float) -> float:
    return round(time.monotonic() - started, 2)
