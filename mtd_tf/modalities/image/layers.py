"""The layers that turn pixels into floats."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np


@keras.saving.register_keras_serializable(package="mtd_tf")
class ScalePixels(keras.layers.Layer):
    """Maps pixels from 0 to 255 onto floats from `low` to `high`.

    Args:
        low: What black becomes.
        high: What white becomes.
        dead_zone: The share of the range at each end that counts as plain black or white.
    """

    is_per_value = True

    def __init__(self, low: float = 0.0, high: float = 1.0, dead_zone: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.low, self.high, self.dead_zone = low, high, dead_zone

    def call(self, pixels: Any) -> Any:
        shares = keras.ops.cast(pixels, "float32") / 255
        if self.dead_zone:
            shares = keras.ops.clip((shares - self.dead_zone) / (1 - 2 * self.dead_zone), 0.0, 1.0)
        return self.low + shares * (self.high - self.low)


@keras.saving.register_keras_serializable(package="mtd_tf")
class Standardise(keras.layers.Layer):
    """Gives a user's network what it was trained on, from pixels that run from 0 to 1.

    Args:
        mean: For each channel, or for all.
        std: Likewise.
        reverse: Give the channels as BGR.
    """

    def __init__(
        self, mean: Sequence[float], std: Sequence[float], reverse: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.mean, self.std, self.reverse = np.array(mean), np.array(std), reverse

    def call(self, pixels: Any) -> Any:
        standard = (pixels - np.float32(self.mean)) * np.float32(1 / self.std)
        return keras.ops.flip(standard, axis=-1) if self.reverse else standard
