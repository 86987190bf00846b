"""What tables add to an audit: which columns matter to an attacker, and boosted trees as a baseline."""

from collections.abc import Callable
from dataclasses import replace
from decimal import Decimal
from itertools import compress
from typing import Any, NotRequired, TypedDict

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from threadpoolctl import ThreadpoolController

from mtd_tf.attacks.base import Batch, Effort, Stage
from mtd_tf.attacks.query.random_search import Square
from mtd_tf.attacks.target import Target
from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.measuring.result import Result
from mtd_tf.measuring.scoreboard import Scoreboard, new_scoreboard
from mtd_tf.measuring.section import Audit, Baseline, ModalityAudit, ReportSection
from mtd_tf.modalities.table.attack import ColumnSearch, measured, rows_at_once
from mtd_tf.modalities.table.threat.rules import limits_in_words, sets_reach
from mtd_tf.modalities.table.threat.search import TableThreat
from mtd_tf.reports.blocks import Block, Heading, Note, Remark, SideBySide, Table, percent
from mtd_tf.threats.listing import cuts_above
from mtd_tf.trees.forest import TreeModel
from mtd_tf.trees.reading import read_forest

MOST_RANKED = 300
_COUNTS = (1, 2, 3, 5)
_COLUMNS_IN_RANKING, _COLUMNS_IN_EXAMPLE = 15, 8
_MOST_ROWS, _MOST_CELLS = 20_000, 1_500_000
_MOST_TREES = 300
_RAREST_CODE = 254
_LARGEST_SHOWN_MOVE = 1e12
_ABSENT_LOGIT = -1e6
"""Of a class that the trees were not shown."""


class ColumnControl(TypedDict):
    """The accuracy that is left if one column alone changes. `within_threat` is `None` if the threat fixes it."""

    name: str
    within_threat: float | None
    any_value: float
    limits: NotRequired[str]
    """For a number with `by` or `values`: what the threat allows, in the column's unit."""


class ColumnFigures(TypedDict):
    """On `samples` rows of a table that may change: its columns, the most useful to an attacker first, and the
    "accuracy" by the number of "columns" that the attacker may choose."""

    samples: int
    clean_accuracy: float
    ranking: list[ColumnControl]
    by_count: list[dict[str, float]]


class Columns(ReportSection):
    """Attacks some rows one column at a time, and then with more. What is found within the threat counts."""

    name = "columns"
    needs_weights = False

    def attack(self, audit: Audit[Any]) -> ColumnFigures | None:
        task, target = audit.task, audit.board.target
        if target.members:
            return self._figures(audit)
        if task.subject.takes_any_value and not (target.is_costly or task.figure_only):
            try:
                return self._figures(audit)
            except InputError as error:
                audit.log.not_run["the ranking of columns"] = f"it goes beyond the threat, and {error}"
        return None

    def _figures(self, audit: Audit[Any]) -> ColumnFigures | None:
        board, effort = audit.board, audit.effort
        threat = board.target.threat
        rows = board.counted_rows(3 * effort.side_rows // 2)
        if not isinstance(threat, TableThreat) or len(threat.schema.names) > MOST_RANKED:
            return None
        side = new_scoreboard(board, rows)
        unbounded = replace(threat.unbounded(side.x), constraints=threat.constraints)
        within, anywhere = _alone(side, threat, 1), _alone(side, unbounded, 2)
        ranking: list[ColumnControl] = [
            {
                "name": name,
                "within_threat": float(within[name].mean()) if name in within else None,
                "any_value": float(np.minimum(chances, within.get(name, 1)).mean()),
            }
            for name, chances in anywhere.items()
        ]
        for column in ranking:
            name = column["name"]
            if name in within and name in threat.schema.numbers and sets_reach(threat.rules[name]):
                column["limits"] = limits_in_words(threat.rules[name])
        ranking.sort(key=lambda column: (column["any_value"], column["within_threat"] or 1))
        left, points = np.min([side.clean.chance, *within.values()], axis=0), []
        for count in sorted({min(count, len(within)) for count in (*_COUNTS, threat.depth)}):
            found, side = side.best.x, new_scoreboard(board, rows, replace(threat, most=count))
            side.submit_all(found)
            side.submit_all(inputs.take(board.best.x, rows))
            side.run(ColumnSearch(rounds=1, mixes=16, inner=1, warm=count > 1))
            board.submit_all(side.best.x, rows)
            left = np.minimum(left, side.best.chance)
            points.append({"columns": count, "accuracy": float(left.mean())})
        clean = side.clean_accuracy
        return {"samples": len(rows), "clean_accuracy": clean, "ranking": ranking, "by_count": points}

    def sentences(self, report: Result) -> list[str]:
        if (found := report.sections.get(self.name)) is None:
            return []
        if not (fixed := [column for column in _harmful(found) if column["within_threat"] is None]):
            return []
        return [
            "The worst case assumes that some columns are fixed. Free control of just one of them would leave: "
            f"{_listed(fixed)}. If the attacker can set those, allow that in threat.columns."
        ]

    def blocks(self, report: Result) -> list[Block]:
        if (found := report.sections.get(self.name)) is None:
            return []
        columns = found["ranking"]
        ranking = [
            (
                column["name"] + (f" ({column['limits']})" if "limits" in column else ""),
                "fixed" if column["within_threat"] is None else percent(column["within_threat"]),
                percent(column["any_value"]),
            )
            for column in columns
        ]
        counts = [(str(point["columns"]), percent(point["accuracy"])) for point in found["by_count"]]
        note = (
            f"Accuracy on {found['samples']} rows that an attacker may change, under a short attack. Untouched, "
            f"{percent(found['clean_accuracy'])} of them are right."
        )
        if len(ranking) > _COLUMNS_IN_RANKING:
            note += f" report.json has all {len(ranking)} columns."
        header = ("Control of one column", "within the threat", "at any value")
        tables = [
            Table("", header, ranking[:_COLUMNS_IN_RANKING], only_in="page"),
            Table("", ("Columns of the attacker's choice", "accuracy"), counts, only_in="page"),
        ]
        blocks: list[Block] = [Heading("Which columns matter")]
        # The summary already names the fixed ones.
        if harmful := [column for column in _harmful(found) if column["within_threat"] is not None]:
            start = (
                f"Of {found['samples']} rows that may change, {percent(found['clean_accuracy'])} are right."
            )
            blocks.append(
                Remark(f"{start} Free control of one column of the threat would leave: {_listed(harmful)}.")
            )
        return [*blocks, Note(note), SideBySide(tables)]


def _harmful(found: ColumnFigures) -> list[ColumnControl]:
    return [column for column in found["ranking"] if column["any_value"] < found["clean_accuracy"] - 0.02]


def _listed(columns: list[ColumnControl]) -> str:
    return ", ".join(f"{column['name']!r} {percent(column['any_value'])}" for column in columns[:3])


class TableAudit(ModalityAudit):
    sections = (Columns,)
    feature_name = "column"
    always_states_split = True

    def make_exact(self, board: Scoreboard, effort: Effort, *, may_search: bool = True) -> bool:
        """A table's worst case is exact where the search of its trees has settled every input."""
        if is_exact := may_search and board.has_searched_trees and board.is_settled:
            board.declare_exact()
        return is_exact

    def baselines(self, audit: Audit[Any]) -> list[Baseline]:
        """Trains scikit-learn's histogram boosting, the model that a table would usually get."""
        task, effort = audit.task, audit.effort
        threat, classes = task.threat, len(task.classes)
        if not isinstance(threat, TableThreat) or task.train is None:
            return []
        sample = task.train.sample_evenly if task.settings.balanced else task.train.sample
        train = sample(min(_MOST_ROWS, _MOST_CELLS // len(threat.schema.names)))
        if len(np.unique(train.y)) < 2:
            return []
        is_category = np.array([name in threat.schema.categories for name in threat.schema.names])
        is_filled = np.isfinite(threat.cells(train.x)).any(axis=0)

        def features(x: Any) -> np.ndarray:
            cells = threat.cells(x)
            cells = np.where(is_category, np.minimum(cells, _RAREST_CODE), cells.clip(-1e38, 1e38))
            return cells[:, is_filled]

        # Each round grows a tree for every class, so many classes get fewer and larger steps.
        rounds = 100 if classes == 2 else int(np.clip(_MOST_TREES // classes, 10, 100))
        trees = HistGradientBoostingClassifier(
            learning_rate=min(0.2, 10 / rounds),
            max_iter=rounds,
            l2_regularization=float(classes > 2),
            categorical_features=is_category[is_filled],
            early_stopping=False,
            random_state=0,
        )
        # On so few cells, OpenMP's threads spend longer waiting for each other than working.
        in_one_thread = ThreadpoolController().wrap(limits=1, user_api="openmp")
        in_one_thread(trees.fit)(features(train.x), train.y)

        @in_one_thread
        def chances(x: Any) -> np.ndarray:
            return trees.predict_proba(features(x)) @ np.eye(classes)[trees.classes_]

        # The pool's attacks that need no gradients, at the same effort.
        stages = [Stage(ColumnSearch.at_effort(effort)), Stage(Square(steps=effort.queries), effort.patience)]
        read = _as_tree_model(trees, features, threat, [*compress(threat.schema.names, is_filled)], audit)
        return [Baseline("boosted trees", chances, stages, read)]

    def example(self, report: Result, clean: Any, attacked: Any) -> Block | None:
        if not isinstance(clean, dict):
            return super().example(report, clean, attacked)
        changes = ((name, _change(clean[name], attacked[name])) for name in clean)
        rows = [(name, change) for name, change in changes if change]
        if (more := len(rows) - _COLUMNS_IN_EXAMPLE) > 0:
            rows[_COLUMNS_IN_EXAMPLE:] = [(f"and {more} more columns", "")]
        return Table("", ("Column", "change"), rows, text_columns=["change"])


def _as_tree_model(
    trees: Any,
    features: Callable[[Any], np.ndarray],
    threat: TableThreat,
    names: list[str],
    audit: Audit[Any],
) -> TreeModel | None:
    """The baseline as a search of trees needs it. Its `features` are the columns that `names` lists."""
    if (forest := read_forest(trees)) is None:
        return None
    spread, x = np.eye(len(audit.task.classes))[trees.classes_], audit.board.x
    base = np.where(spread.any(axis=0), forest.base @ spread, _ABSENT_LOGIT)
    cuts = dict.fromkeys(x if isinstance(x, dict) else threat.schema.names, np.zeros(0, np.float32))
    cuts |= {names[place]: cuts_above(limits) for place, limits in forest.thresholds.items()}
    cuts |= {name: np.array(known, object) for name, known in threat.schema.categories.items()}
    whole = replace(forest, value=forest.value @ spread, base=base)
    return TreeModel([whole], lambda rows: forest.matrix(features(rows)), [*cuts.values()])


def _alone(board: Scoreboard, threat: TableThreat, inner: int) -> dict[str, np.ndarray]:
    """For each column that can change: every row's lowest chance of a right answer when only that one does."""
    target: Target = replace(board.target, threat=threat)
    lowest = np.tile(board.clean.chance, (len(threat.schema.names), 1))
    for part in inputs.batches(len(board.goal), rows_at_once(threat)):
        batch = Batch(board.x, board.goal, board.x).take(part)
        reach = threat.reach(batch.x)
        options = threat.options(batch.x, reach.original, inner, board.rng)
        rows, taken = np.nonzero(options.is_new(reach.original) & (board.clean.chance[part, None] > 0))
        cells = reach.take(rows).derive(options.applied(reach.original, rows, taken))
        if (allowed := reach.take(rows).holds(cells)).any():
            score = measured(target, batch.take(rows[allowed]), cells[allowed])[0]
            np.minimum.at(lowest, (options.columns[taken[allowed]], part.start + rows[allowed]), score.chance)
    found: dict[str, np.ndarray] = {}
    for name in threat.movable:
        column = threat.schema.one_hot.get(name, name)
        found[column] = np.minimum(lowest[threat.schema.names.index(name)], found.get(column, 1))
    return found


def _change(clean: Any, attacked: Any) -> str:
    """Such as "3 → 23 (+20)", or empty for a cell that stays."""
    old, new = _cell(clean), _cell(attacked)
    if old == new:
        return ""
    is_move = not isinstance(clean, str) and abs(float(attacked) - float(clean)) < _LARGEST_SHOWN_MOVE
    move = f" ({(Decimal(new) - Decimal(old)).normalize():+f})" if is_move else ""
    return f"{old or '(empty)'} → {new or '(empty)'}{move}"


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value
    if abs(value) < _LARGEST_SHOWN_MOVE and value % 1 and float(np.float32(value)) == float(value):
        value = np.float32(value)  # Its further digits come from rounding alone.
    return "" if np.isnan(value) else np.format_float_positional(value, trim="-")
