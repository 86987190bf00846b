"""Signals, and any other plain float arrays, from file to served label."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from mtd_tf.core.errors import InputError
from mtd_tf.core.inputs import per_row
from mtd_tf.core.progress import log
from mtd_tf.data.rows import Rows
from mtd_tf.defense.classifiers import input_spec
from mtd_tf.defense.member import as_member
from mtd_tf.modalities import base
from mtd_tf.modalities.arrays import float_signature, in_shape, numeric_array, shaped_for
from mtd_tf.modalities.base import Architecture, GivenThreat, Range
from mtd_tf.modalities.signal import architectures as bodies
from mtd_tf.modalities.signal.ecg import context_members
from mtd_tf.modalities.signal.ecg.context import VALUE, Layout, jitter_samples
from mtd_tf.modalities.signal.ecg.context_members import strip_signature
from mtd_tf.modalities.signal.layers import ecg_encoder, standardising_encoder
from mtd_tf.modalities.signal.settings import ARCHITECTURES, MAX_ECG_SECONDS, MAX_ROW_VALUES, SignalSettings
from mtd_tf.modalities.signal.threat import AmplitudeThreat, ContextThreat
from mtd_tf.modalities.units import refuse_unclear_unit
from mtd_tf.serving.signature import Signature
from mtd_tf.threats.base import Threat
from mtd_tf.threats.settings import ThreatSettings

# A real beat spans about 0.3 to 5 mV. These limits catch volts, microvolts and converter counts.
_PLAUSIBLE_MILLIVOLTS = (0.02, 50)
_ECG_EPSILON = 0.1
_FEWEST_SAMPLES = 32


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
            windows = f"in windows of {shape[0]:,} samples"
            form = "each beside the patient's earlier beats," if self.settings.context else windows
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


class SignalBuilder(base.MemberBuilder[SignalSettings]):
    architectures = base.bodies_by_name(ARCHITECTURES, bodies, "mtd_tf.papers.architectures:SIGNAL")

    def defaults(self, x: np.ndarray, y: np.ndarray) -> dict[str, Any]:
        pool = {"architectures": ["cnn", "cnn_wide", "mlp", "cnn_deep", "resnet"]}
        if self.settings.context:
            training, audit = {"attack_steps": 2, "balance": 0.6}, {"balanced": True}
            return {"threat": {"epsilon": _ECG_EPSILON}, "pool": pool, "training": training, "audit": audit}
        if self.settings.ecg:
            return {"threat": {"epsilon": _ECG_EPSILON}, "pool": pool}
        sample = x[:: max(1, len(x) // 10_000)]
        spreads = sample.reshape(-1, x.shape[-1]).std(axis=0, dtype=np.float64)
        typical = np.median(spreads[spreads > 0]) if spreads.any() else 1.0
        return {"threat": {"epsilon": float(f"{typical / 10:.2g}")}, "pool": pool}

    def encoder(self, x: np.ndarray, y: np.ndarray, *, keyed: bool, shared: bool) -> keras.Model:
        if not self.settings.ecg:
            return standardising_encoder(x)
        if self.settings.context:
            return context_members.context_encoder(Layout.of(self.settings))
        assert self.settings.rate is not None
        return ecg_encoder(x.shape[1:], self.settings.rate, self.settings.highpass)

    def architecture(self, name: str, encoder: keras.Model) -> Architecture:
        body = self.architectures[name]
        return context_members.with_rhythm(body, Layout.of(self.settings)) if self.settings.context else body

    def class_weights(self) -> np.ndarray | None:
        return context_members.class_weights(self.classes) if self.settings.context else None

    def augment_labelled(self, x: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if self.settings.context and self.classes:
            x = context_members.recombined(x, np.array(self.classes)[y], Layout.of(self.settings), rng)
        return self.augment(x, rng)

    def augment(self, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Other patients have taller or smaller beats, and faster or slower ones."""
        if not self.settings.ecg:
            return x
        rows, samples = x.shape[:2]
        gain = ((1 + self.settings.gain) ** rng.uniform(-1, 1, rows)).astype(np.float32)
        if self.settings.context:
            return context_members.rescaled(x, gain, Layout.of(self.settings), rng)
        speed = ((1 + self.settings.stretch) ** rng.uniform(-1, 1, rows)).astype(np.float32)
        offsets = np.arange(samples, dtype=np.float32) - samples // 2
        places = (speed[:, None] * offsets + (samples // 2 + 0.5)).astype(np.intp).clip(0, samples - 1)
        places += samples * np.arange(rows)[:, None]
        return x.reshape(rows * samples, -1).take(places, axis=0).reshape(x.shape) * per_row(gain, x)


class SignalThreatBuilder(base.ThreatBuilder[SignalSettings]):
    def build(self, settings: ThreatSettings, x: np.ndarray, model: keras.Model | None = None) -> Threat:
        assert settings.epsilon is not None
        if self.settings.context:
            if settings.norm != "linf" or settings.range is not None:
                raise InputError(
                    "The threat to beats in context bounds each sample, so it takes no threat.norm or threat.range. "
                    "Leave them out, or train on plain windows with --set signal.context=false."
                )
            layout, jitter = Layout.of(self.settings), jitter_samples(self.settings)
            return ContextThreat(
                settings.epsilon, unit="mV", voltages=layout.voltages, jitter=jitter, rate=layout.rate
            )
        if settings.norm == "l0":
            raise InputError(
                "The norm l0 is for images and tables, and this is signal data. If its values are columns, "
                "pass modality='table'. On the command line: --set data.modality=table."
            )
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
        if self.settings.context:
            return {"serving_default": strip_signature(Layout.of(self.settings))}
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

    def fingerprint(self, x: tf.Tensor) -> tf.Tensor:
        """The smoothed wave, less its level."""
        wave = super().fingerprint(x)
        return wave - tf.reduce_mean(wave, axis=1, keepdims=True)


class SignalAdapter(base.Adapter[SignalSettings]):
    def settings_for(self, model: keras.Model, x: Any = None) -> SignalSettings:
        spec = input_spec(model)
        if not isinstance(spec, tf.TensorSpec):
            return self.settings
        if not spec.shape[1:].is_fully_defined():  # No member of ours, so it reads plain windows.
            return self.settings.model_copy(update={"context": bool(self.settings.context)})
        return self.settings.model_copy(update={"shape": tuple(spec.shape[1:]) or None})

    def range_for(
        self, model: keras.Model, xs: Sequence[Any], y: np.ndarray, threat: GivenThreat, *, is_stated: bool
    ) -> Range | None:
        if isinstance(threat, ThreatSettings) and not is_stated and not getattr(model, "class_names", None):
            refuse_unclear_unit(self.inputs_for(model, xs[0], None), threat)
        return super().range_for(model, xs, y, threat, is_stated=is_stated)

    def inputs_for(self, model: keras.Model, x: Any, value_range: Range | None) -> np.ndarray:
        spec = input_spec(model)
        if spec is None or not spec.dtype.is_integer:
            return shaped_for(model, as_floats(x))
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
        if self.settings.context and as_member(model) is None:
            raise InputError(
                f"Your own network, {model.name!r}, is given plain windows. Leave signal.context unset."
            )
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
