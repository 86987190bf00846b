"""The threats for signals: an amplitude budget in the signal's own unit, and one that covers a beat's context."""

from dataclasses import dataclass
from typing import Any, ClassVar

import keras
import numpy as np

from mtd_tf.defense.member import as_member
from mtd_tf.modalities.signal.ecg.context import FALL, RISE, VALUE
from mtd_tf.modalities.signal.layers import AverageSamples
from mtd_tf.threats.base import TrainingSpace
from mtd_tf.threats.box import BoxThreat
from mtd_tf.threats.geometry import Region

_ROUNDING = np.float32(1e-5)
"""What float32 may add to a value on its way from a changed strip."""


@dataclass(frozen=True)
class AmplitudeThreat(BoxThreat):
    """A `BoxThreat` that trains ECG members several times faster.

    Args:
        over_time: Whether each input's first axis is time, so that a change along it can be smooth.
    """

    over_time: bool = False

    def training_space(self, member: keras.Model) -> TrainingSpace:
        """Trains from the averaged samples on. The attacker loses nothing: moving each sample by up to
        `epsilon` moves each block's mean by up to `epsilon`, whatever the other blocks do."""
        parts = as_member(member)
        layers = parts.encoder.layers if parts else []
        average = next((layer for layer in layers if isinstance(layer, AverageSamples)), None)
        if parts is None or average is None or not self.geometry.per_value or self.value_range is not None:
            return super().training_space(member)
        encoder, body = parts.encoder, parts.body
        means = features = keras.Input(average.output.shape[1:])
        for layer in layers[layers.index(average) + 1 :]:
            features = layer(features)

        def region(x: np.ndarray, share: float) -> Region:
            signal = x.reshape(len(x), encoder.input.shape[1], -1)
            return self.region(average(signal).numpy()).shrunk(share)

        return TrainingSpace(keras.Model(means, body(features)), region)


@dataclass(frozen=True)
class ContextThreat(BoxThreat):
    """Lets an attacker change every sample of a strip by `epsilon` mV, and move every beat's position.

    Each value of an input may go as far as any such strip could take it, whatever the other values do. That is more
    than a real attacker can: one strip gives them all, and the same earlier beats are the context of many inputs.

    Args:
        voltages: How many of an input's values are in mV. See `context.Layout`.
        jitter: How many samples a position may move. The inputs say what that does to them.
        rate: Samples a second.
    """

    over_time: ClassVar[bool] = True
    voltages: int = 0
    jitter: int = 0
    rate: float = 1.0

    def describe(self) -> str:
        change = f"change each sample of a beat and of the earlier beats by up to {self.epsilon:g} mV"
        samples = f"{self.jitter} sample{'s' * (self.jitter > 1)} ({1000 * self.jitter / self.rate:.0f} ms)"
        return f"{change}, and move each beat's position by up to {samples}" if self.jitter else change

    def region(self, x: np.ndarray) -> Region:
        centre = self.embed(x)
        budget = (np.arange(x.shape[1]) < self.voltages) * np.float32(self.epsilon) + _ROUNDING
        low, high = centre.copy(), centre.copy()
        low[..., VALUE] -= np.abs(centre[..., FALL]) + budget
        high[..., VALUE] += np.abs(centre[..., RISE]) + budget
        return self.geometry(centre, low, high, (high - low) / 2)

    def allows(self, x: np.ndarray, x_adv: np.ndarray) -> np.ndarray:
        """No member reads the other columns, and a changed strip gives other ones."""
        region = self.region(x)
        return np.asarray(((x_adv >= region.low) & (x_adv <= region.high))[..., VALUE].all(axis=1))

    def distortion(self, x: np.ndarray, x_adv: np.ndarray) -> np.ndarray:
        """The largest change in mV that moved positions cannot account for."""
        x, change = x[:, : self.voltages], (x_adv - x)[:, : self.voltages, VALUE]
        return np.maximum(change - x[..., RISE], -change - x[..., FALL]).max(axis=1).clip(0)

    def unbounded(self, x: np.ndarray) -> Any:
        """The rhythm is free too."""
        return AmplitudeThreat(self.epsilon, over_time=True).unbounded(x)
