"""A threat's relations together: checked against the data, with the equations that derive columns in order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Self

import numpy as np

from mtd_tf.core.errors import InputError
from mtd_tf.modalities.table.schema import Schema
from mtd_tf.modalities.table.threat.relations import Relation, columns_of, differ, parse, value_of
from mtd_tf.modalities.table.threat.rules import LARGEST

_CASES = _DEFINED, _GAP, _UNDEFINED, _TOO_LARGE = range(4)
"""The formula gives a number, lacks an input, divides by zero, or gives a number that nobody can send."""
_MOST_BROKEN_UNSEEN = 0.01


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
        column = np.where(cases == _DEFINED, result, column)
        return np.where(self._follows(old, new), column, old[:, self.place])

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
            is_new = (differ(column, earlier) for earlier in tried[:turn])
            rows = np.flatnonzero(np.all([np.ones(len(new)), *is_new], axis=0))
            cells = new[rows]
            cells[:, self.place] = column[rows]
            fits = self.holds(old[rows], cells)
            found.append((rows[fits], cells[fits]))
        return np.concatenate([rows for rows, _ in found]), np.vstack([cells for _, cells in found])


@dataclass(frozen=True)
class Constraints:
    """What every real row satisfies. Its methods take cells, as `Space.cells` gives them."""

    relations: tuple[Relation, ...] = ()
    formulas: tuple[Formula, ...] = ()
    """The relations that derive a column, each after those that it reads."""

    @classmethod
    def checked(cls, texts: Sequence[str], schema: Schema, data: np.ndarray, *, from_training: bool) -> Self:
        """A relation that real rows break would hold the attacker back unfairly, so it is refused."""
        relations = [found.fitted_to(data) for text in texts for found in parse(text, schema)]
        for relation in relations:
            broken = relation.is_broken_by(data)
            if broken.mean() > (0 if from_training else _MOST_BROKEN_UNSEEN):
                row, numbers = data[broken.argmax()], list(schema.numbers)
                cells = [f"{numbers[at]} = {row[at]:.7g}" for at in relation.columns if at < len(numbers)]
                raise InputError(
                    f"threat.relations: {relation.text!r} fails on {broken.sum():,} of the {len(data):,} "
                    f"{'training' if from_training else 'given'} rows, such as one with {', '.join(cells[:8])}. "
                    "An attacker need not keep to it either, so correct it or take it out."
                )
        formulas = _in_order(relations, len(schema.numbers))
        return cls(tuple(relations), tuple(formula.fitted_to(data) for formula in formulas))

    @property
    def derived(self) -> list[int]:
        return [formula.place for formula in self.formulas]

    @property
    def ways(self) -> int | None:
        """How many `variants` a row can have. `None`: they are only some of those that are allowed."""
        each = [formula.ways for formula in self.formulas]
        return None if None in each else math.prod(filter(None, each))

    def sources(self, places: set[int]) -> set[int]:
        """The columns on which those depend, with each derived one replaced by what it reads."""
        for formula in reversed(self.formulas):
            if formula.place in places:
                places = places - {formula.place} | set(formula.reads)
        return places

    def derive(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """`new`, in which each derived column has followed the columns that it reads."""
        new = new.copy() if self.formulas else new
        for formula in self.formulas:
            new[:, formula.place] = formula.usual(old, new)
        return new

    def variants(
        self, old: np.ndarray, new: np.ndarray, rng: np.random.Generator | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `derive`, in every way that the formulas allow: as rows and cells. With `rng`, in one of those ways."""
        rows = np.arange(len(new))
        for formula in self.formulas:
            parents, new = formula.variants(old[rows], new)
            if rng is not None:
                order = rng.permutation(len(parents))
                kept = order[np.unique(parents[order], return_index=True)[1]]
                parents, new = parents[kept], new[kept]
            rows = rows[parents]
        return rows, new

    def is_broken(self, relation: Relation, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """A real row that breaks a relation is not held to it: that row could otherwise never be attacked."""
        for formula in self.formulas:
            if formula.relation is relation:
                return ~formula.holds(old, new)
        broken = differ(old[:, relation.columns], new[:, relation.columns]).any(axis=1) & ~relation.holds(new)
        if broken.any():
            broken[broken] = ~relation.is_broken_by(old[broken])
            broken &= ~(relation.is_undefined(old) & relation.is_undefined(new))
        return broken

    def hold(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        valid = np.ones(len(old), bool)
        for relation in self.relations:
            valid &= ~self.is_broken(relation, old, new)
        return valid


def _in_order(relations: Sequence[Relation], numbers: int) -> list[Formula]:
    """An equation that defines a column again, or in a circle, only has to hold."""
    found: dict[int, Formula] = {}
    order: list[int] = []
    for relation in relations:
        equation, place = relation.conclusion, relation.conclusion.left
        is_formula = not relation.premises and equation.signs == (0,) and columns_of(equation.right)
        if is_formula and isinstance(place, int) and place < numbers and place not in found:
            tried = found | {place: Formula(relation, place)}
            try:
                reads = {at: formula.reads for at, formula in tried.items()}
                order, found = list(TopologicalSorter(reads).static_order()), tried
            except CycleError:
                continue
    return [found[place] for place in order if place in found]
