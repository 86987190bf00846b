"""Random patches of an input, for the attacks that search without gradients."""

import numpy as np


def random_patches(shape: tuple[int, ...], share: float, rng: np.random.Generator) -> np.ndarray:
    """For a batch of `shape`, a mask that covers about `share` of each row: a square of an image, a stretch of
    a signal, or scattered features of a vector."""
    rows, *row = shape
    if len(row) == 1:
        noise = rng.random(shape)
        return (noise <= share) | (noise == noise.min(axis=1, keepdims=True))
    axes = range(2 if len(row) > 2 or min(row) > 4 else 1)
    mask = np.ones((rows, *(1,) * len(row)), bool)
    for axis in axes:
        side = max(1, round(row[axis] * share ** (1 / len(axes))))
        offsets = np.arange(row[axis]) - rng.integers(row[axis] - side + 1, size=(rows, 1))
        along = [row[axis] if other == axis else 1 for other in range(len(row))]
        mask = mask & ((offsets >= 0) & (offsets < side)).reshape(rows, *along)
    return np.broadcast_to(mask, shape)


def random_signs(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    return rng.integers(2, size=shape).astype(np.float32) * 2 - 1
