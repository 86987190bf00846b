"""The threshold at which a classifier's probabilities become its answer."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mtd_tf.core.errors import InputError


@dataclass(frozen=True)
class OperatingPoint:
    """Of two classes, the second is the answer from a probability of `threshold`. Of more, the likeliest but `benign`
    is the answer once those others have that much together. Classes are places among the model's outputs."""

    threshold: float
    benign: int | None

    def _scores(self, chances: np.ndarray) -> np.ndarray:
        return chances[:, 1] if chances.shape[1] == 2 else 1 - chances[:, self.benign]

    def answers(self, chances: np.ndarray) -> np.ndarray:
        is_reached = self._scores(chances) >= self.threshold
        if chances.shape[1] == 2:
            return is_reached.astype(int)
        others = np.where(np.arange(chances.shape[1]) == self.benign, -1, chances)
        return np.where(is_reached, others.argmax(axis=1), self.benign or 0)

    def within(self, false_alarms: float, harmless: np.ndarray, split: str) -> Self:
        """The most sensitive threshold at which at most that share of the benign rows raise an alarm.

        Args:
            harmless: The probabilities of those rows.
            split: What an error calls them.
        """
        if (allowed := int(false_alarms * len(harmless) + 1e-9)) < 1:
            raise InputError(
                f"A false-alarm rate of {false_alarms:g} takes at least {math.ceil(1 / false_alarms - 1e-9):,} benign "
                f"{split} rows to measure, and there are {len(harmless):,}. Allow a larger share, or give more data."
            )
        scores, allowed = np.sort(self._scores(harmless)), min(allowed, len(harmless) - 1)
        if harmless.shape[1] == 2 and self.benign == 1:  # Then low scores raise the alarm.
            high = scores[allowed]
            low = scores[scores < high].max(initial=np.nextafter(high, -np.inf) if high == scores[0] else 0)
        else:
            low = scores[-allowed - 1]
            high = scores[scores > low].min(initial=np.nextafter(low, np.inf) if low == scores[-1] else 1)
        middle = (low + high) / 2
        return replace(self, threshold=float(middle if middle > low else high))
