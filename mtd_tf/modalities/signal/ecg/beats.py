"""Where a record's beats are, and of which class."""

from pathlib import Path

import numpy as np
import wfdb
from scipy.signal import butter, sosfiltfilt
from wfdb.processing import gqrs_detect

from mtd_tf.core.errors import InputError
from mtd_tf.modalities.signal.ecg.records import Record, plain_copy, reading, resampled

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
