"""Bounds hold for every supported layer, and an unknown layer gives none."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import mtd_tf
from mtd_tf import KeyedXOR
from mtd_tf.attacks.classifier import Classifier
from mtd_tf.defense.calibration import Reading
from mtd_tf.modalities.image.layers import ScalePixels
from mtd_tf.modalities.image.threat import PixelThreat
from mtd_tf.modalities.table.members.architectures import EitherAlarm
from mtd_tf.modalities.table.members.layers import EmbedNumbers, SharedEnsemble
from mtd_tf.proofs.crown import Crown
from mtd_tf.proofs.propagation import why_not
from mtd_tf.proofs.provers import MemberProver
from mtd_tf.threats.base import NoProof
from mtd_tf.threats.box import BoxThreat, FewFeaturesThreat

ACTIVATIONS = (
    "relu relu6 leaky_relu elu selu gelu silu sigmoid hard_sigmoid tanh softplus softsign exponential"
)


class Doubling(layers.Dense):
    def call(self, x):
        return 2 * super().call(x) ** 2


class Jitter(layers.Layer):
    """Random only near zero, where the clean inputs need not be."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.seed = keras.random.SeedGenerator(1)

    def call(self, x):
        return x + keras.random.normal((1,), seed=self.seed) * keras.ops.relu(1 - keras.ops.abs(x))


class Drift(layers.Layer):
    """Changes with the number of calls."""

    def build(self, shape):
        self.calls = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x):
        self.calls.assign_add(1.0)
        return x + keras.ops.relu(self.calls - 1000)


def odd(function):
    return layers.Lambda(function, output_shape=lambda shape: shape, name="odd")


def side_by_side(*makers):
    return lambda x: layers.Concatenate()([layers.Flatten()(make()(x)) for make in makers])


def merged(kind):
    return lambda: lambda x: kind()([x, layers.Conv2D(2, 1)(x)])


def on_sequence(make):
    return lambda: lambda x: make()(layers.Reshape((4, 8))(x))


LAYERS = {
    "activations": side_by_side(
        *(lambda a=a: layers.Conv2D(1, 3, activation=a) for a in ACTIVATIONS.split())
    ),
    "rectifiers": side_by_side(layers.PReLU, lambda: layers.ReLU(0.5, 0.1, 0.2), lambda: layers.ReLU(0.3)),
    "convolutions": side_by_side(
        lambda: layers.Conv2D(3, 3, 2, "same", activation="relu"),
        lambda: layers.DepthwiseConv2D(2),
        lambda: layers.SeparableConv2D(2, 2),
        on_sequence(lambda: layers.Conv1D(2, 2, padding="causal")),
    ),
    "dilation": layers.Conv2D(2, 2, dilation_rate=2, activation="relu"),
    "pooling": side_by_side(
        lambda: layers.MaxPooling2D(2),
        lambda: layers.AveragePooling2D(3, 2, "same"),
        layers.GlobalAveragePooling2D,
        layers.GlobalMaxPooling2D,
        on_sequence(lambda: layers.MaxPooling1D(2)),
    ),
    "normalisation": side_by_side(
        layers.BatchNormalization,
        lambda: layers.Normalization(mean=[1, 2], variance=[3, 0.5]),
        lambda: layers.Rescaling(-2, 1),
        lambda: layers.Dropout(0.5),
    ),
    "layer normalisation": layers.LayerNormalization(axis=[1, 2, 3]),
    "shapes": side_by_side(
        layers.ZeroPadding2D,
        lambda: layers.Cropping2D(1),
        lambda: layers.Permute((2, 3, 1)),
        layers.UpSampling2D,
    ),
    "resizing": side_by_side(
        lambda: layers.Resizing(3, 7),
        lambda: layers.Resizing(2, 3, crop_to_aspect_ratio=True),
        lambda: layers.UpSampling2D(interpolation="bilinear"),
    ),
    "merges": side_by_side(
        *map(
            merged,
            (layers.Add, layers.Subtract, layers.Average, layers.Multiply, layers.Maximum, layers.Minimum),
        )
    ),
    "recurrent": side_by_side(
        *(
            on_sequence(lambda kind=kind: kind(2, unroll=True))
            for kind in (layers.SimpleRNN, layers.LSTM, layers.GRU)
        )
    ),
    "tables": side_by_side(
        lambda: lambda x: SharedEnsemble((5, 4), 3, 0.1)(layers.Flatten()(x)),
        lambda: lambda x: EmbedNumbers("piecewise", 3, 8)(layers.Flatten()(x)),
        lambda: lambda x: EmbedNumbers("periodic", 3, 8)(layers.Flatten()(x)),
        lambda: lambda x: EitherAlarm(0)(layers.Flatten()(x)),
        lambda: layers.Lambda(tf.sin),
    ),
    "shapes that are read in the graph": side_by_side(
        lambda: odd(lambda x: x[..., ::-1] / tf.cast(tf.shape(x)[1], tf.float32)),
        lambda: layers.Lambda(lambda x: tf.reshape(x, (tf.shape(x)[0], 32)) + tf.ones((tf.shape(x)[0], 1))),
        lambda: layers.Lambda(lambda x: tf.tensordot(x, tf.ones((2, 3)), 1)),
    ),
    "own code": side_by_side(
        lambda: Doubling(2), lambda: layers.Lambda(lambda x: tf.round(3 * x) - tf.abs(x))
    ),
}


def network(hidden, rng, shape=(4, 4, 2), dtype="float32", last=None):
    x = keras.Input(shape, dtype=dtype)
    features = layers.Dense(6, activation="relu")(layers.Flatten()(hidden(x)))
    model = keras.Model(x, layers.Dense(3, activation=last)(features))
    for weight in model.weights:
        if weight.dtype == "float32":
            values = rng.normal(0, 1 / np.sqrt(np.prod(weight.shape[:-1])), weight.shape)
            weight.assign(np.abs(values) + 0.1 if "variance" in weight.name else values)
    return model


def bounds(model, threat, x, y):
    """The interval bound and the linear one, on the lead of `y` over the next class."""
    cover, rival = threat.cover(model, x), (y + 1) % 3
    prover = MemberProver(cover, Reading())
    return prover.interval_leads(cover, y)[np.arange(len(y)), rival], prover.linear_leads(cover, y, rival)


def tuned(prover, cover, y, steps=3):
    """CROWN's bound on the same lead."""
    matrices, weights = prover.matrices(cover), np.eye(3)[y] - np.eye(3)[(y + 1) % 3]
    crowns = (Crown(matrices, cover.take([row])) for row in range(len(y)))
    return np.array([crown.tuned_bound(one, steps) for crown, one in zip(crowns, weights, strict=True)])


def lead(model, x, y):
    logits = np.asarray(model(x))
    return logits[np.arange(len(x)), y] - logits[np.arange(len(x)), (y + 1) % 3]


@pytest.mark.parametrize("name", LAYERS)
def test_no_allowed_input_goes_below_a_bound(name):
    rng = np.random.default_rng(0)
    model = network(LAYERS[name], rng)
    x, y = rng.normal(size=(12, 4, 4, 2)).astype(np.float32), rng.integers(3, size=12)
    cover = BoxThreat(1).cover(model, x)
    sizes = np.geomspace(1e-5, 0.3, 12, dtype=np.float32)[:, None, None, None]
    cover.low[:], cover.high[:] = x - sizes, x + sizes
    prover, rival = MemberProver(cover, Reading()), (y + 1) % 3
    bound = np.fmax(
        prover.interval_leads(cover, y)[np.arange(12), rival], prover.linear_leads(cover, y, rival)
    )

    @tf.function(autograph=False)
    def slope(z):
        logits = model(z)
        return tf.gradients(tf.gather(logits, y, batch_dims=1) - tf.gather(logits, rival, batch_dims=1), z)[0]

    tried = [x]
    for _ in range(10):
        tried.append(np.clip(tried[-1] - sizes * np.sign(slope(tried[-1])), cover.low, cover.high))
    tried += [np.where(rng.random(x.shape) < 0.5, cover.low, cover.high) for _ in range(50)]
    found = lead(model, np.concatenate(tried), np.tile(y, len(tried))).reshape(-1, 12).min(axis=0)
    assert (bound <= found).all()
    assert bound[0] > found[0] - 0.05
    by_crown = tuned(prover, cover.take(slice(0, None, 9)), y[::9], steps=0)
    assert (by_crown <= found[::9]).all()
    assert by_crown[0] > found[0] - 0.05


def test_the_linear_pass_is_exact_where_intervals_are_not():
    rng = np.random.default_rng(1)
    model = keras.Sequential([keras.Input((5,)), layers.Dense(20), layers.Dense(20), layers.Dense(3)])
    x, y = rng.normal(size=(6, 5)).astype(np.float32), rng.integers(3, size=6)
    kernel = np.linalg.multi_dot([layer.kernel.numpy() for layer in model.layers])
    apart, clean = (kernel[:, y] - kernel[:, (y + 1) % 3]).T, lead(model, x, y)
    for threat, loss in (
        (BoxThreat(0.5), 0.5 * np.abs(apart).sum(axis=1)),
        (BoxThreat(0.5, "l2"), 0.5 * np.linalg.norm(apart, axis=1)),
        (
            FewFeaturesThreat(2, value_range=(-9, 9)),
            np.sort(9 * np.abs(apart) + apart * x)[:, -2:].sum(axis=1),
        ),
    ):
        by_intervals, linear = bounds(model, threat, x, y)
        assert (linear <= clean - loss).all()
        np.testing.assert_allclose(linear, clean - loss, atol=0.01)
        assert (by_intervals < linear - 0.1).all()


@pytest.mark.parametrize("keyed", [False, True])
def test_bounds_behind_a_key_or_a_dead_zone_hold_for_every_byte(keyed):
    rng = np.random.default_rng(2)
    key = KeyedXOR(rng.integers(256, size=(1, 3, 1))) if keyed else layers.Identity()
    model = network(lambda x: ScalePixels(dead_zone=0.3 * (not keyed))(key(x)), rng, (1, 3, 1), "uint8")
    x, y = rng.integers(256, size=(40, 1, 3, 1), dtype=np.uint8), rng.integers(3, size=40)
    moves = np.reshape([*itertools.product(range(-6, 7), repeat=3)], (-1, 1, 1, 3, 1))
    every = (x + moves).clip(0, 255).astype(np.uint8).reshape(-1, 1, 3, 1)
    least = lead(model, every, np.tile(y, len(moves))).reshape(-1, 40).min(axis=0)
    bound = np.fmax(*bounds(model, PixelThreat(6 / 255), x, y))
    assert (bound <= least).all()
    assert np.median(least - bound) < 1e-3
    cover = PixelThreat(6 / 255).cover(model, x[:10])
    by_crown = tuned(MemberProver(cover, Reading()), cover, y[:10])
    assert (by_crown <= least[:10]).all() and np.median(least[:10] - by_crown) < 1e-3


@pytest.mark.usefixtures("optimised_graphs")
def test_rounding_is_allowed_for():
    """In exact arithmetic class 0 leads everywhere. In float32, adding 2**25 rounds 2.1 up to 4, and 1.7 down to 0."""
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1), layers.Dense(3)])
    model.set_weights(
        [np.ones((1, 1)), np.array([2.0**25]), np.array([[1.0, 0, 0]]), np.array([-(2.0**25), 0.5, 0])]
    )
    x, y = np.float32([[2.1]]), np.array([0])
    assert lead(model, x - 0.4, y) < 0 < lead(model, x, y)
    assert np.fmax(*bounds(model, BoxThreat(0.5), x, y)) < 0
    cover = BoxThreat(0.5).cover(model, x)
    assert tuned(MemberProver(cover, Reading()), cover, y) < 0


def test_a_bound_that_is_not_a_number_proves_nothing():
    model = network(lambda x: layers.ReLU()(layers.Lambda(tf.math.log)(x)), np.random.default_rng(0), (2,))
    assert (np.array(bounds(model, BoxThreat(1), np.float32([[0.5, 3]]), np.array([0]))) == -np.inf).all()


@pytest.mark.parametrize(
    "layer",
    [
        layers.LSTM(2, name="odd"),
        layers.Softmax(name="odd"),
        layers.Lambda(tf.tan, name="odd"),
        layers.Dense(2, dtype="mixed_bfloat16", name="odd"),
        layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x), 0, 1e-9), name="odd"),
        layers.Lambda(lambda x: tf.cast(tf.cast(x, tf.uint8), tf.float32), name="odd"),
        layers.Conv1D(2, 1, groups=2, name="odd"),
        odd(lambda x: tf.image.resize(x[..., None], (3, 2), "bicubic")[..., 0]),
        Jitter(name="odd"),
        Drift(name="odd"),
        odd(lambda x: x + keras.random.uniform(tf.shape(x), seed=1)),
        odd(lambda x: x - tf.nn.relu(tf.reduce_max(x, axis=0) - 9)),
        odd(lambda x: x + 0.001 * x[:1]),
        odd(lambda x: x + 0.001 * x[::-1]),
        odd(lambda x: x + 0.001 * tf.reverse(x, [-3])),
        odd(lambda x: tf.concat([x[:500], -x[500:]], axis=0)),
        odd(lambda x: tf.reshape(tf.transpose(x, (1, 0, 2)), (-1, 3, 2))),
        odd(lambda x: tf.reshape(tf.reshape(x, (-1, 12))[:, ::-1], (-1, 3, 2))),
        odd(lambda x: x - tf.nn.relu(tf.cast(tf.shape(x)[0], tf.float32) - 500)),
        odd(lambda x: x / tf.reduce_sum(tf.ones_like(x))),
    ],
)
def test_an_unknown_layer_is_named_and_gives_no_proof(layer):
    model = network(layer, np.random.default_rng(0), (3, 2))
    with pytest.raises(NoProof) as raised:
        MemberProver(BoxThreat(0.1).cover(model, np.zeros((1, 3, 2), np.float32)), Reading())
    assert f"the layer 'odd' ({type(layer).__name__})" in why_not(raised.value, model)


def test_a_threshold_moves_what_is_proved():
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, activation="sigmoid")])
    model.set_weights([np.ones((1, 1)), np.zeros(1)])
    x, y = np.float32([[0.6], [1.4], [1.6]]), np.ones(3, int)
    cover = BoxThreat(0.5).cover(model, x)
    for reading, expected in ((Reading(), [1, 1, 1]), (Reading(scale=2, benign=0, offset=2), [0, 0, 1])):
        assert MemberProver(cover, reading).holds(cover, y, np.ones(3)).tolist() == expected


def obstacle_of(*stack):
    model = keras.Sequential([keras.Input((4,)), *stack])
    with pytest.raises(NoProof) as raised:
        MemberProver(BoxThreat(0.1).cover(model, np.zeros((1, 4), np.float32)), Reading())
    return why_not(raised.value, model)


def test_the_layer_is_named_among_others_of_a_like_name():
    numbered = (
        layers.Dense(4, name="step"),
        layers.Lambda(tf.tan, name="step_1"),
        layers.Dense(2, name="step_2"),
    )
    assert "'step_1' (Lambda)" in obstacle_of(*numbered)
    nested = (
        keras.Sequential([layer]) for layer in (layers.Lambda(tf.tan, name="a"), layers.Dense(2, name="a"))
    )
    assert "'a' (Lambda)" in obstacle_of(*nested)


def test_a_softmax_over_groups_of_classes_is_not_undone():
    """The highest input is the first, and the highest output the third."""
    stack = layers.Reshape((2, 2)), layers.Softmax(), layers.Flatten()
    assert "Softmax, which has no bound" in obstacle_of(*stack)
    x = np.float32([[9, 8.9, 3, 0]])
    labels, logits = Classifier(keras.Sequential([keras.Input((4,)), *stack]), BoxThreat(0.1), x).run(x)
    assert labels == logits.argmax(axis=1) == 2


def test_scores_that_are_rounded_after_the_softmax_give_no_proof():
    rounding = odd(lambda x: tf.cast(tf.cast(x, tf.bfloat16), tf.float32))
    assert "bfloat16" in obstacle_of(layers.Softmax(), rounding)


def test_a_math_mode_of_fewer_bits_gives_no_proof(monkeypatch):
    monkeypatch.setenv("ONEDNN_DEFAULT_FPMATH_MODE", "BF16")
    assert "ONEDNN_DEFAULT_FPMATH_MODE lowers the precision" in obstacle_of(layers.Dense(2))


def test_bounds_run_without_tf32_and_leave_it_as_it_was():
    is_on, seen = tf.config.experimental.tensor_float_32_execution_enabled, []
    model = keras.Sequential([keras.Input((2,)), layers.Dense(3)])
    cover = BoxThreat(0.1).cover(model, np.zeros((1, 2), np.float32))
    prover = MemberProver(cover, Reading())
    traced = prover._intervals
    prover._intervals = lambda *arguments: (seen.append(is_on()), traced(*arguments))[1]
    prover.interval_leads(cover, np.array([0]))
    assert seen == [False]
    assert is_on()


@pytest.mark.parametrize(
    ("layer", "is_random"),
    [
        (Jitter(), True),
        (Drift(), True),
        (odd(lambda x: tf.cond(tf.reduce_min(x) < 0, lambda: x + tf.random.normal(()), lambda: x)), True),
        (layers.Dropout(0.5), False),
        (layers.GaussianNoise(1), False),
        (layers.BatchNormalization(), False),
        (layers.RandomFlip(), False),
        (layers.RandomCrop(2, 2), False),
        (layers.RandomRotation(0.2), False),
    ],
)
def test_a_model_that_can_vary_is_random_even_if_it_repeats_on_the_clean_inputs(layer, is_random):
    model = keras.Sequential([keras.Input((3, 3, 1)), layer, layers.Flatten()])
    assert Classifier(model, BoxThreat(0.1), np.full((2, 3, 3, 1), 5, np.float32)).is_random == is_random


def test_an_audit_of_a_random_model_has_no_proof_and_is_not_exact():
    model = keras.Sequential([keras.Input((2,)), Jitter()])
    x, y = np.float32([[5, -5], [-5, 5]] * 8), np.array([0, 1] * 8)
    report = mtd_tf.audit(model, x, y, epsilon=1.0, modality="signal", effort="quick")
    assert (report.proved_accuracy, report.exhaustive, report.status) == (None, False, "inconclusive")
