"""XGBoost's and LightGBM's own files and boosters, and thresholds. The oracle asks the library about every input."""

import json
import pickle
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV

import mtd_tf
from mtd_tf import InputError
from mtd_tf.subjects.catalog import open_subject
from mtd_tf.subjects.estimator import columns_for
from mtd_tf.subjects.operating_point import OperatingPoint

xgboost, lightgbm = pytest.importorskip("xgboost"), pytest.importorskip("lightgbm")
pytestmark = pytest.mark.usefixtures("blank_charts")

AMOUNTS, SHOPS = np.arange(1, 12) + 0.5, [" web", "bar", "inn"]
THREAT = {"epsilon": 1, "columns": {"Amount_paid": {"direction": "up", "max": 11.5}}}
SMALL = {"n_estimators": 8, "max_depth": 3, "n_jobs": 1}


def payments(rows, classes=2, seed=0):
    """Names and categories have spaces around them, one column counts the rows, and one has gaps."""
    rng = np.random.default_rng(seed)
    x = pd.DataFrame({"id": np.arange(rows), " amount paid ": rng.choice(AMOUNTS, rows)})
    x["shop"], x["age"] = pd.Categorical(rng.choice(SHOPS, rows), SHOPS), rng.normal(size=rows)
    risk = 3 * (x["shop"] == " web") + 2 * x["age"] - 0.3 * x[" amount paid "] + rng.normal(size=rows)
    x.loc[::7, "age"] = np.nan
    return x, np.digitize(risk, np.quantile(risk, np.linspace(0, 1, classes + 1)[1:-1]))


def fitted(library, x, y):
    """Early stopping leaves XGBoost with trees that it does not use."""
    if library == "lightgbm":
        return lightgbm.LGBMClassifier(**SMALL, learning_rate=0.4, verbose=-1).fit(x, y)
    model = xgboost.XGBClassifier(**SMALL, enable_categorical=True).fit(x, y)
    model.get_booster().set_attr(best_iteration="3")
    return model


def booster_of(model):
    return model.booster_ if hasattr(model, "booster_") else model.get_booster()


def worst_case(answer, x, y, counted):
    raised = (x.assign(**{" amount paid ": np.maximum(x[" amount paid "], amount)}) for amount in AMOUNTS)
    return np.all([answer(rows) == y for rows in raised], axis=0)[counted].mean()


@pytest.mark.parametrize(
    ("library", "file", "classes"),
    [("xgboost", "model.ubj", 2), ("lightgbm", "model", 3), ("xgboost", "m.pkl", 3)],
)
def test_a_file_is_audited_exactly_at_its_threshold(library, file, classes, tmp_path, cli):
    model, (x, y) = fitted(library, *payments(400, classes)), payments(90, classes, seed=1)
    saved = tmp_path / ("saved.json" if file == "m.pkl" else "saved.ubj")
    booster_of(model).save_model(saved)
    saved.rename(tmp_path / file)
    x.assign(label=y, note="unread")[["note", "age", "label", "shop", " amount paid ", "id"]].to_csv(
        tmp_path / "rows.csv", index=False
    )
    options = [
        "--data",
        tmp_path / "rows.csv",
        "--set",
        f"threat={json.dumps(THREAT)}",
        "--out",
        tmp_path / "out",
    ]
    done = cli("evaluate", tmp_path / file, *options, "--benign", 0, "--threshold", 0.3, "--effort", "quick")
    assert done.exit_code == 0, done.stderr
    report = json.loads((tmp_path / "out" / "report.json").read_text())

    def answer(rows):
        chances = model.predict_proba(rows)
        return np.where(chances[:, 1:].sum(axis=1) >= 0.3, 1 + chances[:, 1:].argmax(axis=1), 0)

    assert report["exhaustive"] and report["clean_accuracy"] == pytest.approx((answer(x) == y)[y > 0].mean())
    assert report["worst_case_accuracy"] == pytest.approx(worst_case(answer, x, y, y > 0))
    assert report["worst_case_accuracy"] < report["clean_accuracy"]
    assert report["detection"]["false_alarm_rate"] == pytest.approx((answer(x) > 0)[y == 0].mean())
    assert {column["name"] for column in report["columns"]["ranking"]} == {"id", "amount paid", "shop", "age"}


def test_an_epsilon_that_would_change_nothing_is_refused(tmp_path):
    x, y = payments(200)
    model, rows = fitted("xgboost", x, y), x.assign(label=y)
    model.save_model(file := tmp_path / "model.json")
    threat = {"columns": {"amount paid": {"by": 2}, "shop": {}}}
    given = {"data": rows, "out": tmp_path / "out", "overrides": {"threat": threat | {"epsilon": 0.2}}}
    for call in (
        lambda: mtd_tf.audit(model, x, y, threat=threat, epsilon=0.05),
        lambda: mtd_tf.attack(model, x, y, "square", threat=threat, epsilon=0.2),
        lambda: mtd_tf.evaluate(file, **given),
        lambda: mtd_tf.train({"pool": {"architectures": ["trees"]}}, **given),
    ):
        with pytest.raises(InputError, match="Epsilon would have no effect"):
            call()


@pytest.mark.parametrize("library", ["xgboost", "lightgbm"])
def test_a_booster_without_names_gets_a_threshold_for_its_false_alarms(library):
    (train, labels), (x, y) = payments(400), payments(100, seed=1)
    numbers = [" amount paid ", "age"]
    model, x = fitted(library, train[numbers].to_numpy(), labels), x[numbers]
    report = mtd_tf.audit(booster_of(model), x, y, threat=THREAT, benign=0, false_alarms=0.1, effort="quick")
    assert "can query (branch and bound)" in report.findings().text()
    point = report.sections["threshold"]
    worst = worst_case(
        lambda rows: model.predict_proba(rows.to_numpy())[:, 1] >= point["threshold"], x, y, y > 0
    )
    assert report.exhaustive and report.worst_case_accuracy == pytest.approx(worst)
    assert (
        0 < report.false_alarm_rate <= 0.1
        and "on the 50 benign test rows" in report.findings().text().replace("\n  ", " ")
    )


def test_false_alarms_are_set_on_validation_rows_and_a_file_is_a_baseline(tmp_path):
    (train, labels), (x, y) = payments(400), payments(150, seed=1)
    numbers, part = [" amount paid ", "age"], np.resize(["validation", "test", "validation"], len(y))
    model = fitted("lightgbm", train[numbers].to_numpy(), labels)
    model.booster_.save_model(tmp_path / "model.txt")
    fitted("xgboost", train[numbers[::-1]], labels).save_model(tmp_path / "today.json")
    x[["id", *numbers]].assign(label=y, part=part).to_csv(tmp_path / "rows.csv", index=False)
    options = {"data": tmp_path / "rows.csv", "out": tmp_path / "out", "baseline": tmp_path / "today.json"}
    settings = {"threat": THREAT, "data.split": "part", "decision.false_alarms": 0.2, "audit.benign": "0"}
    with pytest.raises(InputError, match="takes 2 columns and has no names for them, and the data has 3"):
        mtd_tf.evaluate(tmp_path / "model.txt", overrides=settings, **options)
    settings |= {"table.columns.id": "ignore", "audit.effort": "quick"}
    report = mtd_tf.evaluate(tmp_path / "model.txt", overrides=settings, **options)
    point = report.sections["threshold"]
    alarms = model.predict_proba(x[numbers].to_numpy())[:, 1] >= point["threshold"]
    assert point["set_on"] == "validation" and 0.1 < alarms[(part == "validation") & (y == 0)].mean() <= 0.2
    assert report.false_alarm_rate == pytest.approx(alarms[(part == "test") & (y == 0)].mean())
    assert report.comparisons[0].basis == "exhaustive"


@pytest.mark.parametrize("is_tuned", [False, True])
def test_scikit_learns_thresholds_keep_the_result_exact(is_tuned):
    (train, labels), (x, y) = payments(300), payments(60, seed=1)
    train, x = (rows[[" amount paid ", "age"]].fillna(0) for rows in (train, x))
    trees = GradientBoostingClassifier(n_estimators=8, random_state=0).fit(train, labels)
    model = FixedThresholdClassifier(FrozenEstimator(trees), threshold=0.35, pos_label=0).fit(train, labels)
    if is_tuned:
        model = TunedThresholdClassifierCV(trees, scoring="f1", cv=2).fit(train, labels)
    report = mtd_tf.audit(model, x, y, threat=THREAT, effort="quick")
    assert (model.predict(x) != trees.predict(x)).any()
    assert report.exhaustive and report.worst_case_accuracy == pytest.approx(
        worst_case(model.predict, x, y, y >= 0)
    )


@pytest.mark.parametrize(("classes", "benign"), [(2, 0), (2, 1), (3, 1)])
@pytest.mark.parametrize("share", [0.02, 0.3, 0.99])
def test_a_threshold_is_the_most_sensitive_within_the_false_alarms(classes, benign, share):
    rng = np.random.default_rng(0)
    chances = rng.dirichlet(np.ones(classes), 40).astype(np.float32)[rng.integers(40, size=100)]
    alarms = OperatingPoint(0, benign).within(share, chances, "test").answers(chances) != benign
    next_alarms = chances[:, benign] <= chances[~alarms, benign].min()
    assert alarms.mean() <= share < next_alarms.mean()


def test_a_table_has_the_default_threat_of_a_run_on_every_column():
    x, y = payments(60)
    x = x[[" amount paid ", "shop", "age"]]
    report = mtd_tf.audit(lambda rows: (rows["age"] > 0).to_numpy(int), x, y, benign=0, attacks=["noise"])
    assert (report.epsilon, report.exempt) == (0.05, "0")
    changed = report.examples.compare(x).index
    assert len(changed) and (y[changed] == 1).all()


def test_the_closest_spelling_of_a_name_wins():
    x = pd.DataFrame(np.eye(3), columns=[" a b", "A b", "c"])
    model = lightgbm.LGBMClassifier(verbose=-1, n_estimators=1).fit(x, [0, 1, 0])
    assert columns_for(model, pd.DataFrame(columns=["C ", "A b", "a b"])) == ["a b", "A b", "C "]
    with pytest.raises(InputError, match="several could be"):
        columns_for(model, pd.DataFrame(columns=["c", "AB", "ab"]))


@pytest.mark.parametrize("file", ["model.json", "model.ubj", "model.txt"])
def test_a_file_survives_an_editor_and_is_refused_wherever_it_is_cut(file, tmp_path, monkeypatch):
    library, path, (x, y) = "lightgbm" if "txt" in file else "xgboost", tmp_path / file, payments(200)
    booster_of(model := fitted(library, x, y)).save_model(path)
    whole = path.read_bytes()
    for length in [*range(40, len(whole), len(whole) // 25), len(whole) - 2]:
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match="cut short"):
            open_subject(path)
    text = json.dumps(json.loads(whole), indent=1).encode() if "json" in file else whole
    path.write_bytes(whole if "ubj" in file else b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"))
    np.testing.assert_array_equal(open_subject(path)._estimator.predict_proba(x), model.predict_proba(x))
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(InputError, match=f"pip install {library}"):
        open_subject(path)


def test_what_is_no_classifier_is_refused(tmp_path):
    x, y = np.random.default_rng(0).normal(size=(40, 2)), np.arange(40) % 2
    trees = xgboost.XGBClassifier(**SMALL).fit(x, y).get_booster()
    files = {
        "config.json": (trees.save_config().encode(), "no model"),
        "dump.json": (json.dumps(trees.get_dump(dump_format="json")).encode(), "dump_model"),
        "notes.txt": (b"", "no model"),
        "model.bin": (pickle.dumps(trees), "pickle.*save_model"),
        "model.joblib": (b"x\x9c", "pickle.*save_model"),
    }
    for name, (content, message) in files.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match=message):
            open_subject(tmp_path / name)
    for model, message in (
        (xgboost.XGBRegressor(**SMALL).fit(x, y), "a regressor"),
        (lightgbm.LGBMRegressor(**SMALL, verbose=-1).fit(x, y), "a regressor"),
        (xgboost.XGBRanker(**SMALL).fit(x, y, group=[40]), "a ranking model"),
        (lightgbm.LGBMRanker(**SMALL, verbose=-1).fit(x, y, group=[40]), "a ranking model"),
        (xgboost.XGBClassifier(**SMALL).fit(x, np.c_[y, y]), "several outputs"),
    ):
        with pytest.raises(InputError, match=message):
            open_subject(booster_of(model))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 50}, "between 0 and 1"),
        ({"threshold": 0.5, "false_alarms": 0.1, "benign": 0}, "not both"),
        ({"false_alarms": 0.1}, "raises no alarm"),
        ({"false_alarms": 0.001, "benign": 0}, "at least 1,000 benign test rows"),
        ({"threshold": 0.5}, "more than two classes"),
    ],
)
def test_a_threshold_that_cannot_be_set_is_refused(options, message):
    x, y = payments(60, classes=3)
    with pytest.raises(InputError, match=message):
        mtd_tf.audit(booster_of(fitted("lightgbm", x, y)), x, y, **options)
