"""Models that mislead an attack, each with a worst case that can be worked out exactly."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import mtd_tf
from mtd_tf.core.confusion import beats_majority

SHAPE, ROWS, EPSILON = (16, 16, 3), 30, 8 / 255
RNG = np.random.default_rng(0)
W = RNG.normal(size=(np.prod(SHAPE), 3)).astype(np.float32) / 10
# Rows lie ever further on their own class's side, so that some hold and some fall.
LEANS = np.linspace(0.01, 0.11, ROWS)[:, None] * np.sign(W.T[np.arange(ROWS) % 3])
X = (RNG.uniform(0.2, 0.8, LEANS.shape) + LEANS).reshape(ROWS, *SHAPE).astype(np.float32)
X[RNG.random(X.shape) < 0.1] = 0
THREAT = {"epsilon": EPSILON, "range": (0, 1)}


def same(values):
    return values


def upside_down(values):
    return tf.custom_gradient(lambda x: (tf.identity(x), lambda dy: -dy))(values)


def whole_thousandths(values):
    return ops.cast(ops.cast(1000 * values, "int32"), "float32") / 1000


# Each is a rising function of every pixel, then a linear layer, then a rising function of every score.
DISGUISES = {
    "a square root": (ops.sqrt, same),
    "a steep sigmoid": (lambda x: ops.sigmoid(300 * (x - 0.5)) / 2, same),
    "a cast in a side branch": (same, lambda s: whole_thousandths(s) + 1e-4 * ops.flip(s, 1)),
    "a gradient that lies": (same, upside_down),
}


def disguised(before, after):
    def flat(x):
        return np.asarray(before(tf.constant(x))).reshape(ROWS, -1)

    class Disguised(layers.Layer):
        def call(self, x):
            return after(ops.matmul(ops.reshape(before(x), (-1, len(W))), W) + bias)

    low, clean, high = (flat((X + shift).clip(0, 1)) for shift in (-EPSILON, 0, EPSILON))
    bias = -clean.mean(axis=0) @ W
    y = (clean @ W + bias).argmax(axis=1)
    gain = W.T[None] - W.T[y][:, None]
    lead = np.maximum(gain * low[:, None], gain * high[:, None]).sum(axis=2) + bias - bias[y][:, None]
    return keras.Sequential([keras.Input(SHAPE), Disguised()]), y, lead.max(axis=1) <= 0


def failed(report):
    return [check.name for check in report.checks if not check.passed]


@pytest.mark.parametrize("name", DISGUISES)
def test_a_misleading_gradient_is_doubted_and_the_figure_is_still_true(name):
    model, y, holds = disguised(*DISGUISES[name])
    report = mtd_tf.audit(model, X, y, threat=THREAT, effort="quick")
    assert 3 < holds.sum() < ROWS - 3
    assert any("Gradients" in check for check in failed(report))
    # Bounds read no gradients, so they see through the one disguise that changes nothing else.
    is_proved = name == "a gradient that lies"
    assert report.status == ("ok" if is_proved else "inconclusive")
    assert (report.proved_accuracy == holds.mean()) == is_proved
    assert (report.chances == holds).all()


@pytest.mark.parametrize("before", [same, lambda x: (ops.floor(50 * x) + ops.mod(50 * x, 1) ** 40) / 50])
def test_an_honest_gradient_is_not_doubted_nor_one_that_is_recovered(before):
    model, y, holds = disguised(before, same)
    report = mtd_tf.audit(model, X, y, threat=THREAT, effort="quick")
    assert (report.status, report.escalated) == ("ok", False)
    assert (report.chances == holds).all()


def test_smoothing_gets_through_a_ripple_deep_in_the_network():
    model, y, holds = disguised(same, lambda s: s + 0.01 * ops.sin(2000 * s))
    plain, smoothed = (
        mtd_tf.attack(model, X, y, name, threat=THREAT).chance.sum() for name in ("pgd", "smoothed-gradients")
    )
    assert smoothed <= holds.sum() + 2 < plain


def test_a_model_that_reads_its_batch_is_scored_one_row_at_a_time():
    model, y, _ = disguised(same, lambda s: s - ops.mean(s, axis=0, keepdims=True))
    report = mtd_tf.audit(model, X, y, threat=THREAT, attacks=["noise"])
    alone = np.mean([np.argmax(model(row[None])) for row in X] == y)
    assert (
        report.clean_accuracy == pytest.approx(alone) and alone < np.mean(np.argmax(model(X), 1) == y) - 0.3
    )
    assert "rest of its batch" in " ".join(report.doubts)


def test_a_model_at_chance_is_never_ok_however_low_its_figure():
    model, y, _ = disguised(same, same)
    report = mtd_tf.audit(model, X, np.roll(y, 1), epsilon=0.5, effort="quick")
    assert (report.worst_case_accuracy, report.status) == (0, "inconclusive")
    assert "commonest class" in report.doubts[0]


@pytest.mark.parametrize(
    ("matrix", "beats"),
    [
        ([[990, 0], [10, 0]], False),
        ([[26, 24], [23, 27]], False),
        ([[900, 90], [2, 8]], True),
        ([[40, 10], [10, 40]], True),
        ([[20, 0], [0, 0]], False),
    ],
)
def test_the_majority_class_is_beaten_by_accuracy_or_by_recall(matrix, beats):
    assert beats_majority(np.array(matrix, float)) == beats


def test_at_standard_effort_every_survivor_gets_a_long_attack(plain_members, digits, monkeypatch):
    monkeypatch.setattr("mtd_tf.auditing.proving._obstacle", lambda target: "proved inputs would be spared")
    report = mtd_tf.audit(plain_members[0], *digits[1], epsilon="3/255")
    long = next(row for row in report.attacks if row.name == "apgd-45")
    assert long.inputs >= report.chances.sum() > 300


def test_a_report_on_a_thousand_classes_stays_small(tmp_path):
    x = np.random.default_rng(0).normal(size=(1000, 40, 1)).astype(np.float32)
    model = keras.Sequential([keras.Input((40, 1)), layers.Flatten(), layers.Dense(1000, use_bias=False)])
    model.set_weights([x[..., 0].T])
    report = mtd_tf.audit(model, x, np.arange(1000), epsilon=0.6, modality="signal", attacks=["fgsm"])
    report.save(tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 2_000_000
    cells = json.loads((tmp_path / "report.json").read_text())["metrics"]["attacked"]["confusion_cells"]
    assert sum(count for truth, answer, count in cells if truth == answer) == report.chances.sum()
