"""From what is proved of the members to a floor under the chance that the vote is right."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import keras
import numpy as np

from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs
from mtd_tf.defense.calibration import NEAR_TIE, Reading
from mtd_tf.defense.vote_rule import VoteRule, leads
from mtd_tf.proofs.member import MemberProver
from mtd_tf.proofs.propagation import why_not
from mtd_tf.threats.base import Threat
from mtd_tf.threats.cover import NoProof


@dataclass(frozen=True)
class Proof:
    """What is certain of each member on each row, whatever allowed input is sent."""

    y: np.ndarray
    logits: np.ndarray
    """On the clean inputs, (members, rows, classes)."""
    held: np.ndarray
    """(rows, members): whether bounds show that the member stays right."""
    reached: int
    """The most members that one allowed change can touch. Of a split pool, that is only some."""

    def only(self, places: Sequence[int]) -> Self:
        return replace(self, logits=self.logits[places], held=self.held[:, places])

    def floor(self, rule: VoteRule) -> np.ndarray:
        """For each row, a lower bound on the chance of the right answer."""
        floor = rule.floor(self.held.sum(axis=1), len(self.logits))
        if self.reached >= len(self.logits):
            return floor
        changed = self.reached + unsteady(self.logits, self.y, rule)
        return np.maximum(floor, rule.guaranteed_chance(self.logits, self.y, changed))


def unsteady(logits: np.ndarray, y: np.ndarray, rule: VoteRule) -> np.ndarray:
    """For each row, the members whose ballot rounding could change, as another batch or machine may."""
    is_near = np.abs(leads(logits)).min(axis=-1) < NEAR_TIE
    if rule.runoff:
        is_near |= (np.abs(logits - logits[:, np.arange(len(y)), y, None]) < NEAR_TIE).sum(axis=-1) > 1
    return is_near.sum(axis=0)


class PoolProver:
    """Proves a pool's members right, under a threat or any other budget of it."""

    def __init__(self, members: Sequence[keras.Model], readings: Sequence[Reading]) -> None:
        self._members, self._readings = members, readings
        self._provers: dict[int, MemberProver] = {}
        self.obstacles: dict[int, str] = {}
        """By member: why it has no bounds."""

    @property
    def has_bounds(self) -> bool:
        return bool(self._provers)

    def prove(self, threat: Threat, x: Inputs, y: np.ndarray, logits: np.ndarray, rule: VoteRule) -> Proof:
        """`logits` are those that the members vote with on the clean inputs."""
        n, lead = len(self._members), leads(logits)[:, np.arange(len(y)), y].T
        proof = Proof(y, logits, np.zeros((len(y), n), bool), threat.members_reached(self._members))
        if proof.reached < n:  # Bounds would add little to a split pool's margin.
            return proof
        is_open = (lead > 0) & threat.attackers(y)[:, None]
        for place in range(n):
            # A row is left once too few members remain to win any vote. The first is always traced, for its obstacle.
            may_win = proof.held.sum(axis=1) + is_open[:, place:].sum(axis=1) >= rule.fewest_to_win
            rows = np.flatnonzero(may_win & is_open[:, place])
            if place not in self.obstacles and (len(rows) or not self._provers):
                proof.held[rows, place] = self._holds(place, threat, x, rows, y, lead[:, place])
        return proof

    def _holds(
        self, place: int, threat: Threat, x: Inputs, rows: np.ndarray, y: np.ndarray, lead: np.ndarray
    ) -> np.ndarray:
        member, reading, held = self._members[place], self._readings[place], np.zeros(len(rows), bool)
        try:
            if place not in self._provers:
                self._provers[place] = MemberProver(threat.cover(member, inputs.take(x, slice(1))), reading)
            for batch in inputs.batches(len(rows), 4 * inputs.batch_size(x)):
                chosen = rows[batch]
                cover = threat.cover(member, inputs.take(x, chosen))
                held[batch] = self._provers[place].holds(cover, y[chosen], lead[chosen] / reading.scale)
                if not held.any():  # A network that was not trained for it, and may be large.
                    break
        except NoProof as obstacle:
            self._provers.pop(place, None)
            self.obstacles[place] = why_not(obstacle, member)
        return held
