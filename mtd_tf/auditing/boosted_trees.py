"""The model that a table would usually get, as a baseline."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier

from mtd_tf.attacks.effort import Effort, Stage
from mtd_tf.attacks.query.random_search import Square
from mtd_tf.auditing.checks.self_checks import attacked
from mtd_tf.auditing.comparisons import compared, detection
from mtd_tf.auditing.detection import EqualAlarms
from mtd_tf.auditing.result import Comparison
from mtd_tf.auditing.task import AuditTask
from mtd_tf.measuring.scoreboard import Scoreboard
from mtd_tf.modalities.table.attack import ColumnSearch
from mtd_tf.modalities.table.threat.search import TableThreat
from mtd_tf.subjects.black_box import BlackBox

_MOST_ROWS, _MOST_CELLS = 20_000, 1_500_000
_MOST_TREES = 300
_RAREST_CODE = 254


class _Trees(BlackBox):
    name = "boosted trees"

    def __init__(self, chances: Callable[[Any], np.ndarray], classes: Sequence[str]) -> None:
        self._chances = chances
        self.expect(classes)

    def reply(self, x: Any) -> np.ndarray:
        return self._chances(x)


def boosted_trees(
    task: AuditTask, board: Scoreboard, effort: Effort, alarms: EqualAlarms | None
) -> list[Comparison]:
    """Trains scikit-learn's histogram boosting, and attacks it from the pool's examples. Empty but for a table."""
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
        return np.where(is_category, np.minimum(cells, _RAREST_CODE), cells.clip(-1e38, 1e38))[:, is_filled]

    # Each round grows a tree for every class, so many classes get fewer and larger steps.
    rounds = 100 if classes == 2 else int(np.clip(_MOST_TREES // classes, 10, 100))
    trees = HistGradientBoostingClassifier(
        learning_rate=min(0.2, 10 / rounds),
        max_iter=rounds,
        l2_regularization=float(classes > 2),
        categorical_features=is_category[is_filled],
        early_stopping=False,
        random_state=0,
    ).fit(features(train.x), train.y)

    def chances(x: Any) -> np.ndarray:
        return trees.predict_proba(features(x)) @ np.eye(classes)[trees.classes_]

    target = _Trees(chances, task.classes).target(threat, board.x, classes)
    side = Scoreboard(alarms.matched(target) if alarms else target, board.x, board.goal, board.rng)
    side.submit_all(board.best.x)
    # The pool's attacks that need no gradients, at the same effort.
    stages = [Stage(ColumnSearch.at_effort(effort)), Stage(Square(steps=effort.queries), effort.patience)]
    stages = [stage for stage in stages if stage.attack.obstacle(target) is None]
    attacked(side, stages)
    evading = detection(side, alarms.benign, stages) if alarms and classes > 2 else None
    return [replace(compared("boosted trees", side, alarms, evading), basis="queries")]
