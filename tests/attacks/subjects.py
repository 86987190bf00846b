"""Small undefended pools for each kind of threat, each with its own judge of what the threat allows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tests.networks import blobs, trained

ROWS = 21


@dataclass(frozen=True)
class Subject:
    members: list[keras.Model]
    """Three for the pool, and two for the attacker."""
    x: Any
    y: np.ndarray
    options: dict[str, Any]
    """For `mtd_tf.attack`."""
    allows: Callable[[Any], np.ndarray]
    as_fed: Callable[[Any], Any] = np.asarray


def _arrays(shape, dtype, *, keyed=False, **threat):
    x, y = blobs(shape, dtype=dtype)
    members, is_image = [trained(x, y, seed=seed, keyed=keyed) for seed in range(5)], dtype == np.uint8
    x, y = x[:ROWS], y[:ROWS]

    def allows(x_adv):
        assert (x_adv.dtype, x_adv.shape) == (x.dtype, x.shape)
        low, high = threat.get("range", (-np.inf, np.inf))
        assert low <= x_adv.min() <= x_adv.max() <= high
        change = (x_adv.astype(float) - x).reshape(ROWS, -1)
        if threat.get("norm") == "l0":
            return (x_adv != x).any(axis=3).sum(axis=(1, 2)) <= threat["epsilon"]
        length = np.linalg.norm(change, 2 if threat.get("norm") == "l2" else np.inf, axis=1)
        return length <= threat["epsilon"] * (255 if is_image else 1)

    return Subject(members, x, y, {"threat": threat, "modality": "image" if is_image else "signal"}, allows)


def _table(most=None):
    """Three numbers and a category. The class is that of the larger of `free` and `rising`, which lie close.

    With `most`, that many columns may change, each by any amount.
    """
    rng, colours = np.random.default_rng(0), ["red", "green", "blue"]
    y, level = np.arange(200) % 2, rng.uniform(0, 10, 200)
    numbers = {"free": level + 0.4 - 0.8 * y, "rising": level, "fixed": rng.uniform(0, 1, 200)}
    train = {name: np.float32(values) for name, values in numbers.items()}
    train["colour"] = rng.choice(colours, 200).astype(object)
    rows = np.flatnonzero(np.abs(level - 5) < 3)[:ROWS]
    x = {name: values[rows] for name, values in train.items()}

    def member():
        raw = {
            name: keras.Input((1,), dtype="float32" if name in numbers else "string", name=name) for name in x
        }
        colour = layers.StringLookup(vocabulary=colours, output_mode="one_hot")(raw["colour"])
        dense = layers.Dense(2, use_bias=False)
        parts = [*(raw[name] for name in numbers), keras.ops.cast(colour, "float32")]
        model = keras.Model(raw, dense(layers.Concatenate()(parts)))
        lean = np.array([-1, 1, *rng.uniform(-0.1, 0.1, 5)]) * rng.uniform(1, 2)
        dense.set_weights([np.stack([-lean, lean], axis=1)])
        return model

    def allows(x_adv):
        new = {name: np.ravel(x_adv[name]) for name in x}
        allowed = (new["fixed"] == x["fixed"]) & (new["rising"] >= x["rising"])
        allowed &= (new["colour"] == x["colour"]) | np.isin(new["colour"], colours[:2])
        if most:
            return allowed & (sum(new[name] != x[name] for name in x) <= most)
        for name in ("free", "rising"):
            low, high = np.sort([x[name], new[name]], axis=0)[..., None]
            allowed &= ((low < train[name]) & (train[name] < high)).sum(axis=1) <= 0.15 * 200
        return allowed

    def as_fed(x):
        return {name: tf.constant(np.reshape(x[name], (-1, 1))) for name in x}

    columns = {"free": {}, "rising": {"direction": "up"}, "colour": {"values": colours[:2]}}
    budget = {"norm": "l0", "epsilon": most} if most else {"epsilon": 0.15}
    options = {"threat": budget | {"columns": columns}, "train": (train, y)}
    return Subject([member() for _ in range(5)], x, y[rows], options, allows, as_fed)


def _text():
    """One word decides the class, and a text without it gets a third one."""
    words, y = ["awful", "great"], np.arange(ROWS) % 2
    x = np.array([f"flight {row} was {words[label]} today" for row, label in enumerate(y)], object)

    def member(weight):
        counts, dense = layers.TextVectorization(vocabulary=words, output_mode="multi_hot"), layers.Dense(3)
        model = keras.Sequential([keras.Input((), dtype="string"), counts, dense])
        dense.set_weights([weight * np.eye(3, k=-1), np.array([0, 0, 0.5])])
        return model

    def is_one_edit(old, new):
        while old and new and old[0] == new[0]:
            old, new = old[1:], new[1:]
        while old and new and old[-1] == new[-1]:
            old, new = old[:-1], new[:-1]
        return max(len(old), len(new)) <= 1 or (len(old) == 2 and old == new[::-1])

    def allows(x_adv):
        return np.array([*map(is_one_edit, x, x_adv)])

    options = {"threat": {"epsilon": 1, "edits": ["character"]}}
    return Subject([member(weight) for weight in range(1, 6)], x, y, options, allows, tf.constant)


SUBJECTS = {
    "rgb": lambda: _arrays((6, 6, 3), np.uint8, epsilon=0.1),
    "rgb-l2": lambda: _arrays((6, 6, 3), np.uint8, epsilon=1.0, norm="l2"),
    "rgb-l0": lambda: _arrays((6, 6, 3), np.uint8, epsilon=8, norm="l0"),
    "keyed": lambda: _arrays((6, 6, 1), np.uint8, keyed=True, epsilon=0.15),
    "signal": lambda: _arrays((40, 2), np.float32, epsilon=1.0),
    "vector-l2": lambda: _arrays((30,), np.float32, epsilon=6.0, norm="l2", range=(0, 4)),
    "table": _table,
    "table-l0": lambda: _table(most=1),
    "text": _text,
}


@cache
def subject(form):
    return SUBJECTS[form]()
