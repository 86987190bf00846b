"""A threat's relations together: checked against the data, with the derived columns in order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Self

import numpy as np

from mtd_tf.core.errors import InputError
from mtd_tf.modalities.table.schema import Schema
from mtd_tf.modalities.table.threat.formulas import Formula
from mtd_tf.modalities.table.threat.relations import Relation, columns_of, differ, parse

_MOST_BROKEN_UNSEEN = 0.01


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
