"""The layer that turns pixels into floats."""

from typing import Any

import keras


@keras.saving.register_keras_serializable(package="mtd_tf")
class ScalePixels(keras.layers.Layer):
    """Maps pixels from 0 to 255 onto floats from `low` to `high`.

    Args:
        low: What black becomes.
        high: What white becomes.
        dead_zone: The share of the range at each end that counts as plain black or white.
    """

    def __init__(self, low: float = 0.0, high: float = 1.0, dead_zone: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.low, self.high, self.dead_zone = low, high, dead_zone

    def call(self, pixels: Any) -> Any:
        shares = keras.ops.cast(pixels, "float32") / 255
        if self.dead_zone:
            shares = keras.ops.clip((shares - self.dead_zone) / (1 - 2 * self.dead_zone), 0.0, 1.0)
        return self.low + shares * (self.high - self.low)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "low": self.low, "high": self.high, "dead_zone": self.dead_zone}
