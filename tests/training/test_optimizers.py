import keras
import numpy as np
import tensorflow as tf

from mtd_tf.training.fitting import FusedAdamW


def test_the_fused_optimizer_takes_the_steps_of_keras_adamw():
    start, *gradients = np.random.default_rng(0).normal(size=(9, 4, 3)).astype(np.float32)

    def end(kind):
        weight = keras.Variable(start)
        optimizer = kind(keras.optimizers.schedules.CosineDecay(0.1, 10), weight_decay=0.3)
        optimizer.build([weight])
        step = tf.function(lambda gradient: optimizer.apply([gradient], [weight]), autograph=False)
        for gradient in gradients:
            step(gradient)
        return weight.numpy()

    expected = end(keras.optimizers.AdamW)
    assert np.abs(expected - start).max() > 0.1
    np.testing.assert_allclose(end(FusedAdamW), expected, atol=1e-5)
