"""A stretch of ECG with its beats, and the inputs that are cut from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
import tensorflow as tf
from scipy.ndimage import maximum_filter1d

from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError, suggest
from mtd_tf.modalities.signal.ecg.beats import detected_beats
from mtd_tf.modalities.signal.ecg.context import LONG_RUN_BEATS, Layout, in_context, jitter_samples
from mtd_tf.modalities.signal.ecg.records import bridged, resampled
from mtd_tf.modalities.signal.settings import RATES, SignalSettings

_BEAT_SECONDS = 0.2
_GAP_SECONDS = 1.0
_BEATS_AT_ONCE = 4096
_KEYS = ("signal", "beats", "rate")


@dataclass(frozen=True)
class Strip:
    """A signal at the model's rate, and its beats."""

    signal: np.ndarray
    centres: np.ndarray
    fresh_starts: np.ndarray
    """The beats that follow a gap. What came before it is no context for them, and beats may be missing."""
    is_spoilt: np.ndarray
    """For each beat, whether invalid samples lie near it."""

    @classmethod
    def of(
        cls, signal: np.ndarray, invalid: np.ndarray, samples: np.ndarray, rate: float, wanted: float
    ) -> Self:
        """From (samples, leads) in mV at `rate`, a mask of its invalid samples, and its beats' positions."""
        is_spoilt = maximum_filter1d(invalid, 2 * round(_BEAT_SECONDS * rate) + 1)[samples]
        lost = np.diff(np.cumsum(invalid)[samples])
        signal, ratio = resampled(signal, rate, wanted)
        centres = np.rint(samples * ratio).astype(np.int64)
        return cls(
            signal.astype(np.float32), centres, 1 + np.flatnonzero(lost >= _GAP_SECONDS * rate), is_spoilt
        )

    def inputs(
        self, settings: SignalSettings, beats: slice = slice(None), *, for_threat: bool = True
    ) -> np.ndarray:
        """The inputs of consecutive beats. Unless they are `for_threat`, they do not say what `jitter` can do."""
        assert settings.shape is not None
        if not settings.context:
            return windows(self.signal, self.centres[beats], settings.shape[0]).reshape(-1, *settings.shape)
        layout, jitter = Layout.of(settings), jitter_samples(settings) * for_threat
        signal, (first, last, _) = tf.constant(self.signal), beats.indices(len(self.centres))
        pieces = [np.zeros((0, *layout.shape), np.float32)]
        for start, stop in pairwise([0, *self.fresh_starts, len(self.centres)]):
            wanted = range(max(start, first), min(stop, last))
            for batch in inputs.batches(len(wanted), max(256, _BEATS_AT_ONCE // layout.leads)):
                span = wanted[batch]
                since = max(start, span.start - LONG_RUN_BEATS)
                x = in_context(
                    signal, tf.constant(self.centres[since : min(stop, span.stop + 1)]), layout, jitter
                )
                pieces.append(x.numpy()[span.start - since : span.stop - since])
        return np.concatenate(pieces)


def windows(signal: np.ndarray, centres: np.ndarray, length: int) -> np.ndarray:
    """(beats, length, leads), with each centre at `length // 2`. End values go on past the ends."""
    padded = np.pad(signal, ((length // 2, length), (0, 0)), mode="edge")
    return np.lib.stride_tricks.sliding_window_view(padded, length, axis=0)[centres].transpose(0, 2, 1)


def strip_in_memory(given: Mapping[str, Any], settings: SignalSettings) -> tuple[Strip, np.ndarray]:
    """A user's `signal`, with its `beats` and `rate` if they give those. Also gives the beats' positions."""
    assert settings.rate is not None and settings.shape is not None
    if unknown := [str(key) for key in given if key not in _KEYS]:
        raise InputError(
            f"A strip has `signal`, `beats` and `rate`, and no {unknown[0]!r}. {suggest(unknown[0], _KEYS)}"
        )
    rate = _numbers(given.get("rate", settings.rate), "rate")
    if rate.size != 1 or not RATES[0] <= rate.item() <= RATES[1]:
        raise InputError(f"`rate` must be from {RATES[0]} to {RATES[1]:,} samples a second. Received: {rate}")
    signal = _numbers(given.get("signal", []), "signal")
    leads = len(settings.leads or []) or int(np.prod(settings.shape[1:]))
    if not signal.size or signal.ndim not in (1, 2) or signal[0].size != leads:
        names = f" ({', '.join(settings.leads)})" if settings.leads else ""
        raise InputError(
            f"`signal` must be one strip of shape (samples, {leads}), with a column for each lead{names}. Received: "
            f"{signal.shape}. Windows that are cut already need a pool that was trained with signal.context=false."
        )
    signal = signal.reshape(-1, leads)
    signal, invalid = np.column_stack([*map(bridged, signal.T)]), ~np.isfinite(signal).all(axis=1)
    if given.get("beats") is None:
        samples = detected_beats(signal[:, 0], rate.item())
    else:
        samples = _positions(_numbers(given["beats"], "beats"), len(signal))
    if not len(samples):
        raise InputError(
            "Found no beats in the signal. Check that it is in mV, and its `rate`, or give `beats`."
        )
    return Strip.of(signal, invalid, samples, rate.item(), settings.rate), samples


def _numbers(values: Any, name: str) -> np.ndarray:
    try:
        return np.array(values, np.float64)
    except (ValueError, TypeError):
        raise InputError(f"`{name}` must hold numbers only, in one array.") from None


def _positions(beats: np.ndarray, samples: int) -> np.ndarray:
    if beats.ndim != 1:
        raise InputError(f"`beats` must be a list of positions. Received the shape {beats.shape}.")
    if (wrong := (beats != np.rint(beats)) | (beats < 0) | (beats >= samples)).any():
        raise InputError(
            f"`beats` must count samples of `signal`, from 0 to {samples - 1:,}. Received: {beats[wrong][0]:g}"
        )
    if (wrong := np.diff(beats) <= 0).any():
        raise InputError(
            f"`beats` must ascend, with no position twice. Received {beats[1:][wrong][0]:.0f} too late."
        )
    return beats.astype(np.int64)
