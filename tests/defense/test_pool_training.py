from functools import reduce

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import mtd_tf
from mtd_tf import InputError, RandomSubsetVotingModel
from tests.networks import blobs, linear

X, Y = blobs((4,), dtype=np.float32, rows=24)
LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def network(*layers):
    return keras.Sequential([keras.Input((4,)), *layers])


def compiled(model, loss=LOGITS, **options):
    model.compile(keras.optimizers.SGD(0.1), loss, **options)
    return model


def copy_of(model):
    copy = keras.models.clone_model(model)
    copy.set_weights(model.get_weights())
    return copy


@pytest.mark.parametrize(("n", "k"), [(1, 1), (2, 2), (3, 3), (4, 4), (7, 4)])
def test_the_default_k_suits_any_number_of_members(n, k):
    members = [network(keras.layers.Dense(3))] * n
    assert (RandomSubsetVotingModel(members).k, RandomSubsetVotingModel(members, runoff=True).k) == (k, n)


def test_each_member_learns_as_it_would_alone_and_validation_reports_the_vote():
    penalised = keras.layers.Dense(3, kernel_regularizer="l2", activity_regularizer="l1")
    members = [network(keras.layers.BatchNormalization(), keras.layers.Dense(3)), network(penalised)]
    frozen = linear(np.zeros((4, 3)), [1, 0, 0])
    frozen.trainable = False
    alone = [compiled(copy_of(member), metrics=["accuracy"]) for member in members]
    options = {"sample_weight": np.linspace(0, 2, 24), "batch_size": 8, "shuffle": False, "verbose": 0}
    expected = [model.fit(X, Y, **options).history for model in alone]
    pool = compiled(RandomSubsetVotingModel([*members, frozen, frozen, frozen], 5), metrics=["accuracy"])
    logs = pool.fit(X, Y, validation_data=(X, Y), **options).history
    for member, model in zip(members, alone, strict=True):
        for weight, wanted in zip(member.get_weights(), model.get_weights(), strict=True):
            np.testing.assert_allclose(weight, wanted, atol=1e-5)
    for name in ("loss", "accuracy"):
        assert logs[name][0] == pytest.approx(np.mean([each[name] for each in expected]), rel=1e-4)
    assert not frozen.get_weights()[0].any()
    assert logs["val_accuracy"][0] == pytest.approx((Y == 0).mean())  # The frozen three outvote the others.


def test_a_hardened_member_learns_as_it_would_alone_and_the_pool_resumes_audits_and_exports(tmp_path):
    def hardened(model):
        # Steps of this size end in the same corner from any start.
        return mtd_tf.Hardened(model, epsilon=0.5, ramp=0.5, attack_steps=1)

    y, start = Y % 2, network(keras.layers.Dense(2))
    options = {"batch_size": 4, "shuffle": False, "verbose": 0}
    alone = [copy_of(start), copy_of(start)]
    pool = RandomSubsetVotingModel([hardened(copy_of(start)), copy_of(start)]).calibrated(X, y)
    for model in (hardened(alone[0]), alone[1], pool):
        model.compile(keras.optimizers.SGD(0.1, momentum=0.5), LOGITS)
        model.fit(X, y, **options)
    assert not np.allclose(alone[0].get_weights()[0], alone[1].get_weights()[0], atol=1e-2)
    for member, model in zip(pool.members, alone, strict=True):
        np.testing.assert_allclose(member.get_weights()[0], model.get_weights()[0], atol=1e-5)

    pool.save(tmp_path / "pool.keras")
    loaded = keras.models.load_model(tmp_path / "pool.keras")
    for model in (pool, loaded):
        model.fit(X, y, **options)
    np.testing.assert_allclose(loaded.member_logits(X), pool.member_logits(X), atol=1e-5)
    assert mtd_tf.audit(loaded, X, y, epsilon=0.5, attacks=["fgsm"]).n == 2
    assert (mtd_tf.export(loaded, tmp_path / "served", force=True) / "saved_model.pb").is_file()


def functional(*layers):
    inputs = keras.Input((4,))
    return keras.Model(inputs, reduce(lambda x, layer: layer(x), layers, inputs))


@pytest.mark.parametrize(("kind", "is_nested"), [(network, False), (functional, False), (functional, True)])
def test_a_shared_layer_takes_the_mean_step_and_stays_shared_in_a_file(kind, is_nested, tmp_path):
    shared = keras.layers.Dense(5, "tanh")
    first = functional(shared) if is_nested else shared
    members = [kind(first, keras.layers.Dense(3)) for _ in range(2)]
    steps = []
    for member in members:
        with tf.GradientTape() as tape:
            loss = LOGITS(Y, member(X))
        steps.append(-0.1 * tape.gradient(loss, shared.kernel).numpy())
    expected = shared.kernel.numpy() + np.mean(steps, axis=0)
    pool = compiled(RandomSubsetVotingModel(members))
    pool.train_on_batch(X, Y)
    np.testing.assert_allclose(shared.kernel.numpy(), expected, atol=1e-6)
    pool.save(tmp_path / "pool.keras")
    keras.models.load_model(tmp_path / "pool.keras").save(tmp_path / "again.keras")
    loaded = keras.models.load_model(tmp_path / "again.keras")
    assert loaded.members[0].layers[-2] is loaded.members[1].layers[-2]
    np.testing.assert_allclose(loaded.member_logits(X), pool.member_logits(X))
    assert int(loaded.optimizer.iterations.numpy()) == 1


def test_sigmoid_members_train_on_a_dataframe_with_a_binary_loss():
    def member():
        columns = {name: keras.Input((), name=name) for name in "ab"}
        return keras.Model(columns, keras.layers.Dense(1, "sigmoid")(keras.ops.stack([*columns.values()], 1)))

    frame = pd.DataFrame({"a": np.tile([-9.0, 9.0], 12), "b": 0.0, "unused": "text"})
    y = np.tile([0, 1], 12)
    pool = compiled(
        RandomSubsetVotingModel([member(), member()]), "binary_crossentropy", metrics=["accuracy"]
    )
    logs = pool.fit(frame, y, batch_size=2, validation_data=(frame, y), verbose=0).history
    assert logs["val_accuracy"] == [1.0]


def test_members_without_a_declared_input_are_built():
    pool = compiled(RandomSubsetVotingModel([keras.Sequential([keras.layers.Dense(3)]) for _ in range(2)]))
    pool.train_on_batch(X, Y)
    assert all(member.layers[0].bias.numpy().any() for member in pool.members)


def test_training_drops_the_decision_of_every_pool_that_holds_the_members(caplog):
    plain = compiled(RandomSubsetVotingModel([network(keras.layers.Dense(3))]))
    twin = plain.calibrated(X, Y, benign=0, false_alarms=0.2)
    other = RandomSubsetVotingModel([copy_of(plain.members[0])], decision=twin.decision)
    assert np.isfinite(twin.decide(X).scores).all()
    plain.train_on_batch(X, Y)
    assert twin.decision is None and other.decision is not None and "were dropped" in caplog.text
    assert np.isnan(twin.decide(X).scores).all()


@pytest.mark.parametrize(
    ("activation", "trainable", "message"),
    [("softmax", True, "from_logits=True"), (None, False, "nothing to train")],
)
def test_a_pool_that_cannot_be_trained_is_refused(activation, trainable, message):
    members = [network(keras.layers.Dense(3, last, trainable=trainable)) for last in (None, activation)]
    with pytest.raises(ValueError, match=message):
        compiled(RandomSubsetVotingModel(members), "sparse_categorical_crossentropy").train_on_batch(X, Y)


def keyed(shape=(8, 8, 1)):
    scaled = [mtd_tf.KeyedXOR(), keras.layers.Rescaling(2 / 255, -1), keras.layers.Flatten()]
    return keras.Sequential([keras.Input(shape, dtype="uint8"), *scaled, keras.layers.Dense(10)])


def test_keyed_members_learn_from_augmented_images_once_those_are_rounded(digits):
    (x, y), test = digits
    augment = keras.layers.RandomTranslation(0.02, 0.02)
    floats = tf.data.Dataset.from_tensor_slices((x, y)).batch(32).map(lambda x, y: (augment(x), y))
    pool = compiled(RandomSubsetVotingModel([keyed(), keyed()]), metrics=["accuracy"])
    with pytest.raises(InputError, match=r"^The model takes uint8.*Resizing.*saturate_cast"):
        pool.fit(floats, verbose=0)
    pool.fit(floats.map(lambda x, y: (tf.saturate_cast(tf.round(x), "uint8"), y)), epochs=6, verbose=0)
    assert pool.evaluate(*test, verbose=0)[1] > 0.6


def test_resizing_in_front_of_a_key_is_explained():
    with pytest.raises(ValueError, match="Do them before the model"):
        mtd_tf.KeyedXOR()(keras.layers.Resizing(4, 4)(keras.Input((8, 8, 1), dtype="uint8")))


def test_tflite_is_refused_with_what_to_convert_instead(tmp_path):
    pool = RandomSubsetVotingModel([network(keras.layers.Dense(3))])
    with pytest.raises(InputError, match="Convert one member"):
        pool.export(tmp_path / "pool.tflite", format="litert")
    with pytest.raises(InputError, match="Convert one member"):
        tf.lite.TFLiteConverter.from_keras_model(pool).convert()
