"""Goals that take more than a wrong answer."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mtd_tf.attacks.goal import Goal
from mtd_tf.defense.vote_rule import VoteRule, leads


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
