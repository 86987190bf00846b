"""A forest gives the probabilities that its own library does."""

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from scipy.special import softmax
from sklearn import ensemble
from xgboost import XGBClassifier

from mtd_tf.trees.reading import read_forest

FEW = {"n_estimators": 6, "random_state": 0}
LIGHT = FEW | {"verbose": -1, "n_jobs": 1, "min_data_per_group": 5}
MODELS = {
    "forest": (lambda: ensemble.RandomForestClassifier(**FEW), "gaps"),
    "boosting": (lambda: ensemble.GradientBoostingClassifier(**FEW), "numbers"),
    "histograms": (lambda: ensemble.HistGradientBoostingClassifier(max_iter=6), "categories"),
    "xgboost": (lambda: XGBClassifier(**FEW, n_jobs=1, enable_categorical=True), "categories"),
    "dart": (lambda: XGBClassifier(**FEW, n_jobs=1, booster="dart", rate_drop=0.5), "gaps"),
    "lightgbm": (lambda: LGBMClassifier(**LIGHT, sigmoid=0.7), "categories"),
    "zeros": (lambda: LGBMClassifier(**LIGHT, zero_as_missing=True), "gaps"),
    "bagged": (lambda: LGBMClassifier(**LIGHT, boosting_type="rf", subsample=0.6, subsample_freq=1), "gaps"),
}


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("name", MODELS)
def test_a_forest_scores_as_its_library_does_also_at_its_thresholds(name, classes):
    rng, (make, kind) = np.random.default_rng(0), MODELS[name]
    x = pd.DataFrame(
        {"a": rng.normal(size=400), "b": rng.integers(-2, 3, 400) * 1.0, "c": rng.integers(0, 6, 400)}
    )
    y = (np.floor(x.a + x.b) + x.c % 3).astype(int) % classes
    if kind != "numbers":
        x.loc[(y == 1) & (rng.random(400) < 0.3), "a"] = np.nan
    if kind == "categories":
        x["c"] = pd.Categorical(np.array([*"uvwxyz"])[x.c])
    model = make().fit(x, y)
    forest = read_forest(model)
    for place in (0, 1):
        limits = forest.thresholds[place][np.abs(forest.thresholds[place]) < 1e30].astype(forest.dtype)
        near = [
            limits,
            np.nextafter(limits, -np.inf),
            np.nextafter(limits, np.inf),
            [np.nan] * (kind != "numbers"),
        ]
        x.iloc[100:, place] = rng.choice(np.concatenate(near), 300)
    if kind == "categories":
        x.iloc[::9, 2] = np.nan
        x["c"] = x.c.cat.reorder_categories([*"zyxwvu"])
    scores = forest.scores(forest.matrix(x))
    found = softmax(scores, axis=1) if forest.link == "logit" else scores
    np.testing.assert_allclose(found, model.predict_proba(x), atol=1e-6)


def test_trees_past_the_best_iteration_are_left_out():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(200, 3)), rng.integers(0, 2, 200)
    model = XGBClassifier(n_jobs=1, early_stopping_rounds=3)
    model.fit(x[:100], y[:100], eval_set=[(x[100:], y[100:])], verbose=False)
    np.testing.assert_allclose(
        softmax(read_forest(model).scores(x), axis=1), model.predict_proba(x), atol=1e-6
    )
