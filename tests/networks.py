"""Small classifiers that are made without the code under test."""

import keras
import numpy as np
from sklearn.neural_network import MLPClassifier

import mtd_tf

SMALL_RUN = {
    "seed": 918273645,
    "pool.n": 3,
    "pool.k": 2,
    "pool.architectures": ["mlp"],
    "training.method": "plain",
    "training.epochs": 6,
    "audit.effort": "quick",
    "audit.samples": 40,
}


def trained(x, y, *, seed=0, keyed=False):
    """A one-layer MLP on raw `x`. scikit-learn fits it in a fraction of the time that Keras takes to trace."""
    raw = keras.Input(x.shape[1:], dtype=x.dtype.name)
    seen, values = raw, x
    if keyed:
        key = np.random.default_rng(seed).integers(256, size=x.shape[1:], dtype=np.uint8)
        seen, values = mtd_tf.KeyedXOR(key)(raw), x ^ key
    scale = 255 if x.dtype == np.uint8 else 1
    flat = values.reshape(len(x), -1) / scale
    fitted = MLPClassifier([32], max_iter=40, learning_rate_init=0.01, random_state=seed).fit(
        flat - flat.mean(0), y
    )
    hidden, last = keras.layers.Dense(32, "relu"), keras.layers.Dense(fitted.n_outputs_)
    model = keras.Model(raw, last(hidden(keras.layers.Flatten()(keras.layers.Rescaling(1 / scale)(seen)))))
    hidden.set_weights([fitted.coefs_[0], fitted.intercepts_[0] - flat.mean(0) @ fitted.coefs_[0]])
    last.set_weights([fitted.coefs_[1], fitted.intercepts_[1]])
    return model


def table_member(answers, classes):
    """Answers `answers[i]` to the one-hot input i."""
    model = keras.Sequential([keras.Input((len(answers),)), keras.layers.Dense(classes, use_bias=False)])
    model.set_weights([np.eye(classes)[list(answers)]])
    return model


def voters(labels, classes):
    """Members that give `labels[row][member]`, and the inputs of those rows."""
    labels = np.asarray(labels)
    return [table_member(column, classes) for column in labels.T], np.eye(len(labels), dtype=np.float32)


def blobs(shape, *, dtype=np.uint8, rows=240, classes=3):
    """Easily learned classes, close enough together for a small change to cross between them."""
    rng = np.random.default_rng(0)
    y = (np.arange(rows) % classes).astype(np.int32)
    x = 0.5 + 0.05 * rng.choice([-1, 1], (classes, *shape))[y] + 0.02 * rng.standard_normal((rows, *shape))
    return (np.rint(255 * x) if dtype == np.uint8 else 10 * x - 3).astype(dtype), y


def exact_accuracy(model, x, y):
    """From plain Keras calls, so that it is independent of the audit's own scoring."""
    labels = np.stack([np.argmax(member(x), axis=1) for member in getattr(model, "members", [model])], axis=1)
    return mtd_tf.chance_right(labels, y, getattr(model, "k", 1))
