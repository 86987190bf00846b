"""A strip of ECG on standard paper: 25 mm a second, and 10 mm a millivolt."""

import numpy as np
from matplotlib.axes import Axes

from mtd_tf.auditing.record_sections import ExampleStrip
from mtd_tf.reports import plots

_SECONDS, _MILLIVOLTS = 0.2, 0.5
"""A large square, which holds five small ones each way."""
_COLUMNS, _FEWEST_ROWS = 27, 7
_PULSE_COLUMNS = 2
_MOST_MILLIVOLTS = 6
_INK, _INCHES = "#1c2330", 5.4


def caption(strip: ExampleStrip) -> str:
    minutes, seconds = divmod(int(strip.time), 60)
    what = "is found" if strip.answer == strip.truth else f"is answered {strip.answer}"
    attack = " under attack" * strip.is_attacked
    return (
        f"{strip.truth} {what}{attack}. Record {strip.record}, lead {strip.lead}, at {minutes}:{seconds:02d}."
    )


def on_paper(strip: ExampleStrip, epsilon: float) -> str:
    """The chart, with annotations above the trace and answers below. A band shows the attacker's budget."""
    trace = (strip.millivolts - np.median(strip.millivolts)).clip(-_MOST_MILLIVOLTS, _MOST_MILLIVOLTS)
    # The labels take a row of squares at each edge, and the 1 mV calibration pulse must fit.
    low, high = np.floor(trace.min() / _MILLIVOLTS) - 1, np.ceil(max(trace.max(), 1) / _MILLIVOLTS) + 1
    rows = int(max(_FEWEST_ROWS, high - low))
    bottom, top, left = (
        low * _MILLIVOLTS,
        (low + rows) * _MILLIVOLTS,
        strip.times[0] - _PULSE_COLUMNS * _SECONDS,
    )
    right = left + _COLUMNS * _SECONDS

    def draw(axes: Axes) -> None:
        for parts, colour, width in ((5, "#f8d9d9", 0.35), (1, "#eda3a3", 0.7)):
            axes.vlines(np.linspace(left, right, parts * _COLUMNS + 1), bottom, top, colour, linewidth=width)
            axes.hlines(np.linspace(bottom, top, parts * rows + 1), left, right, colour, linewidth=width)
        axes.axvspan(strip.time - 0.14, strip.time + 0.14, color=plots.BLUE, alpha=0.1, linewidth=0)
        if strip.is_attacked:
            band = trace - epsilon, trace + epsilon
            axes.fill_between(strip.times, *band, color=plots.ORANGE, alpha=0.35, linewidth=0, zorder=2)
        pulse = left + np.array([0.04, 0.1, 0.1, 0.3, 0.3, 0.36]), [0, 0, 1, 1, 0, 0]
        axes.plot(*pulse, strip.times, trace, color=_INK, linewidth=0.8)
        for time, truth, usual in strip.beats:
            answer = strip.answer if time == strip.time else usual
            colour = plots.BLUE if answer == truth else plots.ORANGE
            axes.text(time, top - _MILLIVOLTS / 2, truth, color=_INK, ha="center", va="center")
            axes.text(
                time,
                bottom + _MILLIVOLTS / 2,
                answer.lower(),
                color=colour,
                ha="center",
                va="center",
                weight="bold",
            )
        axes.set(xlim=(left, right), ylim=(bottom, top), aspect=_SECONDS / _MILLIVOLTS)
        axes.set_axis_off()

    return plots.chart(draw, (_INCHES, _INCHES * rows / _COLUMNS + 0.1))
