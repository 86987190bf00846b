"""The model that a table would usually get, as a baseline."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier

from mtd_tf.attacks.columns import ColumnSearch
from mtd_tf.auditing.black_box import BlackBoxTarget
from mtd_tf.auditing.comparisons import compared
from mtd_tf.auditing.plans import Effort
from mtd_tf.auditing.result import Comparison
from mtd_tf.auditing.scoreboard import Scoreboard
from mtd_tf.auditing.task import AuditTask
from mtd_tf.auditing.user_models.functions import FunctionBox
from mtd_tf.auditing.user_models.queried import beside
from mtd_tf.defense.calibration import Threshold
from mtd_tf.defense.classifiers import is_pool
from mtd_tf.defense.vote_rule import VoteRule
from mtd_tf.modalities.table.threat import TableThreat

_MOST_ROWS, _MOST_CELLS = 20_000, 1_500_000
_MOST_TREES = 300
_RAREST_CODE = 254


def boosted_trees(task: AuditTask, board: Scoreboard, effort: Effort) -> list[Comparison]:
    """Trains scikit-learn's histogram boosting, and attacks it from the pool's examples. Empty but for a table."""
    threat, classes = task.threat, len(task.classes)
    if not isinstance(threat, TableThreat) or task.train is None or task.own_form is not None:
        return []
    sample = task.train.sample_evenly if task.settings.balanced else task.train.sample
    train = sample(min(_MOST_ROWS, _MOST_CELLS // len(threat.schema.names)))
    decision = task.model.decision if is_pool(task.model) else None
    share, benign = (
        (None, None) if decision is None else (decision["false_alarms"], task.model.readings[0].benign)
    )
    # The trees get the pool's share of false alarms, measured on benign rows that they have not seen.
    is_held = (train.y == benign) & (np.cumsum(train.y == benign) % 5 == 0)
    train, held = train.take(~is_held), train.take(is_held)
    if len(np.unique(train.y)) < 2:
        return []
    is_category = np.array([name in threat.schema.categories for name in threat.schema.names])
    is_filled = np.isfinite(threat.cells(train.x)).any(axis=0)

    def features(x: Any) -> np.ndarray:
        if isinstance(x, pd.DataFrame):
            x = {
                name: (cells.fillna("") if cells.dtype == object else cells).to_numpy()
                for name, cells in x.items()
            }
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

    weights = np.ones(classes)
    if share is not None and benign is not None and len(held):
        weights[benign] = _benign_weight(chances(held.x), benign, share)

    def scores(x: Any) -> np.ndarray:
        weighted = chances(x) * weights
        return weighted / weighted.sum(axis=1, keepdims=True)

    target = BlackBoxTarget.asking(beside(task, FunctionBox(scores)), threat, board.x, classes)
    side = Scoreboard(target, board.x, board.goal, board.rng)
    side.submit_all(board.best.x)
    side.run(ColumnSearch(rounds=2 + effort.rivals // 3, mixes=16))
    return [replace(compared("boosted trees", side), basis="queries")]


def _benign_weight(chances: np.ndarray, benign: int, share: float) -> float:
    """The factor on the benign class's chance at which at most `share` of these benign rows raise an alarm."""
    threshold = Threshold(np.log(chances + 1e-30)[None], benign, VoteRule(1))
    return float(np.exp(threshold.offsets(int(share * len(chances)))[0]))
