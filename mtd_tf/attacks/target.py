"""The model under attack: members, how many vote, and the threat."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mtd_tf import inputs
from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.member import Member
from mtd_tf.defense.classifiers import is_pool, members_of
from mtd_tf.defense.odds import answer_odds, play_votes
from mtd_tf.inputs import Inputs, per_row
from mtd_tf.threats.base import ContinuousThreat, Threat

MARGIN_SHARPNESS = 20.0


@dataclass(frozen=True)
class Verdict:
    """How the vote stands on some inputs."""

    labels: np.ndarray
    """(rows, members)"""
    chance: np.ndarray
    """The exact chance that the vote denies the attacker."""
    gap: np.ndarray
    """How far the next member that would lower that chance is from being fooled."""

    def take(self, rows: np.ndarray) -> Verdict:
        return Verdict(self.labels[rows], self.chance[rows], self.gap[rows])

    def beats(self, chance: np.ndarray, gap: np.ndarray) -> np.ndarray:
        """Where this is better for the attacker."""
        return (self.chance < chance) | ((self.chance == chance) & (self.gap < gap))


@dataclass(frozen=True)
class Target:
    """A pool of which `k` members vote. One classifier is a pool of one."""

    members: Sequence[Member]
    k: int
    threat: Threat
    compiled: dict[Any, Any] = field(default_factory=dict)
    """Attacks keep their traced loops here."""

    @classmethod
    def of(cls, model: keras.Model, threat: Threat, x: Inputs) -> Target:
        members = [Member(member, threat, x) for member in members_of(model)]
        return cls(members, model.k if is_pool(model) else 1, threat)

    @property
    def n(self) -> int:
        return len(self.members)

    @property
    def classes(self) -> int:
        return self.members[0].classes

    @property
    def continuous(self) -> ContinuousThreat:
        assert isinstance(self.threat, ContinuousThreat)
        return self.threat

    @property
    def has_gradients(self) -> bool:
        return isinstance(self.threat, ContinuousThreat)

    @property
    def has_scores(self) -> bool:
        return True

    @property
    def has_tables(self) -> bool:
        """Whether a member starts with XOR, rounding or another table that is not a straight line."""
        return self.has_gradients and any(member.lens.tables is not None for member in self.members)

    @property
    def is_keyed(self) -> bool:
        """Whether such a table goes both up and down, as XOR's does."""
        tables = [member.lens.tables for member in self.members] if self.has_gradients else []
        rises = (np.diff(table, axis=1) for table in tables if table is not None)
        return any(((rise > 0).any(axis=1) & (rise < 0).any(axis=1)).any() for rise in rises)

    @property
    def depends_on_batch(self) -> bool:
        """Whether a member's answer to a row changes with the other rows. It is then scored one row at a time."""
        return any(member.depends_on_batch for member in self.members)

    def only(self, places: Sequence[int]) -> Target:
        """Some of the members, all voting."""
        return replace(self, members=[self.members[place] for place in places], k=len(places))

    def run(self, x: Inputs) -> tuple[np.ndarray, np.ndarray]:
        """Every real member's label, (rows, members), and scaled logits, (members, rows, classes)."""
        labels, logits = zip(*(member.run(x) for member in self.members), strict=True)
        return np.stack(labels, axis=1), np.stack(logits)

    def labels(self, x: Inputs) -> np.ndarray:
        """Every real member's label, (rows, members), for any number of inputs."""
        batches = inputs.batches(inputs.count(x), 1 if self.depends_on_batch else inputs.batch_size(x, 4096))
        return np.concatenate([self.run(inputs.take(x, rows))[0] for rows in batches])

    def judge(self, x: Inputs, goal: Goal, *, one_by_one: bool = False) -> Verdict:
        """The exact verdict on any number of real inputs."""
        parts = []
        for rows in inputs.batches(len(goal), 1 if one_by_one else inputs.batch_size(x)):
            labels, logits = self.run(inputs.take(x, rows))
            parts.append(self.verdict(logits, goal.take(rows), labels))
        return Verdict(*(np.concatenate([vars(part)[name] for part in parts]) for name in vars(parts[0])))

    def verdict(self, logits: np.ndarray, goal: Goal, labels: np.ndarray | None = None) -> Verdict:
        labels = logits.argmax(axis=-1).T if labels is None else labels
        nearest_first = np.sort(-goal.margins(logits), axis=0)
        gap = nearest_first[self.quorum(labels, goal) - 1, np.arange(len(goal))]
        return Verdict(labels, self.chance(labels, goal), gap)

    def chance(self, labels: np.ndarray, goal: Goal) -> np.ndarray:
        return goal.chance_to_hold(labels, self.k)

    def quorum(self, labels: np.ndarray, goal: Goal) -> np.ndarray:
        """How many members to fool next: enough to win a vote, and one more than now."""
        return np.clip(goal.is_met(labels.T).sum(axis=0) + 1, (self.k + 1) // 2, self.n)

    def odds(self, labels: np.ndarray) -> np.ndarray:
        """The chance of every answer, (rows, classes)."""
        return answer_odds(labels, self.classes, self.k)

    def ask(self, x: Inputs, rng: np.random.Generator) -> np.ndarray:
        """One answer per row, as a caller gets it: from real members, freshly drawn."""
        drawn = rng.random((inputs.count(x), self.n)).argsort(axis=1)[:, : self.k]
        ballots = np.zeros_like(drawn)
        for place in np.unique(drawn):
            rows, turns = np.nonzero(drawn == place)
            ballots[rows, turns] = self.members[place].run(inputs.take(x, rows))[0]
        return play_votes(ballots)[0]

    def probe(
        self,
        z: np.ndarray,
        sides: tuple[np.ndarray, np.ndarray],
        sharpness: float = MARGIN_SHARPNESS,
        *,
        keeps_infinities: bool = False,
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Every member's scaled logits at `z`, and its tap gradients of the margin between the two sides."""
        arguments = (tf.constant(z, tf.float32), *map(tf.constant, sides), tf.constant(sharpness))
        logits, taps = zip(*(member.probe(*arguments) for member in self.members), strict=True)
        found = [np.asarray(tap) for tap in taps]
        if not keeps_infinities:
            found = [tap if np.isfinite(tap).all() else np.where(np.isfinite(tap), tap, 0) for tap in found]
        return np.nan_to_num(np.stack(logits)), found

    def gradient(self, taps: Sequence[np.ndarray], weights: np.ndarray) -> np.ndarray:
        """The members' gradients in the search space, summed with weights of shape (members, rows)."""
        total = np.zeros(taps[0].shape[1:], np.float32)
        for member, tap, weight in zip(self.members, taps, weights.astype(np.float32), strict=True):
            total += per_row(weight, total) * member.to_search_space(tap)
        return total
