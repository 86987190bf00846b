"""From a raw signal to (steps, channels) of moderate size."""

import keras
import numpy as np

from mtd_tf.modalities.signal.layers import AverageSamples, RemoveWander

# The beat itself needs detail. Its neighbours need only enough for their R peaks to stand above an attack.
_BEAT_SECONDS, _BEAT_RATE, _NEIGHBOUR_RATE = 0.6, 90, 60
_ROWS_TO_FIT = 10_000
_MOST_FEATURES = 64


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
