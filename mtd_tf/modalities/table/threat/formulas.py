"""An equation that derives a column, and what real rows hold there when it gives no number."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from mtd_tf.modalities.table.threat.extremes import LARGEST
from mtd_tf.modalities.table.threat.relations import Relation, columns_of, differ, value_of

_CASES = _DEFINED, _GAP, _UNDEFINED, _TOO_LARGE = range(4)
"""The formula gives a number, lacks an input, divides by zero, or gives a number that nobody can send."""


@dataclass(frozen=True, eq=False)
class StandIns:
    """What real rows hold in place of a formula's result."""

    values: np.ndarray
    """The commonest first. With `ends`, they are only examples."""
    ends: tuple[float, float] | None = None
    """Where real rows hold various numbers, any in the column's range may stand in."""

    @classmethod
    def among(cls, held: np.ndarray, column: np.ndarray) -> Self:
        values, counts = np.unique(held, return_counts=True)
        values, numbers = values[np.argsort(-counts, kind="stable")], values[np.isfinite(values)]
        if len(numbers) < 2:
            return cls(values)
        ends = column[np.isfinite(column)].min(), column[np.isfinite(column)].max()
        some = np.quantile(numbers, np.linspace(0, 1, 5), method="nearest")
        return cls(np.concatenate([values[:1], values[~np.isfinite(values)], some, ends]), ends)

    def include(self, results: np.ndarray) -> np.ndarray:
        low, high = self.ends or (np.inf, -np.inf)
        return ~differ(results[:, None], self.values).all(axis=1) | ((low <= results) & (results <= high))


@dataclass(frozen=True, eq=False)
class Formula:
    """The column at `place` follows the columns that it reads. Its methods take cells, as `Space.cells` gives them.

    Real rows divide by zero and have gaps, so an attacker may send the same: the column then holds what they hold.
    """

    relation: Relation
    place: int
    stand_ins: tuple[StandIns, ...] = ()
    """For each of `_CASES`."""

    def fitted_to(self, data: np.ndarray) -> Self:
        column, cases = data[:, self.place], self._cases(data)
        held = [column[cases == case] for case in _CASES]
        held[_DEFINED] = held[_DEFINED][~np.isfinite(held[_DEFINED])]
        if not len(held[_GAP]):
            held[_GAP] = np.array([np.nan])
        return replace(self, stand_ins=tuple(StandIns.among(values, column) for values in held))

    @cached_property
    def reads(self) -> list[int]:
        return sorted(columns_of(self.relation.conclusion.right))

    @property
    def ways(self) -> int | None:
        """How many values the column can take for given inputs, ties in rounding aside. `None`: too many to list."""
        if any(found.ends for found in self.stand_ins):
            return None
        return max(len(found.values) + (case == _DEFINED) for case, found in enumerate(self.stand_ins))

    def _cases(self, cells: np.ndarray) -> np.ndarray:
        read, value = cells[:, self.reads], value_of(self.relation.conclusion.right, cells)
        is_undefined = np.isinf(read).any(axis=1) | ~np.isfinite(value)
        tests = [np.isnan(read).any(axis=1), is_undefined, np.abs(value) > LARGEST]
        return np.select(tests, [_GAP, _UNDEFINED, _TOO_LARGE], _DEFINED)

    def _stored(self, values: np.ndarray) -> np.ndarray:
        decimals = self.relation.conclusion.decimals
        with np.errstate(all="ignore"):
            return (values if decimals is None else values.round(decimals)).astype(np.float32)

    def _has_result(self, cells: np.ndarray) -> np.ndarray:
        equation, held = self.relation.conclusion, cells[:, self.place]
        is_close = equation.is_true(cells) & (self._stored(held) == held)
        is_result = is_close | (self._stored(value_of(equation.right, cells)) == held)
        return is_result & (self._cases(cells) == _DEFINED)

    def _follows(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        return np.asarray(differ(old[:, self.reads], new[:, self.reads]).any(axis=1))

    def holds(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """A real row that does not hold the result may also keep what it holds."""
        cases, stays = self._cases(new), ~differ(old[:, self.place], new[:, self.place])
        fits = self._has_result(new) | (stays & (cases == self._cases(old)) & ~self._has_result(old))
        for case, found in enumerate(self.stand_ins):
            fits |= (cases == case) & found.include(new[:, self.place])
        return np.where(self._follows(old, new), fits, stays)

    def usual(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """The column for `new`: the result, or the commonest stand-in."""
        cases, column = self._cases(new), old[:, self.place]
        for case, found in enumerate(self.stand_ins):
            column = np.where(cases == case, found.values[0], column) if len(found.values) else column
        result = self._stored(value_of(self.relation.conclusion.right, new))
        return np.where(
            self._follows(old, new), np.where(cases == _DEFINED, result, column), old[:, self.place]
        )

    def variants(self, old: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Copies of `new` with each value that the column may take, as rows and cells."""
        equation = self.relation.conclusion
        tried = [self.usual(old, new), old[:, self.place]]
        tried += [np.full(len(new), value) for found in self.stand_ins for value in found.values]
        if equation.decimals is not None:  # A tie may be rounded either way.
            value, nudge = value_of(equation.right, new), 0.25 * 10.0**-equation.decimals
            tried += [self._stored(value - nudge), self._stored(value + nudge)]
        found = []
        for turn, column in enumerate(tried):
            rows = np.flatnonzero(
                np.all([np.ones(len(new)), *(differ(column, c) for c in tried[:turn])], axis=0)
            )
            cells = new[rows]
            cells[:, self.place] = column[rows]
            fits = self.holds(old[rows], cells)
            found.append((rows[fits], cells[fits]))
        return np.concatenate([rows for rows, _ in found]), np.vstack([cells for _, cells in found])
