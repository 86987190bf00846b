"""Branch and bound over the leaves that one row can reach: either an input that fools the trees, or a proof of none.

Each column has a few *options*, within which no split can tell inputs apart. A *box* keeps some options of every
column. Its bound takes each tree's lowest leaf on its own, and it is split where those leaves contradict each other
most. They never do in a column in which the score is monotone, so such a column costs no search.

In every matrix here, the last axis runs over a batch of boxes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

_CELLS_AT_ONCE, _MOST_BOXES = 100_000, 64
_STEP_OVERHEAD = 10_000
"""What a step costs besides its boxes, in the unit of `Verdict.work`."""
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Budget:
    """A limit on the summed cost of the groups of columns. A group costs as much as its dearest column."""

    costs: np.ndarray
    """Of each option."""
    groups: np.ndarray
    """Of each column."""
    limit: float
    is_count: bool
    """Whether every cost is 0 or 1."""


@dataclass(frozen=True)
class Margins:
    """Sums of leaves. A member is fooled in one of its *ways* where all the margins of that way are below 0.

    Margins are sorted by way, and ways by member.
    """

    constant: np.ndarray
    error: np.ndarray
    """How far the model's own rounding may move each."""
    way: np.ndarray
    member: np.ndarray
    """Of each way."""

    def leads(self, margins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How far each way is from fooling its member, and how far each member is from being fooled."""
        ways = np.maximum.reduceat(margins, firsts(self.way))
        return ways, np.minimum.reduceat(ways, firsts(self.member))


@dataclass(frozen=True)
class Problem:
    """Options are sorted by column, leaves by tree, and trees by margin."""

    margins: Margins
    column: np.ndarray
    """Of each option."""
    sides: sparse.csr_array
    """(sides, options): the options on each side of a split. Sides 2i and 2i + 1 are those of one split."""
    paths: sparse.csr_array
    """(leaves, sides): the sides that lead to each leaf."""
    value: np.ndarray
    tree: np.ndarray
    """Of each leaf."""
    margin: np.ndarray
    """Of each tree."""
    budgets: Sequence[Budget]


class Verdict(NamedTuple):
    is_proved: bool
    options: np.ndarray | None
    """An option for each column that fools the members. With neither this nor a proof, the work ran out."""
    work: float
    """Roughly, the leaves that were looked at."""


def firsts(labels: np.ndarray) -> np.ndarray:
    """Where each run of equal labels starts."""
    return np.flatnonzero(np.concatenate([[True], labels[1:] != labels[:-1]]))


def _incidence(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape)


class _Spending:
    """What a budget means for the boxes of one problem."""

    def __init__(self, budget: Budget, problem: Problem, side_column: np.ndarray) -> None:
        self.budget, self._starts = budget, firsts(problem.column)
        self._group = np.unique(budget.groups, return_inverse=True)[1]
        self._groups, self._option_group = self._group.max() + 1, self._group[problem.column]
        side_cost = np.minimum.reduceat(budget.costs[problem.sides.indices], problem.sides.indptr[:-1])
        # A leaf's needs: in each group, the dearest side on its path.
        leaf, side = problem.paths.nonzero()
        group, cost = self._group[side_column[side]], side_cost[side]
        order = np.lexsort((-cost, leaf, group))
        order = order[firsts((group * len(problem.value) + leaf)[order])]
        order = order[cost[order] > 0]
        self._leaf, self._need_group, self._need = leaf[order], group[order], cost[order, None]
        self._by_leaf = _incidence(self._leaf, np.arange(len(order)), (len(problem.value), len(order)))
        keys = self._need_group * len(problem.margin) + problem.tree[self._leaf]
        self._pairs = firsts(keys)[: len(keys)]
        group, tree = np.divmod(keys[self._pairs], len(problem.margin))
        shape = (len(problem.margins.way) * self._groups, len(tree))
        self._by_margin = _incidence(problem.margin[tree] * self._groups + group, np.arange(len(tree)), shape)

    def narrow(self, boxes: np.ndarray) -> None:
        """Takes out the options that a box cannot afford, and notes what is left of the budget."""
        costs = self.budget.costs[:, None]
        self._spent = np.zeros((self._groups, boxes.shape[1]))
        np.maximum.at(
            self._spent, self._group, np.minimum.reduceat(np.where(boxes, costs, 1e300), self._starts)
        )
        self.left = self.budget.limit * (1 + _ROUNDING) - self._spent.sum(axis=0)
        self.extra = np.maximum(costs - self._spent[self._option_group], 0)
        boxes &= self.extra <= self.left

    def affordable_leaves(self) -> np.ndarray:
        self._needs = np.maximum(self._need - self._spent[self._need_group], 0)
        self._leaf_extra = self._by_leaf @ self._needs
        return self._leaf_extra <= self.left

    def bound_by_count(
        self, values: np.ndarray, tree: np.ndarray, sums: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The margins with no further change, less the most that the best few groups can each take off them. Also
        gives that most, for each margin and option."""
        unchanged = np.minimum.reduceat(np.where(self._leaf_extra > 0, np.inf, values), firsts(tree))
        unchanged = np.where(np.isfinite(unchanged), unchanged, 0)  # Only in an empty box.
        shares = np.maximum(unchanged[tree] - values, 0) / np.maximum(self._leaf_extra, 1)
        gains = self._by_margin @ np.maximum.reduceat(shares[self._leaf] * self._needs, self._pairs)
        gains = gains.reshape(len(sums), self._groups, -1)
        is_taken = np.arange(1, self._groups + 1)[:, None] <= self.left
        return sums @ unchanged + (np.sort(-gains, axis=1) * is_taken).sum(axis=1), gains[
            :, self._option_group
        ]


class Search:
    """Decides whether one input can fool `quorum` members at once."""

    def __init__(self, problem: Problem) -> None:
        self._problem, sides = problem, problem.sides
        self._starts, self._tree_starts = firsts(problem.column), firsts(problem.tree)
        self._sums = (problem.margin == np.arange(len(problem.margins.way))[:, None]).astype(float)
        self._holders, self._users = sides.T.tocsr(), problem.paths.T.tocsr()
        self._side_column = problem.column[sides.indices[sides.indptr[:-1]]]
        self._spendings = [_Spending(budget, problem, self._side_column) for budget in problem.budgets]
        self._other_side = np.arange(sides.shape[0]) ^ 1
        self._size = len(problem.value) * (1 + len(problem.budgets)) + sides.nnz // 16

    def run(self, quorum: int, allowance: float, is_fooled: Callable[[np.ndarray], bool]) -> Verdict:
        """`is_fooled` asks the real model about options so near a tie that its rounding decides."""
        boxes, promise, work = np.ones((1, len(self._problem.column)), bool), np.zeros(1), 0.0
        at_once = int(np.clip(_CELLS_AT_ONCE // self._size, 2, _MOST_BOXES))
        error = self._problem.margins.error[:, None]
        while len(boxes) and work < allowance:
            order = np.argsort(promise, kind="stable")
            batch, later = np.ascontiguousarray(boxes[order[:at_once]].T), order[at_once:]
            work += _STEP_OVERHEAD + self._size * batch.shape[1] + boxes.size / 200
            least, options, margins, split = self._examine(batch, quorum)
            is_open, is_last = least <= 0, ~split.any(axis=0)
            at_most, at_least = (self._lead(margins + sign * error, quorum) for sign in (1, -1))
            if (at_most := np.where(is_open, at_most, np.inf)).min() < 0:
                return Verdict(False, options[:, at_most.argmin()], work)
            for box in np.flatnonzero(is_open & is_last & (at_least <= 0)):
                work += 10 * _STEP_OVERHEAD
                if is_fooled(options[:, box]):
                    return Verdict(False, options[:, box], work)
            parents = is_open & ~is_last
            batch, split = batch[:, parents], split[:, parents]
            column = self._problem.column
            boxes = np.vstack(
                [boxes[later], (batch & ~split).T, (batch & (split | _elsewhere(column, split))).T]
            )
            promise = np.concatenate([promise[later], *[(least + at_most)[parents]] * 2])
        return Verdict(not len(boxes), None, work)

    def _lead(self, margins: np.ndarray, quorum: int) -> np.ndarray:
        return np.sort(self._problem.margins.leads(margins)[1], axis=0)[quorum - 1]

    def _examine(self, boxes: np.ndarray, quorum: int) -> tuple[np.ndarray, ...]:
        """For each box: a lower bound on the lead, a promising input, that input's margins, and the options of one
        column to split off, of which there are none if the whole box reaches the same leaves."""
        problem, tree = self._problem, self._problem.tree
        for spending in [*self._spendings, *self._spendings[:-1]]:  # One budget may force a cost on another.
            spending.narrow(boxes)
        is_possible = problem.sides @ boxes.astype(np.float32) > 0
        is_live = self._reached(is_possible)
        for spending in self._spendings:
            is_live &= spending.affordable_leaves()
        values = np.where(is_live, problem.value[:, None], np.inf)
        lowest = np.minimum.reduceat(values, self._tree_starts)
        is_empty = np.isinf(lowest).any(axis=0) | ~np.logical_or.reduceat(boxes, self._starts).all(axis=0)
        lowest[:, is_empty] = 0
        bounds, gains = self._sums @ lowest, None
        for spending in self._spendings:
            if spending.budget.is_count:
                by_count, gains = spending.bound_by_count(values, tree, self._sums)
                bounds, counting = np.maximum(bounds, by_count), spending
        bounds += (problem.margins.constant - problem.margins.error)[:, None]
        least, attention = self._attention(bounds, quorum)

        # Each tree votes for the sides that lead to its lowest leaf, by how much it would lose without that leaf.
        is_lowest = values == lowest[tree]
        second = np.minimum.reduceat(np.where(is_lowest, np.inf, values), self._tree_starts)
        regret = np.where(np.isfinite(second), second - lowest, 0) * attention[problem.margin]
        is_undecided = is_possible & is_possible[self._other_side]
        votes = (self._users @ (is_lowest * regret[tree]).astype(np.float32)) * is_undecided
        loss = self._holders @ votes[self._other_side]
        options = self._promising(boxes, loss)
        chosen = np.zeros(boxes.shape, np.float32)
        np.put_along_axis(chosen, options, 1, axis=0)
        reached = self._reached(problem.sides @ chosen > 0)
        margins = (self._sums[:, tree] * problem.value) @ reached + problem.margins.constant[:, None]

        is_heeded = is_live & (attention > 0)[problem.margin[tree]]
        split = self._split(
            boxes, loss, votes, options, is_undecided & (self._users @ is_heeded.astype(np.float32) > 0)
        )
        if gains is not None:
            gain = (gains * attention[:, None]).sum(axis=0) * (boxes & (counting.extra > 0))
            changes = (problem.column[:, None] == problem.column[gain.argmax(axis=0)]) & (counting.extra > 0)
            split = np.where(gain.max(axis=0) > 0, changes & boxes, split)
        return np.where(is_empty, np.inf, least), options, margins, split

    def _reached(self, is_possible: np.ndarray) -> np.ndarray:
        return self._problem.paths @ (~is_possible).astype(np.float32) == 0

    def _attention(self, bounds: np.ndarray, quorum: int) -> tuple[np.ndarray, np.ndarray]:
        """The lead, and a weight for each margin: 1 if it is among the nearest to fall, and 0 if it cannot."""
        margins = self._problem.margins
        ways, members = margins.leads(bounds)
        least = np.sort(members, axis=0)[quorum - 1]
        is_nearest = (ways == members[margins.member]) & (ways <= least)
        return least, np.where(ways > 0, 0, np.where(is_nearest, 1, 1e-3))[margins.way]

    def _cheapest(self, prices: np.ndarray) -> np.ndarray:
        """Each column's option with the lowest price."""
        is_best = prices == np.minimum.reduceat(prices, self._starts)[self._problem.column]
        return np.maximum.reduceat(is_best * np.arange(len(prices))[:, None], self._starts)

    def _promising(self, boxes: np.ndarray, loss: np.ndarray) -> np.ndarray:
        """The options that most trees vote for, in as many columns as the budgets pay for."""
        if not self._spendings:
            return self._cheapest(np.where(boxes, loss, np.inf))
        costs = sum(one.budget.costs / one.budget.limit for one in self._spendings)
        costs = np.where(boxes, np.reshape(costs, (-1, 1)), np.inf)
        best, cheap = self._cheapest(loss + 1e-6 * costs), self._cheapest(costs)
        every = np.arange(boxes.shape[1])
        order = np.argsort(loss[best, every] - loss[cheap, every], axis=0)
        best, cheap = best[order, every], cheap[order, every]
        fits = np.all([one.extra[best, every].cumsum(axis=0) <= one.left for one in self._spendings], axis=0)
        return np.sort(np.where(fits, best, cheap), axis=0)

    def _split(
        self,
        boxes: np.ndarray,
        loss: np.ndarray,
        votes: np.ndarray,
        options: np.ndarray,
        is_useful: np.ndarray,
    ) -> np.ndarray:
        """A side that many vote for, in the column where the votes contradict each other most."""
        conflict = np.minimum.reduceat(np.where(boxes, loss, np.inf), self._starts)[self._side_column]
        conflict = np.where(is_useful, conflict, 0)
        # Near the middle of the votes, both halves of the box lose some of the lowest leaves.
        sizes = self._problem.sides @ boxes.astype(np.float32)
        balance = sizes * sizes[self._other_side] / np.maximum(sizes + sizes[self._other_side], 1) ** 2
        merit = (conflict == conflict.max(axis=0)) * 1e6 + (votes + votes[self._other_side] + 1e-3) * balance
        side = np.where(is_useful, merit, -1).argmax(axis=0)
        return (self._problem.sides[side].toarray().T > 0) & boxes & is_useful.any(axis=0)


def _elsewhere(column: np.ndarray, split: np.ndarray) -> np.ndarray:
    """The options of the columns that are not split."""
    return column[:, None] != column[split.argmax(axis=0)]
