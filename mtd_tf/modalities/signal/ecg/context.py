"""A beat in its patient's context, from a strip of signal and the positions of its beats.

This is the one place that computes it. It is made of TensorFlow ops, so that the reader and the export share it.

An input has three columns. The first is all that members read: the beat's shape, the patient's usual shape, the
logarithms of four intervals, and how irregular the rhythm is. The other two say how far each of those values can fall
and rise if beat positions move.

Each value of a shape is a mean of samples or of their order statistics, and the usual shape is a median of those.
So none moves further than the samples do, which is what lets the threat be a box.
"""

import math
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from mtd_tf.modalities.arrays import in_bands
from mtd_tf.modalities.signal.settings import SignalSettings

USUAL_BEATS, RECENT_BEATS, LONG_RUN_BEATS = 60, 10, 300
INTERVALS = ("before", "after", "recent", "long run")
VALUE, FALL, RISE = range(3)
IRREGULAR_SECONDS = 0.06
"""The cap on irregularity. Atrial fibrillation reaches it, and sinus rhythm has about a quarter of it."""

_QRS_SECONDS, _QRS_RATE = (0.1, 0.122), 90
"""Before and after the peak. It is wide enough for both ends to lie on flat signal."""
_BLOCKS_BEFORE, _BLOCKS_AFTER, _BLOCK_RATE = 1, 6, 24
"""A wider window would take in the neighbours of an early beat, and make it look unusual."""
_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.1, 3.0
"""One long pause must not make all the next beats look early."""
_VALUES_AT_ONCE = 50_000


@dataclass(frozen=True)
class Layout:
    """Where things lie in an input, and in the stretch of signal that a shape is made from."""

    rate: float
    leads: int

    @classmethod
    def of(cls, settings: SignalSettings) -> "Layout":
        assert settings.rate is not None and settings.leads is not None
        return cls(settings.rate, len(settings.leads))

    @property
    def parts(self) -> list[tuple[int, int]]:
        """Before, in and after the QRS complex: (steps, samples in each)."""
        block, group = (max(1, round(self.rate / wanted)) for wanted in (_BLOCK_RATE, _QRS_RATE))
        levels = round(sum(_QRS_SECONDS) * self.rate / group)
        return [(_BLOCKS_BEFORE, block), (levels, group), (_BLOCKS_AFTER, block)]

    @property
    def offsets(self) -> np.ndarray:
        """The samples that a shape reads, counted from the beat."""
        sizes = [steps * size for steps, size in self.parts]
        return np.arange(sum(sizes)) - sizes[0] - round(_QRS_SECONDS[0] * self.rate)

    @property
    def steps(self) -> int:
        return sum(steps for steps, _ in self.parts)

    @property
    def qrs(self) -> slice:
        return slice(_BLOCKS_BEFORE, self.steps - _BLOCKS_AFTER)

    @property
    def voltages(self) -> int:
        """How many values are in mV. They come first, as (current and usual, steps, leads)."""
        return 2 * self.steps * self.leads

    @property
    def shape(self) -> tuple[int, int]:
        return self.voltages + len(INTERVALS) + 1, 3

    def shapes(self, x: np.ndarray) -> np.ndarray:
        """Inputs' values in mV, as (rows, current and usual, steps, leads, columns)."""
        return x[:, : self.voltages].reshape(len(x), 2, self.steps, self.leads, 3)


def jitter_samples(settings: SignalSettings) -> int:
    """`signal.jitter` in whole samples, rounded in the attacker's favour."""
    assert settings.rate is not None
    return math.ceil(settings.jitter * settings.rate - 1e-9)


def in_context(signal: tf.Tensor, beats: tf.Tensor, layout: Layout, jitter: int = 0) -> tf.Tensor:
    """An input for each beat of one strip. It depends on the earlier beats and on the next one's position alone.

    Args:
        signal: float32 of shape (samples, leads), in mV. Its end values go on past its ends.
        beats: At least one int64 position, ascending.
        layout: That of the signal's rate and leads.
        jitter: How many samples each position may move. It changes only the last two columns.
    """
    measured = low = high = _shapes(signal, beats, layout)
    for shift in {*range(-jitter, jitter + 1)} - {0}:
        moved = _shapes(signal, beats + shift, layout)
        low, high = tf.minimum(low, moved), tf.maximum(high, moved)

    # A lone beat has a steady rhythm.
    gaps = tf.concat([beats[1:] - beats[:-1], [round(layout.rate)]], 0)[: tf.maximum(tf.size(beats) - 1, 1)]

    def values(shapes: tf.Tensor, stretch: int) -> tf.Tensor:
        timing = gaps, tf.size(beats), layout.rate, stretch
        return tf.concat([shapes, _usual(shapes), _log_intervals(*timing), _irregularity(*timing)], axis=1)

    value = values(measured, 0)
    lowest, highest = (values(low, -2 * jitter), values(high, 2 * jitter)) if jitter else (value, value)
    return tf.ensure_shape(tf.stack([value, value - lowest, highest - value], axis=2), (None, *layout.shape))


def _shapes(signal: tf.Tensor, beats: tf.Tensor, layout: Layout) -> tf.Tensor:
    """The QRS complex is sorted by voltage. That keeps its height, depth and width, wherever its peak was marked."""
    places = tf.clip_by_value(beats[:, None] + layout.offsets, 0, tf.shape(signal, tf.int64)[0] - 1)
    windows = tf.transpose(tf.gather(signal, places), (0, 2, 1))
    before, qrs, after = tf.split(windows, [steps * size for steps, size in layout.parts], axis=2)
    means = [
        tf.reduce_mean(tf.reshape(part, (-1, layout.leads, *blocks)), axis=3)
        for part, blocks in zip((before, _sorted(qrs), after), layout.parts, strict=True)
    ]
    return tf.reshape(tf.transpose(tf.concat(means, axis=2), (0, 2, 1)), (-1, layout.steps * layout.leads))


def _usual(shapes: tf.Tensor) -> tf.Tensor:
    """The median of the earlier beats, in which the newest breaks the tie. Where there are fewer, they are repeated,
    and the first beat is its own."""

    def medians(beat: tf.Tensor) -> tf.Tensor:
        back = 1 + tf.range(USUAL_BEATS + 1) % tf.clip_by_value(beat, 1, USUAL_BEATS)
        earlier = tf.transpose(tf.gather(shapes, tf.maximum(beat - back, 0)), (0, 2, 1))
        return _sorted(earlier)[..., USUAL_BEATS // 2]

    beats, values = tf.range(tf.shape(shapes)[0])[:, None], shapes.shape[1]
    return in_bands(medians, beats, max(1, _VALUES_AT_ONCE // values), tf.TensorSpec((None, values)))


def _sorted(values: tf.Tensor) -> tf.Tensor:
    """Along the last axis. NumPy sorts several times as fast, but cannot go into an export."""
    return tf.constant(np.sort(values)) if tf.executing_eagerly() else tf.sort(values)


def _log_intervals(gaps: tf.Tensor, beats: tf.Tensor, rate: float, stretch: int) -> tf.Tensor:
    """`INTERVALS` in seconds; or a bound on each, if any two beats may come `stretch` samples further apart.

    The first and the last beat have one neighbour, which stands for both.
    """
    # A run of intervals moves only by its two ends, except for what is cut off its long ones.
    cut = tf.maximum(gaps - stretch - round(_LONGEST_SECONDS * rate), 0)
    elapsed = tf.pad(tf.cumsum(gaps - cut), [(1, 0)])
    beat = tf.range(beats)[:, None]
    end = tf.clip_by_value(beat + [0, 1, 0, 0], 1, tf.size(gaps))  # noqa: RUF005
    start = tf.maximum(end - [1, 1, RECENT_BEATS, LONG_RUN_BEATS], 0)
    total = tf.cast(tf.gather(elapsed, end) - tf.gather(elapsed, start) + stretch, tf.float32)
    seconds = total / tf.cast(end - start, tf.float32) / rate
    return tf.math.log(tf.clip_by_value(seconds, _SHORTEST_SECONDS, _LONGEST_SECONDS))


def _irregularity(gaps: tf.Tensor, beats: tf.Tensor, rate: float, stretch: int) -> tf.Tensor:
    """By how many seconds an interval usually differs from the nearer of the two before it; or a bound on that.

    With two to choose from, early beats leave it low even where every second beat is one.
    """
    latest, *earlier = (tf.gather(gaps, tf.maximum(tf.range(beats) - back, 0)) for back in (1, 2, 3))
    change = tf.cast(tf.reduce_min(tf.abs(latest - tf.stack(earlier)), axis=0), tf.float32)
    return tf.clip_by_value((_usual(change[:, None]) + 2 * stretch) / rate, 0, IRREGULAR_SECONDS)
