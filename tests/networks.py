"""Small classifiers that are made without the code under test."""

from collections import Counter
from itertools import combinations
from pathlib import Path

import keras
import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier

import mtd_tf

STORED = Path(__file__).parent / "runs"
"""Holds the run folders that releases stored."""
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
    k = getattr(model, "k", 1)
    return np.array([vote_by_brute_force(row, answer, k) for row, answer in zip(labels, y, strict=True)])


def linear(kernel, bias, *first, dtype="float32", shape=None):
    """`first` are layers that come before the linear one."""
    dense = keras.layers.Dense(len(bias))
    model = keras.Sequential([keras.Input(shape or (len(kernel),), dtype=dtype), *first, dense])
    dense.set_weights([np.float32(kernel), np.float32(bias)])
    return model


def linear_weights(images, y):
    """The kernel and bias of a linear classifier of uint8 images, for pixels from 0 to 1."""
    fitted = LogisticRegression(C=0.1).fit(images.reshape(len(y), -1) / 255, y)
    return fitted.coef_.T, fitted.intercept_


def linear_on_images(kernel, bias, dtype="uint8"):
    scaling = keras.layers.Rescaling(1 / 255 if dtype == "uint8" else 1)
    return linear(kernel, bias, scaling, keras.layers.Flatten(), dtype=dtype, shape=(8, 8, 1))


def linear_worst_case(kernel, bias, images, y, levels):
    """The exact accuracy of a linear classifier when each pixel may move by `levels`: each rival class gains
    most at one corner of the box."""
    pixels = images.reshape(len(y), -1, 1).astype(int)
    low, high = (np.clip(pixels + shift, 0, 255) / 255 for shift in (-levels, levels))
    gain = kernel - kernel.T[y][:, :, None]
    leads = np.maximum(low * gain, high * gain).sum(axis=1) + bias - bias[y][:, None]
    return (leads <= 0).all(axis=1).mean()


def vote_by_brute_force(labels, answer, k):
    """The chance of `answer`, from every subset of `k` of one input's labels."""
    shares = []
    for subset in combinations(labels, k):
        counts = Counter(subset)
        tied = [label for label, count in counts.items() if count == max(counts.values())]
        shares.append((answer in tied) / len(tied))
    return np.mean(shares)


def task_for(model, data, threat, settings, **options):
    """The task that `mtd_tf.audit` would run."""
    from mtd_tf.auditing.task import AuditTask
    from mtd_tf.subjects.catalog import open_subject
    from mtd_tf.subjects.intake import read_scenario

    scenario = read_scenario(
        open_subject(model), data, threat, settings.samples, benign=settings.benign, **options
    )
    return AuditTask.of(scenario, settings)


def read(decision, logits):
    """The logits as the members vote with them."""
    shift = [own.offset * (np.arange(logits.shape[-1]) == own.benign) for own in decision.readings]
    return (
        np.array([own.scale for own in decision.readings])[:, None, None] * logits + np.array(shift)[:, None]
    )
