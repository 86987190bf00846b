"""A search over a table's cells, for budgets and relations that tie its columns together."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from mtd_tf.attacks.base import Attack, Batch, Effort, Knowledge
from mtd_tf.attacks.discrete_search import DiscreteSearch, measure
from mtd_tf.attacks.goal import Score
from mtd_tf.attacks.gradient.search import Loss
from mtd_tf.attacks.target import Target
from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs
from mtd_tf.modalities.table.threat.reach import Reach
from mtd_tf.modalities.table.threat.relations import differ
from mtd_tf.modalities.table.threat.search import TableThreat
from mtd_tf.modalities.table.threat.space import Options

_CELLS_AT_ONCE, _CELLS_A_ROW = 3_000_000, 50_000
_MOST_ROWS = 256
_MOST_LISTED = 2500
_LARGEST_GAIN = 1e3
"""A huge number can move a loss so far that no other move would count beside it."""


@dataclass(frozen=True, kw_only=True)
class ColumnSearch(Attack):
    """The search that follows the gradients in CAA: Simonetto et al., "Constrained Adaptive Attack".

    Where they evolve a population, it measures what each move of one cell gains on the real members. It then packs
    the best moves into the budget, with more or less noise, and repairs the relations that those break. Where
    a row can become only a few thousand others, it tries them all.

    Args:
        rounds: How often it measures: at the clean row first, and then at the best row so far.
        mixes: Packings that are scored for each row in a round.
        inner: Values tried between a number and each of its bounds.
        warm: Measure at the best row so far from the first round on.
    """

    name = "columns"
    role = "search"
    needs_gradients = False
    rounds: int = 4
    mixes: int = 48
    inner: int = 2
    warm: bool = False

    @classmethod
    def at_effort(cls, effort: Effort) -> Self:
        return cls(rounds=2 + effort.rivals // 2, mixes=effort.steps)

    def is_worthwhile(self, target: Target) -> bool:
        return isinstance(target.threat, TableThreat) and target.threat.ties_columns

    def knowledge(self, target: Target) -> Knowledge:
        return "everything" if target.members else "queries"

    def obstacle(self, target: Target) -> str | None:
        if not isinstance(target.threat, TableThreat):
            return "it is for tables"
        return None if target.has_scores else "the model gives labels, and no scores"

    def propose(self, target: Target, batch: Batch, rng: np.random.Generator) -> Inputs:
        threat = target.threat
        assert isinstance(threat, TableThreat)
        parts = inputs.batches(len(batch.goal), rows_at_once(threat, self.mixes))
        return inputs.join([self._search(target, threat, batch.take(part), rng) for part in parts])

    def _search(self, target: Target, threat: TableThreat, batch: Batch, rng: np.random.Generator) -> Inputs:
        whole = threat.reach(batch.x)

        def realise(rows: np.ndarray, cells: np.ndarray) -> Inputs:
            return threat.rows(inputs.take(batch.x, rows), cells)

        search = DiscreteSearch(target, batch.goal, threat.cells(batch.best), realise=realise)

        def try_cells(rows: np.ndarray, cells: np.ndarray) -> np.ndarray:
            """The loss at each of `cells`, which were made of those rows. The allowed ones are also offered."""
            varied, count = whole.take(rows).varied(cells, rng), len(rows)
            is_other = differ(varied, cells).any(axis=1)
            rows, cells = np.append(rows, rows[is_other]), np.vstack([cells, varied[is_other]])
            score, logits = search.measure(rows, cells)
            allowed = whole.take(rows).holds(cells)
            search.offer(rows[allowed], cells[allowed], score.take(allowed))
            return Loss(batch.goal.take(rows)).weigh(logits)[1][:count]

        is_discrete = all(whole.whole[threat.schema.names.index(name)] for name in threat.movable)
        for number, rows in search.rounds(self.rounds):
            reach = whole.take(rows)
            base = search.best.x[rows] if number or self.warm else reach.original
            inner = max(self.inner, 12 // max(1, len(threat.movable)))
            options = threat.options(inputs.take(batch.x, rows), base, inner, rng)
            owners, taken = options.drawn(base, max(100, _CELLS_A_ROW // base.shape[1]), rng)
            moved = reach.take(owners).derive(options.applied(base, owners, taken), base[owners])
            losses = try_cells(np.append(rows[owners], rows), np.vstack([moved, base]))
            is_known = options.is_distinct & ~options.is_new(base)
            is_known[:, np.unique(options.columns, return_index=True)[1]] = True
            gains = np.where(is_known, 0, -np.inf)
            gains[owners, taken] = losses[: len(owners)] - losses[len(owners) :][owners]
            # A narrow table has few moves to measure, which leaves time for more mixes.
            mixes = max(self.mixes, 3 * self.mixes - len(owners) // len(rows))
            owners, cells = _packed(reach, options, gains, mixes, rng)
            try_cells(rows[owners], cells)
            if number == 1 and is_discrete:
                owners, cells = options.combined(reach, _MOST_LISTED)
                if (stands := search.best.chance[rows[owners]] > 0).any():
                    try_cells(rows[owners[stands]], cells[stands])
        return search.result()


def rows_at_once(threat: TableThreat, mixes: int = 0) -> int:
    """How many rows can have all their single moves in memory together."""
    categories = sum(map(len, threat.schema.categories.values()))
    moves = (16 if threat.norm == "l0" else 8) * len(threat.schema.numbers) + categories
    return int(np.clip(_CELLS_AT_ONCE // (moves * (len(threat.schema.names) + mixes)), 1, _MOST_ROWS))


def measured(target: Target, batch: Batch, cells: np.ndarray) -> tuple[Score, np.ndarray]:
    """The exact score and the members' logits, for cells that were made of the batch's rows."""
    assert isinstance(target.threat, TableThreat)
    return measure(target, target.threat.rows(batch.x, cells), batch.goal)


def _packed(
    reach: Reach, options: Options, gains: np.ndarray, mixes: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Distinct allowed rows that combine good options, and the row that each was made of."""
    columns, firsts, sizes = np.unique(options.columns, return_index=True, return_counts=True)
    owners = np.arange(len(gains)).repeat(mixes)
    worth = gains - gains[:, firsts].repeat(sizes, axis=1)
    worth = np.where(np.isfinite(worth), worth.clip(-_LARGEST_GAIN, _LARGEST_GAIN), -np.inf).astype("f4")
    scale = np.where(np.isfinite(worth), np.abs(worth), 0).max(axis=1, keepdims=True)[owners] + 1e-6
    # From no noise to so much that the mix is random, which finds cells that only work together.
    noise = np.tile(np.append(0, np.geomspace(0.01, 3, mixes - 1)), len(gains))[:, None].astype(np.float32)
    draws = rng.standard_normal((len(owners), len(options.columns)), np.float32)
    worth = worth[owners] / scale + noise * draws
    if reach.length is not None:
        prices = 10 ** rng.uniform(-2, 1, (len(owners), 1)) / reach.length**2
        worth = worth - prices * reach.costs(options.values, options.columns)[owners]
    top = np.maximum.reduceat(worth, firsts, axis=1)
    mix, taken = np.nonzero(worth == top.repeat(sizes, axis=1))
    cells, priority = reach.original[owners], np.zeros((len(owners), reach.original.shape[1]))
    cells[mix, options.columns[taken]] = options.values[owners[mix], taken]
    priority[:, columns] = top - worth[:, firsts]
    cells = reach.take(owners).settled(cells, priority)
    keys = np.ascontiguousarray(np.column_stack([owners, cells]))
    kept = np.unique(keys.view(f"V{keys[0].nbytes}"), return_index=True)[1]
    return owners[kept], cells[kept]
