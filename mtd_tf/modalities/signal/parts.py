"""Signals, and any other plain float arrays, from file to served label."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.core.errors import InputError
from mtd_tf.core.inputs import per_row
from mtd_tf.data.rows import Rows
from mtd_tf.defense.classifiers import input_spec
from mtd_tf.modalities import base
from mtd_tf.modalities.arrays import float_signature, in_shape, numeric_array, shaped_for
from mtd_tf.modalities.base import Range, Signature
from mtd_tf.modalities.signal import architectures as bodies
from mtd_tf.modalities.signal.encoders import ecg_encoder, standardising_encoder
from mtd_tf.modalities.signal.settings import ARCHITECTURES, MAX_ECG_SECONDS, MAX_ROW_VALUES, SignalSettings
from mtd_tf.modalities.signal.threat import AmplitudeThreat
from mtd_tf.threats.base import Threat
from mtd_tf.threats.settings import ThreatSettings

_ECG_EPSILON = 0.1
_FEWEST_SAMPLES = 32
# A real beat spans about 0.3 to 5 mV. These limits catch volts, microvolts and converter counts.
_PLAUSIBLE_MILLIVOLTS = (0.02, 50)


class SignalReader(base.Reader[SignalSettings]):
    def read(self, path: Path, *, labelled: bool, label: str | None = None) -> Rows:
        # wfdb takes a second to import, and plain arrays do not need it.
        from mtd_tf.modalities.signal.reader import read_records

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
        from mtd_tf.modalities.signal.reader import record_chunks

        spans = []
        for rows in record_chunks(path, self.settings):
            spans.append(np.ptp(rows.x, axis=1))
            yield rows
        _check_millivolts(_spread_evenly(np.concatenate(spans)))

    def convert(self, x: Any) -> Rows:
        x = _floats(x)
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

    def summary(self) -> str:
        shape, rate, leads = self.settings.shape, self.settings.rate, self.settings.leads
        assert shape is not None
        if self.settings.ecg:
            source = f" of lead{'s' * (len(leads) > 1)} {', '.join(leads)}" if leads else ""
            return f"ECG beats{source}, in windows of {shape[0]:,} samples at {rate:g} Hz, in mV"
        if len(shape) > 2:
            return f"arrays of shape {shape}"
        channels = math.prod(shape[1:])
        return f"signals of {shape[0]:,} samples" + (f" in {channels} channels" if channels > 1 else "")


class SignalBuilder(base.MemberBuilder[SignalSettings]):
    architectures = {name: getattr(bodies, name) for name in ARCHITECTURES}

    def defaults(self, x: np.ndarray, y: np.ndarray) -> dict[str, Any]:
        pool = {"architectures": ["cnn", "cnn_wide", "mlp", "cnn_deep", "resnet"]}
        if self.settings.ecg:
            return {"threat": {"epsilon": _ECG_EPSILON}, "pool": pool}
        sample = x[:: max(1, len(x) // 10_000)]
        spreads = sample.reshape(-1, x.shape[-1]).std(axis=0, dtype=np.float64)
        typical = np.median(spreads[spreads > 0]) if spreads.any() else 1.0
        return {"threat": {"epsilon": float(f"{typical / 10:.2g}")}, "pool": pool}

    def encoder(self, x: np.ndarray, y: np.ndarray, *, keyed: bool, shared: bool) -> keras.Model:
        if not self.settings.ecg:
            return standardising_encoder(x)
        assert self.settings.rate is not None
        return ecg_encoder(x.shape[1:], self.settings.rate, self.settings.highpass)

    def augment(self, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Other patients have taller or smaller beats, and faster or slower ones."""
        if not self.settings.ecg:
            return x
        rows, samples = x.shape[:2]
        gain = ((1 + self.settings.gain) ** rng.uniform(-1, 1, rows)).astype(np.float32)
        speed = ((1 + self.settings.stretch) ** rng.uniform(-1, 1, rows)).astype(np.float32)
        offsets = np.arange(samples, dtype=np.float32) - samples // 2
        places = (speed[:, None] * offsets + (samples // 2 + 0.5)).astype(np.intp).clip(0, samples - 1)
        places += samples * np.arange(rows)[:, None]
        return x.reshape(rows * samples, -1).take(places, axis=0).reshape(x.shape) * per_row(gain, x)


class SignalThreatBuilder(base.ThreatBuilder[SignalSettings]):
    def build(self, settings: ThreatSettings, x: np.ndarray, model: keras.Model | None = None) -> Threat:
        assert settings.epsilon is not None
        if settings.range is not None:
            low, high = np.array(settings.range, np.float32)
            if x.min() < low or x.max() > high:
                raise InputError(
                    f"threat.range is {low:g} to {high:g}, but the data runs from {x.min():g} to "
                    f"{x.max():g}. Widen the range, or leave it unset."
                )
        if x.dtype.kind in "iu" and settings.epsilon < 1:
            raise InputError(
                f"The model takes whole numbers, so an epsilon of {settings.epsilon:g} allows no change. "
                "Use 1 or more."
            )
        unit, over_time = "mV" if self.settings.ecg else "", x.shape[1] >= _FEWEST_SAMPLES
        return AmplitudeThreat(settings.epsilon, settings.norm, settings.range, unit, over_time)


class SignalServing(base.Serving[SignalSettings]):
    def signatures(self, spec: tf.TensorSpec) -> dict[str, Signature]:
        if not spec.shape[1:].is_fully_defined():
            raise InputError(
                f"An export needs inputs of one shape, and the model takes {tuple(spec.shape[1:])}. "
                "Put it behind a keras.Input of a fixed length."
            )
        return {"serving_default": float_signature(spec)}

    def sample_inputs(self, spec: tf.TensorSpec) -> np.ndarray:
        noise = np.random.default_rng(0).standard_normal((16, *spec.shape[1:]), np.float32)
        if spec.dtype.is_integer:
            return (noise > 0).astype(spec.dtype.as_numpy_dtype)
        # A member that averages its samples would see white noise as almost flat, so half are random walks.
        noise[8:] = noise[8:].cumsum(axis=1) / math.sqrt(noise.shape[1] / 8)
        return noise


class SignalAdapter(base.Adapter[SignalSettings]):
    def settings_for(self, model: keras.Model, x: Any = None) -> SignalSettings:
        spec = input_spec(model)
        if not isinstance(spec, tf.TensorSpec) or not spec.shape[1:].is_fully_defined():
            return self.settings
        return self.settings.model_copy(update={"shape": tuple(spec.shape[1:]) or None})

    def inputs_for(self, model: keras.Model, x: Any, value_range: Range | None) -> np.ndarray:
        spec = input_spec(model)
        if spec is None or not spec.dtype.is_integer:
            return shaped_for(model, _floats(x))
        x = shaped_for(model, numeric_array(x))
        whole = x.astype(spec.dtype.as_numpy_dtype)
        if (whole != x).any():
            raise InputError(
                f"The model takes {spec.dtype.name}, and these are {x.dtype.name} values from {x.min():g} to "
                f"{x.max():g}. Scale and round them first."
            )
        return whole

    def as_member(
        self, model: keras.Model, x: np.ndarray, y: np.ndarray, value_range: Range | None
    ) -> keras.Model:
        spec = input_spec(model)
        if spec == tf.TensorSpec((None, *x.shape[1:])):
            return model
        if spec is not None and not spec.dtype.is_floating:
            raise InputError(
                f"A pool for signals takes floats, and {model.name!r} takes {spec.dtype.name}. "
                "Give it a float32 input."
            )
        raw = keras.Input(x.shape[1:], name="inputs")
        shaped = keras.layers.Reshape(shaped_for(model, x[:1]).shape[1:])(raw)
        return keras.Model(raw, model(shaped), name=model.name)


PARTS = base.Parts(SignalReader, SignalBuilder, SignalThreatBuilder, SignalServing, SignalAdapter)


def _floats(x: Any) -> np.ndarray:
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
    if x.ndim > 3 or not 0.1 <= x.shape[1] / settings.rate <= MAX_ECG_SECONDS:
        raise InputError(
            f"ECG windows must have the shape (samples, leads) and last from 0.1 to {MAX_ECG_SECONDS} s. "
            f"Received: {x.shape[1:]} at {settings.rate:g} Hz."
        )
    _check_millivolts(np.ptp(_spread_evenly(x), axis=1))


def _spread_evenly(rows: np.ndarray) -> np.ndarray:
    return rows[:: max(1, len(rows) // 1000)]


def _check_millivolts(spans: np.ndarray) -> None:
    span = np.median(spans[spans > 0]) if spans.any() else 1.0
    if not _PLAUSIBLE_MILLIVOLTS[0] <= span <= _PLAUSIBLE_MILLIVOLTS[1]:
        raise InputError(
            f"ECG windows must be in mV, where a beat spans about 1. These span about {span:.2g}. "
            "Convert them, or correct the gain and unit in the records' headers."
        )
