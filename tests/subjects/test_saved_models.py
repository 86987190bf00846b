"""A SavedModel as the subject of an audit, and files and estimators as a run's baseline."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from sklearn.linear_model import LogisticRegression

import mtd_tf
from mtd_tf.subjects.catalog import open_subject

RNG = np.random.default_rng(0)
WEIGHTS = RNG.normal(size=(36, 1)).astype("float32")
PIXELS = RNG.integers(60, 196, (48, 6, 6, 1), np.uint8)
MARGINS = ((PIXELS.reshape(48, -1) - 128.0) @ WEIGHTS)[:, 0]


def exported(folder, raw, scores):
    keras.Model(raw, scores).export(folder, verbose=False)
    return folder


def test_gradients_pass_a_cast_and_a_saturated_softmax_inside_the_graph(tmp_path):
    raw = keras.Input((6, 6, 1), dtype="uint8")
    margin = (layers.Flatten()(ops.cast(raw, "float32")) - 128) @ (50 * WEIGHTS)
    folder = exported(tmp_path / "saved", raw, ops.softmax(ops.concatenate([-margin, margin], 1)))
    data, overrides = (
        (PIXELS, (MARGINS > 0).astype(int)),
        {"threat.epsilon": "5/255", "audit.effort": "quick"},
    )
    report = mtd_tf.evaluate(folder, data=data, overrides=overrides, out=tmp_path / "out")
    holds = abs(MARGINS) > 5 * abs(WEIGHTS).sum()
    assert (report.status, report.name) == ("ok", "saved") and len(report.checks) > 3
    assert (report.chances == holds).all()
    assert (mtd_tf.attack(folder, *data, "fgsm", epsilon="5/255").chance == holds).all()


def test_named_inputs_keep_their_places(tmp_path):
    raw = {"z": keras.Input((2,), name="z"), "a": keras.Input((2,), name="a")}
    folder = exported(tmp_path, raw, ops.sigmoid((3 * raw["z"] + raw["a"]) @ np.ones((2, 1), "float32")))
    x = {name: RNG.normal(size=(30, 2)).astype("float32") for name in raw}
    margins = (3 * x["z"] + x["a"]).sum(axis=1)
    outcome = mtd_tf.attack(folder, x, (margins > 0).astype(int), "pgd", epsilon=0.25)
    assert (outcome.chance == (abs(margins) > 2)).all()


def test_a_graph_without_gradients_is_only_queried(tmp_path):
    raw = keras.Input((2,))
    folder = exported(tmp_path, raw, ops.one_hot(ops.argmax(ops.abs(raw), axis=1), 2))
    x = RNG.normal(size=(30, 2)).astype("float32")
    report = mtd_tf.audit(folder, x, abs(x).argmax(axis=1), epsilon=0.1, effort="quick")
    assert not open_subject(folder).has_weights
    assert report.status == "inconclusive"
    assert report.worst_case_accuracy < 1


@pytest.mark.parametrize("kind", ["file", "estimator"])
def test_a_baseline_is_attacked_on_the_audited_inputs(kind, tmp_path):
    def linear(dtype, scale):
        raw = keras.Input((6, 6, 1), dtype=dtype)
        return keras.Model(raw, (layers.Flatten()(ops.cast(raw, "float32")) * scale - 128) @ WEIGHTS)

    y, baseline = (MARGINS > 0).astype(int), tmp_path / "floats"
    linear("float32", 255).export(baseline, verbose=False)
    if kind == "estimator":
        baseline = LogisticRegression().fit(np.eye(2, 36), [0, 1])
        baseline.coef_, baseline.intercept_ = WEIGHTS.T.astype(float), -128 * WEIGHTS.sum(axis=0, dtype=float)
    report = mtd_tf.audit(linear("uint8", 1), PIXELS, y, epsilon="5/255", effort="quick", baseline=baseline)
    row, own = report.comparisons
    assert (row.basis, row.clean_accuracy) == ({"file": "weights", "estimator": "queries"}[kind], 1)
    assert (
        row.worst_case_accuracy == own.worst_case_accuracy == (abs(MARGINS) > 5 * abs(WEIGHTS).sum()).mean()
    )
