import keras
import numpy as np
import pytest
import tensorflow as tf

from mtd_tf import KeyedXOR

X = np.random.default_rng(0).integers(256, size=(5, 4, 4, 3), dtype=np.uint8)


def keyed_model():
    return keras.Sequential([keras.Input(X.shape[1:], dtype="uint8"), KeyedXOR()])


def test_it_xors_with_the_key_and_gives_uint8():
    result = KeyedXOR(X[0].astype(int))(X).numpy()
    assert result.dtype == np.uint8
    assert (result == X ^ X[0]).all()


def test_no_seed_repeats_a_key():
    keys = []
    for _ in range(2):
        keras.utils.set_random_seed(1)
        keys.append(keyed_model()(X * 0).numpy()[0])
    assert (keys[0] != keys[1]).mean() > 0.8


@pytest.mark.parametrize("dtype", ["int32", "float32", "float64", "int8"])
def test_another_dtype_is_refused(dtype):
    with pytest.raises(ValueError, match="takes uint8"):
        KeyedXOR()(X.astype(dtype))
    with pytest.raises(ValueError, match="takes uint8"):
        KeyedXOR()(keras.Input((4,), dtype=dtype))


@pytest.mark.parametrize("x", [X[..., :1], X[:, :1], X[0]])
def test_another_shape_is_never_broadcast(x):
    with pytest.raises(ValueError, match="does not broadcast"):
        KeyedXOR(X[0])(x)


def test_a_shape_known_only_at_run_time_is_checked_too():
    layer = KeyedXOR(X[0])
    layer(X)
    loose = tf.function(layer, input_signature=[tf.TensorSpec([None] * 4, tf.uint8)])
    with pytest.raises(tf.errors.InvalidArgumentError, match="not compatible"):
        loose(X[..., :1])


@pytest.mark.parametrize("key", [[77, 300], [77, -1], [77.0, 0.5], 77])
def test_a_bad_key_is_refused_without_being_shown(key):
    with pytest.raises(ValueError, match="`key` must") as error:
        KeyedXOR(key)
    assert "77" not in str(error.value)


def test_the_key_survives_saving_cloning_and_loading_weights(tmp_path):
    model, other = keyed_model(), keyed_model()
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    other.load_weights(tmp_path / "model.weights.h5")
    copies = [
        keras.models.load_model(tmp_path / "model.keras"),
        other,
        *map(keras.models.clone_model, (model, other)),
    ]
    for copy in copies:
        assert (copy(X).numpy() == model(X).numpy()).all()
    assert (model(X).numpy() != X).any()
