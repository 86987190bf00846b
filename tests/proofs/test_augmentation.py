"""Interval training draws its box behind the augmentation layers, and proofs pass through them."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import mtd_tf
from mtd_tf.defense.calibration import Reading
from mtd_tf.proofs.augmentation import augmentations_of
from mtd_tf.proofs.propagation import Propagation
from mtd_tf.proofs.provers import MemberProver
from mtd_tf.threats.box import BoxThreat

X = np.float32(np.random.default_rng(0).random((4, 6, 6, 1)).round(1))


def trained_box(network, low, high):
    @tf.function(autograph=False)
    def trace(x):
        with augmentations_of(network) as found:
            varied = network(source := tf.identity(x), training=True)
        return varied, *Propagation(source, varied, low, high, training=True, augmentations=found).end.ends

    return map(np.asarray, trace.get_concrete_function(tf.TensorSpec((None, 6, 6, 1)))(X))


def test_the_box_is_drawn_around_the_augmented_input():
    nested = keras.Sequential([layers.Rescaling(2), layers.RandomRotation(0.3), layers.RandomFlip()])
    network = keras.Sequential([keras.Input((6, 6, 1)), nested, layers.RandomZoom(0.3)])
    varied, low, high = trained_box(network, *tf.unstack(np.clip([X - 0.1, X + 0.1], 0, 1)))
    assert np.abs(varied - 2 * X).max() > 0.5
    np.testing.assert_allclose([low, high], np.clip([varied - 0.2, varied + 0.2], 0, 2), atol=1e-5)
    assert not any("call" in vars(layer) for layer in nested.layers)
    cover = BoxThreat(0.1).cover(flat := keras.Sequential([network, layers.Flatten()]), X)
    leads = MemberProver(cover, Reading()).interval_leads(cover, np.zeros(4, int))
    assert leads[:, 1] == pytest.approx(np.subtract(*flat(X, training=False).numpy().T[:2]) - 0.4, abs=1e-4)


def test_a_value_that_cannot_change_stays_fixed_where_it_is_moved_to():
    network = keras.Sequential(
        [keras.Input((6, 6, 1)), layers.RandomTranslation(0.4, 0.4, interpolation="nearest")]
    )
    reach = np.float32(0.1 * (X == 0.5))
    varied, low, high = trained_box(network, X - reach, X + reach)
    np.testing.assert_allclose(high - low, 0.2 * (varied == 0.5), atol=1e-5)


def test_the_advised_training_takes_augmentation_and_dropout_and_gives_a_proof(digits):
    (x, y), (x_test, y_test) = ((np.float32(x / 255), y) for x, y in digits)
    keras.utils.set_random_seed(0)
    stack = [layers.RandomRotation(0.02), layers.Flatten(), layers.Dense(64, "relu"), layers.Dropout(0.1)]
    network = keras.Sequential([keras.Input((8, 8, 1)), *stack, layers.Dense(10, "softmax")])
    hardened = mtd_tf.Hardened(network, epsilon=0.05, method="interval")
    hardened.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    hardened.fit(x, y, epochs=8, batch_size=50, verbose=0)
    cover = BoxThreat(0.05, value_range=(0, 1)).cover(network, x_test)
    assert ((MemberProver(cover, Reading()).interval_leads(cover, y_test) > 0).sum(axis=1) == 9).mean() > 0.6
