"""A threat's relations together: checked against the data, with the derived columns in order."""

from collections.abc import Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Self

import numpy as np

from mtd_tf.core.errors import InputError
from mtd_tf.modalities.table.relations import Comparison, Relation, columns_of, parse, value_of
from mtd_tf.modalities.table.schema import Schema

_MOST_BROKEN_UNSEEN = 0.01


def differ(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """For each cell, whether it changed. A missing number equals another."""
    return (old != new) & ((old == old) | (new == new))


@dataclass(frozen=True)
class Constraints:
    """What every real row satisfies. Its methods take cells, as `Space.cells` gives them."""

    relations: tuple[Relation, ...] = ()
    equations: tuple[Comparison, ...] = ()
    """Those that derive the column on their left, each after those that it reads."""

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
        return cls(tuple(relations), _in_order(relations, len(schema.numbers)))

    @property
    def derived(self) -> list[int]:
        return [place for equation in self.equations for place in columns_of(equation.left)]

    def sources(self, places: set[int]) -> set[int]:
        """The columns on which those depend, with each derived one replaced by what it reads."""
        for equation in reversed(self.equations):
            if equation.left in places:
                places = places - columns_of(equation.left) | columns_of(equation.right)
        return places

    def derive(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """`new`, in which each derived column has followed the columns that it reads."""
        new = new.copy() if self.equations else new
        for equation, place in zip(self.equations, self.derived, strict=True):
            read, value = sorted(columns_of(equation.right)), value_of(equation.right, new)
            value = value if equation.decimals is None else value.round(equation.decimals)
            is_usable = (np.abs(value) < 1e30) | np.isnan(new[:, read]).any(axis=1)
            follows = differ(old[:, read], new[:, read]).any(axis=1) & is_usable
            new[:, place] = np.where(follows, value, old[:, place]).astype(np.float32)
        return new

    def is_broken(self, relation: Relation, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """A real row that breaks a relation is not held to it: that row could otherwise never be attacked."""
        broken = differ(old[:, relation.columns], new[:, relation.columns]).any(axis=1) & ~relation.holds(new)
        if broken.any():
            broken[broken] = ~relation.is_broken_by(old[broken])
            is_undefined = ~np.isfinite(value_of(relation.conclusion.difference, old))
            broken &= ~(is_undefined & ~np.isfinite(value_of(relation.conclusion.difference, new)))
        return broken

    def hold(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        valid = np.ones(len(old), bool)
        for relation in self.relations:
            valid &= ~self.is_broken(relation, old, new)
        for equation, place in zip(self.equations, self.derived, strict=True):
            read = sorted(columns_of(equation.right))
            valid &= differ(old[:, read], new[:, read]).any(axis=1) | ~differ(old[:, place], new[:, place])
        return valid


def _in_order(relations: Sequence[Relation], numbers: int) -> tuple[Comparison, ...]:
    """An equation that defines a column again, or in a circle, only has to hold."""
    found: dict[int, Comparison] = {}
    order: list[int] = []
    for equation in (relation.conclusion for relation in relations if not relation.premises):
        place = equation.left
        is_formula = equation.signs == (0,) and columns_of(equation.right)
        if is_formula and isinstance(place, int) and place < numbers and place not in found:
            tried = found | {place: equation}
            try:
                reads = {at: columns_of(one.right) for at, one in tried.items()}
                order, found = list(TopologicalSorter(reads).static_order()), tried
            except CycleError:
                continue
    return tuple(found[place] for place in order if place in found)
