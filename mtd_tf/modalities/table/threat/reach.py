"""The limits that tie a row's columns together: on matrices of cells, and as a region for gradients."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

import numpy as np
import tensorflow as tf

from mtd_tf.core import inputs
from mtd_tf.core.tracing import Traced
from mtd_tf.modalities.table.reading.reader import Columns
from mtd_tf.modalities.table.threat.constraints import Constraints
from mtd_tf.modalities.table.threat.one_hot import Group
from mtd_tf.modalities.table.threat.relations import Comparison, Relation, columns_of, differ, value_of
from mtd_tf.modalities.table.threat.rules import nearest_of
from mtd_tf.threats.geometry import Region

_HALVINGS = 9
_NUDGE = 1e-5
_STRETCH_HALVINGS = 14


@dataclass(frozen=True, eq=False)
class Reach:
    """Where the cells of some rows may go. Matrices are (rows, columns), as `Space.cells` gives them."""

    original: np.ndarray
    start: np.ndarray
    """`original`, with a number in place of a missing or infinite one."""
    low: np.ndarray
    high: np.ndarray
    """Below `low` for a number that cannot move, and for a category."""
    whole: np.ndarray
    """For each column."""
    widths: np.ndarray
    """Each column's training range. NaN for categories."""
    most: int | None
    """How many columns may change, apart from derived ones."""
    length: float | None
    """The L2 budget."""
    constraints: Constraints
    owners: np.ndarray
    """As `Schema.owners`. The parts of a date count as one column, and so do those of a one-hot group."""
    listed: dict[int, np.ndarray]
    """As `Span.listed`, by the column's place."""
    groups: tuple[Group, ...]

    def take(self, rows: np.ndarray | slice) -> Self:
        matrices = ("original", "start", "low", "high")
        return replace(self, **{name: getattr(self, name)[rows] for name in matrices})

    def changed(self, cells: np.ndarray) -> np.ndarray:
        """The cells that count toward `most`."""
        changed = differ(self.original, cells)
        changed[:, self.constraints.derived] = False
        return changed

    def count(self, cells: np.ndarray) -> np.ndarray:
        """For each row, how many of the columns that a caller sends have changed."""
        return self._by_owner(self.changed(cells)).sum(axis=1)

    def _by_owner(self, values: np.ndarray) -> np.ndarray:
        """The highest of the values of each column that a caller sends."""
        if self.owners.max() + 1 == len(self.owners):
            return values
        order = np.argsort(self.owners)
        firsts = np.unique(self.owners[order], return_index=True)[1]
        return np.maximum.reduceat(values[:, order], firsts, axis=1)

    def costs(self, cells: np.ndarray, columns: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Each cell's part of the squared L2 length. A category counts as one-hot, a gap as a yes/no column."""
        original, widths = self.original[:, columns], self.widths[columns]
        with np.errstate(invalid="ignore"):
            moves = np.nan_to_num(np.square((cells - self.start[:, columns]) / widths), posinf=1e100)
        costs = np.where(np.isnan(widths), 2, moves + (np.isnan(cells) != np.isnan(original)))
        return np.where(differ(original, cells), costs, 0)

    def is_affordable(self, cells: np.ndarray) -> np.ndarray:
        fits = np.ones(len(cells), bool) if self.most is None else self.count(cells) <= self.most
        return fits if self.length is None else fits & (self.costs(cells).sum(axis=1) <= self.length**2)

    def holds(self, cells: np.ndarray) -> np.ndarray:
        """For cells that are each allowed alone: whether they are allowed together."""
        derived = self.constraints.derived
        outside = (cells[:, derived] < self.low[:, derived]) | (cells[:, derived] > self.high[:, derived])
        strays = (outside & differ(self.original[:, derived], cells[:, derived])).any(axis=1)
        for group in self.groups:
            strays |= ~group.holds(self.original, cells)
        return self.is_affordable(cells) & ~strays & self.constraints.hold(self.original, cells)

    def derive(self, cells: np.ndarray, before: np.ndarray | None = None) -> np.ndarray:
        """`cells`, with the columns that follow their changes from `before`, or from the original."""
        if self.groups:
            cells = self._one_hot(cells, differ(self.original if before is None else before, cells))
        return self.constraints.derive(self.original, cells)

    def _one_hot(self, cells: np.ndarray, priority: np.ndarray) -> np.ndarray:
        """`cells`, with each group at one level that its columns' rules allow, or else as it was."""
        cells = cells.copy() if self.groups else cells
        for group in self.groups:
            old, low, high = (matrix[:, group.places] for matrix in (self.original, self.low, self.high))
            level = group.level_for(self.original, cells, priority)
            is_allowed = (level == old) | ((low <= level) & (level <= high))
            cells[:, group.places] = np.where(is_allowed.all(axis=1, keepdims=True), level, old)
        return cells

    def varied(self, cells: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """`cells`, with the derived columns filled in a random one of the allowed ways, where there are several."""
        if self.constraints.ways == 1:
            return cells
        rows, others = self.constraints.variants(self.original, cells, rng)
        is_allowed, cells = self.take(rows).holds(others), cells.copy()
        cells[rows[is_allowed]] = others[is_allowed]
        return cells

    def nearest(self, wanted: np.ndarray, columns: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The allowed numbers nearest to `wanted`, each on its own."""
        low, high, start = (matrix[:, columns] for matrix in (self.low, self.high, self.start))
        moved, places = (
            np.where(self.whole[columns], np.rint(wanted), wanted),
            np.arange(len(self.whole))[columns],
        )
        for place, values in self.listed.items():
            moved[:, places == place] = nearest_of(values, wanted[:, places == place])
        moved = np.clip(moved, low, high).astype(np.float32)
        stays = (low > high) | ~(np.abs(wanted - moved) < np.abs(wanted - start))
        return np.where(stays, self.original[:, columns], moved)

    def settled(self, cells: np.ndarray, priority: np.ndarray) -> np.ndarray:
        """Allowed rows near `cells`, like the repair of Simonetto et al.'s CAPGD. Changes of low `priority` are
        given up first, and one of infinite priority last."""
        cells = self._trimmed(cells, priority)
        # First mend it with another column, at the cost of the rest; then with any, within the budget.
        for makes_room in (True, False, False):
            if not len(rows := np.flatnonzero(~self.holds(cells))):
                return cells
            reach, mended = self.take(rows), cells[rows]
            for relation in self.constraints.relations:
                faulty = np.flatnonzero(self.constraints.is_broken(relation, reach.original, mended))
                if len(faulty):
                    mended[faulty] = reach.take(faulty)._mended(relation, mended[faulty], makes_room)
            raised = np.where(differ(cells[rows], mended), np.finfo(float).max, priority[rows])
            cells[rows] = reach._trimmed(mended, raised)
        rows = np.flatnonzero(~self.holds(cells))
        cells[rows] = self.take(rows)._shrunk(cells[rows], np.zeros(cells[rows].shape, bool), "holds")
        return cells

    def _trimmed(self, cells: np.ndarray, priority: np.ndarray) -> np.ndarray:
        cells = self._one_hot(cells, priority)
        if self.most is not None:
            highest = self._by_owner(np.where(self.changed(cells), priority, -np.inf))
            ranks = np.argsort(-highest, axis=1, kind="stable").argsort(axis=1)
            cells = np.where(ranks[:, self.owners] < self.most, cells, self.original)
        cells = self.derive(cells.copy())
        if len(rows := np.flatnonzero(~self.is_affordable(cells))):
            cells[rows] = self.take(rows)._shrunk(cells[rows], np.isinf(priority[rows]), "is_affordable")
        return cells

    def _shrunk(self, cells: np.ndarray, is_kept: np.ndarray, test: str) -> np.ndarray:
        """As much of each change as passes the method `test`. Categories and gaps go back halfway."""
        best, share = self.original.copy(), np.full((len(cells), 1), 0.5)
        is_whole_step = np.isnan(self.widths) | ~np.isfinite(cells)
        for halving in range(2, 2 + _HALVINGS if len(cells) else 0):
            tried = np.where(is_whole_step, np.nan, self.start + share * (cells - self.start))
            stays = is_kept | (is_whole_step & (share >= 0.5))
            tried = self.derive(np.where(stays, cells, self.nearest(tried)))
            passes = getattr(self, test)(tried)
            best[passes] = tried[passes]
            share += np.where(passes, 1, -1)[:, None] / 2**halving
        return best

    def _mended(self, relation: Relation, cells: np.ndarray, makes_room: bool) -> np.ndarray:
        """`cells`, with the least move of one number that satisfies the relation, where there is one."""
        best, least = cells.copy(), np.full(len(cells), np.inf)
        is_changed = self.changed(cells)
        for comparison in (relation.conclusion, *relation.premises):
            for place in self.constraints.sources(columns_of(comparison.difference)):
                # Taking back a change costs nothing, and moving another column may.
                is_free = (self.low[:, place] <= self.high[:, place]) & np.isfinite(cells[:, place])
                if not len(rows := np.flatnonzero(is_free & (least >= is_changed[:, place] * makes_room))):
                    continue
                reach, now = self.take(rows), cells[rows]
                for tried in reach._at_the_boundary(comparison, now, place):
                    size = np.abs(tried[:, place] - now[:, place]) / self.widths[place]
                    size += is_changed[rows, place] * makes_room
                    better = (size < least[rows]) & relation.holds(tried)
                    if better.any():
                        better &= makes_room | reach.is_affordable(tried)
                        best[rows[better]], least[rows[better]] = tried[better], size[better]
        return best

    def _at_the_boundary(self, comparison: Comparison, cells: np.ndarray, place: int) -> list[np.ndarray]:
        """Rows with one number where the two sides are equal, and just either side. It is found by secants."""

        def moved_to(values: np.ndarray) -> np.ndarray:
            moved = cells.copy()
            moved[:, place] = values
            return self.derive(moved, cells)

        last, root = cells[:, place], cells[:, place] + 0.01 * self.widths[place]
        last_gap = value_of(comparison.difference, cells)
        with np.errstate(all="ignore"):
            for _ in range(4):
                gap = value_of(comparison.difference, moved_to(root))
                step = np.nan_to_num(gap * (root - last) / (gap - last_gap), posinf=0, neginf=0)
                last, last_gap, root = root, gap, root - step
                if (np.abs(step) < 1e-9 * self.widths[place]).all():
                    break
        step = 1 if self.whole[place] else _NUDGE * (np.abs(root) + 0.01 * self.widths[place])
        wanted = np.stack([root, root - step, root + step], axis=1)
        return [*map(moved_to, self.nearest(wanted, np.full(3, place)).T)]


@dataclass(frozen=True)
class SharedRegion(Region):
    """A box, cut by a count of columns, an L2 length, or both. Its steps also work on a region of tensors."""

    order, per_value = 2, False

    owners: tuple[int, ...]
    """The column of each value, or -1 for a derived one, which does not count toward `most`."""
    most: int | None
    is_l2: bool
    """If so, `radius` repeats the length."""
    rows: Columns | None = None
    """The rows at the centre, where points must be made real before they are scored."""

    @staticmethod
    def in_words(amount: str, part: str, whole: str) -> str:
        return f"the {whole} by up to {amount}"

    @property
    def limits_count(self) -> bool:
        return self.most is not None

    def take(self, rows: np.ndarray | slice) -> Self:
        return replace(super().take(rows), rows=self.rows and inputs.take(self.rows, rows))

    def _run(self, function: Any, values: Any) -> Any:
        arrays = (tf.cast(array, tf.float32) for array in (values, *self.arrays))
        result = _traced(function, self.owners, self.most, self.is_l2)(*arrays)
        return result.numpy() if tf.executing_eagerly() else result

    def project(self, z: Any) -> Any:
        return self._run(_projected, z)

    def corner(self, direction: Any) -> Any:
        return self._run(_furthest, direction)

    def stride(self, direction: np.ndarray) -> np.ndarray:
        change = self.corner(direction) - self.centre
        return change if self.is_l2 else self.radius * np.sign(change)

    def patched(self, z: np.ndarray, signs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        sizes = rng.uniform(0.1, 0.6, z.shape) if self.is_l2 else rng.uniform(1, 3, z.shape)
        return self.project(z + sizes * self.radius * signs)

    def gradient_step(self, z: tf.Tensor, gradient: tf.Tensor, size: float) -> tf.Tensor:
        """Frank and Wolfe's step toward the best corner. A step along the gradient would be spent on columns
        that are already at their bounds."""
        corner = self.corner(gradient)
        if self.is_l2:
            return tf.convert_to_tensor(self.project(z + min(1, size) * (corner - z)))
        z = self.released(z, gradient, size)
        return tf.convert_to_tensor(self.project(z + size * self.radius * tf.sign(corner - self.centre)))


@lru_cache(64)
def _traced(function: Any, owners: tuple[int, ...], most: int | None, is_l2: bool) -> Traced:
    """As an argument of a `tf.function`, `owners` would be matched number by number at every call."""
    specs = [tf.TensorSpec((None, len(owners)))] * 5
    return Traced(lambda values, *arrays: function(values, arrays, owners, most, is_l2), *specs)


def _in_top_columns(merit: tf.Tensor, owners: tuple[int, ...], most: int) -> tf.Tensor:
    """1 for the values of the `most` columns that hold the highest merit, and for derived ones."""
    count = max(owners) + 1
    by_column = tf.transpose(tf.math.unsorted_segment_max(tf.transpose(merit), owners, count))
    chosen = tf.reduce_sum(tf.one_hot(tf.math.top_k(by_column, min(most, count)).indices, count), axis=1)
    return tf.gather(tf.pad(chosen, [(0, 0), (1, 0)], constant_values=1), np.add(owners, 1), axis=1)


def _stretched(change: tf.Tensor, down: tf.Tensor, up: tf.Tensor, length: tf.Tensor, top: float) -> tf.Tensor:
    """The largest multiple of `change`, up to e ** `top`, that is within `length` once clipped to the box."""

    def at(power: tf.Tensor) -> tf.Tensor:
        return tf.minimum(tf.maximum(tf.exp(power) * change, down), up)

    power, span = tf.fill(tf.shape(length), top - 24.0), 24.0
    for step in (span, *(span / 2**halving for halving in range(1, _STRETCH_HALVINGS))):
        tried = tf.minimum(power + step, top)
        power = tf.where(tf.reduce_sum(at(tried) ** 2, axis=1, keepdims=True) <= length**2, tried, power)
    return at(power)


def _projected(z: Any, arrays: Any, owners: tuple[int, ...], most: int | None, is_l2: bool) -> Any:
    centre, low, high, radius = arrays
    change, down, up = z - centre, low - centre, high - centre
    if most is not None:
        has_room = tf.cast(tf.where(change > 0, up, -down) > 0, tf.float32)
        change *= _in_top_columns(tf.math.divide_no_nan(tf.abs(change), radius) * has_room, owners, most)
    change = _stretched(change, down, up, radius[:, :1], 0.0) if is_l2 else change
    return tf.minimum(tf.maximum(centre + change, low), high)


def _furthest(direction: Any, arrays: Any, owners: tuple[int, ...], most: int | None, is_l2: bool) -> Any:
    centre, low, high, radius = arrays
    edge = tf.where(direction > 0, high, low)
    direction *= tf.cast(edge != centre, tf.float32)
    direction = tf.math.divide_no_nan(direction, tf.reduce_max(tf.abs(direction), axis=1, keepdims=True))
    if most is not None:
        direction *= _in_top_columns(direction * (edge - centre), owners, most)
    if not is_l2:
        return tf.where(direction != 0, edge, centre)
    change = _stretched(direction, low - centre, high - centre, radius[:, :1], 12.0)
    return tf.minimum(tf.maximum(centre + change, low), high)
