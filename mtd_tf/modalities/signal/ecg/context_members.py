"""Members that read a beat in its patient's context: how they are built and trained, and the export's signature."""

from collections.abc import Sequence
from functools import partial

import keras
import numpy as np
import tensorflow as tf
from keras import KerasTensor, layers

from mtd_tf.modalities.base import Architecture
from mtd_tf.modalities.signal.ecg import context
from mtd_tf.modalities.signal.ecg.context import FALL, INTERVALS, IRREGULAR_SECONDS, RISE, VALUE, Layout
from mtd_tf.serving.signature import Signature, demand

_RATIOS = [(interval, mean) for interval in ("before", "after") for mean in ("recent", "long run")]
_RATIO_SCALE = 4.0
"""A beat that is a quarter early then counts as much as a millivolt."""
_IRREGULARITY_SCALE = 40.0
_INVERTED_SHARE, _FIBRILLATING_SHARE = 0.3, 0.1
_SELDOM = {"F": 0.3, "Q": 0.3}
"""Few patients have these, so a member that leans toward them only takes other patients' normal beats for them."""
MOST_BEATS = 10_000
"""In one call. Each takes about 20 kB a lead."""
_NO_BEAT = -1
_SPECIMEN_GAPS = (0.4, 0.8, 0.8, 0.8, 0.5, 1.1, 0.8, 0.8, 0.45, 0.9, 0.8, 0.8)
_SPECIMEN_WIDE = 4


def context_encoder(layout: Layout) -> keras.Model:
    """One fixed linear map. It gives the beat and its difference from the usual one, each less its baseline, as
    (steps, the two, leads), then the logarithms of the intervals' ratios to their means, and the irregularity."""
    level = np.eye(layout.steps) - 1 / layout.steps
    # Rows: current, usual. Columns: the beat, the difference.
    shapes = np.einsum("ab,st,lm->asltbm", [[1, 1], [0, -1]], level, np.eye(layout.leads))
    kernel = np.zeros((layout.shape[0], layout.voltages + len(_RATIOS) + 1), np.float32)
    kernel[-1, -1] = _IRREGULARITY_SCALE
    kernel[: layout.voltages, : layout.voltages] = shapes.reshape(layout.voltages, -1)
    for column, pair in enumerate(_RATIOS, layout.voltages):
        rows = [layout.voltages + INTERVALS.index(name) for name in pair]
        kernel[rows, column] = _RATIO_SCALE, -_RATIO_SCALE
    raw = keras.Input(layout.shape)
    values = layers.Flatten()(layers.Cropping1D((0, 2))(layers.Permute((2, 1))(raw)))
    compare = layers.Dense(kernel.shape[1], use_bias=False, trainable=False)
    encoder = keras.Model(raw, layers.Reshape((-1, 1))(compare(values)), name="encoder")
    compare.set_weights([kernel])
    return encoder


def with_rhythm(architecture: Architecture, layout: Layout) -> Architecture:
    """`architecture` reads the shapes, and sums them up in a few numbers that are weighed with the rhythm."""

    def body(x: KerasTensor) -> KerasTensor:
        shapes = layers.Reshape((layout.steps, -1))(layers.Cropping1D((0, len(_RATIOS) + 1))(x))
        rhythm = layers.Flatten()(layers.Cropping1D((layout.voltages, 0))(x))
        both = [layers.Dense(8)(architecture(shapes)), layers.Dense(32, activation="relu")(rhythm)]
        return layers.Dense(64, activation="relu")(layers.Concatenate()(both))

    return body


def class_weights(classes: Sequence[str]) -> np.ndarray | None:
    return np.array([_SELDOM.get(name, 1.0) for name in classes]) if classes else None


def recombined(x: np.ndarray, names: np.ndarray, layout: Layout, rng: np.random.Generator) -> np.ndarray:
    """Swaps parts among the inputs, whose AAMI classes are `names`, in ways that keep each one's class.

    A few patients have most of the ectopic beats and of the irregular rhythm, and a member would learn those patients.
    """
    varied, early, normal = x.copy(), np.flatnonzero(names == "S"), np.flatnonzero(names == "N")
    # A beat from the ventricles may come in any rhythm.
    others = np.flatnonzero(np.isin(names, ["V", "F", "Q"]))
    varied[others, -1] = x[rng.integers(len(x), size=len(others)), -1]
    if not len(early) or not len(normal):
        return varied
    # An S beat is conducted as its patient's usual beat is, whatever that looks like.
    early_shapes = layout.shapes(x[early])[..., VALUE]
    shapes = layout.shapes(x[rng.choice(normal, len(early))])
    shapes[:, 0, ..., VALUE] = shapes[:, 1, ..., VALUE] + early_shapes[:, 0] - early_shapes[:, 1]
    varied[early, : layout.voltages] = shapes.reshape(len(early), -1, 3)
    # In atrial fibrillation, an early beat of the usual shape is a normal one.
    chosen = normal[rng.random(len(normal)) < _FIBRILLATING_SHARE]
    varied[chosen, layout.voltages :] = x[rng.choice(early, len(chosen)), layout.voltages :]
    varied[chosen, -1] = IRREGULAR_SECONDS, 0, 0
    return varied


def rescaled(x: np.ndarray, gain: np.ndarray, layout: Layout, rng: np.random.Generator) -> np.ndarray:
    """The inputs that the signal would give at another gain, and for some rows upside down."""
    shapes = layout.shapes(x) * gain.reshape(-1, 1, 1, 1, 1)
    rows = rng.random(len(x)) < _INVERTED_SHARE
    inverted = shapes[rows][..., [VALUE, RISE, FALL]] * np.array([-1, 1, 1], np.float32)
    inverted[:, :, layout.qrs] = inverted[:, :, layout.qrs][:, :, ::-1]
    shapes[rows] = inverted
    return np.concatenate([shapes.reshape(len(x), -1, 3), x[:, layout.voltages :]], axis=1)


def strip_signature(layout: Layout) -> Signature:
    """Every output has the shape of `beats`. Where that is padded with -1, so are they, or with an empty value."""
    specs = {
        "signal": tf.TensorSpec((None, None, layout.leads), tf.float32),
        "beats": tf.TensorSpec((None, None), tf.int32),
    }

    def prepare(request: dict[str, tf.Tensor]) -> tf.Tensor:
        signal, beats = _checked(request, layout.leads)

        def inputs_of(strip: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
            found = tf.cast(tf.boolean_mask(strip[1], strip[1] != _NO_BEAT), tf.int64)
            x = context.in_context(strip[0], found, layout)
            return tf.pad(x, [(0, tf.size(strip[1]) - tf.size(found)), (0, 0), (0, 0)])

        each = tf.TensorSpec((None, *layout.shape))
        padded = tf.map_fn(inputs_of, (signal, beats), fn_output_signature=each)
        return tf.boolean_mask(padded, beats != _NO_BEAT)

    return Signature(specs, prepare, lambda x: specimen(layout), _arranged)


def _checked(request: dict[str, tf.Tensor], leads: int) -> tuple[tf.Tensor, tf.Tensor]:
    # Hides the declared shapes from the graph optimiser, which would fold their checks away.
    hidden = partial(tf.raw_ops.PlaceholderWithDefault, shape=None)
    pair = hidden(input=request["signal"]), hidden(input=request["beats"])
    message = f"`signal` must have the shape [strips, samples, {leads}], and `beats` [strips, beats]."
    pair = demand((tf.rank(pair[0]) == 3) & (tf.rank(pair[1]) == 2), message, pair)
    strips, samples, channels = tf.unstack(tf.shape(pair[0]), 3)
    signal, beats = demand((channels == leads) & (strips == tf.shape(pair[1])[0]), message, pair)
    signal, beats = tf.ensure_shape(signal, (None, None, leads)), tf.ensure_shape(beats, (None, None))

    message = "`signal` must be finite. Send what lies on each side of a gap as a strip of its own."
    signal = demand(tf.math.is_finite(signal), message, signal)
    message = f"`beats` must hold from 1 to {MOST_BEATS:,} positions in all."
    beats = demand((tf.size(beats) > 0) & (tf.size(beats) <= MOST_BEATS), message, beats)
    message = "`beats` must count samples of `signal`, from 0. Each strip needs one, and -1 may pad the end."
    beats = demand((beats >= _NO_BEAT) & (beats < samples) & (beats[:, :1] != _NO_BEAT), message, beats)
    earlier, later = beats[:, :-1], beats[:, 1:]
    ascends = (later == _NO_BEAT) | ((earlier != _NO_BEAT) & (later > earlier))
    message = "`beats` must ascend, with no position twice and -1 at the end only."
    return signal, demand(ascends, message, beats)


def _arranged(request: dict[str, tf.Tensor], values: tf.Tensor) -> tf.Tensor:
    is_beat = request["beats"] != _NO_BEAT
    places = tf.reshape(tf.cumsum(tf.cast(tf.reshape(is_beat, [-1]), tf.int32)), tf.shape(is_beat))
    blank = tf.zeros_like(values[:1]) + _NO_BEAT if values.dtype.is_integer else tf.zeros_like(values[:1])
    return tf.gather(tf.concat([blank, values], 0), tf.where(is_beat, places, 0))


def specimen(layout: Layout) -> dict[str, np.ndarray]:
    """A request of one drawn strip, with an early wide beat and an early narrow one among normal beats."""
    peaks = np.cumsum(_SPECIMEN_GAPS)
    times = np.arange(round((peaks[-1] + 0.6) * layout.rate))[:, None] / layout.rate - peaks
    is_wide = np.arange(len(peaks)) == _SPECIMEN_WIDE
    qrs = np.where(is_wide, -1.5, 1.2) * np.exp(-0.5 * (times / np.where(is_wide, 0.04, 0.012)) ** 2)
    t_waves = np.where(is_wide, 0.6, 0.25) * np.exp(-0.5 * ((times - 0.25) / 0.05) ** 2)
    signal = np.tile((qrs + t_waves).sum(axis=1).round(3)[None, :, None], layout.leads)
    return {"signal": signal.astype(np.float32), "beats": np.rint(peaks * layout.rate).astype(np.int32)[None]}
