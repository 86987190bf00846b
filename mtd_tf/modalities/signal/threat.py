"""The threat for signals: an amplitude budget in the signal's own unit."""

from dataclasses import dataclass

import keras
import numpy as np

from mtd_tf.defense.member import as_member
from mtd_tf.modalities.signal.layers import AverageSamples
from mtd_tf.threats.base import TrainingSpace
from mtd_tf.threats.box import BoxThreat
from mtd_tf.threats.geometry import Region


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
