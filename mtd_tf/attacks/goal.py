"""What an attacker wants for each input, how near a candidate comes to that, and the best candidate so far."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs
from mtd_tf.defense.vote_rule import VoteRule, leads
from mtd_tf.threats.ascent import margins


@dataclass(frozen=True)
class Goal:
    """Any answer but `y`; or, where `wanted` is given, that very class."""

    y: np.ndarray
    classes: int
    wanted: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: np.ndarray | slice) -> Goal:
        return replace(self, y=self.y[rows], wanted=None if self.wanted is None else self.wanted[rows])

    def sides(self, rival: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Masks of the classes to push up and to push down. A `rival` narrows an untargeted goal to one class."""
        every = np.arange(self.classes)
        if self.wanted is not None:
            return every == self.wanted[:, None], every != self.wanted[:, None]
        down = every == self.y[:, None]
        return ~down if rival is None else every == rival[:, None], down

    def margins(self, logits: np.ndarray, rival: np.ndarray | None = None) -> np.ndarray:
        """For logits of shape (members, rows, classes): above 0 where a member is on the attacker's side."""
        return margins(logits, *self.sides(rival))

    def is_met(self, answers: np.ndarray) -> np.ndarray:
        """For answers whose last axis is the rows."""
        return answers != self.y if self.wanted is None else answers == self.wanted

    def chance_to_hold(self, labels: np.ndarray, rule: VoteRule) -> np.ndarray:
        """The exact chance that the vote denies the attacker, for labels of shape (rows, members)."""
        if self.wanted is None:
            return rule.chance(labels, self.y)
        return 1 - rule.chance(labels, self.wanted)

    def judge(self, labels: np.ndarray, logits: np.ndarray, rule: VoteRule) -> tuple[np.ndarray, np.ndarray]:
        """The exact chance that the attacker is denied, and how many members it must win over to lower that."""
        return self.chance_to_hold(labels, rule), rule.quorum(self.is_met(labels.T).T)

    @property
    def has_rivals(self) -> bool:
        """Whether the attacker may choose among several wrong classes."""
        return self.wanted is None and self.classes > 2

    def rivals(self, logits: np.ndarray) -> np.ndarray:
        """Each row's wrong classes, the nearest first, of shape (classes - 1, rows)."""
        pooled = np.where(self.sides()[1] if self.wanted is None else False, -np.inf, logits.mean(axis=0))
        return np.argsort(-pooled, axis=1)[:, :-1].T


@dataclass(frozen=True, kw_only=True)
class Unflagged(Goal):
    """A wrong answer that is not flagged: every voter must back one wrong class by the margin."""

    rule: VoteRule
    """With its margin in the unit of the attacks' logits."""
    likely: np.ndarray
    """For each row, the wrong class to climb toward where an attack names no rival."""
    merged: bool = False
    """Whether the members are branches of one network, which averages their logits."""

    def take(self, rows: np.ndarray | slice) -> Self:
        return replace(self, y=self.y[rows], likely=self.likely[rows])

    def sides(self, rival: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        return Goal(self.y, self.classes, self.likely if rival is None else rival).sides()

    def margins(self, logits: np.ndarray, rival: np.ndarray | None = None) -> np.ndarray:
        lead, rule = leads(self._heard(logits)), self._rule_for(logits)
        rival = self.nearest(logits) if rival is None else rival
        return -rule.shortfalls(lead[:, np.arange(len(self)), rival])

    def nearest(self, logits: np.ndarray) -> np.ndarray:
        """The wrong class to which some k members give the best lead."""
        least = np.sort(leads(self._heard(logits)), axis=0)[-self._rule_for(logits).k]
        return np.where(self._is_right, -np.inf, least).argmax(axis=1)

    def judge(self, labels: np.ndarray, logits: np.ndarray, rule: VoteRule) -> tuple[np.ndarray, np.ndarray]:
        rule, heard = self._rule_for(logits), self._heard(logits)
        odds = rule.unflagged_odds(heard.argmax(axis=-1).T if self.merged else labels, leads(heard))
        chance = (1 - odds.sum(axis=1, where=~self._is_right)).round(12)
        return chance, rule.quorum(self.margins(logits).T >= 0, unflagged=True)

    @property
    def _is_right(self) -> np.ndarray:
        return np.arange(self.classes) == self.y[:, None]

    def _heard(self, logits: np.ndarray) -> np.ndarray:
        return np.broadcast_to(logits.mean(axis=0), logits.shape) if self.merged else logits

    def _rule_for(self, logits: np.ndarray) -> VoteRule:
        """An attack may work on some of the members."""
        return replace(self.rule, k=min(self.rule.k, len(logits)))


class Furthest(Goal):
    """The middle member as far onto the attacker's side as it goes. That is never met, so no attack stops early."""

    def judge(self, labels: np.ndarray, logits: np.ndarray, rule: VoteRule) -> tuple[np.ndarray, np.ndarray]:
        return np.ones(len(self)), np.full(len(self), (len(logits) + 1) // 2)


@dataclass(frozen=True)
class Score:
    labels: np.ndarray
    """Every member's, (rows, members)."""
    chance: np.ndarray
    """The exact chance that the vote denies the attacker."""
    gap: np.ndarray
    """How far the next member that would lower that chance is from being fooled."""

    @classmethod
    def of(cls, labels: np.ndarray, logits: np.ndarray, goal: Goal, rule: VoteRule) -> Self:
        nearest_first = np.sort(-goal.margins(logits), axis=0)
        chance, quorum = goal.judge(labels, logits, rule)
        return cls(labels, chance, nearest_first[np.minimum(quorum, len(logits)) - 1, np.arange(len(goal))])

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(self.labels[rows], self.chance[rows], self.gap[rows])


class Best:
    """The most harmful candidate so far for each row: the lowest chance, and then the smallest gap."""

    def __init__(self, x: Inputs, score: Score | None = None, may_change: np.ndarray | None = None) -> None:
        self.x = inputs.copy(x)
        self.may_change = np.ones(inputs.count(x), bool) if may_change is None else may_change
        self.is_settled = np.zeros(inputs.count(x), bool)
        """The rows that a proof spares from attack."""
        unscored = np.full(inputs.count(x), np.inf)
        self.chance = np.array(unscored if score is None else score.chance)
        self.gap = np.array(unscored if score is None else score.gap)

    def offer(self, rows: np.ndarray, candidates: Inputs, score: Score) -> np.ndarray:
        """Keeps the candidates that do more harm, and says which did."""
        chance = self.chance[rows]
        better = (score.chance < chance) | ((score.chance == chance) & (score.gap < self.gap[rows]))
        better &= self.may_change[rows]
        inputs.put(self.x, rows[better], inputs.take(candidates, better))
        self.chance[rows[better]], self.gap[rows[better]] = score.chance[better], score.gap[better]
        return better

    @property
    def standing(self) -> np.ndarray:
        """The rows that may change, and on which the vote can still be right."""
        return np.flatnonzero((self.chance > 0) & self.may_change & ~self.is_settled)
