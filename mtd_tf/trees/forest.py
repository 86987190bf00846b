"""An ensemble of decision trees as NumPy arrays, whichever library grew it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from mtd_tf.core.inputs import Inputs

NEARLY_ZERO = float(np.float32(1e-35))
"""LightGBM reads any number up to this size as zero."""
_CELLS_AT_ONCE = 1_000_000


@dataclass(frozen=True, eq=False)
class Forest:
    """The nodes of all trees, side by side. A row's scores are `base` plus the values of the leaves that it reaches.

    A number goes left where it is at most the threshold, once it is cast to `dtype`.
    """

    roots: np.ndarray
    feature: np.ndarray
    """-1 at a leaf."""
    threshold: np.ndarray
    left: np.ndarray
    """A leaf is its own left and right child."""
    right: np.ndarray
    gap_left: np.ndarray
    """Whether a missing number goes left."""
    value: np.ndarray
    """A column for each class, and zeros at inner nodes."""
    base: np.ndarray
    dtype: type = np.float32
    link: Literal["logit", "probability"] | None = "logit"
    """What the scores are. With `None`, only the splits are known, and the values say nothing of the answer."""
    category_set: np.ndarray | None = None
    """For a split between categories its row in `category_sets`, and otherwise -1."""
    category_sets: np.ndarray = field(default_factory=lambda: np.zeros((0, 1), bool))
    """Whether each code goes left. The last column stands for all other codes."""
    zero_is_gap: np.ndarray | None = None
    """The splits at which zero goes where a missing number does."""
    categories: Mapping[int, Sequence[Any]] = field(default_factory=dict)
    """For each feature that the model turns into codes itself, the category of each code."""
    pandas_categories: Sequence[Sequence[Any]] = ()
    """LightGBM's: the same for each column of dtype `category` in turn. It splits an ordered one's codes as numbers."""

    def matrix(self, table: Any) -> np.ndarray:
        """The numbers and codes that the splits read, for an array or a DataFrame that the model takes."""
        if not self.categories and not isinstance(table, pd.DataFrame):
            return np.asarray(table, float)
        frame, columns = pd.DataFrame(table), []
        typed = [place for place, dtype in enumerate(frame.dtypes) if isinstance(dtype, pd.CategoricalDtype)]
        categories = dict(zip(typed, self.pandas_categories, strict=False)) or self.categories
        for place, (_, column) in enumerate(frame.items()):
            if place in categories:
                codes = pd.Index(categories[place], object).get_indexer(column.astype(object))
                columns.append(np.where((codes < 0) | column.isna(), np.nan, codes))
            elif place in typed and place in self._split_as_categories:
                columns.append(np.where(column.isna(), np.nan, column.cat.codes))
            else:
                columns.append(pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan))
        return np.column_stack(columns)

    def goes_left(self, nodes: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Where each of `numbers` goes at its node. The two are broadcast together."""
        with np.errstate(over="ignore"):
            numbers = numbers.astype(self.dtype)
        is_left, is_gap = numbers <= self.threshold[nodes], np.isnan(numbers)
        if self.category_set is not None and len(self.category_sets):
            sets, last = self.category_set[nodes], self.category_sets.shape[1] - 1
            codes = np.where((numbers >= 0) & (numbers < last), numbers, last).astype(int)
            is_left = np.where(sets >= 0, self.category_sets[sets, codes], is_left)
        if self.zero_is_gap is not None:
            is_gap = is_gap | self.zero_is_gap[nodes] & (np.abs(numbers) <= NEARLY_ZERO)
        return np.where(is_gap, self.gap_left[nodes], is_left)

    def leaves(self, matrix: np.ndarray) -> np.ndarray:
        """The leaf that each row reaches in each tree."""
        nodes, rows = np.tile(self.roots, (len(matrix), 1)), np.arange(len(matrix))[:, None]
        for _ in range(self.depth):
            is_left = self.goes_left(nodes, matrix[rows, self.feature[nodes]])
            nodes = np.where(is_left, self.left[nodes], self.right[nodes])
        return nodes

    def scores(self, matrix: np.ndarray) -> np.ndarray:
        """Each row's score for each class."""
        parts = np.array_split(matrix, 1 + len(matrix) * len(self.roots) // _CELLS_AT_ONCE)
        return self.base + np.concatenate([self.value[self.leaves(part)].sum(axis=1) for part in parts])

    @cached_property
    def depth(self) -> int:
        """The most splits on the way to a leaf."""
        nodes, depth = self.roots, 0
        while len(nodes := nodes[self.feature[nodes] >= 0]):
            nodes, depth = np.concatenate([self.left[nodes], self.right[nodes]]), depth + 1
        return depth

    @cached_property
    def parent(self) -> np.ndarray:
        """Of each node. A root is its own."""
        parent, inner = np.arange(len(self.feature)), np.flatnonzero(self.feature >= 0)
        parent[self.left[inner]] = parent[self.right[inner]] = inner
        return parent

    @cached_property
    def is_ordered(self) -> np.ndarray:
        """For each node, whether all the numbers that go left are below all those that go right."""
        is_ordered = np.ones(len(self.feature), bool) if self.category_set is None else self.category_set < 0
        return is_ordered if self.zero_is_gap is None else is_ordered & ~self.zero_is_gap

    @cached_property
    def rounding_error(self) -> np.ndarray:
        """For each class, how far a sum of leaves in `dtype` can be off, in whichever order they are added."""
        largest = np.abs(self.base) + np.maximum.reduceat(np.abs(self.value), self.roots).sum(
            axis=0, dtype=float
        )
        return largest * (len(self.roots) + 4) * float(np.finfo(self.dtype).eps) / 2

    @cached_property
    def thresholds(self) -> dict[int, np.ndarray]:
        """For each feature, the thresholds between which no score changes. NaN stands for a split of categories."""
        found = {}
        for place in np.unique(self.feature[self.feature >= 0]).tolist():
            is_here = self.feature == place
            limits = [np.nan] if place in self._split_as_categories else self.threshold[is_here]
            if self.zero_is_gap is not None and self.zero_is_gap[is_here].any():
                limits = np.append(limits, [np.nextafter(-NEARLY_ZERO, -1), NEARLY_ZERO])
            found[place] = np.unique(np.asarray(limits, float))
        return found

    @cached_property
    def _split_as_categories(self) -> set[int]:
        return set() if self.category_set is None else set(self.feature[self.category_set >= 0].tolist())


@dataclass(frozen=True, eq=False)
class TreeModel:
    """A model that answers with the highest score of its forest. Of two forests, the one decides that is further
    from the `benign` class."""

    forests: Sequence[Forest]
    features: Callable[[Inputs], np.ndarray]
    """The matrix that the forests read. No feature depends on more than one of the columns that have cuts."""
    cuts: Sequence[np.ndarray | None]
    """As `threats.base.Cuts`."""
    benign: int | None = None
    near_tie: float = 1e-6
    """Scores that are closer than this may swap places in the arithmetic that follows the sum of the leaves."""

    def favouring(self, label: int, offset: float) -> Self:
        """The model with `offset` added to the logit of one class."""
        shift = offset * (np.arange(len(self.forests[0].base)) == label)
        forests = [
            replace(one, base=one.base + shift)
            if one.link == "logit"
            else replace(one, base=one.base * np.exp(shift), value=one.value * np.exp(shift))
            for one in self.forests
        ]
        # A probability near 0 or 1 keeps few digits of its logit.
        return replace(self, forests=forests, near_tie=self.near_tie + 5e-7 * np.exp(min(abs(offset), 50)))


def side_by_side(forests: Sequence[Forest]) -> Forest:
    """The trees of forests that split no categories, with everything else as in the first."""
    starts = np.cumsum([0, *(len(forest.feature) for forest in forests)])
    facts = ("feature", "threshold", "gap_left", "value")
    arrays: dict[str, Any] = {name: np.concatenate([getattr(one, name) for one in forests]) for name in facts}
    for name in ("roots", "left", "right"):
        arrays[name] = np.concatenate([getattr(one, name) + starts[n] for n, one in enumerate(forests)])
    return replace(forests[0], **arrays)
