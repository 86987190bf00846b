"""The attack on members that start with a table for each value, such as XOR with a key."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from mtd_tf.attacks.gradient.apgd import APGD
from mtd_tf.attacks.gradient.search import PoolFeedback, PoolStep, input_tables
from mtd_tf.attacks.target import Target
from mtd_tf.core.inputs import per_row
from mtd_tf.threats.geometry import Region

_PULL_MEMORY = 0.7
_FIRST_SHARE, _LAST_SHARE = 0.6, 0.03
_SCORES_AT_ONCE = 4_000_000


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
