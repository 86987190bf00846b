"""A stretch of ECG: where its beats are, by annotation or by detector, and the inputs that are cut from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf
import wfdb
from scipy.ndimage import maximum_filter1d
from scipy.signal import butter, sosfiltfilt
from wfdb.processing import gqrs_detect

from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError, suggest
from mtd_tf.modalities.signal.ecg.context import LONG_RUN_BEATS, Layout, in_context, jitter_samples
from mtd_tf.modalities.signal.ecg.records import (
    Record,
    bridged,
    open_record,
    plain_copy,
    read_leads,
    reading,
    resampled,
)
from mtd_tf.modalities.signal.settings import RATES, SignalSettings

# Each WFDB beat symbol's AAMI class, as de Chazal et al. group them, and its meaning.
# Other symbols mark rhythms, noise or comments.
BEATS = {
    "N": ("N", "normal"),
    "L": ("N", "left bundle branch block"),
    "R": ("N", "right bundle branch block"),
    "B": ("N", "bundle branch block"),
    "e": ("N", "atrial escape"),
    "j": ("N", "junctional escape"),
    "n": ("N", "supraventricular escape"),
    "A": ("S", "atrial premature"),
    "a": ("S", "aberrated atrial premature"),
    "J": ("S", "junctional premature"),
    "S": ("S", "supraventricular premature"),
    "V": ("V", "ventricular premature"),
    "r": ("V", "R-on-T ventricular premature"),
    "E": ("V", "ventricular escape"),
    "F": ("F", "ventricular fusion"),
    "/": ("Q", "paced"),
    "f": ("Q", "paced fusion"),
    "Q": ("Q", "unclassifiable"),
    "?": ("Q", "not classified"),
}
_DETECTOR_RATE = 360
_QRS_BAND = (1, 30)
_PEAK_SEARCH = np.arange(-8, 37)  # From 20 ms before an onset to 100 ms after.
_BEAT_SECONDS = 0.2
_GAP_SECONDS = 1.0
_BEATS_AT_ONCE = 4096
_KEYS = ("signal", "beats", "rate")
_MATCH_SECONDS = 0.15
"""ANSI/AAMI EC57's window for two marks to be the same beat."""


def class_name(symbol: str, classes: str | None) -> str:
    """A symbol carries its meaning, since labels such as `A` and `a` would otherwise count as one."""
    aami, meaning = BEATS[symbol]
    return f"{symbol} ({meaning})" if classes == "symbols" else aami


def choose_annotator(records: list[Record]) -> str | None:
    """`atr`, which by convention holds the reference labels, or else the only extension there is."""
    if any(record.file("atr").is_file() for record in records):
        return "atr"
    names = {record.name for record in records}
    signals = {name for record in records for name in record.signal_files}
    files = (file for file in records[0].header.parent.iterdir() if file.stem in names)
    found = sorted({file.suffix[1:] for file in files if file.name not in signals and _is_annotation(file)})
    if len(found) > 1:
        raise InputError(
            f"{records[0].header.parent} has annotation files of several kinds: {', '.join(found)}. "
            f"Keep one kind, or choose one, as in --set signal.annotator={found[0]}."
        )
    return found[0] if found else None


def _is_annotation(file: Path) -> bool:
    """The format is made of 16-bit words, and ends with a zero one."""
    if not file.is_file() or not file.suffix or (size := file.stat().st_size) < 2 or size % 2:
        return False
    with file.open("rb") as stream:
        stream.seek(size - 2)
        return stream.read() == b"\0\0"


def annotated_beats(record: Record, annotator: str, rate: float) -> tuple[np.ndarray, np.ndarray]:
    """Each annotated beat's sample, at `rate` samples a second, and its symbol."""
    file = record.file(annotator)
    if not _is_annotation(file):
        raise InputError(f"{file} is cut short or is not a WFDB annotation file. Replace or remove it.")
    with reading(file), plain_copy(record.header, annotator) as base:
        notes = wfdb.rdann(base, annotator)
    is_beat = np.array([symbol in BEATS for symbol in notes.symbol], bool)
    # An annotation file counts frames, unless it states a rate of its own.
    samples = np.rint(notes.sample[is_beat] * (rate / (notes.fs or record.frame_rate))).astype(np.int64)
    # It may also mark a beat once for each lead.
    samples, first = np.unique(samples, return_index=True)
    return samples, np.array(notes.symbol, object)[is_beat][first]


def detected_beats(lead: np.ndarray, rate: float) -> np.ndarray:
    """The samples at which beats peak in one lead, given in mV.

    It uses wfdb's GQRS, since its XQRS misses about a quarter of MIT-BIH's ventricular beats.
    """
    if len(lead) < rate or not np.ptp(lead):
        return np.zeros(0, np.int64)
    signal, ratio = resampled(lead, rate, _DETECTOR_RATE)
    # It reports a beat only once it has seen the next, so the record goes on in mirror image.
    prolonged = np.pad(signal, (0, 4 * _DETECTOR_RATE), mode="reflect")
    onsets = np.asarray(gqrs_detect(prolonged, _DETECTOR_RATE), np.int64)
    onsets = onsets[onsets < len(signal)]
    # GQRS marks where a beat begins, and the annotations that members learn from mark its peak.
    heights = np.abs(sosfiltfilt(butter(2, _QRS_BAND, "band", fs=_DETECTOR_RATE, output="sos"), signal))
    near = (onsets[:, None] + _PEAK_SEARCH).clip(0, len(signal) - 1)
    peaks = near[np.arange(len(near)), heights[near].argmax(axis=1)]
    return np.unique(np.minimum(np.rint(peaks / ratio).astype(np.int64), len(lead) - 1))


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
        fresh_starts = 1 + np.flatnonzero(lost >= _GAP_SECONDS * rate)
        return cls(signal.astype(np.float32), centres, fresh_starts, is_spoilt)

    def inputs(
        self, settings: SignalSettings, beats: slice = slice(None), *, for_threat: bool = True
    ) -> np.ndarray:
        """The inputs of consecutive beats. Unless they are `for_threat`, they do not say what `jitter` can do."""
        assert settings.shape is not None
        if not settings.context:
            return windows(self.signal, self.centres[beats], settings.shape[0]).reshape(-1, *settings.shape)
        layout, jitter = Layout.of(settings), jitter_samples(settings) if for_threat else 0
        signal, (first, last, _) = tf.constant(self.signal), beats.indices(len(self.centres))
        pieces = [np.zeros((0, *layout.shape), np.float32)]
        for start, stop in pairwise([0, *self.fresh_starts, len(self.centres)]):
            wanted = range(max(start, first), min(stop, last))
            for batch in inputs.batches(len(wanted), max(256, _BEATS_AT_ONCE // layout.leads)):
                span = wanted[batch]
                since = max(start, span.start - LONG_RUN_BEATS)
                centres = tf.constant(self.centres[since : min(stop, span.stop + 1)])
                x = in_context(signal, centres, layout, jitter)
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


class Redetected(NamedTuple):
    """The inputs of detected beats, and for each its place among the annotated ones, or -1 for a false beat."""

    x: np.ndarray
    matches: np.ndarray
    seconds: float


def leads_in(header: Path, settings: SignalSettings) -> tuple[np.ndarray, np.ndarray, float]:
    """What `read_leads` gives, and its rate. A record that was read in a stand-in lead gives its first ones."""
    assert settings.leads is not None
    record = open_record(header)
    leads = settings.leads if record.has(settings.leads) else record.leads[: len(settings.leads)]
    return *read_leads(record, leads), record.rate(leads)


def redetected(header: Path, samples: np.ndarray, settings: SignalSettings) -> Redetected:
    """The detected beats that lie nearest to the annotated ones at `samples`, which ascend.

    The record's other beats may have been trained on, so what is detected near them is context only.
    """
    assert settings.rate is not None
    signal, invalid, rate = leads_in(header, settings)
    record, found, marked = open_record(header), detected_beats(signal[:, 0], rate), samples
    annotator = settings.annotator or choose_annotator([record])
    if annotator is not None and record.file(annotator).is_file():
        marked = np.union1d(samples, annotated_beats(record, annotator, rate)[0])
    x = Strip.of(signal, invalid, found, rate, settings.rate).inputs(settings, for_threat=False)
    nearest = marked[_nearest(marked, found)]
    is_mutual = _nearest(found, nearest) == np.arange(len(found))
    is_match = is_mutual & (np.abs(found - nearest) <= _MATCH_SECONDS * rate)
    matches, is_tested = np.where(is_match, np.searchsorted(samples, nearest), -1), np.isin(nearest, samples)
    return Redetected(x[is_tested], matches[is_tested], len(signal) / rate)


def _nearest(ascending: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.searchsorted((ascending[1:] + ascending[:-1]) / 2, values)
