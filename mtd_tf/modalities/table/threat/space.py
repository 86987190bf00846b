"""What attacks on a table search: points of floats that each determine a row, and changes to single cells."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from mtd_tf.modalities.table.schema import Scale, Schema
from mtd_tf.modalities.table.threat.reach import Reach
from mtd_tf.modalities.table.threat.relations import differ

_MOST_LISTED = 64
_TAILS = np.array([1, 32, 1024])
_TAIL_POSITIONS = np.array([0.02, 0.04, 0.06])


class Space:
    """A position per number, a flag per number that may be missing, and a score per category.

    A row is missing a number whose flag is above one half, and has the category with the highest score.
    Each column's scores end with one for "a category that training did not have".
    Positions follow the training quantiles, or if `linear` are scaled from the minimum to the maximum.
    """

    def __init__(self, schema: Schema, *, linear: bool = False) -> None:
        self.schema, self.linear = schema, linear
        self.slots = schema.slots(with_unseen=True)
        places = {slot: place for place, slot in enumerate(self.slots)}
        self.position = {name: places[name, "position", ""] for name in schema.numbers}
        self.flag = {name: places[name, "missing", ""] for name in schema.flagged}
        self.group = {
            name: slice(places[name, "unseen", ""] - len(values), places[name, "unseen", ""] + 1)
            for name, values in schema.categories.items()
        }
        self.curves = {name: _curve(scale, linear) for name, scale in schema.numbers.items()}
        self._indexes = {
            name: pd.Index([*map(schema.key, values)], dtype=object)
            for name, values in schema.categories.items()
        }

    def positions(self, name: str, numbers: np.ndarray) -> np.ndarray:
        values, positions = self.curves[name]
        return np.interp(numbers, values, positions).astype(np.float32)

    def numbers(self, name: str, positions: np.ndarray) -> np.ndarray:
        return np.interp(positions, *self.curves[name][::-1])

    def codes(self, name: str, column: np.ndarray) -> np.ndarray:
        """Each category's place in its group."""
        index = self._indexes[name]
        places, spellings = pd.factorize(column)
        keys = pd.Index([*map(self.schema.key, spellings)], dtype=object)
        return index.get_indexer(keys)[places] % (len(index) + 1)

    def cells(self, x: dict[str, np.ndarray]) -> np.ndarray:
        """The rows as one matrix in the order of `schema.names`, with each category as its code."""
        columns = [self.codes(name, x[name]) if name in self.group else x[name] for name in self.schema.names]
        return np.stack(columns, axis=1, dtype=float)

    def rows(self, x: dict[str, np.ndarray], cells: np.ndarray) -> dict[str, np.ndarray]:
        """`x` with those cells. A category that stays keeps its spelling."""
        new = dict(x)
        for name, column in zip(self.schema.names, cells.T, strict=True):
            if name in self.group:
                chosen = np.array([*self.schema.categories[name], ""], object)[column.astype(int)]
                new[name] = np.where(column == self.codes(name, x[name]), x[name], chosen)
            else:
                new[name] = column.astype(np.float32)
        return new

    def points(self, x: dict[str, np.ndarray]) -> np.ndarray:
        rows = len(next(iter(x.values())))
        z = np.zeros((rows, len(self.slots)), np.float32)
        for name, place in self.position.items():
            z[:, place] = self.positions(name, self.schema.numbers[name].filled(x[name]))
        for name, place in self.flag.items():
            z[:, place] = np.isnan(x[name])
        for name, group in self.group.items():
            z[np.arange(rows), group.start + self.codes(name, x[name])] = 1
        return z


def _curve(scale: Scale, linear: bool) -> tuple[np.ndarray, np.ndarray]:
    """Values and their positions. They go on past the training range, where a user's network may differ."""
    values, positions = scale.thinned().curve(linear)
    width = max(float(values[-1]) - float(values[0]), 1e-3 * float(np.abs(values).max())) or 1.0

    def extended(inner: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return np.concatenate([inner[0] - steps[::-1], inner, inner[-1] + steps]).astype(np.float32)

    return extended(values, width * _TAILS), extended(positions, _TAILS if linear else _TAIL_POSITIONS)


@dataclass(frozen=True)
class Options:
    """Values that single cells may take. Those of one column stand together, and its original comes first."""

    values: np.ndarray
    """(rows, options)"""
    columns: np.ndarray
    """The column of each option."""
    weights: np.ndarray
    """For each option, how readily it is drawn when not all can be tried."""
    is_distinct: np.ndarray
    """(rows, options): whether no option before it has the same value."""

    @classmethod
    def joined(cls, parts: dict[int, tuple[np.ndarray, np.ndarray]]) -> Self:
        """From each column's values and weights."""
        values, weights = zip(*parts.values(), strict=True)
        columns = np.repeat(list(parts), [*map(len, weights)])
        return cls(np.hstack(values), columns, np.concatenate(weights), np.hstack([*map(_is_first, values)]))

    def is_new(self, current: np.ndarray) -> np.ndarray:
        return self.is_distinct & differ(self.values, current[:, self.columns])

    def drawn(
        self, current: np.ndarray, most: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Up to `most` options for each row that would change it, as rows and options."""
        waits = np.where(self.is_new(current), rng.exponential(1 / self.weights, self.values.shape), np.inf)
        first = np.argsort(waits, axis=1)[:, :most]
        rows, turn = np.nonzero(np.isfinite(np.take_along_axis(waits, first, axis=1)))
        return rows, first[rows, turn]

    def applied(self, current: np.ndarray, rows: np.ndarray, options: np.ndarray) -> np.ndarray:
        """A copy of each of those rows, with its option taken."""
        cells = current[rows]
        cells[np.arange(len(rows)), self.columns[options]] = self.values[rows, options]
        return cells

    def combined(self, reach: Reach, limit: int) -> tuple[np.ndarray, np.ndarray]:
        """Every way to take options together, for the rows that have at most `limit`: as rows and cells."""
        is_new, most = self.is_new(reach.original), reach.most or len(reach.whole)
        groups = [np.flatnonzero(self.columns == place) for place in np.unique(self.columns)]
        owners = reach.owners[np.unique(self.columns)]
        choices = np.stack([1 + is_new[:, group].sum(axis=1) for group in groups], axis=1)
        ways = np.eye(1, min(most, len(groups)) + 1).repeat(len(is_new), axis=0)  # By the columns changed.
        for owner in np.unique(owners):
            others = choices[:, owners == owner].prod(axis=1, keepdims=True) - 1
            ways[:, 1:] += np.minimum(ways[:, :-1] * others, limit)
        rows = np.flatnonzero(ways.sum(axis=1) <= limit)
        cells, used = reach.original[rows], np.zeros(len(rows), int)
        for group, owner in zip(groups, owners, strict=True):
            siblings = reach.owners == owner
            is_counted = differ(reach.original[:, siblings][rows], cells[:, siblings]).sum(axis=1) > 0
            parents, taken = np.nonzero(is_new[:, group][rows] & ((used < most) | is_counted)[:, None])
            more = cells[parents]
            more[:, self.columns[group[0]]] = self.values[rows[parents], group[taken]]
            cells, rows = np.vstack([cells, more]), np.append(rows, rows[parents])
            used = np.append(used, used[parents] + ~is_counted[parents])
        cells = reach.take(rows).derive(cells)
        is_allowed = reach.take(rows).holds(cells)
        return rows[is_allowed], cells[is_allowed]


def number_options(
    space: Space, reach: Reach, place: int, current: np.ndarray, inner: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The original, the present value, both bounds, and `inner` random points on the way to each.

    Where those are enough to list every allowed whole number, they do.
    """
    name = space.schema.names[place]
    edges = np.stack([reach.low[:, place], reach.high[:, place]], axis=1)
    here = space.positions(name, space.schema.numbers[name].filled(current[:, place]))[:, None]
    shares = (np.arange(inner).repeat(2) + rng.random((len(here), 2 * inner))) / inner
    if space.linear:  # Small moves are cheap under L2, and may pass most of a skewed column's values.
        shares[:, : inner // 2 * 2] **= 3
    between = space.numbers(name, here + shares * (np.tile(space.positions(name, edges), inner) - here))
    is_short = reach.whole[place] & (np.diff(edges) <= 2 * inner + 1)
    between = np.where(is_short, edges[:, :1] + 1 + np.arange(2 * inner), between)
    if place in reach.listed:
        between = np.tile(rng.permutation(reach.listed[place])[:_MOST_LISTED], (len(here), 1))
    moved = reach.nearest(np.hstack([edges, between]), np.full(2 + between.shape[1], place))
    values = np.column_stack([reach.original[:, place], current[:, place], moved])
    return values, np.array([1, 1, 4, 4, *[1] * between.shape[1]])


def category_options(codes: np.ndarray, original: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values = np.column_stack([original, np.tile(codes, (len(original), 1))])
    # A column of many categories must not crowd out the others.
    return values, np.full(values.shape[1], min(4, 64 / values.shape[1]))


def _is_first(values: np.ndarray) -> np.ndarray:
    order = np.argsort(values, axis=1, kind="stable")
    ascending, is_first = np.take_along_axis(values, order, axis=1), np.ones(values.shape, bool)
    np.put_along_axis(is_first, order[:, 1:], differ(ascending[:, :-1], ascending[:, 1:]), axis=1)
    return is_first
