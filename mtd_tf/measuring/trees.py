"""The worst case of models that are made of trees: for each input a row that fools them, or a proof of none."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from mtd_tf.attacks.base import Effort
from mtd_tf.attacks.goal import Goal
from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs
from mtd_tf.measuring.scoreboard import Scoreboard
from mtd_tf.proofs.provers import Proof
from mtd_tf.threats.base import Choices, Cuts
from mtd_tf.trees.forest import TreeModel, side_by_side
from mtd_tf.trees.reach import Aim, Options, Reach
from mtd_tf.trees.search import Margins

_CELLS_AT_ONCE = 2_000_000
# In units of the effort's queries, and of `Verdict.work`.
_WORK_FOR_A_ROW, _SHARED_WORK = 4e3, 2e6
_GROWTH = (1, 8, 64)


def search_trees(board: Scoreboard, effort: Effort, share: float = 1.0) -> int:
    """Submits the rows that fool most of the target's trees at once, and settles the board with what is proved.

    Gives the number of rows that were searched: 0 if the target has no trees, or they cannot be searched.

    Args:
        share: Of the usual work.
    """
    target, rows = board.target, np.flatnonzero((board.best.chance > board.floor) & board.best.may_change)
    is_plain = type(board.goal) is Goal and (board.goal.wanted is None or target.n == 1)
    if not len(rows) or not is_plain or not (models := target.trees(board.x)):
        return 0
    pool, together = _Pool(models, board), np.zeros(len(board.goal), int)
    width = sum(len(cuts) + 4 for cuts in pool.cuts if cuts is not None)
    for part in inputs.batches(len(rows), max(1, _CELLS_AT_ONCE // max(1, width))):
        x = inputs.take(board.x, rows[part])
        if (choices := target.threat.choices(x, pool.cuts)) is None or not choices.columns:
            return 0
        search = _Search(pool, board, rows[part], choices)
        spare = share * effort.queries * _SHARED_WORK * len(rows[part]) / len(rows)
        if not search.run(share * effort.queries * _WORK_FOR_A_ROW, spare):
            return 0
        together[rows[part]] = len(models) - search.at_most
    # For a model that is only queried, the logits of a proof give no more than its number of members.
    unproved = np.zeros((len(together), target.n), bool)
    proof = board.proof or Proof(board.goal.y, np.zeros((target.n, len(together), 1)), unproved, target.n)
    board.settle(replace(proof, together=np.maximum(proof.together, together)), spot_checks=0)
    board.best.is_settled |= board.best.chance <= board.floor + 1e-9
    return len(rows)


class _Pool:
    """The trees of all members as one forest, which reads their features side by side."""

    def __init__(self, by_place: Mapping[int, TreeModel], board: Scoreboard) -> None:
        self.places, self.models = [*by_place], [*by_place.values()]
        models, one_row = self.models, inputs.take(board.x, slice(1))
        self._forests = [forest for model in models for forest in model.forests]
        starts = np.cumsum([0, *(model.features(one_row).shape[1] for model in models)])
        moved = [
            replace(forest, feature=np.where(forest.feature < 0, -1, forest.feature + start))
            for model, start in zip(models, starts, strict=False)
            for forest in model.forests
        ]
        self.forest = side_by_side(moved)
        self.cuts: Cuts = [
            parts[0] if len(parts) == 1 else np.unique(np.concatenate(parts))
            for parts in zip(*(model.cuts for model in models), strict=True)
        ]
        self.aim = cache(self._aim)

    def features(self, x: Inputs) -> np.ndarray:
        return np.hstack([model.features(x) for model in self.models], dtype=float)

    def _aim(self, y: int, wanted: int | None) -> Aim:
        """Any class that passes `y` fools a member; or, if one is `wanted`, that one must pass all others."""
        every, ways, first = np.eye(len(self.forest.base)), [], 0
        for member, model in enumerate(self.models):
            forests, first = range(first, first + len(model.forests)), first + len(model.forests)
            if wanted is None:
                leads = [[every[y] - rival] for rival in np.delete(every, y, axis=0)]
            else:
                leads = [[*np.delete(every, wanted, axis=0) - every[wanted]]]
            # One forest is enough to raise an alarm, and all must be fooled to avoid one.
            groups = [[forest] for forest in forests] if y == model.benign else [[*forests]]
            ways += [
                (member, [(f, one) for f in group for one in lead]) for group in groups for lead in leads
            ]
        way, forest, weights = zip(
            *((n, *part) for n, (_, parts) in enumerate(ways) for part in parts), strict=True
        )
        members, weights = np.array([member for member, _ in ways]), np.array(weights)
        constant = (weights * [self._forests[place].base for place in forest]).sum(axis=1)
        error = (np.abs(weights) * [self._forests[place].rounding_error for place in forest]).sum(axis=1)
        error += [self.models[members[number]].near_tie for number in way]
        owners = np.repeat(np.arange(len(self._forests)), [len(one.roots) for one in self._forests])
        return Aim(Margins(constant, error, np.array(way), members), owners == np.c_[list(forest)], weights)


class _Search:
    """For each of some rows, narrows down how many members one input can fool."""

    def __init__(self, pool: _Pool, board: Scoreboard, rows: np.ndarray, choices: Choices) -> None:
        self._pool, self._board, self._rows, self._choices = pool, board, rows, choices
        self._x, self._goal = inputs.take(board.x, rows), board.goal.take(rows)
        self._features, self._worst = pool.features(self._x), inputs.copy(self._x)
        self._columns = [self._probe(place) for place in range(len(choices.columns))]
        self._starts = np.cumsum([0, *(column.is_allowed.shape[1] for column in choices.columns)])
        self._found = np.zeros(len(rows), int)
        self.at_most = np.full(len(rows), len(pool.models))

    def _probe(self, place: int) -> Options:
        """The features that a column sets, found by sending a value of each of its cells through the real steps."""
        column = self._choices.columns[place]
        cells = np.flatnonzero(column.is_allowed.any(axis=0))
        probes = inputs.take(self._x, np.zeros(len(cells), int))
        for flat, values in column.values.items():
            inputs.flat_columns(probes)[flat][:] = values[column.is_allowed.argmax(axis=0)[cells], cells]
        table = self._pool.features(probes)
        moved = np.flatnonzero(((table != table[0]) & ~(np.isnan(table) & np.isnan(table[0]))).any(axis=0))
        values = np.zeros((column.is_allowed.shape[1], len(moved)))
        values[cells] = table[:, moved]
        return Options(moved, values)

    def run(self, for_a_row: float, spare: float) -> bool:
        """Gives each row some work, and then the hard ones more while `spare` lasts. Says whether the trees, as
        they were read, agreed with the real model; nothing is proved if not."""
        board, count = self._board, len(self._pool.models)
        fooled = self._fooled(board.labels[self._rows], self._goal)
        # Among trees alone, fewer fooled members than can win a vote do no harm.
        harmless = board.target.rule.fewest_to_win - 1 if count == board.target.n else 0
        self._found = np.maximum(fooled, harmless)
        if not self._agrees(self._x, self._goal, board.clean.labels[self._rows]):
            return False
        for growth in _GROWTH:
            for row in np.flatnonzero(self._found < self.at_most).tolist():
                if growth == 1 or spare > 0:
                    spare -= (growth > 1) * self._narrow(row, growth * for_a_row)
        if not len(changed := np.flatnonzero(self._found > np.maximum(fooled, harmless))):
            return True
        x, worst = inputs.take(self._x, changed), inputs.take(self._worst, changed)
        if len(stray := np.flatnonzero(~board.target.threat.allows(x, worst))):
            inputs.put(worst, stray, self._choices.mended(inputs.take(x, stray), inputs.take(worst, stray)))
        labels = [
            board.submit(self._rows[changed[part]], inputs.take(worst, part))[0]
            for part in inputs.batches_of(worst)
        ]
        return self._agrees(worst, self._goal.take(changed), np.concatenate(labels))

    def _fooled(self, labels: np.ndarray, goal: Goal) -> np.ndarray:
        return goal.is_met(labels[:, self._pool.places].T).sum(axis=0)

    def _aim(self, goal: Goal, row: int) -> Aim:
        return self._pool.aim(int(goal.y[row]), None if goal.wanted is None else int(goal.wanted[row]))

    def _agrees(self, x: Inputs, goal: Goal, labels: np.ndarray) -> bool:
        forest = self._pool.forest
        is_fooled = goal.is_met(labels[:, self._pool.places].T)
        for row, leaves in enumerate(forest.leaves(self._pool.features(x))):
            aim = self._aim(goal, row)
            margins = (aim.weights @ forest.value[leaves].T * aim.trees).sum(axis=1) + aim.margins.constant
            least, most = (aim.margins.leads(margins + sign * aim.margins.error)[1] for sign in (-1, 1))
            if np.where(is_fooled[:, row], least > 0, most < 0).any():
                return False
        return True

    def _narrow(self, row: int, allowance: float) -> float:
        """Asks for one fooled member more than was found, until that is proved impossible. Gives the work done."""
        cells = []
        for column in self._choices.columns:
            allowed = np.flatnonzero(column.is_allowed[row])
            cells.append(np.append(column.start[row], allowed[allowed != column.start[row]]))
        flat = np.concatenate([some + start for some, start in zip(cells, self._starts, strict=False)])
        options = [
            Options(one.features, one.values[some]) for one, some in zip(self._columns, cells, strict=True)
        ]
        budgets = [replace(budget, costs=budget.costs[row, flat]) for budget in self._choices.budgets]
        reach, work = Reach(self._pool.forest, self._features[row], options, budgets), 0.0
        clean, target = inputs.take(self._x, np.array([row])), self._board.target

        def made(chosen: np.ndarray) -> Inputs:
            changed = inputs.copy(clean)
            views = inputs.flat_columns(changed)
            for column, cell in zip(self._choices.columns, flat[chosen] - self._starts[:-1], strict=True):
                for place, values in column.values.items():
                    views[place][0] = values[row, cell]
            return changed

        def is_fooled(chosen: np.ndarray) -> bool:
            """A row that is not allowed cannot be asked about, so it leaves the search without a proof."""
            if not target.threat.allows(clean, changed := made(chosen))[0]:
                return True
            return bool(self._fooled(target.labels(changed), self._goal.take(np.array([row])))[0] >= quorum)

        for quorum in range(self._found[row] + 1, self.at_most[row] + 1):
            verdict = reach.search(self._aim(self._goal, row), quorum, allowance, is_fooled)
            work += verdict.work
            if verdict.is_proved:
                self.at_most[row] = quorum - 1
                break
            if verdict.options is not None:
                self._found[row] = quorum
                inputs.put(self._worst, slice(row, row + 1), made(verdict.options))
        return work
