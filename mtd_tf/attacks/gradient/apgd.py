"""APGD with a margin loss over the whole pool, and its variants for noisy gradients and for per-value tables."""

from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from mtd_tf.attacks.base import Attack, Batch
from mtd_tf.attacks.gradient.search import GradientSearch, Loss, PoolFeedback, PoolStep, input_tables
from mtd_tf.attacks.target import Target
from mtd_tf.core.inputs import Inputs, per_row
from mtd_tf.threats.geometry import Region

_PULL_MEMORY = 0.7
_FIRST_SHARE, _LAST_SHARE = 0.6, 0.03
_SCORES_AT_ONCE = 4_000_000


class AutoStep(PoolStep):
    """Croce and Hein's APGD step: momentum, and a step that halves from the best point where progress stalls."""

    first_step = 2.0

    def step(self, z: np.ndarray, region: Region, feedback: PoolFeedback, number: int) -> np.ndarray:
        gradient, value, state = feedback.gradient, feedback.value, self.state
        if number == 0:
            lowest = np.full(len(z), -np.inf)
            state |= {"size": np.full(len(z), self.first_step, np.float32), "rises": np.zeros(len(z))}
            state |= {"last": lowest, "top": lowest, "checked_top": lowest, "halved": np.ones(len(z), bool)}
            state |= {"previous": z, "top_z": z, "top_gradient": gradient}
            self._period, self._checked = max(2, round(0.22 * self.steps)), 0
        is_top = per_row(value > state["top"], z)
        state["top_z"] = np.where(is_top, z, state["top_z"])
        state["top_gradient"] = np.where(is_top, gradient, state["top_gradient"])
        rises = state["rises"] + (value > state["last"])
        state |= {"top": np.maximum(value, state["top"]), "rises": rises, "last": value}
        if number - self._checked == self._period:
            no_gain = ~state["halved"] & (state["top"] <= state["checked_top"])
            stalled = (state["rises"] < 0.75 * self._period) | no_gain
            z = np.where(per_row(stalled, z), state["top_z"], z)
            gradient = np.where(per_row(stalled, z), state["top_gradient"], gradient)
            state |= {"size": np.where(stalled, state["size"] / 2, state["size"]), "halved": stalled}
            state |= {"checked_top": state["top"], "rises": np.zeros(len(z))}
            self._checked = number
            self._period = max(2, round(0.06 * self.steps), self._period - round(0.03 * self.steps))
        ahead = region.project(z + per_row(state["size"], z) * region.stride(gradient))
        previous, state["previous"] = state["previous"], z
        return region.project(z + 0.75 * (ahead - z) + 0.25 * (z - previous)) if number else ahead


@dataclass(frozen=True, kw_only=True)
class APGD(Attack):
    """After Croce and Hein, "Reliable Evaluation of Adversarial Robustness with an Ensemble of Diverse
    Parameter-free Attacks".

    In place of their losses it sums the members' margins and caps each once that member is fooled, so that one
    badly fooled member cannot stand in for the rest. The best step is the one with the lowest exact odds.

    Args:
        steps: Steps in each climb.
        rivals: After the untargeted climbs, climb toward each of this many wrong classes, the nearest first.
        restarts: Untargeted climbs.
        full_climbs: After this many climbs, the others give up on an input once it has stalled far from
            falling. `None`: none does.
    """

    name = "apgd"
    step_rule: ClassVar[type[PoolStep]] = AutoStep
    steps: int = 50
    rivals: int = 3
    restarts: int = 1
    full_climbs: int | None = None

    def title(self, target: Target) -> str:
        return f"{super().title(target)}-{self.steps}"

    def propose(self, target: Target, batch: Batch, rng: np.random.Generator) -> Inputs:
        threat, goal = target.continuous, batch.goal
        region = threat.region(batch.x)
        search = GradientSearch(target, region, rng)
        # A soft maximum first, which feels out every wrong class; then the plain margin.
        losses = [*islice(cycle([Loss(goal, sharpness=2.0), Loss(goal)]), self.restarts)]
        if goal.has_rivals and self.rivals:
            losses += [Loss(goal, rival) for rival in goal.rivals(target.run(batch.x)[1])[: self.rivals]]
        for number, loss in enumerate(losses):
            gives_up = self.full_climbs is not None and number >= self.full_climbs
            search.climb(region.random_point(rng), loss, self.step_rule, self.steps, gives_up=gives_up)
        return threat.realise(batch.x, search.best.x)


_SAMPLES = 4
_MEMORY = 0.85


class SmoothedStep(PoolStep):
    """Follows a running mean of the gradients at random points near the present one, with ever shorter steps."""

    def step(self, z: np.ndarray, region: Region, feedback: PoolFeedback, number: int) -> np.ndarray:
        left = 1 - number / self.steps
        # Blending with an allowed point keeps the noise inside the budget, and off the edges of the range.
        near = (z + (0.2 + 0.8 * left) * (region.random_point(self.rng) - z) for _ in range(_SAMPLES))
        target = feedback.members.target
        gradient = sum(feedback.loss.gradients(target, point).combined(feedback.weights) for point in near)
        self.state["mean"] = _MEMORY * self.state.get("mean", np.zeros_like(z)) + gradient
        return region.project(z + 0.5 * left * region.stride(self.state["mean"]))


@dataclass(frozen=True, kw_only=True)
class SmoothedGradients(APGD):
    """Climbs on the model's mean over noise within the budget, as in Athalye et al., "Obfuscated Gradients Give a
    False Sense of Security". The mean has no ripples, and a slope where the model has steps.
    """

    name = "smoothed-gradients"
    step_rule = SmoothedStep


class ByteStep(PoolStep):
    """For a random part of the values, picks the allowed byte that the gradients behind the tables like most."""

    def step(self, z: np.ndarray, region: Region, feedback: PoolFeedback, number: int) -> np.ndarray:
        members, weights = feedback.members.target.members, feedback.weights.astype(np.float32)
        grid = next(member.view.grid for member in members if member.view.grid is not None)
        pulls: list[np.ndarray] = []
        for member, encoded, weight in zip(members, feedback.members.encoded, weights, strict=True):
            slopes = encoded if member.view.tables is not None else member.to_search_space(encoded)[None]
            pulls.extend(per_row(weight, z) * slope for slope in slopes)
        # A member with no table gets the identity.
        identity = grid.reshape(1, -1, *(1,) * (z.ndim - 1))
        member_tables = [identity if member.view.tables is None else member.view.tables for member in members]
        pull = np.stack(pulls, axis=-1).reshape(len(z), z[0].size, len(pulls))
        pull /= np.abs(pull).mean(axis=(1, 2), keepdims=True) + 1e-30
        pull = self.state["pull"] = _PULL_MEMORY * self.state.get("pull", 0) + pull

        share = 1.0 if number == 0 else _FIRST_SHARE * (_LAST_SHARE / _FIRST_SHARE) ** (number / self.steps)
        chosen = self.rng.permutation(z[0].size)[: max(1, round(share * z[0].size))]
        arrays = (z.copy(), region.centre, region.low, region.high)
        moved, centre, low, high = (array.reshape(len(z), -1) for array in arrays)
        for places in np.array_split(chosen, 1 + len(chosen) * len(z) * len(grid) // _SCORES_AT_ONCE):
            tables = _tables_at(member_tables, places, z.shape[1:])
            scores = _scores(pull[:, places], tables, grid, low[:, places], high[:, places])
            if region.order == 2:
                spent = (moved - centre) ** 2
                unspent = region.radius.reshape(len(z), -1)[:, 0] ** 2 - spent.sum(axis=1)
                scores = _priced(scores, grid, centre[:, places], unspent + spent[:, places].sum(axis=1))
            moved[:, places] = grid[_best(scores).numpy().T]
        return region.project(moved.reshape(z.shape))


def _tables_at(tables: list[np.ndarray], places: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """(tables, 256, places)"""
    index: Any = (slice(None), slice(None), *np.unravel_index(places, shape))
    return np.concatenate([np.broadcast_to(table, (*table.shape[:2], *shape))[index] for table in tables])


def _traced(*ranks: int) -> Any:
    return tf.function(input_signature=[tf.TensorSpec([None] * rank) for rank in ranks], autograph=False)


@_traced(3, 3, 1, 2, 2)
def _scores(
    pull: tf.Tensor, tables: tf.Tensor, grid: tf.Tensor, low: tf.Tensor, high: tf.Tensor
) -> tf.Tensor:
    """How much each allowed byte would help, of shape (places, rows, 256)."""
    scores = tf.matmul(tf.transpose(pull, (1, 0, 2)), tf.transpose(tables, (2, 0, 1)))
    allowed = (grid >= tf.transpose(low)[..., None]) & (grid <= tf.transpose(high)[..., None])
    return tf.where(allowed, scores, -np.inf)


@_traced(3)
def _best(scores: tf.Tensor) -> tf.Tensor:
    return tf.math.top_k(scores, 1).indices[..., 0]


@_traced(3, 1, 2, 1)
def _priced(scores: tf.Tensor, grid: tf.Tensor, centre: tf.Tensor, allowance: tf.Tensor) -> tf.Tensor:
    """The scores less a price on each squared change: for each row, the lowest that keeps to its allowance."""
    cost = (grid - tf.transpose(centre)[..., None]) ** 2
    unit = tf.reduce_max(tf.abs(tf.reduce_max(scores, axis=2)), axis=0) / (grid[1] - grid[0]) ** 2

    def at(power: tf.Tensor) -> tf.Tensor:
        return scores - (unit * tf.exp(power))[:, None] * cost

    def halve(cheap: tf.Tensor, costly: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        middle = (cheap + costly) / 2
        fits = tf.reduce_sum(tf.gather(cost, _best(at(middle)), batch_dims=2), axis=0) <= allowance
        return tf.where(fits, cheap, middle), tf.where(fits, middle, costly)

    start = (tf.fill(tf.shape(unit), -20.0), tf.fill(tf.shape(unit), 2.0))
    return at(tf.while_loop(lambda *_: True, halve, start, maximum_iterations=9)[1])


@dataclass(frozen=True, kw_only=True)
class PerByte(APGD):
    """XOR with a fixed key is a table of 256 entries per pixel. Given each member's gradient behind its table,
    this picks for each pixel the allowed byte that raises their sum most. It smooths the gradients over steps
    and changes ever fewer pixels at a time. Under L2 it puts a price on each change, found by bisection.
    """

    name = "per-byte"
    step_rule = ByteStep

    def obstacle(self, target: Target) -> str | None:
        if not input_tables(target):
            return "no member starts with XOR, rounding or another per-value table"
        return None
