"""What is searched is what the report prints, in the form that a caller sends it."""

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier

import mtd_tf
from mtd_tf.measuring.scoreboard import ProofBroken
from mtd_tf.subjects import estimator
from mtd_tf.subjects.catalog import open_subject
from mtd_tf.subjects.intake import read_scenario
from mtd_tf.threats.settings import ThreatSettings

QUICK = {"effort": "quick"}
EFFECT = {110: 0.1, 220: 0.9, 330: -0.9, 440: -0.1}
ANY_SHOP = {"epsilon": 0.01, "columns": {"shop": {}}}


def shops(rows, seed=0):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame({"amount": rng.normal(size=rows).astype("float32"), "shop": rng.choice([*EFFECT], rows)})
    return x, (2 * x.amount + x.shop.map(EFFECT) > 0).to_numpy(int)


def right_in_every_shop(predict, x, y, codes=(*EFFECT, 441)):
    return np.all([predict(x.assign(shop=code)) == y for code in codes], axis=0)


def scenario(model, x, y, **threat):
    return read_scenario(open_subject(model), (x, y), ThreatSettings.model_validate(threat), len(y))


def shop_network(encode):
    given = {
        "amount": keras.Input((1,), name="amount"),
        "shop": keras.Input((1,), dtype="int64", name="shop"),
    }
    shop = layers.Flatten()(encode(given["shop"]))
    return keras.Model(given, layers.Dense(1, "sigmoid")(layers.Concatenate()([given["amount"], shop])))


def test_codes_behind_a_lookup_are_categories_and_come_back_as_numbers():
    model, (x, y) = shop_network(layers.IntegerLookup(vocabulary=[*EFFECT], output_mode="one_hot")), shops(60)
    model.layers[-1].set_weights([np.float32([2, 0, *EFFECT.values()])[:, None], np.zeros(1, "float32")])

    def predict(rows):
        return (model({name: np.reshape(rows[name], (-1, 1)) for name in rows}).numpy().ravel() > 0.5) * 1

    x, y = x[x.shop != 330], y[x.shop != 330]  # Only the model knows of this one.
    report = mtd_tf.audit(model, x, y, threat=ANY_SHOP, **QUICK)
    assert (report.chances == right_in_every_shop(predict, x, y)).all()
    assert ((predict(report.examples) == y) == report.chances).all()


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize(
    ("encode", "known"),
    [
        (lambda: layers.IntegerLookup(vocabulary=[7, *EFFECT], output_mode="one_hot"), "7"),
        (lambda: layers.Embedding(500, 2), "499"),
        (lambda: layers.Hashing(8, output_mode="one_hot"), "220"),
    ],
)
def test_every_kind_of_lookup_makes_a_category_unless_the_threat_orders_it(encode, known, saved, tmp_path):
    model = shop_network(encode())
    if saved:
        model.export(tmp_path / "model", verbose=False)
        model = tmp_path / "model"
    assert known in scenario(model, *shops(30), **ANY_SHOP).threat.schema.categories["shop"]
    ordered = scenario(model, *shops(30), epsilon=0.5, columns={"shop": {"direction": "up"}})
    assert "shop" in ordered.threat.schema.numbers


@pytest.mark.parametrize("library", ["one-hot", "histograms", "lightgbm", "lightgbm on strings"])
def test_an_estimator_s_codes_are_categories(library):
    lightgbm, (train, labels), (x, y) = pytest.importorskip("lightgbm"), shops(600, 1), shops(60)
    model, fitting, names = lightgbm.LGBMClassifier(n_estimators=20, verbose=-1, n_jobs=1), {}, {}
    if library == "one-hot":
        columns = make_column_transformer(
            (OneHotEncoder(handle_unknown="ignore"), ["shop"]), remainder="passthrough"
        )
        model = make_pipeline(columns, LogisticRegression())
    elif library == "histograms":
        model = HistGradientBoostingClassifier(max_iter=20, categorical_features=["shop"])
    elif library == "lightgbm":
        fitting = {"categorical_feature": ["shop"]}
    else:
        names = {"shop": pd.CategoricalDtype([*EFFECT])}
    model.fit(train.astype(names), labels, **fitting)
    report = mtd_tf.audit(model, x, y, threat=ANY_SHOP, **QUICK)

    def predict(rows):
        return model.predict(
            rows.assign(shop=rows.shop.where(rows.shop < 441)).astype(names) if names else rows
        )

    assert report.exhaustive and report.worst_case_accuracy < report.clean_accuracy
    assert (report.chances == right_in_every_shop(predict, x, y)).all()


def test_codes_in_a_matrix_are_not_moved_by_an_amount():
    x, y = shops(60)
    model = make_pipeline(make_column_transformer((OneHotEncoder(), [1])), LogisticRegression())
    with pytest.raises(mtd_tf.InputError, match=r"columns \[1\] of this matrix as categories"):
        scenario(model.fit(x.to_numpy(), y), x.to_numpy(), y, epsilon=5)


@pytest.mark.parametrize(("dtype", "width"), [(bool, 12), (np.uint8, 100), (int, 100), (float, 12)])
def test_a_matrix_of_flags_is_asked_about(dtype, width):
    x = (np.random.default_rng(0).random((40, width)) < 0.3).astype(dtype)
    y, model = x[:, 0].astype(int), LogisticRegression().fit(x, x[:, 0].astype(int))
    with pytest.raises(mtd_tf.InputError, match="all 0 or 1"):
        scenario(model, x, y, epsilon=1, norm="l0")
    assert "pixel" not in scenario(model, x, y, epsilon=1, range=[0, 1]).threat.describe()


def test_counts_are_no_pixels():
    x = np.random.default_rng(0).poisson(2, (40, 90))
    model = LogisticRegression().fit(x, y := (x[:, 0] > x[:, 1]) * 1)
    assert "pixel" not in scenario(model, x, y, epsilon=1).threat.describe()


def test_prose_is_never_searched_as_a_category():
    y = np.arange(120) % 2
    x = pd.DataFrame({"question": [f"what did you think of the film on day {row}" for row in range(120)]})
    x["answer"] = [
        f"I found it rather {('dull', 'fine')[label]} from seat {row}" for row, label in enumerate(y)
    ]
    x["stars"] = y + np.arange(120) % 3
    columns = make_column_transformer((TfidfVectorizer(), "question"), (TfidfVectorizer(), "answer"))
    model = make_pipeline(columns, LogisticRegression()).fit(x, y)
    for rows in (12, 120):
        with pytest.raises(mtd_tf.InputError, match=r"\['question', 'answer'\] hold free text"):
            scenario(model, x[:rows], y[:rows], epsilon=0.1)
    assert scenario(model, x, y, epsilon=0.1, columns={"stars": {}}).threat.movable == ["stars"]


TIMES = pd.DataFrame({"time": 1.7e9 + np.arange(200) / 2, "a": np.random.default_rng(0).random(200)})
SHIFTS = np.arange(200) // 25 % 2


def test_a_baseline_gets_every_digit_of_a_frame_and_of_a_file(tmp_path):
    trees = HistGradientBoostingClassifier(max_iter=20, min_samples_leaf=3).fit(TIMES, SHIFTS)
    network = keras.Sequential([keras.Input((2,)), layers.Dense(2)])
    network.save(tmp_path / "model.keras")
    TIMES.assign(label=SHIFTS).to_csv(tmp_path / "rows.csv", index=False)
    settings = {"threat.epsilon": 0.02, "threat.columns": {"a": {}}, "audit.effort": "quick"}
    from_file = mtd_tf.evaluate(
        tmp_path / "model.keras",
        data=tmp_path / "rows.csv",
        overrides=settings,
        baseline=trees,
        out=tmp_path / "out",
    )
    threat = {"epsilon": 0.02, "columns": {"a": {}}}
    in_memory = mtd_tf.audit(lambda x: (x.a > 0.5) * 1, TIMES, SHIFTS, threat=threat, baseline=trees, **QUICK)
    for row in (from_file.comparisons[0], in_memory.comparisons[0]):
        assert (row.clean_accuracy, row.worst_case_accuracy, row.basis) == (1, 1, "exhaustive")


def test_a_column_that_float32_blurs_is_not_exact_if_it_may_change():
    trees = HistGradientBoostingClassifier(max_iter=20, min_samples_leaf=3).fit(TIMES, SHIFTS)
    report = mtd_tf.audit(trees, TIMES, SHIFTS, threat={"epsilon": 0.02, "columns": {"time": {}}}, **QUICK)
    assert report.clean_accuracy == 1 and not report.exhaustive


def test_a_stretch_that_holds_no_float32_is_searched():
    x = pd.DataFrame({"amount": np.tile(np.arange(-9.75, 10), 10)})
    model = HistGradientBoostingClassifier(max_iter=10, learning_rate=1, min_samples_leaf=1)
    needle = pd.DataFrame({"amount": np.repeat([0.5, 0.5 + 1e-9, 0.5 + 2e-9], 10)})
    model.fit(pd.concat([x, needle]), y := np.r_[x.amount < -5, np.repeat([0, 1, 0], 10)])
    assert model.predict(needle)[::10].tolist() == [0, 1, 0]
    report = mtd_tf.audit(
        model, x, y[:200], threat={"epsilon": 1, "columns": {"amount": {"min": 0}}}, **QUICK
    )
    assert (report.exhaustive, report.clean_accuracy, report.worst_case_accuracy) == (True, 1, 0)


def test_scaled_trees_equal_brute_force_on_the_numbers_that_people_type():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"amount": rng.integers(0, 60, 150) / 10, "age": rng.normal(size=150)})
    y = (x.age + np.sin(9 * x.amount) > 0) * 1
    model = make_pipeline(StandardScaler(), RandomForestClassifier(7, random_state=0)).fit(x, y)
    threat = {"epsilon": 1, "columns": {"amount": {"min": 2, "max": 3}}}
    report = mtd_tf.audit(model, x, y, threat=threat, **QUICK)
    typed = np.all([model.predict(x.assign(amount=cents / 100)) == y for cents in range(200, 301)], axis=0)
    assert report.exhaustive and (report.chances <= typed).all()
    assert ((model.predict(report.examples) == y) == report.chances).all()


def test_a_column_that_cannot_be_traced_is_not_taken_as_unread():
    x, y = shops(200)
    x = x.assign(shop=x.shop.astype(float), noise=0.5)
    columns = make_column_transformer((StandardScaler(), ["amount"]))
    model = make_pipeline(FunctionTransformer(), columns, DecisionTreeClassifier()).fit(x, y)
    model.steps[0] = ("nothing", "passthrough")
    report = mtd_tf.audit(
        model, x[x.columns[::-1]], y, threat={"epsilon": 1, "columns": {"amount": {}}}, **QUICK
    )
    assert report.worst_case_accuracy == 0


def test_a_counterexample_to_an_exact_figure_is_a_hard_error(monkeypatch):
    x = pd.DataFrame({"a": np.arange(200.0) + 0.5})
    y = (x.a // 4 % 2).astype(int)
    monkeypatch.setattr(estimator, "cuts_of", lambda *_, **__: [np.zeros(0, np.float32)])
    with pytest.raises(ProofBroken, match="below the exact"):
        mtd_tf.audit(DecisionTreeClassifier().fit(x, y), x, y, epsilon=0.02, **QUICK)


def test_raw_margins_are_not_mistaken_for_an_answer_that_depends_on_the_batch():
    xgboost, (x, y) = pytest.importorskip("xgboost"), shops(200)
    model = xgboost.XGBClassifier(n_estimators=3, objective="binary:logitraw", n_jobs=1).fit(x, y)
    order = np.argsort(abs(model.predict_proba(x)[:, 1] - 0.5))
    report = mtd_tf.audit(
        model, x.iloc[order], y[order], threat={"epsilon": 0.05, "columns": {"amount": {}}}, **QUICK
    )
    assert (report.status, report.clean_accuracy) == ("ok", model.score(x, y))
