"""Repeatable weights that differ between members, without leaving the caller's process seeded."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

_ONE_AT_A_TIME = threading.RLock()


@contextmanager
def seeded_layers(rng: np.random.Generator) -> Iterator[None]:
    """Keras takes the seed of each new initializer and dropout layer from Python's `random`."""
    with _ONE_AT_A_TIME:
        before = random.getstate()
        random.seed(rng.bytes(16))
        try:
            yield
        finally:
            random.setstate(before)


def fresh_copy(model: keras.Model) -> keras.Model:
    """`model` with new weights. Seeds that its author fixed are drawn again, or all members would start alike."""
    if isinstance(model, keras.Sequential | keras.Function):
        return keras.models.clone_model(model, clone_function=_reseeded_layer)
    copy = _reseeded_layer(model)
    copy.build_from_config(model.get_build_config())
    return copy


def reseed_dropout(model: keras.Model) -> None:
    """Gives dropout, noise and augmentation layers, at any depth, separate random streams."""
    for layer in model._flatten_layers():
        for generator in layer._seed_generators:
            generator.state.assign([_new_seed(), 0])


def _reseeded_layer(layer: keras.Layer) -> keras.Layer:
    copy = type(layer).from_config(_reseeded_config(layer.get_config()))
    # A subclass may fix its sublayers' seeds in its constructor, where no config shows them.
    for part in copy._flatten_layers():
        for value in vars(part).values():
            if isinstance(value, keras.Initializer) and hasattr(value, "seed"):
                value.seed = _new_seed()
    return copy


def _reseeded_config(config: Any) -> Any:
    if isinstance(config, dict):
        return {
            key: _new_seed() if key == "seed" and isinstance(value, int) else _reseeded_config(value)
            for key, value in config.items()
        }
    return type(config)(map(_reseeded_config, config)) if type(config) in (list, tuple) else config


def _new_seed() -> int:
    return random.randrange(1, 2**31)
