"""From a row's options to the leaves that they reach, and to the problem that is left for a search."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from mtd_tf.trees.forest import Forest
from mtd_tf.trees.search import Budget, Margins, Problem, Search, Verdict, firsts

_MOST_CELLS = 20_000_000
"""Of the table that says which option goes where at which split."""


@dataclass(frozen=True)
class Aim:
    """What fools the members: `Margins`, each of which weighs the classes' scores in some of the trees."""

    margins: Margins
    trees: np.ndarray
    """(margins, trees): whether a tree is part of the margin."""
    weights: np.ndarray
    """(margins, classes)"""


@dataclass(frozen=True)
class Options:
    """What one column may become."""

    features: np.ndarray
    """Those of the forest's features that it sets."""
    values: np.ndarray
    """(options, features). The first option is the row as it is."""


class Reach:
    """The part of a forest that one row can reach. `budgets` have the options of all `columns` side by side."""

    def __init__(
        self, forest: Forest, row: np.ndarray, columns: Sequence[Options], budgets: Sequence[Budget] = ()
    ) -> None:
        self._forest, self._columns, self._budgets = forest, columns, budgets
        self._owner, low, high, has_gap = np.full(len(row), -1), row.copy(), row.copy(), np.isnan(row)
        for place, column in enumerate(columns):
            self._owner[column.features], has_gap[column.features] = (
                place,
                np.isnan(column.values).any(axis=0),
            )
            low[column.features], high[column.features] = (
                np.fmin.reduce(column.values),
                np.fmax.reduce(column.values),
            )
        extremes = np.stack([low, high, np.where(has_gap, np.nan, low)])
        nodes, leaves, forks = forest.roots, [], []
        while len(nodes):
            is_leaf = forest.feature[nodes] < 0
            leaves.append(nodes[is_leaf])
            nodes = nodes[~is_leaf]
            features = forest.feature[nodes]
            is_left = forest.goes_left(nodes, extremes[:, features])
            left, right = np.array([is_left.any(axis=0), ~is_left.all(axis=0)])
            # At a split between categories, the extremes do not speak for the options between them.
            owners = np.where(forest.is_ordered[nodes], -1, self._owner[features])
            for place in set(owners.tolist()) - {-1}:
                is_left = self._goes_left(nodes[owners == place], place)
                left[owners == place], right[owners == place] = is_left.any(axis=1), ~is_left.all(axis=1)
            forks.append(nodes[left & right])
            nodes = np.concatenate([forest.left[nodes[left]], forest.right[nodes[right]]])
        self._leaves, self._forks = np.sort(np.concatenate(leaves)), np.concatenate(forks)

    def _goes_left(self, nodes: np.ndarray, place: int) -> np.ndarray:
        """(nodes, options), for splits on one column."""
        column = self._columns[place]
        numbers = column.values.T[np.searchsorted(column.features, self._forest.feature[nodes])]
        return self._forest.goes_left(nodes[:, None], numbers)

    def search(
        self, aim: Aim, quorum: int, allowance: float, is_fooled: Callable[[np.ndarray], bool]
    ) -> Verdict:
        """Whether `quorum` members can be fooled at once. Options are numbered across all columns."""
        forest, margins = self._forest, aim.margins
        tree = np.searchsorted(forest.roots, self._leaves, "right") - 1
        values = aim.weights @ forest.value[self._leaves].T * aim.trees[:, tree]
        lowest, highest = (way.reduceat(values, firsts(tree), axis=1) for way in (np.minimum, np.maximum))
        ways, members = margins.leads(lowest.sum(axis=1) + margins.constant - margins.error)
        if (members <= 0).sum() < quorum:
            return Verdict(True, None, len(tree))
        kept, varies = np.flatnonzero(ways[margins.way] <= 0), lowest < highest
        margins = Margins(
            (margins.constant + (lowest * ~varies).sum(axis=1))[kept],
            margins.error[kept],
            np.unique(margins.way[kept], return_inverse=True)[1],
            np.unique(margins.member[ways <= 0], return_inverse=True)[1],
        )
        margin, leaf = np.nonzero(varies[kept][:, tree])
        if not len(leaf):
            return self._same_everywhere(is_fooled)
        if self._splits is None:
            return Verdict(False, None, len(tree))
        sides, paths, column, options = self._splits
        trees, numbers = np.unique(margin * len(forest.roots) + tree[leaf], return_inverse=True)
        budgets = [replace(budget, costs=budget.costs[options]) for budget in self._budgets]
        value, owners = values[kept[margin], leaf], trees // len(forest.roots)
        problem = Problem(margins, column, sides, paths[leaf], value, numbers, owners, budgets)
        verdict = Search(problem).run(quorum, allowance, lambda chosen: is_fooled(options[chosen]))
        return verdict if verdict.options is None else verdict._replace(options=options[verdict.options])

    def _same_everywhere(self, is_fooled: Callable[[np.ndarray], bool]) -> Verdict:
        unchanged = np.cumsum([0, *(len(column.values) for column in self._columns)])[:-1]
        return Verdict(False, unchanged, 0) if is_fooled(unchanged) else Verdict(True, None, 0)

    @cached_property
    def _splits(self) -> tuple[sparse.csr_array, sparse.csr_array, np.ndarray, np.ndarray] | None:
        """`Problem.sides`, `paths` and `column`, and the options that are kept; or `None` if they are too many."""
        forest, owners = self._forest, self._owner[self._forest.feature[self._forks]]
        sizes = np.array([len(column.values) for column in self._columns])
        if sizes[owners].sum() > _MOST_CELLS:
            return None
        # For each node, the side that leads to it from its parent, or -1 if every option does.
        side_to, starts = np.full(len(forest.feature), -1), np.cumsum(sizes) - sizes
        members, lengths, options, count, kept_before = [], [], [], 0, 0
        for place in range(len(sizes)):
            nodes = self._forks[owners == place]
            is_left = self._goes_left(nodes, place)
            is_near = is_left == is_left[:, :1]
            splits, same_as = _distinct(is_near)
            side_to[forest.left[nodes]] = count + 2 * same_as + ~is_left[:, 0]
            side_to[forest.right[nodes]] = count + 2 * same_as + is_left[:, 0]
            # Of the options that no split tells apart, one is enough, unless another is cheaper.
            costs = [budget.costs[starts[place] :][: sizes[place]] for budget in self._budgets]
            order = np.lexsort([np.arange(sizes[place]), *costs])
            kept = np.sort(order[_distinct(is_near[splits].T[order])[0]])
            block = np.stack([is_near[splits][:, kept], ~is_near[splits][:, kept]], axis=1).reshape(
                -1, len(kept)
            )
            members.append(kept_before + np.nonzero(block)[1])
            lengths.append(block.sum(axis=1))
            options.append(starts[place] + kept)
            count, kept_before = count + len(block), kept_before + len(kept)
        sides = _rows(np.concatenate(members), np.concatenate(lengths), kept_before)
        steps, nodes = [], self._leaves
        for _ in range(forest.depth):
            steps.append(side_to[nodes])
            nodes = forest.parent[nodes]
        path = np.stack(steps, axis=1)
        paths = _rows(path[path >= 0], (path >= 0).sum(axis=1), count)
        return sides, paths, np.repeat(np.arange(len(options)), [*map(len, options)]), np.concatenate(options)


def _distinct(flags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first of each distinct row, and for each row which of those it equals."""
    packed = np.ascontiguousarray(np.packbits(np.column_stack([flags, np.ones(len(flags), bool)]), axis=1))
    return np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_index=True, return_inverse=True)[1:]


def _rows(members: np.ndarray, lengths: np.ndarray, width: int) -> sparse.csr_array:
    ends = np.append(0, np.cumsum(lengths))
    return sparse.csr_array((np.ones(len(members), np.float32), members, ends), (len(lengths), width))
