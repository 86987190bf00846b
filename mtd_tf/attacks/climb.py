"""The search loop of the adaptive attacks. It scores every step by the exact odds of the vote."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, logsumexp, softmax

from mtd_tf.attacks.base import Best
from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.target import MARGIN_SHARPNESS, Target
from mtd_tf.inputs import per_row
from mtd_tf.threats.base import Region

_CAP_SHARPNESS = 3.0


class Mover(ABC):
    """Turns gradients into the next point. Whatever it keeps for each row goes in `state`."""

    def __init__(self, target: Target, steps: int, rng: np.random.Generator) -> None:
        self.target, self.steps, self.rng = target, steps, rng
        self.state: dict[str, np.ndarray] = {}

    @property
    def sides(self) -> tuple[np.ndarray, np.ndarray]:
        """The classes to push up and down, for a mover that takes gradients of its own."""
        return self.state["up"], self.state["down"]

    @abstractmethod
    def move(
        self,
        z: np.ndarray,
        region: Region,
        taps: list[np.ndarray],
        weights: np.ndarray,
        value: np.ndarray,
        step: int,
    ) -> np.ndarray:
        """`weights`, of shape (members, rows), say how much each member counts; `value` is the objective."""


class AutoStep(Mover):
    """Croce and Hein's APGD step: momentum, and a step that halves from the best point where progress stalls."""

    first_step = 2.0

    def direction(self, taps: list[np.ndarray], weights: np.ndarray) -> np.ndarray:
        return self.target.gradient(taps, weights)

    def move(
        self,
        z: np.ndarray,
        region: Region,
        taps: list[np.ndarray],
        weights: np.ndarray,
        value: np.ndarray,
        step: int,
    ) -> np.ndarray:
        gradient, state = self.direction(taps, weights), self.state
        if step == 0:
            lowest = np.full(len(z), -np.inf)
            state |= {"size": np.full(len(z), self.first_step, np.float32), "rises": np.zeros(len(z))}
            state |= {"last": lowest, "top": lowest, "checked_top": lowest, "halved": np.ones(len(z), bool)}
            state |= {"previous": z, "top_z": z, "top_gradient": gradient}
            self._period, self._checked = max(2, round(0.22 * self.steps)), 0
        is_top = per_row(value > state["top"], z)
        state["top_z"] = np.where(is_top, z, state["top_z"])
        state["top_gradient"] = np.where(is_top, gradient, state["top_gradient"])
        state |= {
            "top": np.maximum(value, state["top"]),
            "rises": state["rises"] + (value > state["last"]),
            "last": value,
        }
        if step - self._checked == self._period:
            no_gain = ~state["halved"] & (state["top"] <= state["checked_top"])
            stalled = (state["rises"] < 0.75 * self._period) | no_gain
            z = np.where(per_row(stalled, z), state["top_z"], z)
            gradient = np.where(per_row(stalled, z), state["top_gradient"], gradient)
            state |= {"size": np.where(stalled, state["size"] / 2, state["size"]), "halved": stalled}
            state |= {"checked_top": state["top"], "rises": np.zeros(len(z))}
            self._checked = step
            self._period = max(2, round(0.06 * self.steps), self._period - round(0.03 * self.steps))
        ahead = region.project(z + per_row(state["size"], z) * region.stride(gradient))
        previous, state["previous"] = state["previous"], z
        return region.project(z + 0.75 * (ahead - z) + 0.25 * (z - previous)) if step else ahead


class FineStep(AutoStep):
    """For a start that is already good."""

    first_step = 0.5


@dataclass(frozen=True)
class Objective:
    """What a climb raises.

    Without `quorum`, the sum of all members' margins, each capped once that member is fooled. With it, the
    least margin among the `quorum` members nearest to being fooled, which gives up on the others.
    """

    goal: Goal
    rival: np.ndarray | None = None
    quorum: np.ndarray | None = None
    sharpness: float = MARGIN_SHARPNESS

    def take(self, rows: np.ndarray) -> Objective:
        rival, quorum = (None if values is None else values[rows] for values in (self.rival, self.quorum))
        return replace(self, goal=self.goal.take(rows), rival=rival, quorum=quorum)

    def weigh(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weight of each member's gradient, and the objective's value."""
        shortfall = -_CAP_SHARPNESS * self.goal.margins(logits, self.rival)
        if self.quorum is None:
            weights = expit(shortfall) + 1e-20
            return weights / weights.sum(axis=0), -np.logaddexp(0, shortfall).sum(axis=0)
        is_chosen = shortfall.argsort(axis=0).argsort(axis=0) < self.quorum
        shortfall = np.where(is_chosen, shortfall, -np.inf)
        return softmax(shortfall, axis=0), -logsumexp(shortfall, axis=0)


MoverKind = type[Mover]


class Climber:
    """Climbs from many starts around one batch, and keeps the best point that any step reached."""

    def __init__(self, target: Target, region: Region, goal: Goal, rng: np.random.Generator) -> None:
        self.target, self.region, self.goal, self.rng = target, region, goal, rng
        self.best = Best(region.centre)

    def climb(
        self,
        start: np.ndarray,
        objective: Objective,
        kind: MoverKind,
        steps: int,
        rows: np.ndarray | None = None,
    ) -> np.ndarray:
        """Works on the rows, of those given, that still stand. Gives the point where each row's objective peaked."""
        rows = self.best.standing if rows is None else np.intersect1d(rows, self.best.standing)
        peaks, heights = start.copy(), np.full(len(start), -np.inf)
        z, region, objective = start[rows], self.region.take(rows), objective.take(rows)
        mover = kind(self.target, steps, self.rng)
        mover.state["up"], mover.state["down"] = objective.goal.sides(objective.rival)
        for step in range(steps + 1 if len(rows) else 0):
            real = self.target.continuous.snap(region, z)
            logits, taps = self.target.probe(real, mover.sides, objective.sharpness)
            verdict = self.target.verdict(logits, objective.goal)
            self.best.offer(rows, real, verdict)
            weights, value = objective.weigh(logits)
            higher = value > heights[rows]
            peaks[rows[higher]], heights[rows[higher]] = z[higher], value[higher]
            stands = verdict.chance > 0
            if step == steps or not stands.any():
                break
            z = mover.move(z, region, taps, weights, value, step)
            if not stands.all():
                rows, z, region, objective = (
                    rows[stands],
                    z[stands],
                    region.take(stands),
                    objective.take(stands),
                )
                mover.state = {name: values[stands] for name, values in mover.state.items()}
        return peaks
