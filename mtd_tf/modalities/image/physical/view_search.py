"""The search for each image's most harmful views. It uses no gradients, which miss most of them: Engstrom et al.,
"Exploring the Landscape of Spatial Robustness"."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.target import Target
from mtd_tf.core import inputs
from mtd_tf.modalities.image.physical.threat import PhysicalThreat

_KEPT = 4
_AT_ONCE = 32
"""Views of one row, after which it is left if it has fallen."""
_MOVES = 3
"""The first parameters: the turn and the two shifts."""
_SPACINGS = np.geomspace(1 / 16, 1024, 400)
"""Of the grid, in pixels."""
_CHANCE_WEIGHT = 1e6
"""A lower chance of the right answer counts for more than any gap."""


def worst_views(
    target: Target, threat: PhysicalThreat, x: np.ndarray, goal: Goal, queries: int, rng: np.random.Generator
) -> np.ndarray:
    """The parameters of a few views of each row, the most harmful first, of shape (views, rows, parameters).

    It tries the ends of the light, a grid of turns and shifts under the worst of those, each other parameter in
    turn, and then ever smaller steps from the best. A row that holds takes up to about four times `queries`.
    """
    search, views = _Search(target, threat, x, goal), threat.views
    is_move = np.arange(len(views.columns)) < _MOVES
    is_free = views.high > 0
    lights = np.flatnonzero(is_free & ~is_move)
    if len(lights):
        search.try_values(lights, _ends(views.low[lights], views.high[lights], queries // 2, rng))
    steps = (views.high - views.low) / 8
    if is_free[is_move].any():
        axes = turns_and_shifts(threat, queries)
        steps[is_move] = [np.ptp(axis) / max(1, len(axis) - 1) for axis in axes]
        grid = np.array([*product(*axes)])
        # The edges do most harm, so most rows fall early.
        extent = (np.abs(grid) / np.maximum(views.high[is_move], 1e-9)).sum(axis=1)
        search.try_values(range(_MOVES), grid[np.argsort(-extent, kind="stable")])
    for column in [*lights] * min(2, int(is_free.sum())):
        most = max(
            3, queries // (4 * len(lights)) if views.is_whole[column] else queries // (8 * len(lights))
        )
        values = np.linspace(views.low[column], views.high[column], most)
        search.try_values([column], np.unique(values.round() if views.is_whole[column] else values)[:, None])
    if (is_free & ~views.is_whole).any():
        search.try_values(range(len(is_free)), views.random(queries // 4, rng))
        search.refine(steps * ~views.is_whole, queries // 40, rng)
    return search.kept.swapaxes(0, 1)


def _ends(low: np.ndarray, high: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    """Each end alone, since one change can undo another, and the corners of the box, or a random `most` of them."""
    if 2 ** len(low) <= most:
        corners = np.array([*product(*zip(low, high, strict=True))])
    else:
        corners = np.where(rng.random((max(1, most), len(low))) < 0.5, low, high)
    ends = np.unique(np.concatenate([np.diag(low), np.diag(high), corners]), axis=0)
    return ends[ends.any(axis=1)]


def turns_and_shifts(threat: PhysicalThreat, queries: int) -> list[np.ndarray]:
    """The axes of the finest grid of at most twice `queries` points. A step on each moves the image's edge about
    equally far, and each holds its ends and 0."""
    limits = threat.views.high[:_MOVES]
    reach = limits * [math.radians(max(threat.shape[:2]) / 2), 1, 1]
    counts = 2 * np.ceil(reach / _SPACINGS[:, None]).astype(int) + 1
    chosen = next((count for count in counts if count.prod() <= 2 * queries), counts[-1])
    return [np.linspace(-limit, limit, count) for limit, count in zip(limits, chosen, strict=True)]


class _Search:
    """One batch under attack. Each step works on the rows that still stand."""

    def __init__(self, target: Target, threat: PhysicalThreat, x: np.ndarray, goal: Goal) -> None:
        self.target, self.threat, self.x, self.goal = target, threat, x, goal
        self.kept = np.zeros((len(x), _KEPT, len(threat.views.columns)), np.float32)
        self.held = np.full((len(x), _KEPT), np.inf)
        """How well the model held against each kept view."""
        self.has_fallen = np.zeros(len(x), bool)
        self.held[:, :1] = self._score(np.arange(len(x)), self.kept[:, :1])

    def _score(self, rows: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        """For parameters of shape (rows, views, parameters), with few images in memory at a time."""
        owners, flat = rows.repeat(parameters.shape[1]), parameters.reshape(-1, parameters.shape[2])
        held = np.empty(len(flat))
        for at in inputs.batches(len(flat), inputs.batch_size(self.x, 2048)):
            seen = self.threat.viewed(self.x[owners[at]], flat[at])
            score = self.target.score(seen, self.goal.take(owners[at]))
            held[at] = _CHANCE_WEIGHT * score.chance + score.gap
            self.has_fallen[owners[at][score.chance == 0]] = True
        return held.reshape(parameters.shape[:2])

    def try_values(self, columns: Sequence[int] | np.ndarray, values: np.ndarray) -> None:
        """Tries each row's worst view so far with each line of `values` in those `columns`."""
        start = self.kept[:, :1].copy()
        for some in inputs.batches(len(values), _AT_ONCE):
            if not len(rows := np.flatnonzero(~self.has_fallen)):
                return
            tried = start[rows].repeat(len(values[some]), axis=1)
            tried[:, :, columns] = values[some]
            held = np.concatenate([self.held[rows], self._score(rows, tried)], axis=1)
            self._keep(rows, np.concatenate([self.kept[rows], tried], axis=1), held)

    def _keep(self, rows: np.ndarray, parameters: np.ndarray, held: np.ndarray) -> None:
        repeats = np.tril((parameters[:, :, None] == parameters[:, None]).all(axis=3), -1).any(axis=2)
        best = np.lexsort((held, repeats))[:, :_KEPT]
        each = np.arange(len(rows))[:, None]
        self.kept[rows], self.held[rows] = parameters[each, best], held[each, best]

    def refine(self, steps: np.ndarray, rounds: int, rng: np.random.Generator) -> None:
        """Moves each kept view on its own, so that they stay apart, by random steps that shrink from `steps`."""
        views, tries = self.threat.views, 6
        for size in np.geomspace(1, 0.1, rounds):
            if not len(rows := np.flatnonzero(~self.has_fallen)):
                break
            moves = size * steps * rng.uniform(-1, 1, (len(rows), _KEPT, tries, len(steps)))
            tried = (self.kept[rows, :, None] + moves).astype(np.float32).clip(views.low, views.high)
            held = self._score(rows, tried.reshape(len(rows), -1, len(steps))).reshape(tried.shape[:3])
            row, view = np.nonzero(held.min(axis=2) < self.held[rows])
            best = row, view, held.argmin(axis=2)[row, view]
            self.kept[rows[row], view], self.held[rows[row], view] = tried[best], held[best]
        self._keep(np.arange(len(self.x)), self.kept, self.held)
