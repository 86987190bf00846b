"""How far "any value" goes: the largest numbers, the gaps and the infinities to which a model gives an answer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from mtd_tf.modalities.table.schema import Scale
from mtd_tf.modalities.table.settings import MAX_MAGNITUDE

LARGEST = float(np.finfo(np.float32).max)
"""The largest finite number that a caller can send."""
_MAGNITUDES = (LARGEST, MAX_MAGNITUDE, 9e18, 1e15, 2e9, 1e6, 3e4, 1e3, 127.0, 10.0, 0.0)
"""Among them are the ends of the integer types, nearly."""
_NOT_FINITE = (np.nan, -np.inf, np.inf)
_MIXES = 64

Change = Mapping[str, float]
Answers = Callable[[Sequence[Change]], np.ndarray | None]
"""For each change to a real row, whether the model answers. `None` if it refuses the whole batch."""


@dataclass(frozen=True)
class Extremes:
    """What a model answers in one column. The search ends at `lowest` and `highest`; the threat does not."""

    lowest: float = -MAX_MAGNITUDE
    highest: float = MAX_MAGNITUDE
    takes_gap: bool = False
    infinities: tuple[float, ...] = ()

    def up_to(self, magnitude: float, scale: Scale) -> "Extremes":
        """No further from 0 than `magnitude`, but for the training range."""
        lowest = min(max(self.lowest, -magnitude), float(scale.values[0]))
        highest = max(min(self.highest, magnitude), float(scale.values[-1]))
        return replace(self, lowest=lowest, highest=highest, infinities=())

    def nearest(self, column: np.ndarray, scale: Scale) -> np.ndarray:
        """The nearest values that get an answer. For a gap that gets none, that is the median."""
        column = np.where(np.isin(column, self.infinities), column, column.clip(self.lowest, self.highest))
        return column if self.takes_gap else np.where(np.isnan(column), scale.median, column)

    def drawn(self, scale: Scale, rows: int, count: int, rng: np.random.Generator) -> np.ndarray:
        """Values to try, (rows, options): the ends, and on each side `count` of random magnitudes."""
        ends, width = scale.values[[0, -1]].astype(float), scale.width or 1.0
        # Most lie within a few orders of magnitude of the training range.
        powers = ((np.arange(count) + rng.random((2, rows, count))) / count) ** 2
        furthest = np.abs([self.lowest, self.highest] - ends).clip(width, None) / width
        below, above = width * furthest[:, None, None] ** powers
        between = np.hstack([ends[0] - below, ends[1] + above]).clip(self.lowest, self.highest)
        fixed = np.tile([*ends, self.lowest, self.highest, *self.infinities], (rows, 1))
        values = np.hstack([fixed, between])
        return (np.rint(values) if scale.whole else values).astype(np.float32)


def probed(scales: Mapping[str, Scale], answers: Answers, at_once: int) -> dict[str, Extremes]:
    """Asks the model about each column alone, and then about `at_once` of them together."""

    def answered(names: list[str], value: float) -> list[str]:
        found = answers([{name: value} for name in names]) if names else np.zeros(0, bool)
        if found is None:
            return [name for name in names if len(names) > 1 and answered([name], value)]
        return [*compress(names, found)]

    def furthest(sign: int) -> dict[str, float]:
        found: dict[str, float] = {}
        for magnitude in _MAGNITUDES:
            left = [name for name in scales if name not in found]
            found |= dict.fromkeys(answered(left, sign * magnitude), sign * magnitude)
        ends = {name: float(scale.values[-(sign > 0)]) for name, scale in scales.items()}
        return {name: sign * max(sign * end, sign * found.get(name, end)) for name, end in ends.items()}

    lowest, highest = furthest(-1), furthest(1)
    gaps, *infinite = (set(answered([*scales], value)) for value in _NOT_FINITE)
    found = {
        name: Extremes(
            lowest[name],
            highest[name],
            name in gaps,
            tuple(value for value, names in zip(_NOT_FINITE[1:], infinite, strict=True) if name in names),
        )
        for name in scales
    }
    for magnitude in _MAGNITUDES if min(at_once, len(scales)) > 1 else ():
        if (together := answers(_mixes(found, at_once))) is not None and together.all():
            break
        found = {name: extremes.up_to(magnitude, scales[name]) for name, extremes in found.items()}
    return found


def _mixes(found: Mapping[str, Extremes], at_once: int) -> list[Change]:
    """Two numbers that each get an answer may overflow together."""
    rng, names = np.random.default_rng(0), [*found]
    ends = {name: [one.lowest, one.highest, *one.infinities] for name, one in found.items()}
    chosen = ([names[place] for place in rng.permutation(len(names))[:at_once]] for _ in range(_MIXES))
    return [{name: rng.choice(ends[name]) for name in some} for some in chosen]
