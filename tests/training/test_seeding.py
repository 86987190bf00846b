from dataclasses import replace

import keras
import numpy as np
import pytest

from mtd_tf.core.seeding import seeded_layers
from mtd_tf.training import model_files
from mtd_tf.training.member import _untrained
from tests.training.sample import job


def seeded_dense():
    return keras.layers.Dense(10, kernel_initializer=keras.initializers.HeNormal(seed=1), use_bias=False)


@keras.saving.register_keras_serializable(package="tests")
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense, self.dropout = seeded_dense(), keras.layers.Dropout(0.5, seed=1)

    def call(self, x):
        return self.dropout(self.dense(x))


def flat():
    return keras.Sequential([keras.Input((6, 4)), seeded_dense(), keras.layers.Dropout(0.5, seed=1)])


def recurrent():
    names = ("kernel_initializer", "recurrent_initializer")
    initializers = {name: keras.initializers.Orthogonal(seed=1) for name in names}
    cell = keras.layers.SimpleRNN(10, dropout=0.5, seed=1, use_bias=False, **initializers)
    return keras.Sequential([keras.Input((6, 4)), keras.layers.Bidirectional(cell)])


def nested(inner):
    x = keras.Input((6, 4))
    return keras.Model(x, inner(x))


@pytest.mark.parametrize(
    "network", [flat, recurrent, Subclassed, lambda: nested(nested(flat())), lambda: nested(Subclassed())]
)
def test_seeds_in_a_users_network_give_way_to_each_members_own(network, digits):
    model, x = network(), np.ones((4, 6, 4), np.float32)
    model(x)
    wanted = replace(job(digits), network=model_files.to_bytes(model))

    def member(seed):
        with seeded_layers(np.random.default_rng(seed)):
            return _untrained(wanted, None)

    first, again, other = member(0), member(0), member(1)
    for one, same, different in zip(*(m.trainable_weights for m in (first, again, other)), strict=True):
        assert np.array_equal(one, same) and not np.allclose(one, different)
    for weight, value in zip(other.trainable_weights, first.trainable_weights, strict=True):
        weight.assign(value)
    assert not np.allclose(first(x, training=True), other(x, training=True))
