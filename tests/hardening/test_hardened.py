"""`Hardened` on linear networks, whose worst case is known exactly, and on tiny ones."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy.special import expit, log_softmax

import mtd_tf
from mtd_tf import Hardened

RNG = np.random.default_rng(0)
X = RNG.uniform(0.2, 0.8, (32, 2, 2, 1)).astype(np.float32)
SLOPES = np.float32([2, -3, 1, 0.5])
MARGINS = (X.reshape(32, 4) - 0.5) @ SLOPES
Y = (MARGINS > 0).astype(int)
SIGNS = 2 * Y - 1
WORST_MARGINS = SIGNS * MARGINS - 0.05 * np.abs(SLOPES).sum()
SPARSE = "sparse_categorical_crossentropy"


def linear(units=2, activation="softmax", first=(), scale=1.0, dtype="float32", **options):
    dense = layers.Dense(units, activation, **options)
    network = keras.Sequential([keras.Input((2, 2, 1), dtype=dtype), *first, layers.Flatten(), dense])
    kernel = scale * np.stack([0 * SLOPES, SLOPES], 1)[:, -units:]
    dense.set_weights([kernel, -0.5 * kernel.sum(0)])
    return network


def hardened(network, loss=SPARSE, rate=0.0, compiled=None, **options):
    model = Hardened(network, **{"epsilon": 0.05, "attack_steps": 1, "overshoot": 1} | options)
    model.compile(keras.optimizers.SGD(rate), loss, **compiled or {})
    return model


def attacked(network, x=X, **options):
    model = Hardened(network, **{"epsilon": 0.05, "overshoot": 1} | options)
    model.prepare(x, Y)
    return model.attacked(tf.constant(x), tf.constant(Y)).numpy().reshape(32, 4) - x.reshape(32, 4)


@pytest.mark.parametrize(
    ("units", "activation", "loss", "y", "method", "compiled"),
    [
        (2, "softmax", "categorical_crossentropy", np.eye(2)[Y], "pgd", {"jit_compile": True}),
        (1, None, keras.losses.BinaryCrossentropy(from_logits=True), Y, "pgd", {"run_eagerly": True}),
        (1, "sigmoid", "binary_crossentropy", Y[:, None], "interval", {"run_eagerly": True}),
    ],
)
def test_the_update_and_the_figures_are_those_of_the_worst_case(units, activation, loss, y, method, compiled):
    network, weights = linear(units, activation, kernel_regularizer=keras.regularizers.L2(0.01)), 1.0 + Y
    model = hardened(network, loss, 1.0, compiled | {"metrics": ["accuracy"]}, method=method, ramp=0)
    figures = model.evaluate(X, y, verbose=0, sample_weight=weights, return_dict=True)
    assert figures["robust_accuracy"] == (WORST_MARGINS > 0).mean() < 0.8
    expected = (weights * np.logaddexp(0, -WORST_MARGINS)).mean() + 0.01 * (SLOPES**2).sum()
    assert figures["loss"] == pytest.approx(expected, 1e-4)

    model.fit(X, y, class_weight={0: 1.0, 1: 2.0}, verbose=0)
    worst = X.reshape(32, 4) - 0.05 * np.outer(SIGNS, np.sign(SLOPES))
    gradient = (-weights * SIGNS * expit(-WORST_MARGINS)) @ worst / 32 + 0.02 * SLOPES
    np.testing.assert_allclose(network.get_weights()[0][:, -1], SLOPES - gradient, atol=1e-4)


def test_trades_adds_the_divergence_to_the_clean_loss():
    model = hardened(linear(), method="trades", beta=6)
    model.prepare(X, Y)
    loss_of = tf.function(
        lambda: model.training_loss(
            tf.constant(X),
            tf.constant(X + 0.1),
            Y,
            lambda out: keras.losses.SparseCategoricalCrossentropy()(Y, out),
        )[0],
        autograph=False,
    )
    clean, moved = (log_softmax(np.outer(m, [0, 1]), 1) for m in (MARGINS, MARGINS + 0.1 * SLOPES.sum()))
    expected = -clean[np.arange(32), Y].mean() + 6 * (np.exp(clean) * (clean - moved)).sum(1).mean()
    assert float(loss_of()) == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize(
    ("network", "x", "options", "reach"),
    [
        (lambda: linear(scale=1e4), X, {}, 0.05),
        (lambda: linear(first=[layers.Rescaling(1e-5, dtype="float16")], scale=1e-3), X, {}, 0.05),
        (lambda: linear(first=[layers.Rescaling(1e3, dtype="float16")]), X, {}, 0.05),
        (linear, np.uint8(255 * X), {}, 12.75),
        (lambda: linear(first=[layers.Rescaling(1 / 255)], dtype="uint8"), np.uint8(255 * X), {}, 12),
        (linear, 9 * X - 4, {"value_range": (-4, 5)}, 0.45),
        (linear, 9 * X - 4, {"modality": "signal"}, 0.05),
    ],
    ids=["saturated", "underflow", "overflow", "bytes", "uint8", "standardised", "signal"],
)
def test_the_attack_reaches_the_worst_corner_in_the_audits_unit(network, x, options, reach):
    change = attacked(network(), x, attack_steps=1, **options)
    np.testing.assert_allclose(change, -reach * np.outer(SIGNS, np.sign(SLOPES)), rtol=1e-3)


def test_other_norms_spend_their_budget_and_no_more():
    change = attacked(linear(), norm="l2", epsilon=0.1, attack_steps=2)
    assert np.linalg.norm(change, axis=1).max() < 0.1001
    assert (SIGNS * (change @ SLOPES)).max() < -0.09 * np.linalg.norm(SLOPES)
    change = attacked(linear(), norm="l0", epsilon=1, overshoot=1.1, attack_steps=1)
    assert ((change != 0).sum(axis=1) == 1).all() and (SIGNS * (change @ SLOPES)).max() < 0


@pytest.mark.parametrize(
    ("options", "share", "steps"),
    [({}, 1.0, 6), ({}, 0.5, 3), ({"attack_steps": 3}, 1.0, 3), ({"norm": "l2"}, 1.0, 3)],
    ids=["wide", "ramping", "chosen", "l2"],
)
def test_a_wide_budget_gets_a_longer_attack_unless_its_length_was_chosen(options, share, steps):
    passes = tf.Variable(0)

    @tf.custom_gradient
    def counted(x):
        return tf.identity(x), lambda slopes: slopes + 0 * tf.cast(passes.assign_add(1), slopes.dtype)

    config = Hardened(linear(), epsilon=0.3, **options).get_config()
    assert ("attack_steps" in config) == ("attack_steps" in options)
    model = Hardened(linear(first=[layers.Lambda(counted)]), epsilon=0.3, **options)
    model.prepare(X, Y)
    model.budget_share.assign(share)
    passes.assign(0)
    model.attacked(tf.constant(X), tf.constant(Y))
    assert passes == steps


def test_the_attack_sees_the_coming_augmentation_and_changes_no_state():
    flip = layers.RandomFlip("horizontal", seed=1)
    network = linear(first=[flip, layers.Dropout(0.9), layers.BatchNormalization(epsilon=1e6)])
    before = [variable.numpy() for variable in network.variables]
    change = attacked(network, attack_steps=1).reshape(X.shape)
    assert all(map(np.array_equal, before, network.variables))
    seen = flip(change, training=True).numpy().reshape(32, 4)
    assert not np.array_equal(seen, change.reshape(32, 4))
    np.testing.assert_allclose(seen, -0.05 * np.outer(SIGNS, np.sign(SLOPES)), rtol=1e-3)


def test_the_budget_ramps_on_data_of_unknown_length_and_resumes_from_a_file(tmp_path):
    shares, path = [], tmp_path / "hardened.keras"
    data = tf.data.Dataset.from_tensor_slices((X, Y)).batch(8).filter(lambda x, y: True)

    def fit(model, *callbacks, **options):
        note = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: shares.append(model.budget_share.numpy())
        )
        return model.fit(data, epochs=8, callbacks=[note, *callbacks], verbose=0, **options).history

    stop = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(model, "stop_training", True))
    unbuilt = keras.Sequential([layers.Flatten(), layers.Dense(2, "softmax")])
    model = hardened(unbuilt, compiled={"steps_per_execution": 2}, ramp=0.5)
    fit(model, stop, keras.callbacks.ModelCheckpoint(path))
    loaded = keras.models.load_model(path)
    assert loaded.optimizer.iterations == 4 and loaded.get_config()["budget"]["reach"] == 0.05
    # Nothing is learnt, so only the ramp keeps this from stopping at once.
    early = keras.callbacks.EarlyStopping("val_robust_accuracy", patience=1, restore_best_weights=True)
    fit(loaded, early, initial_epoch=1, validation_data=(X, Y))
    assert shares == [0.25, 0.5, 0.75, 1, 1] and early.best_epoch == 3


@pytest.mark.parametrize("misleads", [False, True])
def test_a_network_that_misleads_one_step_is_trained_against_several(misleads):
    """The budget crosses the boundary. The network has a ripple that points the wrong way at the clean inputs only."""
    x = np.float32(np.tile(SIGNS[:, None], 4) / 4)
    ripple = layers.Lambda(
        lambda x: x - misleads * 0.004 * tf.sin(320 * np.pi * x) * tf.exp(-((1e3 * (abs(x) - 0.25)) ** 2))
    )
    network = keras.Sequential(
        [keras.Input((4,)), ripple, layers.Dense(1, "sigmoid", kernel_initializer="ones")]
    )
    model = hardened(network, "binary_crossentropy", 1e-4, epsilon=0.4, method="n-fgsm", ramp=0)
    model.fit(x, Y, verbose=0)
    assert model.is_misled.numpy() == misleads == (network.get_weights()[0] == 1).all()
    # N-FGSM does not project, and PGD does.
    assert (np.abs(model.attacked(tf.constant(x), tf.constant(Y)) - x).max() < 0.401) == misleads


def test_its_file_keeps_the_optimizer_and_is_attacked_as_its_network(tmp_path):
    model = Hardened(linear(), epsilon=0.05)
    model.compile("adam", SPARSE)
    model.optimizer.build(model.trainable_variables)
    model.optimizer.iterations.assign(7)
    model.save(path := tmp_path / "hardened.keras")
    assert keras.models.load_model(path).optimizer.iterations == 7
    outcome = mtd_tf.attack(path, X, Y, "fgsm", epsilon=0.05)
    assert (outcome.success == (WORST_MARGINS <= 0)).all()


@pytest.mark.parametrize(
    ("options", "x", "y", "message"),
    [
        ({"epsilon": None}, X, Y, "give an epsilon"),
        ({"epsilon": 8}, X, Y, "write 8/255"),
        ({"method": "pdg"}, X, Y, "method"),
        ({"method": "n-fgsm", "norm": "l2"}, X, Y, "for the norm linf"),
        ({"threat": {"max_columns": 2}}, X, Y, "use mtd_tf.train"),
        ({}, 9 * X - 4, Y, "share of their range or an amount"),
        ({"value_range": (0, 1)}, 255 * X, Y, "outside the range"),
        ({}, X, np.ones((32, 2)), "needs one class"),
        ({}, {"a": X}, Y, "one array"),
        ({}, X, None, "needs labels"),
    ],
)
def test_what_is_unclear_is_refused(options, x, y, message):
    with pytest.raises(mtd_tf.InputError, match=message):
        hardened(linear(), **options).fit(x, y)


def test_validation_data_in_another_unit_is_refused():
    with pytest.raises(mtd_tf.InputError, match="Scale all your data"):
        hardened(linear()).fit(X, Y, validation_data=(255 * X, Y))
