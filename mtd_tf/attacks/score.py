"""How the vote stands on some inputs, and the worst that it has stood so far."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from mtd_tf.attacks.goal import Goal
from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs
from mtd_tf.defense.vote_rule import VoteRule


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
