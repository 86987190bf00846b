"""The search of trees, against the real model's answer to every allowed input."""

import json
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.impute import SimpleImputer
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

from mtd_tf import InputError, RandomSubsetVotingModel, audit, from_trees
from mtd_tf.attacks.base import EFFORTS
from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.target import Target
from mtd_tf.auditing.comparing import inherit_proof
from mtd_tf.auditing.detection import _curve, _with_offsets
from mtd_tf.auditing.thresholds import swept
from mtd_tf.core import inputs
from mtd_tf.defense.calibration import Threshold
from mtd_tf.measuring.exhaustive import exhaust, searches_for
from mtd_tf.measuring.scoreboard import Scoreboard, toward_benign
from mtd_tf.measuring.trees import search_trees
from mtd_tf.modalities.table import TABLE
from mtd_tf.modalities.table.members.trees import raw_features, tree_member
from mtd_tf.modalities.table.parts import _encoder
from mtd_tf.modalities.table.threat.space import Space
from mtd_tf.subjects.catalog import open_subject
from mtd_tf.subjects.intake import read_scenario
from mtd_tf.threats.settings import ThreatSettings
from mtd_tf.trees.reading import read_forest

pytestmark = pytest.mark.filterwarnings("ignore:When providing `inputs` as a dict")

QUICK, ROWS = EFFORTS["quick"], 24
GRID = {"a": [*range(6), np.nan], "b": range(6), "c": range(4), "kind": ["u", "v", "w", ""]}
"""Every value that the threats below allow, or that a model can tell from the others."""
IN_RANGE = {name: {"min": 0, "max": max(GRID[name])} for name in "abc"} | {"kind": {}}
THREATS = {
    "box": {"epsilon": 0.3, "columns": {"a": {}, "b": {"direction": "up"}, "c": {"values": [0, 3]}}},
    "two columns": {"epsilon": 0.4, "max_columns": 2, "columns": {name: {} for name in GRID}},
    "l0": {"epsilon": 1, "norm": "l0", "columns": IN_RANGE},
    "l2": {"epsilon": 0.5, "norm": "l2", "columns": {name: {} for name in GRID}},
    "l2 in two": {"epsilon": 1.05, "norm": "l2", "max_columns": 2, "columns": {name: {} for name in GRID}},
}
FEW = {"n_estimators": 12, "max_depth": 3, "random_state": 0}


def table(rows, seed, classes=2):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(
        {name: rng.integers(0, size, rows) * 1.0 for name, size in (("a", 6), ("b", 6), ("c", 4))}
    )
    x["kind"], x["fixed"] = pd.Categorical(rng.choice([*"uvw"], rows)), rng.normal(size=rows)
    score = (
        1.2 * x.fixed
        + np.sin(x.a * x.b / 5)
        + 0.4 * (x.c % 2)
        + 0.5 * (x.kind == "v")
        + rng.normal(0, 0.3, rows)
    )
    x.loc[rng.random(rows) < 0.1, "a"] = np.nan
    return x, pd.qcut(score, classes, labels=False).to_numpy()


def encoded(*steps):
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    parts = (
        (OneHotEncoder(handle_unknown="ignore"), ["kind"]),
        (numbers, ["a"]),
        ("passthrough", ["fixed", "c", "b"]),
    )
    return make_pipeline(make_column_transformer(*parts), *steps)


MODELS = {
    "xgboost": lambda: XGBClassifier(**FEW, n_jobs=1, enable_categorical=True),
    "lightgbm": lambda: LGBMClassifier(
        **FEW, n_jobs=1, verbose=-1, min_data_per_group=5, zero_as_missing=True
    ),
    "histograms": lambda: HistGradientBoostingClassifier(max_iter=12, max_depth=3, learning_rate=0.3),
    "tied forest": lambda: encoded(RandomForestClassifier(4, random_state=0)),
    "threshold": lambda: FixedThresholdClassifier(MODELS["xgboost"](), threshold=0.35),
}


def board_for(model, x, y, threat, train=None):
    scenario = read_scenario(open_subject(model), (x, y), ThreatSettings(**threat), len(y), train=train)
    target = scenario.subject.target(scenario.threat, scenario.test.x, len(scenario.classes))
    return on(target, scenario.test.x, scenario.test.y)


def on(target, x, y):
    return Scoreboard(target, x, Goal(y, target.classes), np.random.default_rng(0))


def fitted_board(model, threat, classes=2, seed=0):
    train = table(300, seed, classes)
    return board_for(model.fit(*train), *table(ROWS, seed + 100, classes), threat, train)


def brute_force(board, values=GRID):
    grid = pd.DataFrame(product(*values.values()), columns=[*values])
    rows = np.arange(len(board.goal)).repeat(len(grid))
    x = inputs.take(board.x, rows)
    tried = x | {name: np.tile(grid[name].to_numpy(x[name].dtype), len(board.goal)) for name in grid}
    allowed, lowest = board.target.threat.allows(x, tried), board.clean.chance.copy()
    labels = board.target.labels(inputs.take(tried, allowed))
    np.minimum.at(
        lowest, rows[allowed], board.goal.take(rows[allowed]).chance_to_hold(labels, board.target.rule)
    )
    return lowest


def assert_exact(board, values=GRID):
    truth = brute_force(board, values)
    assert search_trees(board, QUICK)
    assert board.best.chance == pytest.approx(truth) and board.floor == pytest.approx(truth)
    return truth


CASES = [*product(["xgboost", "histograms"], THREATS), ("lightgbm", "l0"), ("lightgbm", "two columns")]


@pytest.mark.parametrize(("model", "threat"), [*CASES, ("tied forest", "box"), ("threshold", "two columns")])
def test_the_search_of_trees_finds_and_proves_the_true_worst_case(model, threat):
    seed = [*MODELS].index(model) + [*THREATS].index(threat)
    board = fitted_board(MODELS[model](), THREATS[threat], 2 if model == "threshold" else 2 + seed % 2, seed)
    assert 0 < assert_exact(board).sum() < board.clean.chance.sum()


def test_passing_as_benign_and_a_moved_threshold_are_exact_too():
    board = fitted_board(MODELS["histograms"](), THREATS["two columns"], 3)
    assert_exact(toward_benign(board, 1)[0])
    moved = _with_offsets(board.target, board.x, 1, np.array([1.5]))
    assert (assert_exact(on(moved, board.x, board.goal.y)) != brute_force(board)).any()


def test_under_relations_or_without_work_the_truth_lies_between_the_floor_and_the_attack():
    x, y = table(500, 0)
    x["b"] = np.maximum(x.b, x.c)
    model, threat = MODELS["xgboost"]().fit(x, y), THREATS["two columns"]
    for relations, share in ((["c <= b"], 1), ([], 1e-9)):
        board = board_for(model, x[:60], y[:60], threat | {"relations": relations}, (x, y))
        truth = brute_force(board)
        search_trees(board, QUICK, share)
        assert (board.floor <= truth).all() and (truth <= board.best.chance).all() and board.floor.any()
    assert not board.is_settled


def test_a_one_hot_group_is_one_choice_and_a_derived_column_stays_in_its_range():
    x, y = table(500, 0)
    x = pd.get_dummies(x.drop(columns="a"), dtype=float).assign(total=x.b + 2 * x.c)
    model, levels = MODELS["xgboost"]().fit(x, y), ["kind_u", "kind_v", "kind_w"]
    threat = {"epsilon": 0.4, "max_columns": 1, "one_hot": {"kind": levels}, "columns": {"kind": {}, "b": {}}}
    board = board_for(model, x[:60], y[:60], threat, (x, y))
    assert (
        assert_exact(board, {"b": range(6)} | dict.fromkeys(levels, (0, 1))).sum() < board.clean.chance.sum()
    )

    stump = DecisionTreeClassifier().fit(x, is_large := (x.total > 6).to_numpy(int))
    threat = {"columns": {"c": {"by": 1}}, "relations": ["total == b + 2 * c"]}
    board = board_for(stump, x[:60], is_large[:60], threat, (x, is_large))
    truth = brute_force(board, {"c": range(-1, 5), "total": range(-2, 14)})
    assert search_trees(board, QUICK) and (board.floor == truth).all() and 0 < truth.mean() < 1


def test_columns_that_a_pipeline_mixes_get_no_proof():
    threat = {"epsilon": 1, "columns": {"kind": {}}}
    board = fitted_board(encoded(PCA(3), RandomForestClassifier(4, random_state=0)), threat)
    assert not search_trees(board, QUICK) and not board.floor.any()


@pytest.mark.parametrize(
    "model", [DecisionTreeClassifier(), HistGradientBoostingClassifier(), XGBClassifier(n_jobs=1)]
)
def test_a_bound_on_either_side_of_a_threshold_decides_the_row(model):
    x, y = pd.DataFrame({"a": np.repeat([0.25, 0.75], 50)}), np.repeat([0, 1], 50)
    threshold = np.float32(read_forest(model.fit(x, y)).thresholds[0][0])
    for highest in (np.nextafter(threshold, 0), np.nextafter(threshold, 1)):
        threat = {"epsilon": 1, "columns": {"a": {"min": 0, "max": float(highest)}}}
        board = board_for(model, x[49:51], y[49:51], threat, (x, y))
        search_trees(board, QUICK)
        assert board.is_settled and board.floor[0] == (highest < threshold)


@pytest.mark.parametrize(
    ("low", "high", "rule", "sent"),
    [
        (0.1, 0.2, {"values": [0.15]}, 0.15),
        (0.1, 0.2, {"by": 1, "min": 0.15}, 0.15),
        (1_699_999_000.0, 1_700_001_060.0, {"values": [1_700_000_020]}, 1_700_000_020.0),
        (1_699_999_000.0, 1_700_001_020.0, {"values": [1_700_000_020]}, 1_700_000_020.0),
    ],
)
def test_a_limit_counts_with_the_digits_that_it_was_written_in(low, high, rule, sent):
    x, y = pd.DataFrame({"a": np.repeat([low, high], 50)}), np.repeat([0, 1], 50)
    model = HistGradientBoostingClassifier(max_iter=3).fit(x, y)
    truth = [model.predict(pd.DataFrame({"a": [sent]}))[0] == label for label in (0, 1)]
    searched, listed = (board_for(model, x[49:51], y[49:51], {"columns": {"a": rule}}) for _ in range(2))
    search_trees(searched, QUICK)
    exhaust(listed, searches_for(listed, listed.target.box.cuts(listed.x), 100))
    assert (searched.floor <= truth).all() and (listed.best.chance <= truth).all()


@pytest.mark.parametrize("step", [0.1, 1.0])
def test_a_move_of_an_array_that_ends_on_a_split_is_not_proved_away(step):
    places = np.arange(11, 41).repeat(10)
    x, y = (places * step).round(1)[:, None], places // 4 % 2
    model = XGBClassifier(n_estimators=20, n_jobs=1).fit(x, y)
    truth = np.all([model.predict((x + way * step).round(1)) == y for way in (-1, 0, 1)], axis=0).mean()
    report = audit(model, x[::10], y[::10], epsilon=step, modality="signal", effort="quick")
    # Whole numbers are exact. Any other may have been rounded, so its proof must hold a little further out.
    reach = step if step == 1 else 1.001 * step
    floor = np.all([model.predict(x + way * reach) == y for way in (-1, 0, 1)], axis=0).mean()
    assert 0 < floor <= truth < 1 and report.proved_accuracy == pytest.approx(floor)
    assert report.exhaustive == (floor == truth) == (step == 1)
    assert report.worst_case_accuracy >= floor


def test_lightgbms_ordered_categories_are_read_as_codes_and_misread_trees_prove_nothing(monkeypatch):
    grid = pd.DataFrame(product(range(10), range(3)), columns=["a", "code"]).loc[[*range(30)] * 20]
    x = grid[["a"]].assign(grade=pd.Categorical.from_codes(grid.code, ["low", "mid", "high"], ordered=True))
    y = (grid.a + 2 * grid.code > 7).to_numpy(int)
    model = LGBMClassifier(n_estimators=30, n_jobs=1, verbose=-1).fit(x, y)
    # With any grade these get the right answer, and the first is one step from another.
    rows, threat = [3 * 3 + 2, 3 * 9], {"columns": {"a": {"by": 1}}}
    assert assert_exact(board_for(model, x.iloc[rows], y[rows], threat), {"a": range(11)}).tolist() == [0, 1]
    with pytest.raises(InputError, match="splits on categories"):
        from_trees(model)

    misread = replace(read_forest(model), base=np.array([0, 0.1]))
    monkeypatch.setattr("mtd_tf.subjects.estimator.read_forest", lambda model: misread)
    assert not search_trees(board_for(model, x.iloc[rows], y[rows], threat), QUICK)


def test_no_proof_rests_on_a_lead_that_the_models_own_rounding_loses():
    x = pd.DataFrame({"a": np.repeat([0.0, 1.0], 50)})
    model = XGBClassifier(n_estimators=3, base_score=0.5, n_jobs=1).fit(x, 1 - x.a.astype(int))
    stored = json.loads(model.get_booster().save_raw("json"))
    # Where a is 1, the exact sum is 0.5. Float32 loses that beside the large leaves.
    for tree, leaf in zip(
        stored["learner"]["gradient_booster"]["model"]["trees"], (2**25, 0.5, -(2**25)), strict=True
    ):
        tree["split_conditions"][1:] = [1.0, float(leaf)]
    model.load_model(bytearray(json.dumps(stored).encode()))
    assert model.predict(x[49:51]).tolist() == [1, 0]
    board = board_for(model, x[49:51], np.array([1, 0]), {"epsilon": 1}, (x, 1 - x.a.astype(int)))
    search_trees(board, QUICK)
    assert board.is_settled and board.best.chance[0] == 0


def pool_board(k, benign):
    (frame, y), (test, labels) = table(400, 0), table(ROWS, 1)
    rows = TABLE.reader.convert(pd.concat([frame, test]))
    modality, x = TABLE.with_settings(rows.settings), inputs.take(rows.x, slice(400, None))
    encoder = _encoder(rows.x, rows.settings, raw=True)
    features = raw_features(Space(encoder.layers[-1].schema), rows.x)[:400]
    forests = [
        read_forest(
            HistGradientBoostingClassifier(max_iter=6, learning_rate=0.4).fit(features[n::3], y[n::3])
        )
        for n in range(3)
    ]
    members = [
        tree_member(encoder, [forests[n], forests[n - 1]][: 1 + n % 2], f"m{n}", benign if n % 2 else None)
        for n in range(3)
    ]
    threat = modality.threat(ThreatSettings(**THREATS["two columns"]), rows.x)
    target = Target.of(RandomSubsetVotingModel(members, k), threat, x)
    return on(_with_offsets(target, x, benign, np.array([0.5, -0.5, 1])), x, labels)


@pytest.mark.parametrize(("k", "benign"), [(1, 0), (3, 1)])
def test_a_pool_of_trees_is_settled_by_the_most_members_that_one_input_fools(k, benign):
    board = pool_board(k, benign)
    assert len(set(assert_exact(board).round(3))) > 1 + (k == 1)
    for other in (board.target.voting(4 - k), board.target.only([1])):
        inherit_proof(side := on(other, board.x, board.goal.y), board)
        assert (side.floor <= brute_force(side) + 1e-9).all() and (k == 3 or side.floor.any())


def test_the_detection_curve_of_trees_is_the_true_one_at_every_threshold():
    board = pool_board(1, 1)
    target, (evading, _) = board.target, toward_benign(board, 1)
    threshold = Threshold(target.run_all(board.x)[1][:, board.goal.y == 1][:, :4], 1, target.rule)
    tried, is_exact = swept(evading, threshold, 1, QUICK)
    moved = (_with_offsets(target, board.x, 1, threshold.offsets(alarms)) for alarms in range(4))
    truth = [brute_force(on(one, evading.x, evading.goal.y)).mean() for one in moved]
    assert is_exact.all() and len(set(truth)) > 2
    assert [point["attacked"] for point in _curve(threshold, evading, tried)] == pytest.approx(truth)
