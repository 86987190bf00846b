"""Estimators and functions, against brute force."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures, StandardScaler
from sklearn.svm import LinearSVC

import mtd_tf
from mtd_tf.attacks.query.local_search import LocalSearch

ROWS = 40
METHODS = ["card", "cash", "wire"]
QUICK = {"effort": "quick"}
BOUNDED = {"amount": {"min": 40, "max": 60}, "items": {"direction": "up", "max": 4}, "method": {}}
THREAT = {"epsilon": 1, "columns": BOUNDED}


def payments(rows, seed):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(
        {
            "age (days)": rng.normal(size=rows),
            "method": rng.choice(METHODS, rows),
            "amount": rng.uniform(0, 100, rows).round(1),
            "items": rng.integers(0, 7, rows),
        }
    )
    risk = 3 * x["age (days)"] + np.sin(x.amount / 4) + 0.7 * (x["items"] % 2) + 0.5 * (x.method == "wire")
    return x, np.where(risk > 0.5, "fraud", "fine")


TRAIN, (X, Y) = payments(600, 0), payments(ROWS, 1)


def encoded(final, *numeric, unknown="error"):
    numbers = make_pipeline(SimpleImputer(), StandardScaler(), *numeric)
    columns = make_column_transformer(
        (OneHotEncoder(handle_unknown=unknown), ["method"]), (numbers, ["items", "amount", "age (days)"])
    )
    return make_pipeline(columns, final).fit(*TRAIN)


def brute_force(predict, x=X, y=Y):
    """Which rows stay right. The grid of amounts is finer than that of the training data."""
    grid = pd.DataFrame(product([np.nan, *np.arange(40, 60.01, 0.05)], range(5), METHODS), columns=[*BOUNDED])
    tried = x.rename_axis("row").reset_index().merge(grid, how="cross", suffixes=("_own", ""))
    tried = tried.assign(
        amount=tried.amount.fillna(tried.amount_own), items=tried[["items", "items_own"]].max(axis=1)
    )
    is_right = predict(tried[[*x]].astype(x.dtypes)) == np.asarray(y)[tried.row]
    return pd.Series(is_right).groupby(tried.row).all().to_numpy()


@pytest.mark.parametrize(
    "trees",
    [GradientBoostingClassifier(n_estimators=40, random_state=0), RandomForestClassifier(8, random_state=0)],
)
def test_trees_in_a_pipeline_are_ok_and_equal_brute_force(trees):
    model = encoded(trees)
    report = mtd_tf.audit(model, X, Y, threat=THREAT, **QUICK)
    assert (report.status, report.exhaustive, report.classes) == ("ok", True, ["fine", "fraud"])
    assert (report.chances == brute_force(model.predict)).all()
    assert 0.2 < report.worst_case_accuracy < report.clean_accuracy
    assert (model.predict(report.examples) == Y).mean() == report.worst_case_accuracy
    pd.testing.assert_frame_equal(report.x, X)


@pytest.mark.parametrize("library", ["sklearn", "xgboost", "lightgbm"])
def test_boosted_trees_that_read_pandas_categories_equal_brute_force(library):
    module = pytest.importorskip(library)
    model = {
        "sklearn": lambda: HistGradientBoostingClassifier(max_iter=25),
        "xgboost": lambda: module.XGBClassifier(n_estimators=25, enable_categorical=True, n_jobs=1),
        "lightgbm": lambda: module.LGBMClassifier(n_estimators=25, verbose=-1, n_jobs=1),
    }[library]()
    x, y = X.astype({"method": "category"}), (Y == "fraud").astype(int)
    model.fit(TRAIN[0].astype(x.dtypes), (TRAIN[1] == "fraud").astype(int))
    report = mtd_tf.audit(
        model, x, y, threat=THREAT | {"columns": BOUNDED | {"method": {"values": METHODS}}}, **QUICK
    )
    assert report.status == "ok"
    assert (report.chances == brute_force(model.predict, x, y)).all()
    assert mtd_tf.audit(model, x, y, threat=THREAT, **QUICK).exhaustive


@pytest.mark.parametrize("answer", ["predict", "predict_proba"])
def test_as_a_function_the_same_trees_are_found_out_and_stay_inconclusive(answer):
    model = encoded(GradientBoostingClassifier(n_estimators=40, random_state=0))
    report = mtd_tf.audit(getattr(model, answer), X, Y, threat=THREAT, **QUICK)
    assert (report.status, report.exhaustive) == ("inconclusive", False)
    assert (report.chances == brute_force(model.predict)).all()


def test_thresholds_behind_a_step_that_mixes_columns_prove_nothing():
    model = encoded(GradientBoostingClassifier(n_estimators=10, random_state=0), PolynomialFeatures())
    assert mtd_tf.audit(model, X, Y, threat=THREAT, **QUICK).status == "inconclusive"


def test_a_needle_between_whole_numbers_is_found_and_a_free_category_proves_nothing():
    def rules(x):
        is_needle = (x["items"] == 4321) & (x.method == "cash") & (x["age (days)"] > 1)
        return np.where((x["age (days)"] > 0) & ~is_needle, "fraud", "fine")

    columns = {"items": {"max": 5000}, "method": {"values": METHODS}}
    report = mtd_tf.audit(rules, X, rules(X), threat={"epsilon": 1, "columns": columns}, **QUICK)
    assert report.status == "ok"
    assert (report.chances == (X["age (days)"] <= 1)).all()
    free = mtd_tf.audit(rules, X, rules(X), threat={"epsilon": 1, "columns": {"method": {}}}, **QUICK)
    assert free.status == "inconclusive"


def test_a_stump_on_a_matrix_falls_exactly_within_epsilon_of_its_threshold():
    x = np.random.default_rng(0).normal(size=(200, 3))
    y = np.where(x[:, 1] > 0.3, 7, 2)
    model = GradientBoostingClassifier(n_estimators=3, max_depth=1, learning_rate=1).fit(x, y)
    report = mtd_tf.audit(model, x, y, epsilon=0.25, **QUICK)
    assert (report.status, report.classes) == ("ok", ["2", "7"])
    assert (report.chances == (abs(x[:, 1] - model.estimators_[0, 0].tree_.threshold[0]) > 0.25)).all()


def test_the_answer_is_that_of_predict_and_columns_are_matched_by_name():
    model = FixedThresholdClassifier(encoded(LogisticRegression()), threshold=0.95).fit(*TRAIN)
    report = mtd_tf.audit(model, X[X.columns[::-1]], Y, threat=THREAT, **QUICK)
    assert report.clean_accuracy == model.score(X, Y) < model.estimator.score(X, Y)
    assert (report.chances == brute_force(model.predict)).all()


@pytest.mark.parametrize("only_when_changed", [False, True])
def test_a_random_model_is_never_ok(only_when_changed):
    rng, x = np.random.default_rng(0), X.assign(items=X["items"] % 2 * 3)

    def flaky(rows):
        slips = (rng.random(len(rows)) < 0.3) & ((rows["items"] == 1) | (not only_when_changed))
        return (rows["age (days)"] > 0) ^ slips

    threat = {"epsilon": 1, "columns": {"items": {}}}
    report = mtd_tf.audit(flaky, x, (x["age (days)"] > 0).astype(int), threat=threat, **QUICK)
    assert report.status == "inconclusive"
    assert any("at random" in doubt for doubt in report.doubts)
    assert 0.5 < report.worst_case_accuracy < 0.85


def test_a_text_pipeline_falls_to_edits():
    rng = np.random.default_rng(0)
    filler, y = ["the", "film", "was", "rather", "and", "quite", "long"], rng.integers(2, size=200)
    texts = [" ".join([*rng.choice(filler, 5), ("awful", "")[label]]) for label in y]
    model = make_pipeline(TfidfVectorizer(), LinearSVC()).fit(texts, y)
    awful = [text for text, label in zip(texts, y, strict=True) if not label][:10]
    for method in ("edits", "local-search"):
        outcome = mtd_tf.attack(model, awful, [0] * 10, method, epsilon=1)
        assert outcome.chance.sum() == 0
        assert model.predict(outcome.x_adv).all()


def test_a_baseline_function_gets_texts_as_given_and_one_row_does_not_decide_what_its_number_means():
    texts = ["ab", "abcd", "a", "abcdefg"]

    def length(given):
        assert isinstance(given, list)
        return [len(text) - 1.5 for text in given]

    threat = {"epsilon": 1, "edits": ["character"]}
    report = mtd_tf.audit(length, texts, [1, 1, 0, 1], threat=threat, baseline=length, **QUICK)
    assert [(row.clean_accuracy, row.worst_case_accuracy) for row in report.comparisons] == [(1, 0.5)] * 2
    assert report.status == "ok"


def test_a_function_of_images_comes_near_the_true_worst_case():
    rng = np.random.default_rng(0)
    x, weights = rng.integers(60, 196, (ROWS, 6, 6), np.uint8), rng.normal(size=(6, 6))

    def margin(images):
        assert images.dtype == np.uint8
        return ((images - 128.0) * weights).sum(axis=(1, 2))

    report = mtd_tf.audit(margin, x, (margin(x) > 0).astype(int), epsilon="5/255", **QUICK)
    assert (report.chances == (abs(margin(x)) > 5 * abs(weights).sum())).all()
    assert report.status == "inconclusive"


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (LogisticRegression(), "fitted scikit-learn classifier"),
        (lambda x: ["fine"], "for each input"),
        (lambda x: ["good"] * len(x), "the data's labels are"),
        (lambda x: np.ones((len(x), 3)), "scores for 3 classes"),
        (lambda x: x["fee"], "KeyError"),
        ("model.pkl", "pickle"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(model, message):
    with pytest.raises(mtd_tf.InputError, match=message):
        mtd_tf.audit(model, X, Y, threat=THREAT)


@pytest.mark.usefixtures("blank_charts")
def test_a_baseline_stands_beside_the_model_and_is_marked(tmp_path):
    trees, linear = (
        encoded(GradientBoostingClassifier(n_estimators=10, random_state=0)),
        encoded(LogisticRegression()),
    )
    for baseline, basis in ((trees, "exhaustive"), (trees.predict_proba, "queries")):
        report = mtd_tf.audit(linear, X, Y, threat=THREAT, baseline=baseline, **QUICK)
        row = report.comparisons[0]
        assert (row.basis, row.worst_case_accuracy) == (basis, brute_force(trees.predict).mean())
    report.save(tmp_path)
    assert "your model (queries only)" in (tmp_path / "report.html").read_text()


def test_a_substitute_finds_what_a_random_walk_cannot_from_labels_alone():
    x = pd.DataFrame(np.random.default_rng(0).integers(0, 100, (150, 16)))

    def label(rows):
        return rows.sum(axis=1) > 792

    threat = {"epsilon": 1, "max_columns": 16, "columns": {str(name): {"min": 35, "max": 65} for name in x}}
    threat["columns"] = dict([*threat["columns"].items()][:12])
    rest, moved = x.iloc[:, 12:].sum(axis=1), x.iloc[:, :12]
    holds = np.where(
        label(x),
        rest + moved.clip(upper=35).sum(axis=1) > 792,
        rest + moved.clip(lower=65).sum(axis=1) <= 792,
    )
    left = {
        survey: mtd_tf.attack(
            label, x, label(x), LocalSearch(steps=400, survey=survey), threat=threat
        ).chance.mean()
        for survey in (0, 3000)
    }
    assert holds.mean() <= left[3000] <= holds.mean() + 0.05 < left[0]


def test_numbers_that_float32_cannot_hold_leave_trees_inconclusive():
    x, y = 1.7e9 + np.arange(40.0)[:, None], np.arange(40) // 20
    model = HistGradientBoostingClassifier(max_iter=3).fit(x, y)
    report = mtd_tf.audit(model, x, y, epsilon=1, modality="signal", **QUICK)
    assert any("float32" in doubt for doubt in report.doubts)
    assert not report.exhaustive
