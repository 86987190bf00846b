"""What an attacker wants for each input."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from mtd_tf.defense.vote_rule import VoteRule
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

    def rivals(self, logits: np.ndarray) -> np.ndarray:
        """Each row's wrong classes, the nearest first, of shape (classes - 1, rows)."""
        pooled = np.where(self.sides()[1] if self.wanted is None else False, -np.inf, logits.mean(axis=0))
        return np.argsort(-pooled, axis=1)[:, :-1].T
