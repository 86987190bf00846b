"""Repeatable weights, without leaving the caller's process seeded."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


@contextmanager
def seeded_layers(rng: np.random.Generator) -> Iterator[None]:
    """Keras takes the seed of each new initializer and dropout layer from Python's `random`."""
    before = random.getstate()
    random.seed(rng.bytes(16))
    try:
        yield
    finally:
        random.setstate(before)
