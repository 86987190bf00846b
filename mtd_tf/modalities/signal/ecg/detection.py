"""An annotated record read again as if it had no annotations, to measure what the beat detector costs."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from mtd_tf.modalities.signal.ecg.beats import annotated_beats, choose_annotator, detected_beats
from mtd_tf.modalities.signal.ecg.records import open_record, read_leads
from mtd_tf.modalities.signal.ecg.strips import Strip
from mtd_tf.modalities.signal.settings import SignalSettings

_MATCH_SECONDS = 0.15
"""ANSI/AAMI EC57's window for two marks to be the same beat."""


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
