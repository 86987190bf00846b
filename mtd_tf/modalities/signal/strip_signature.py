"""The export's signature for beats in context: strips of signal and their beats' positions."""

import numpy as np
import tensorflow as tf

from mtd_tf.modalities.signal.context import Layout, in_context
from mtd_tf.serving.signature import Signature, demand

MOST_BEATS = 10_000
"""In one call. Each takes about 20 kB a lead."""
_NO_BEAT = -1
_SPECIMEN_GAPS = (0.4, 0.8, 0.8, 0.8, 0.5, 1.1, 0.8, 0.8, 0.45, 0.9, 0.8, 0.8)
_SPECIMEN_WIDE = 4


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
            x = in_context(strip[0], found, layout)
            return tf.pad(x, [(0, tf.size(strip[1]) - tf.size(found)), (0, 0), (0, 0)])

        each = tf.TensorSpec((None, *layout.shape))
        return tf.boolean_mask(
            tf.map_fn(inputs_of, (signal, beats), fn_output_signature=each), beats != _NO_BEAT
        )

    return Signature(specs, prepare, lambda x: specimen(layout), _arranged)


def _checked(request: dict[str, tf.Tensor], leads: int) -> tuple[tf.Tensor, tf.Tensor]:
    # Hides the declared shapes from the graph optimiser, which would fold their checks away.
    pair = tuple(
        tf.raw_ops.PlaceholderWithDefault(input=request[name], shape=None) for name in ("signal", "beats")
    )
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
    return signal, demand(
        ascends, "`beats` must ascend, with no position twice and -1 at the end only.", beats
    )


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
