"""The rows that an attacker can make of a batch, as matrices of cells: the limits that tie columns together."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mtd_tf.modalities.table.threat.constraints import Constraints
from mtd_tf.modalities.table.threat.relations import Comparison, Relation, columns_of, differ, value_of

_HALVINGS = 9
_NUDGE = 1e-5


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
    """As `Schema.owners`. The parts of a date count as one column."""

    def take(self, rows: np.ndarray | slice) -> Self:
        return replace(
            self,
            original=self.original[rows],
            start=self.start[rows],
            low=self.low[rows],
            high=self.high[rows],
        )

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
        return np.maximum.reduceat(
            values[:, order], np.unique(self.owners[order], return_index=True)[1], axis=1
        )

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
        return self.is_affordable(cells) & ~strays & self.constraints.hold(self.original, cells)

    def derive(self, cells: np.ndarray) -> np.ndarray:
        return self.constraints.derive(self.original, cells)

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
        moved = np.clip(np.where(self.whole[columns], np.rint(wanted), wanted), low, high).astype(np.float32)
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
                if len(
                    faulty := np.flatnonzero(self.constraints.is_broken(relation, reach.original, mended))
                ):
                    mended[faulty] = reach.take(faulty)._mended(relation, mended[faulty], makes_room)
            raised = np.where(differ(cells[rows], mended), np.finfo(float).max, priority[rows])
            cells[rows] = reach._trimmed(mended, raised)
        rows = np.flatnonzero(~self.holds(cells))
        cells[rows] = self.take(rows)._shrunk(cells[rows], np.zeros(cells[rows].shape, bool), "holds")
        return cells

    def _trimmed(self, cells: np.ndarray, priority: np.ndarray) -> np.ndarray:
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
        for halving in range(2, 2 + _HALVINGS * bool(len(cells))):
            tried = np.where(is_whole_step, np.nan, self.start + share * (cells - self.start))
            tried = self.derive(
                np.where(is_kept | (is_whole_step & (share >= 0.5)), cells, self.nearest(tried))
            )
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
            return self.derive(moved)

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
