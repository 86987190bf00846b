"""The layers that bring an ECG window down to what a member needs. Both are linear."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops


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

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "runs": self.runs}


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

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "sizes": self.sizes, "cosines": self.cosines}
