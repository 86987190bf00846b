"""A pool's gradients at a point, and ascent along them. Every step is scored by the exact odds of the vote."""

from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Self

import numpy as np
import tensorflow as tf
from scipy.special import expit, logsumexp, softmax

from mtd_tf.attacks.goal import Best, Goal, Score
from mtd_tf.attacks.target import Target
from mtd_tf.core.inputs import padded_rows, per_row
from mtd_tf.defense.calibration import finite
from mtd_tf.threats.ascent import Feedback, StepRule, ascend
from mtd_tf.threats.geometry import Region

MARGIN_SHARPNESS = 20.0
_CAP_SHARPNESS = 3.0
_STEPS_BEFORE_GIVING_UP, _HOPE = 4, 3.0


@dataclass(frozen=True)
class Gradients:
    """Each member's logits at a point, and its gradient of a margin between two sets of classes."""

    # Nothing here is a `cached_property`: in Python 3.11 that has one lock for all instances, so threads would queue.
    target: Target
    rows: int
    point: tuple[tf.Tensor, ...]
    """The points and the two sides, padded."""
    sharpness: np.ndarray
    logits: np.ndarray
    """Scaled, of shape (members, rows, classes)."""
    _by_member: list[tuple[tf.Tensor, tf.Tensor]]
    """Empty for members on a shared stem, which `combined` differentiates at once."""

    @classmethod
    def at(
        cls,
        target: Target,
        z: np.ndarray,
        sides: tuple[np.ndarray, np.ndarray],
        sharpness: float | np.ndarray = MARGIN_SHARPNESS,
    ) -> Self:
        """`sides` and `sharpness` are as for `margin_gradient`. `sharpness` may hold a value for each member."""
        rows = padded_rows(len(z))
        point = (tf.constant(z[rows], tf.float32), *(tf.constant(side[rows]) for side in sides))
        sharpness = np.broadcast_to(np.float32(sharpness), target.n)
        if (stem := target.stem) is None:
            by_member = _by_member(target, point, sharpness)
            logits = np.stack([logits.numpy() for logits, _ in by_member])
        else:
            by_member, logits = [], stem.logits_at(point[0]).numpy()
        return cls(target, len(z), point, sharpness, finite(logits[:, : len(z)]), by_member)

    @property
    def raw(self) -> list[np.ndarray]:
        """For each member, at each of its encoded tensors: (tensors, rows, ...). They may hold infinity or NaN."""
        by_member = self._by_member or _by_member(self.target, self.point, self.sharpness)
        return [np.asarray(gradient)[:, : self.rows] for _, gradient in by_member]

    @property
    def encoded(self) -> list[np.ndarray]:
        """`raw`, with zeros for what is not finite."""
        return [raw if np.isfinite(raw).all() else np.where(np.isfinite(raw), raw, 0) for raw in self.raw]

    def combined(self, weights: np.ndarray) -> np.ndarray:
        """The gradients in the search space, summed with weights of shape (members, rows)."""
        if (stem := self.target.stem) is not None:
            padded = tf.constant(weights[:, padded_rows(self.rows)], tf.float32)
            return stem.gradient(*self.point, tf.constant(self.sharpness), padded).numpy()[: self.rows]
        total = np.zeros((self.rows, *self.point[0].shape[1:]), np.float32)
        for member, gradient, weight in zip(self.target.members, self.encoded, weights, strict=True):
            total += per_row(weight.astype(np.float32), total) * member.to_search_space(gradient)
        return total


def _by_member(target: Target, point: tuple[tf.Tensor, ...], sharpness: np.ndarray) -> list[Any]:
    if joined := target.in_one_call(point[0].shape.num_elements()):
        return list(joined.gradients(*point, sharpness))
    return [member.gradient(*point, value) for member, value in zip(target.members, sharpness, strict=True)]


def input_tables(target: Target) -> list[np.ndarray]:
    """The tables of the members that start with XOR, rounding or another one that is not a straight line."""
    views = [member.view for member in target.members] if target.has_gradients else []
    return [view.tables for view in views if view.tables is not None]


def is_keyed(target: Target) -> bool:
    """Whether such a table goes both up and down, as XOR's does."""
    rises = (np.diff(table, axis=1) for table in input_tables(target))
    return any(((rise > 0).any(axis=1) & (rise < 0).any(axis=1)).any() for rise in rises)


@dataclass(frozen=True)
class Loss:
    """What a climb raises.

    Without `quorum`, the sum of all members' margins, each capped once that member is fooled. With it, the
    least margin among the `quorum` members nearest to being fooled, which gives up on the others.
    """

    goal: Goal
    rival: np.ndarray | None = None
    quorum: np.ndarray | None = None
    sharpness: float = MARGIN_SHARPNESS

    def take(self, rows: np.ndarray | slice) -> Self:
        rival, quorum = (None if values is None else values[rows] for values in (self.rival, self.quorum))
        return replace(self, goal=self.goal.take(rows), rival=rival, quorum=quorum)

    def gradients(self, target: Target, z: np.ndarray) -> Gradients:
        return Gradients.at(target, z, self.goal.sides(self.rival), self.sharpness)

    def weigh(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weight of each member's gradient, (members, rows), and the loss itself."""
        shortfall = -_CAP_SHARPNESS * self.goal.margins(logits, self.rival)
        if self.quorum is None:
            weights = expit(shortfall) + 1e-20
            return weights / weights.sum(axis=0), -np.logaddexp(0, shortfall).sum(axis=0)
        is_chosen = shortfall.argsort(axis=0).argsort(axis=0) < self.quorum
        shortfall = np.where(is_chosen, shortfall, -np.inf)
        return softmax(shortfall, axis=0), -logsumexp(shortfall, axis=0)


@dataclass(frozen=True, kw_only=True)
class PoolFeedback(Feedback):
    """Also holds what the gradient was made from, for step rules that need more."""

    loss: Loss
    value: np.ndarray
    members: Gradients
    weights: np.ndarray


class PoolStep(StepRule):
    """A step rule that reads `PoolFeedback`."""

    def __init__(self, steps: int, rng: np.random.Generator) -> None:
        super().__init__(steps)
        self.rng = rng


class GradientSearch:
    """Climbs from many starts around one batch, and keeps the best point that any step reached."""

    def __init__(self, target: Target, region: Region, rng: np.random.Generator) -> None:
        self.target, self.region, self.rng = target, region, rng
        self.best = Best(region.centre)

    def climb(
        self,
        start: np.ndarray,
        loss: Loss,
        rule: type[PoolStep],
        steps: int,
        rows: np.ndarray | None = None,
        *,
        gives_up: bool = False,
    ) -> np.ndarray:
        """Works on the rows, of those given, that still stand. Gives the point where each row's loss peaked.

        If it `gives_up`, it leaves a row that has stalled: one so far from falling that it would stand even if the
        gradient's best corner gained three times what it promises.
        """
        rows = self.best.standing if rows is None else np.intersect1d(rows, self.best.standing)
        peaks, heights = start.copy(), np.full(len(start), -np.inf)

        taken = count()

        def evaluate(z: np.ndarray, region: Region, left: Any) -> PoolFeedback:
            active, real = rows[left], self.target.continuous.snap(region, z)
            active_loss = loss.take(active)
            members = active_loss.gradients(self.target, real)
            ballots = self.target.rule.ballots(members.logits.argmax(axis=-1).T, members.logits)
            score = Score.of(ballots, members.logits, active_loss.goal, self.target.rule)
            self.best.offer(active, real, score)
            weights, value = active_loss.weigh(members.logits)
            higher = value > heights[active]
            peaks[active[higher]], heights[active[higher]] = z[higher], value[higher]
            gradient, done = members.combined(weights), score.chance == 0
            if gives_up and next(taken) >= _STEPS_BEFORE_GIVING_UP:
                promised = (gradient * (region.corner(gradient) - z)).reshape(len(z), -1).sum(axis=1)
                done |= score.gap > _HOPE * promised
            return PoolFeedback(
                gradient, done, loss=active_loss, value=value, members=members, weights=weights
            )

        if len(rows):
            region = self.region.take(rows)
            left, z = ascend(start[rows], region, rule(steps, self.rng), evaluate)
            if len(z):
                evaluate(z, region.take(left), left)
        return peaks
