"""Audits 300 boosted trees under ten free columns, and asks a mixed-integer solver about the same rows.

    python -m benchmarks.exact_trees --epsilon 0.1 0.3

The program is that of Kantchelian et al., "Evasion and Hardening of Tree Ensemble Classifiers", solved by HiGHS. Like
the audit, the solver only has to decide whether a row can be fooled. It gets the paper's whole program, and
then one that is pruned for it to the leaves in reach.
Times are CPU seconds: all of the search, from reading the trees to checking its rows, against the solver's calls alone.
"""

import argparse
import os
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import optimize, sparse
from xgboost import XGBClassifier

from mtd_tf.attacks.base import EFFORTS
from mtd_tf.attacks.goal import Goal
from mtd_tf.measuring.scoreboard import Scoreboard
from mtd_tf.measuring.trees import search_trees
from mtd_tf.modalities.table.members.forms import to_columns
from mtd_tf.subjects.catalog import open_subject
from mtd_tf.subjects.intake import read_scenario
from mtd_tf.threats.settings import ThreatSettings
from mtd_tf.trees.forest import Forest
from mtd_tf.trees.reading import read_forest


def solve(
    forest: Forest, row: np.ndarray, label: int, spans: dict[int, tuple[float, float, bool]], *, pruned: bool
) -> tuple[bool, float]:
    """Whether the row can be fooled, and the solver's seconds.

    `spans` holds each free column's lowest and highest number, and whether it is whole.
    """
    predicates: dict[tuple[int, float], int] = {}
    leads: list[float] = []
    splits, limits = [], {}

    def leaves_below(node: int) -> list[int]:
        if (feature := forest.feature[node]) < 0:
            leads.append(forest.value[node, label] - forest.value[node, 1 - label])
            return [len(leads) - 1]
        low, high, is_whole = spans.get(feature, (row[feature], row[feature], False))
        threshold = np.floor(forest.threshold[node]) if is_whole else forest.threshold[node]
        if np.isnan(low):
            return leaves_below(forest.left[node] if forest.gap_left[node] else forest.right[node])
        if pruned and not low <= threshold < high:
            return leaves_below(forest.left[node] if high <= threshold else forest.right[node])
        left, right = leaves_below(forest.left[node]), leaves_below(forest.right[node])
        predicate = predicates.setdefault((feature, threshold), len(predicates))
        limits[predicate] = high <= threshold, low <= threshold
        splits.append((predicate, left, right))
        return left + right

    trees = [leaves_below(root) for root in forest.roots]
    first, ordered = len(leads), sorted(predicates)
    rows = [(dict.fromkeys(leaves, 1), 1, 1) for leaves in trees]
    for predicate, left, right in splits:
        rows.append((dict.fromkeys(left, 1) | {first + predicate: -1}, -np.inf, 0))
        rows.append((dict.fromkeys(right, 1) | {first + predicate: 1}, -np.inf, 1))
    for lower, higher in pairwise(ordered):
        if lower[0] == higher[0]:
            rows.append(({first + predicates[lower]: 1, first + predicates[higher]: -1}, -np.inf, 0))
    rows.append((dict(enumerate(leads)), -np.inf, forest.base[1 - label] - forest.base[label]))
    cells = [(number, *term) for number, (terms, *_) in enumerate(rows) for term in terms.items()]
    numbers, variables, weights = zip(*cells, strict=True)
    matrix = sparse.csr_array((weights, (numbers, variables)), (len(rows), first + len(predicates)))
    started = time.process_time()
    result = optimize.milp(
        np.append(leads, np.zeros(len(predicates))),
        constraints=optimize.LinearConstraint(matrix, *[*zip(*rows, strict=True)][1:]),
        integrality=np.arange(matrix.shape[1]) >= first,
        bounds=optimize.Bounds(*np.array([(0, 1)] * first + [*limits.values()], float).T),
        options={"mip_rel_gap": 1e9},  # Any solution fools the trees, so the first one ends the search.
    )
    seconds = time.process_time() - started
    assert result.status in (0, 2), result.message
    return result.status == 0, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epsilon", type=float, nargs="+", default=[0.1, 0.3])
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--whole-rows", type=int, default=100, help="rows for the program of all leaves")
    arguments = parser.parse_args()
    folder = Path(os.environ["MTD_TF_DATA"]) / "ethereum"
    train, test = (pd.read_csv(folder / f"{name}.csv").select_dtypes("number") for name in ("train", "test"))
    test = test.sample(arguments.rows, random_state=0)
    x_train, x = (frame.drop(columns=["Index", "FLAG"]).astype(np.float32) for frame in (train, test))
    model = XGBClassifier(n_estimators=300, learning_rate=0.05, n_jobs=1).fit(x_train, train.FLAG)
    forest = read_forest(model)
    assert forest is not None
    # The ten columns that are split most often, of those without gaps.
    splits = np.bincount(forest.feature[forest.feature >= 0], minlength=x.shape[1]) * x_train.notna().all()
    free = splits.nlargest(10).index
    for epsilon in arguments.epsilon:
        threat = ThreatSettings(epsilon=epsilon, columns={name: {} for name in free})
        scenario = read_scenario(
            open_subject(model), (x, test.FLAG), threat, len(x), train=(x_train, train.FLAG)
        )
        rows, y = scenario.test.x, scenario.test.y
        target = scenario.subject.target(scenario.threat, rows, 2)
        board = Scoreboard(target, rows, Goal(y, 2), np.random.default_rng(0))
        started = time.process_time()
        search_trees(board, EFFORTS["standard"])
        ours = time.process_time() - started

        columns = to_columns(rows, x.columns)
        spans = {x.columns.get_loc(name): span for name, span in scenario.threat._spans(columns).items()}
        hulls = {place: (*span.hull(), span.whole) for place, span in spans.items()}
        print(
            f"epsilon {epsilon}: {board.accuracy:.1%} found, {board.mean(board.floor):.1%} proved, in {ours:.2f} s"
        )
        matrix, right = np.column_stack([*columns.values()]), np.flatnonzero(board.clean.chance == 1)
        for name, asked in (("whole program", right[: arguments.whole_rows]), ("pruned program", right)):
            solved = []
            for number in asked:
                limits = {
                    place: (low[number], high[number], whole) for place, (low, high, whole) in hulls.items()
                }
                solved.append(
                    solve(forest, matrix[number], y[number], limits, pruned=name == "pruned program")
                )
            is_fooled, seconds = map(np.array, zip(*solved, strict=True))
            agree = (board.best.chance[asked] != is_fooled) & (board.floor[asked] != is_fooled)
            print(
                f"  {name}: agrees on {agree.sum()} of {len(asked)} rows; {1000 * seconds.mean():.0f} ms a row, "
                f"{seconds.mean() * len(right) / ours:.1f} times the search's"
            )


if __name__ == "__main__":
    main()
