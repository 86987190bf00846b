"""What the training data says about each column, and which spellings are one category.

`members/layers.py` matches spellings in a graph. This module imports no TensorFlow.
"""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from mtd_tf.modalities.table.settings import ENCODED_CATEGORIES, MAX_CATEGORIES, Spelling

WHOLE_CODE = {"exact": r"^(-?[0-9]+)\.0$", "loose": r"^(-?[0-9]+)\.0+$"}
"""pandas and spreadsheets write a code such as 80 as 80.0 once its column has a gap."""
_QUANTILE_KNOTS = 512
_TAIL_KNOTS = 128

UNSEEN = "(unseen category)"
"""What an attacker sends for a category that no member knows."""

Slot = tuple[str, str, str]
"""What one float of an encoded row stands for: a column, a role, and for the role "is" a category."""


def folded(character: str) -> str:
    """A character without its letter case, and with its accents apart."""
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", character).casefold())


def category_key(text: str, spelling: Spelling | None) -> str:
    """What all spellings of a category have in common. With `None`, no two spellings are alike."""
    if spelling is None:
        return text
    text = re.sub(WHOLE_CODE[spelling], r"\1", text.strip())
    if spelling == "exact":
        return text
    return unicodedata.normalize("NFD", "".join(map(folded, " ".join(text.split()))))


def distinct(categories: Iterable[str], spelling: Spelling | None) -> list[str]:
    """The first spelling of each category."""
    first: dict[str, str] = {}
    for category in categories:
        first.setdefault(category_key(category, spelling), category)
    return list(first.values())


@dataclass(frozen=True, eq=False)
class Scale:
    """The training distribution of a column of numbers."""

    values: np.ndarray
    """Distinct and ascending, as float32."""
    counts: np.ndarray
    whole: bool
    has_blanks: bool

    @classmethod
    def fit(cls, column: np.ndarray) -> Self:
        finite, is_blank = column[np.isfinite(column)], np.isnan(column)
        known = column[~is_blank].clip(finite.min(), finite.max()) if len(finite) else np.zeros(1, np.float32)
        values, counts = np.unique(known, return_counts=True)
        return cls(values, counts, not (values % 1).any(), bool(is_blank.any()))

    @classmethod
    def pooled(cls, scales: Sequence[Self]) -> Self:
        """The distribution of all their rows together."""
        values, places = np.unique(np.concatenate([scale.values for scale in scales]), return_inverse=True)
        counts = np.bincount(places, np.concatenate([scale.counts for scale in scales])).astype(int)
        return cls(values, counts, all(s.whole for s in scales), any(s.has_blanks for s in scales))

    @cached_property
    def _ranks(self) -> np.ndarray:
        """How many rows lie below each value, and last the number of rows."""
        return np.concatenate([[0], np.cumsum(self.counts)])

    @cached_property
    def median(self) -> np.float32:
        return self.values[np.searchsorted(self._ranks[1:], self._ranks[-1] / 2)]

    def filled(self, column: np.ndarray) -> np.ndarray:
        """A missing number counts as the median and an infinity as an end, for members and for the budget."""
        within = np.where(np.isinf(column), column.clip(self.values[0], self.values[-1]), column)
        return np.where(np.isnan(column), self.median, within)

    def _below(self, column: np.ndarray) -> np.ndarray:
        return self._ranks[np.searchsorted(self.values, column, "left")]

    def _up_to(self, column: np.ndarray) -> np.ndarray:
        return self._ranks[np.searchsorted(self.values, column, "right")]

    def shift(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """The share of the training rows that lie strictly between two numbers.

        Rows tied with either end are not counted. Otherwise a column that is 99% zeros could never leave 0.
        """
        passed = self._below(np.maximum(start, end)) - self._up_to(np.minimum(start, end))
        return np.maximum(passed, 0) / self._ranks[-1]

    def reach(self, column: np.ndarray, epsilon: float) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and highest numbers within a `shift` of `epsilon`: infinite if the whole tail is."""
        rows = int(min(epsilon, 1) * self._ranks[-1] + 1e-9)
        stops = np.concatenate([[-np.inf], self.values, [np.inf]]).astype(np.float32)
        low = np.searchsorted(self._ranks, self._below(column) - rows, "left")
        high = np.searchsorted(self._ranks, self._up_to(column) + rows, "right")
        return stops[low], stops[high]

    def thinned(self) -> Self:
        """A summary of bounded size, which is exact at its own values and keeps every heavy tie."""
        if len(self.values) <= _QUANTILE_KNOTS + _TAIL_KNOTS + 1:
            return self
        by_rank = np.searchsorted(self._ranks[1:], np.linspace(0, self._ranks[-1], _QUANTILE_KNOTS + 1))
        kept = np.union1d(by_rank, np.linspace(0, len(self.values) - 1, _TAIL_KNOTS).astype(int))
        return replace(self, values=self.values[kept], counts=np.diff(self._ranks[kept + 1], prepend=0))

    def positions(self) -> np.ndarray:
        """Where each value lies from 0 to 1: the mean of its quantile and its rank among distinct values.

        The quantile alone would squeeze all the rare values of a mostly constant column into one point.
        """
        if len(self.values) == 1:
            return np.zeros(1, np.float32)
        middle = self._ranks[:-1] + self.counts / 2
        quantile = (middle - middle[0]) / (middle[-1] - middle[0])
        return ((quantile + np.linspace(0, 1, len(middle))) / 2).astype(np.float32)

    @property
    def width(self) -> float:
        return float(self.values[-1]) - float(self.values[0])

    def curve(self, linear: bool) -> tuple[np.ndarray, np.ndarray]:
        """Values and their positions: by `positions`, or if `linear` from the minimum to the maximum."""
        if linear and self.width:
            return self.values[[0, -1]], np.array([0, 1], np.float32)
        return self.values, self.positions()


@dataclass(frozen=True, eq=False)
class Schema:
    numbers: dict[str, Scale]
    categories: dict[str, list[str]]
    """The commonest first, each in its commonest spelling."""
    spelling: Spelling | None = None
    """`None`: strings are matched as they are."""
    dates: dict[str, str] = field(default_factory=dict)
    """As `TableSettings.dates`. Only a threat's schema has it."""
    one_hot: dict[str, str] = field(default_factory=dict)
    """The group of each column in `ThreatSettings.one_hot`. Only a threat's schema has it."""

    @classmethod
    def fit(cls, x: dict[str, np.ndarray], spelling: Spelling | None = None) -> Self:
        def by_frequency(column: np.ndarray) -> list[str]:
            counts = pd.Series(column, dtype=object).value_counts().to_dict()
            totals: Counter[str] = Counter()
            for value, count in counts.items():
                totals[category_key(value, spelling)] += count
            names = distinct(sorted(counts, key=lambda value: (-counts[value], value)), spelling)
            return sorted(names, key=lambda name: -totals[category_key(name, spelling)])[:MAX_CATEGORIES]

        return cls(
            {name: Scale.fit(column) for name, column in x.items() if column.dtype != object},
            {name: by_frequency(column) for name, column in x.items() if column.dtype == object},
            spelling,
        )

    def key(self, category: str) -> str:
        return category_key(category, self.spelling)

    @property
    def names(self) -> list[str]:
        return [*self.numbers, *self.categories]

    def sent(self, name: str) -> str:
        """The column that a caller sends for an input. One date is sent for all its parts, and a one-hot group
        counts as one column."""
        return self.dates.get(name, self.one_hot.get(name, name))

    @cached_property
    def owners(self) -> np.ndarray:
        """For each of `names`, the number of the column that is `sent` for it."""
        return pd.factorize(np.array([*map(self.sent, self.names)], object))[0]

    @property
    def flagged(self) -> list[str]:
        """The columns of numbers that have a flag for "missing"."""
        return [name for name, scale in self.numbers.items() if scale.has_blanks]

    def slots(self, *, with_unseen: bool = False) -> list[Slot]:
        """An encoded row: the numbers' positions, their flags, and a one-hot group per category column."""
        slots = [(name, "position", "") for name in self.numbers]
        slots += [(name, "missing", "") for name in self.flagged]
        for name, values in self.categories.items():
            slots += [(name, "is", value) for value in values]
            if with_unseen:
                slots.append((name, "unseen", ""))
        return slots

    def summarised(self) -> Self:
        """What a member keeps."""
        numbers = {name: scale.thinned() for name, scale in self.numbers.items()}
        categories = {name: values[:ENCODED_CATEGORIES] for name, values in self.categories.items()}
        return replace(self, numbers=numbers, categories=categories)

    def to_json(self) -> str:
        numbers = {
            name: [scale.values.tolist(), scale.counts.tolist(), scale.whole, scale.has_blanks]
            for name, scale in self.numbers.items()
        }
        return json.dumps({"numbers": numbers, "categories": self.categories, "spelling": self.spelling})

    @classmethod
    def from_json(cls, text: str) -> Self:
        saved = json.loads(text)
        numbers = {
            name: Scale(np.array(values, np.float32), np.array(counts), whole, has_blanks)
            for name, (values, counts, whole, has_blanks) in saved["numbers"].items()
        }
        return cls(numbers, saved["categories"], saved.get("spelling"))
