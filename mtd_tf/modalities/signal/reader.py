"""From records, strips and arrays to checked inputs."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.data.rows import Rows
from mtd_tf.modalities import base
from mtd_tf.modalities.arrays import in_shape, numeric_array
from mtd_tf.modalities.signal.ecg.context import VALUE, Layout
from mtd_tf.modalities.signal.settings import MAX_ECG_SECONDS, MAX_ROW_VALUES, SignalSettings

# A real beat spans about 0.3 to 5 mV. These limits catch volts, microvolts and converter counts.
_PLAUSIBLE_MILLIVOLTS = (0.02, 50)


class SignalReader(base.Reader[SignalSettings]):
    def read(self, path: Path, *, labelled: bool, label: str | None = None) -> Rows:
        # wfdb takes a second to import, and plain arrays do not need it.
        from mtd_tf.modalities.signal.ecg.reader import read_records

        if label is not None:
            raise InputError(
                "WFDB records have no label column: their labels are their annotations. Leave out --label, "
                "and choose the annotation files with --set signal.annotator=EXTENSION."
            )
        rows = read_records(path, self.settings, labelled=labelled)
        assert isinstance(rows.settings, SignalSettings)
        _check_ecg(rows.x, rows.settings)
        return rows

    def read_in_chunks(self, path: Path) -> Iterator[Rows]:
        from mtd_tf.modalities.signal.ecg.reader import record_chunks

        spans = []
        for rows in record_chunks(path, self.settings):
            spans.append(_spans(rows.x, self.settings))
            yield rows
        _check_millivolts(_spread_evenly(np.concatenate(spans)))

    def convert(self, x: Any) -> Rows:
        if self.settings.context and not (self.settings.shape and self.settings.rate and self.settings.leads):
            raise InputError("signal.context needs WFDB records to train on. Leave it unset for arrays.")
        if isinstance(x, Mapping) and self.settings.rate and self.settings.shape:
            return self._strip(x)
        if self.settings.context and (not hasattr(x, "shape") or x.shape[1:] != self.settings.shape):
            return self._strip({"signal": x})
        x = as_floats(x)
        if self.settings.shape:
            x = in_shape(x, self.settings.shape)
        if x[0].size > MAX_ROW_VALUES:
            raise InputError(
                f"A signal may have at most {MAX_ROW_VALUES:,} values, and these have shape {x.shape[1:]}. "
                "Cut them into windows."
            )
        if self.settings.ecg:
            _check_ecg(x, self.settings)
        return Rows(x, self.settings.model_copy(update={"shape": x.shape[1:]}))

    def _strip(self, given: Mapping[str, Any]) -> Rows:
        from mtd_tf.modalities.signal.ecg.strips import strip_in_memory

        strip, samples = strip_in_memory(given, self.settings)
        if spoilt := strip.is_spoilt.sum():
            log.warning("%d beats have NaN or infinity near them, so their labels are guesses.", spoilt)
        x = strip.inputs(self.settings)
        _check_ecg(x, self.settings)
        return Rows(x, self.settings, ids=pd.DataFrame({"sample": samples}))

    def summary(self) -> str:
        shape, rate, leads = self.settings.shape, self.settings.rate, self.settings.leads
        assert shape is not None
        if self.settings.ecg:
            source = f" of lead{'s' * (len(leads) > 1)} {', '.join(leads)}" if leads else ""
            form = (
                "each beside the patient's earlier beats,"
                if self.settings.context
                else f"in windows of {shape[0]:,} samples"
            )
            return f"ECG beats{source}, {form} at {rate:g} Hz, in mV"
        if len(shape) > 2:
            return f"arrays of shape {shape}"
        channels = math.prod(shape[1:])
        return f"signals of {shape[0]:,} samples" + (f" in {channels} channels" if channels > 1 else "")


def as_floats(x: Any) -> np.ndarray:
    try:
        x = np.asarray(x)
    except ValueError:
        raise InputError("The signals differ in length. Cut or pad them to one length.") from None
    x = numeric_array(x)
    if x.dtype.itemsize > 4 and max(float(x.max()), -float(x.min())) > float(np.finfo(np.float32).max):
        raise InputError("The signals hold values too large for float32. Scale them down.")
    return x.astype(np.float32, copy=False)


def _check_ecg(x: np.ndarray, settings: SignalSettings) -> None:
    if settings.rate is None:
        raise InputError("signal.ecg needs signal.rate: the number of samples a second.")
    if not settings.context and (x.ndim > 3 or not 0.1 <= x.shape[1] / settings.rate <= MAX_ECG_SECONDS):
        raise InputError(
            f"ECG windows must have the shape (samples, leads) and last from 0.1 to {MAX_ECG_SECONDS} s. "
            f"Received: {x.shape[1:]} at {settings.rate:g} Hz."
        )
    _check_millivolts(_spans(_spread_evenly(x), settings))


def _spans(x: np.ndarray, settings: SignalSettings) -> np.ndarray:
    return np.ptp(Layout.of(settings).shapes(x)[:, 0, ..., VALUE] if settings.context else x, axis=1)


def _spread_evenly(rows: np.ndarray) -> np.ndarray:
    return rows[:: max(1, len(rows) // 1000)]


def _check_millivolts(spans: np.ndarray) -> None:
    span = np.median(spans[spans > 0]) if spans.any() else 1.0
    if not _PLAUSIBLE_MILLIVOLTS[0] <= span <= _PLAUSIBLE_MILLIVOLTS[1]:
        raise InputError(
            f"An ECG must be in mV, where a beat spans about 1. These beats span about {span:.2g}. "
            "Convert them, or correct the gain and unit in the records' headers."
        )
