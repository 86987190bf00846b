"""One network, dressed in the ways that hide gradients or change its input, keeps one worst case.

The network is linear, so that worst case is known exactly.
"""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import mtd_tf
from tests.networks import linear_on_images, linear_weights, linear_worst_case, trained

OPTIONS = {"epsilon": 25 / 255, "effort": "quick", "samples": 120}


@pytest.fixture(scope="module")
def digits(digits):
    """Only as many test images as are attacked."""
    return digits[0], tuple(part[: OPTIONS["samples"]] for part in digits[1])


@pytest.fixture(scope="module")
def weights(digits):
    return linear_weights(*digits[0])


@pytest.fixture(scope="module")
def core(weights):
    return linear_on_images(*weights, dtype="float32")


@pytest.fixture(scope="module")
def reference(weights, digits):
    exact = linear_worst_case(*weights, *digits[1], levels=25)
    assert 0.2 < exact < linear_worst_case(*weights, *digits[1], levels=0) - 0.15
    return exact


class Subclassed(keras.Model):
    def __init__(self, core):
        super().__init__()
        self.core = core

    def call(self, x):
        return self.core(x)


class NoGradient(layers.Layer):
    def call(self, x):
        return tf.custom_gradient(lambda x: (tf.identity(x), lambda dy: 0 * dy))(x)


KEY = np.random.default_rng(0).integers(256, size=(8, 8, 1), dtype=np.uint8)
DRESSES = {
    "none": ("float32", lambda core, x: core(x)),
    "large logits": ("float32", lambda core, x: 300 * core(x)),
    "saturated softmax": ("float32", lambda core, x: layers.Softmax()(300 * core(x))),
    "averaged softmax": ("float32", lambda core, x: layers.Average()([ops.softmax(core(x))] * 2)),
    "rounding": ("float32", lambda core, x: core(ops.round(255 * x) / 255)),
    "a cast to bytes": (
        "float32",
        lambda core, x: core(ops.cast(ops.cast(255 * x + 0.5, "uint8"), "float32") / 255),
    ),
    "rounding deep inside": ("float32", lambda core, x: ops.round(1000 * core(x))),
    "uint8": ("uint8", lambda core, x: core(layers.Rescaling(1 / 255)(x))),
    "uint8 and a resize": (
        "uint8",
        lambda core, x: core(layers.Rescaling(1 / 255)(layers.Resizing(8, 8)(x))),
    ),
    "a key, undone": (
        "uint8",
        lambda core, x: core(layers.Rescaling(1 / 255)(mtd_tf.KeyedXOR(KEY)(mtd_tf.KeyedXOR(KEY)(x)))),
    ),
}


def dressed(core, dtype, dress):
    raw = keras.Input((8, 8, 1), dtype=dtype)
    return keras.Model(raw, dress(core, raw))


@pytest.mark.parametrize("name", DRESSES)
def test_the_worst_case_does_not_depend_on_the_dress(name, core, reference, digits):
    (x, y), (dtype, dress) = digits[1], DRESSES[name]
    report = mtd_tf.audit(dressed(core, dtype, dress), x if dtype == "uint8" else x / 255, y, **OPTIONS)
    assert report.status == "ok"
    assert report.worst_case_accuracy == pytest.approx(reference, abs=0.01)


def test_a_subclassed_model_and_one_hot_labels(core, reference, digits):
    x, y = digits[1]
    report = mtd_tf.audit(Subclassed(core), (x / 255).astype(np.float32), np.eye(10)[y], **OPTIONS)
    assert report.worst_case_accuracy == pytest.approx(reference, abs=0.01)


def test_bytes_are_scaled_to_the_range_that_a_float_model_wants(core, reference, digits):
    def useless_outside_0_to_1(core, x):
        outside = ops.sum(layers.Flatten()(ops.relu(-x) + ops.relu(x - 1)), axis=1, keepdims=True)
        return core(x) + outside * np.arange(10, dtype=np.float32)

    report = mtd_tf.audit(dressed(core, "float32", useless_outside_0_to_1), *digits[1], **OPTIONS)
    assert "0 to 1" in report.threat
    assert report.worst_case_accuracy == pytest.approx(reference, abs=0.01)


def test_gradients_that_cannot_be_recovered_bring_queries_and_doubt(core, reference, digits, monkeypatch):
    monkeypatch.setattr("mtd_tf.auditing.proving._obstacle", lambda target: "it is switched off")
    model, (x, y) = dressed(core, "float32", lambda core, x: NoGradient()(core(x))), digits[1]
    report = mtd_tf.audit(model, x / 255, y, **OPTIONS)
    assert report.escalated and report.status == "inconclusive"
    assert reference - 1e-9 <= report.worst_case_accuracy < reference + 0.1


def test_a_single_sigmoid(digits):
    (x, y), (test_x, test_y) = digits
    logit = trained(x, y % 2)
    sigmoid = dressed(logit, "uint8", lambda core, x: layers.Activation("sigmoid")(50 * core(x)))
    options = OPTIONS | {"attacks": ["pgd"]}
    first, second = (mtd_tf.audit(model, test_x, test_y % 2, **options) for model in (logit, sigmoid))
    assert first.clean_accuracy == second.clean_accuracy > 0.85
    assert first.worst_case_accuracy == pytest.approx(second.worst_case_accuracy, abs=0.01)
    assert first.worst_case_accuracy < 0.7


@pytest.mark.usefixtures("brief_audits")
def test_a_model_with_noise_of_its_own_is_inconclusive(core, digits):
    class Noisy(layers.Layer):
        def call(self, x):
            return x + tf.random.normal(tf.shape(x), stddev=0.02)

    model = dressed(core, "float32", lambda core, x: core(Noisy()(x)))
    report = mtd_tf.audit(model, digits[1][0] / 255, digits[1][1], **{**OPTIONS, "samples": 30})
    assert "random itself" in " ".join(report.doubts)


def test_flat_pixels_as_floats_are_still_pixels(core, reference, digits):
    flat = keras.Sequential([keras.Input((64,)), layers.Reshape((8, 8, 1)), layers.Rescaling(1 / 255), core])
    x, y = digits[1][0].reshape(-1, 64).astype(np.float32), digits[1][1]
    assert mtd_tf.audit(flat, x, y, **OPTIONS).worst_case_accuracy == pytest.approx(reference, abs=0.01)
    with pytest.raises(mtd_tf.InputError, match="share of that range or an amount"):
        mtd_tf.audit(flat, x - 0.5, y, **OPTIONS)


def test_a_users_ensemble_is_audited_as_it_answers(core, digits):
    class Contrary(keras.Model):
        def __init__(self):
            super().__init__()
            self.members = [core]

        def call(self, x):
            return -self.members[0](x)

    assert (
        mtd_tf.audit(
            Contrary(), digits[1][0] / 255, digits[1][1], epsilon=0.1, attacks=["noise"]
        ).clean_accuracy
        < 0.2
    )


@pytest.mark.parametrize(
    ("dress", "message"),
    [
        (
            lambda core, x: (ops.sigmoid(core(x)[:, :1]) + ops.sigmoid(core(x)[:, 1:2])) / 2,
            "where its classes divide",
        ),
        (lambda core, x: [core(x), -core(x)], "one output"),
    ],
)
def test_an_output_that_cannot_be_read_is_refused(core, digits, dress, message):
    with pytest.raises(mtd_tf.InputError, match=message):
        mtd_tf.audit(dressed(core, "float32", dress), digits[1][0] / 255, digits[1][1] % 2, **OPTIONS)
