"""Encoders, from a raw signal to (steps, channels) of moderate size, and their two linear layers for ECG windows."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

# The beat itself needs detail. Its neighbours need only enough for their R peaks to stand above an attack.
_BEAT_SECONDS, _BEAT_RATE, _NEIGHBOUR_RATE = 0.6, 90, 60
_ROWS_TO_FIT = 10_000
_MOST_FEATURES = 64


@keras.saving.register_keras_serializable(package="mtd_tf")
class AverageSamples(keras.layers.Layer):
    """Replaces blocks of consecutive samples by their means, in a signal of shape (rows, time, channels).

    Args:
        runs: From the start of the signal to its end, pairs of (number of blocks, samples in each).
    """

    def __init__(self, runs: Sequence[Sequence[int]], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.runs = [[int(blocks), int(size)] for blocks, size in runs]

    @property
    def sizes(self) -> np.ndarray:
        """The samples in each block."""
        return np.concatenate([np.full(blocks, size) for blocks, size in self.runs])

    def build(self, shape: tuple[int, ...]) -> None:
        if shape[1] != self.sizes.sum():
            raise ValueError(f"`runs` cover {self.sizes.sum()} samples. Received a signal of {shape[1]}.")

    def call(self, signal: Any) -> Any:
        cuts = np.cumsum([blocks * size for blocks, size in self.runs])[:-1].tolist()
        pieces = ops.split(signal, cuts, axis=1) if cuts else [signal]
        means = [
            ops.mean(ops.reshape(piece, (-1, blocks, size, signal.shape[2])), axis=2)
            for piece, (blocks, size) in zip(pieces, self.runs, strict=True)
        ]
        return ops.concatenate(means, axis=1)


@keras.saving.register_keras_serializable(package="mtd_tf")
class RemoveWander(keras.layers.Layer):
    """A high-pass filter with no delay: subtracts each channel's least-squares fit of slow cosines.

    Args:
        sizes: How long each step of the signal lasts, in any unit.
        cosines: How many to fit. The first is a constant, and each next one has half a cycle more.
    """

    def __init__(self, sizes: Sequence[int], cosines: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sizes, self.cosines = [int(size) for size in sizes], cosines
        lengths = np.array(self.sizes)
        times = (lengths.cumsum() - lengths / 2) / lengths.sum()
        waves = np.cos(np.pi * np.outer(times, np.arange(cosines)))
        weights = np.sqrt(lengths)
        self._fit = (np.linalg.pinv(waves * weights[:, None]) * weights).T.astype(np.float32)
        self._waves = waves.T.astype(np.float32)

    def call(self, signal: Any) -> Any:
        _, steps, channels = signal.shape
        rows = ops.reshape(ops.transpose(signal, (0, 2, 1)), (-1, steps))
        wander = ops.matmul(ops.matmul(rows, self._fit), self._waves)
        return signal - ops.transpose(ops.reshape(wander, (-1, channels, steps)), (0, 2, 1))


def ecg_encoder(shape: tuple[int, ...], rate: float, highpass: float) -> keras.Model:
    """Nothing is fitted: millivolts are a good scale as they are."""
    raw = keras.Input(shape)
    average = AverageSamples(_runs(shape[0], rate))
    x = average(keras.layers.Reshape((shape[0], -1))(raw))
    if highpass:
        cosines = 1 + int(2 * highpass * shape[0] / rate)
        x = RemoveWander(average.sizes.tolist(), cosines)(x)
    return keras.Model(raw, x, name="encoder")


def _runs(samples: int, rate: float) -> list[tuple[int, int]]:
    fine, coarse = (max(1, round(rate / wanted)) for wanted in (_BEAT_RATE, _NEIGHBOUR_RATE))
    outer = max(0, round((samples - _BEAT_SECONDS * rate) / 2 / coarse))
    # More of the beat lies after its R peak than before it.
    lead_in = min(outer, round(0.05 * rate / coarse))
    inner, rest = divmod(samples - 2 * outer * coarse, fine)
    runs = [(outer + lead_in, coarse), (inner, fine), (1, rest), (outer - lead_in, coarse)]
    return [(blocks, size) for blocks, size in runs if blocks and size]


def standardising_encoder(x: np.ndarray) -> keras.Model:
    """Standardises each channel, or each value where the rows look like separate features."""
    sample = x[:: max(1, len(x) // _ROWS_TO_FIT)]
    axes = (0,) if _holds_features(sample) else tuple(range(max(2, x.ndim - 1)))
    mean, variance = sample.mean(axes, np.float64), sample.var(axes, np.float64)
    scale = np.where(variance > 0, variance, 1.0) ** -0.5
    raw = keras.Input(x.shape[1:])
    scaled = keras.layers.Rescaling(scale.tolist(), (-mean * scale).tolist())(raw)
    channels = x.shape[-1] if x.ndim > 2 else 1
    return keras.Model(raw, keras.layers.Reshape((-1, channels))(scaled), name="encoder")


def _holds_features(x: np.ndarray) -> bool:
    if x.ndim != 2:
        return False
    spreads = x.std(axis=0)
    return x.shape[1] <= _MOST_FEATURES or bool(spreads.max() > 10 * np.median(spreads) > 0)
