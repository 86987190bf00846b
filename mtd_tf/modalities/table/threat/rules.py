"""What an attacker may do to one column, how far a model lets "any value" go, and the checks on a user's rules."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Self

import numpy as np
import pandas as pd

from mtd_tf.core.errors import InputError
from mtd_tf.data.sheets import find_column
from mtd_tf.modalities.table.schema import UNSEEN, Scale, Schema
from mtd_tf.modalities.table.settings import MAX_MAGNITUDE
from mtd_tf.threats.settings import ColumnRule

LARGEST = float(np.finfo(np.float32).max)
"""The largest finite number that a caller can send."""
_MAGNITUDES = (LARGEST, MAX_MAGNITUDE, 9e18, 1e15, 2e9, 1e6, 3e4, 1e3, 127.0, 10.0, 0.0)
"""Among them are the ends of the integer types, nearly."""
_MIXES = 64
_LARGEST_EXACT = 2**24
"""Beyond it, float32 skips whole numbers."""

Change = Mapping[str, float]
Answers = Callable[[Sequence[Change]], np.ndarray | None]
"""For each change to a real row, whether the model answers. `None` if it refuses the whole batch."""
Rules = dict[str, ColumnRule]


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
    gaps, infinite = answered([*scales], np.nan), {end: answered([*scales], end) for end in (-np.inf, np.inf)}
    found = {}
    for name in scales:
        infinities = tuple(end for end, names in infinite.items() if name in names)
        found[name] = Extremes(lowest[name], highest[name], name in gaps, infinities)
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


@dataclass(frozen=True)
class Span:
    """Where each number of a column may go, apart from staying as it is."""

    start: np.ndarray
    """The number itself, or the median for a missing one."""
    low: np.ndarray
    high: np.ndarray
    """Below `low` where the number can go nowhere."""
    may_blank: np.ndarray
    whole: bool
    infinities: tuple[float, ...] = ()
    listed: np.ndarray | None = None
    """If set, only these ascending numbers are allowed, as far as they lie from `low` to `high`."""

    @classmethod
    def limited(cls, column: np.ndarray, scale: Scale, rule: ColumnRule, *, widened: bool) -> Self:
        """For a rule that `sets_reach`, which the training range does not cut short. See `_ends` for `widened`."""
        start, listed = scale.filled(column), listed_numbers(rule)
        whole = scale.whole if listed is None else not (listed % 1).any()
        low, high = _ends(start, rule, whole=whole and scale.whole, widened=widened)
        span = cls(start, low, high, np.zeros(len(start), bool), whole, listed=listed)
        return span.cut_to(np.float32(-LARGEST), np.float32(LARGEST))

    @classmethod
    def around(cls, column: np.ndarray, scale: Scale, rule: ColumnRule, epsilon: float, linear: bool) -> Self:
        """`epsilon` is a shift in quantiles, or if `linear` a share of the training range."""
        start = scale.filled(column)
        step = np.float32(epsilon * scale.width)
        low, high = (start - step, start + step) if linear else scale.reach(start, epsilon)
        # Quantiles put no limit on a tail. Unless the user sets one, it ends where the training data does.
        low = np.maximum(low, np.minimum(start, scale.values[0]) if rule.min is None else _limit(rule.min))
        high = np.minimum(high, np.maximum(start, scale.values[-1]) if rule.max is None else _limit(rule.max))
        if rule.direction == "up":
            low = np.maximum(low, start)
        if rule.direction == "down":
            high = np.minimum(high, start)
        if scale.whole:
            low, high = np.ceil(low), np.floor(high)
        is_near_median = (low <= scale.median) & (scale.median <= high)
        may_blank = is_near_median & (scale.has_blanks and rule == ColumnRule())
        if linear and epsilon < 1:  # Making or filling a gap costs as much as a yes/no column.
            may_blank, high = may_blank & False, np.where(np.isnan(column), np.nextafter(low, -np.inf), high)
        return cls(start, low, high, may_blank, scale.whole)

    @classmethod
    def anywhere(cls, column: np.ndarray, scale: Scale, rule: ColumnRule, extremes: Extremes) -> Self:
        """Any value that the rule allows, and any gap or infinity in `extremes`. A yes/no column stays 0 or 1."""
        span = cls.around(column, scale, rule, 1.0, False)
        if is_yes_or_no(scale):
            return span
        goes_down = rule.min is None and rule.direction != "up"
        goes_up = rule.max is None and rule.direction != "down"
        return replace(
            span,
            low=np.full_like(span.low, -LARGEST) if goes_down else span.low,
            high=np.full_like(span.high, LARGEST) if goes_up else span.high,
            may_blank=span.may_blank | (extremes.takes_gap and rule == ColumnRule()),
            infinities=tuple(end for end in extremes.infinities if (goes_up if end > 0 else goes_down)),
        )

    @classmethod
    def derived(cls, start: np.ndarray, rule: ColumnRule) -> Self:
        """A derived column goes wherever its equation takes it, unless its rule sets a bound."""
        return cls(start, *_ends(start, rule, whole=False, widened=True), np.ones(len(start), bool), False)

    @property
    def is_open(self) -> np.ndarray:
        return self.low <= self.high

    def holds(self, values: np.ndarray) -> np.ndarray:
        is_valid = (values == np.rint(values)) | (not self.whole)
        is_valid = is_valid if self.listed is None else np.isin(values, self.listed)
        inside = (self.low <= values) & (values <= self.high) & is_valid
        return inside | (np.isnan(values) & self.may_blank) | np.isin(values, self.infinities)

    def within(self, lowest: float, highest: float) -> Self:
        """As much of the span as lies between those numbers, or else the nearest number of it."""
        ends = np.array([np.floor(lowest), np.ceil(highest)] if self.whole else [lowest, highest], np.float32)
        low = np.maximum(self.low, np.minimum(ends[0], self.high))
        return replace(self, low=low, high=np.minimum(self.high, np.maximum(ends[1], low)))

    def cut_to_length(self, column: np.ndarray, length: float, width: float) -> Self:
        """As much of the span as an L2 budget of `length` reaches, in which a move of `width` costs 1."""
        low, high = _ends(self.start, ColumnRule().with_values(by=length * width), whole=False, widened=True)
        high = np.where(np.isnan(column) & (length < 1), -np.float32(LARGEST), high)
        return self.cut_to(low, high)

    def cut_to(self, low: np.ndarray | np.float32, high: np.ndarray | np.float32) -> Self:
        """The part of the span between those numbers, with valid numbers as its ends."""
        low, high = np.maximum(self.low, low), np.minimum(self.high, high)
        if self.listed is not None:
            first, last = np.searchsorted(self.listed, low), np.searchsorted(self.listed, high, "right") - 1
            low = np.where(first <= last, self.listed.take(first, mode="clip"), np.float32(1))
            high = np.where(first <= last, self.listed.take(last, mode="clip"), np.float32(0))
        elif self.whole:
            low, high = np.ceil(low), np.floor(high)
        return replace(self, low=low, high=high)

    def hull(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and highest that each number can be, its current value included."""
        low, high = np.minimum(self.low, self.start), np.maximum(self.high, self.start)
        return np.where(self.is_open, low, self.start), np.where(self.is_open, high, self.start)

    def nearest(self, wanted: np.ndarray) -> np.ndarray:
        """The number in the span that is nearest to `wanted`. It means nothing where the span is not open."""
        if self.listed is not None:
            wanted = nearest_of(self.listed, wanted)
        return np.clip(np.rint(wanted) if self.whole else wanted, self.low, self.high).astype(np.float32)


def sets_reach(rule: ColumnRule) -> bool:
    """Whether a number's rule says how far it goes, in place of the training quantiles and range."""
    return rule.by is not None or rule.values is not None


def listed_numbers(rule: ColumnRule) -> np.ndarray | None:
    return None if rule.values is None else np.unique(np.array(rule.values, float).astype(np.float32))


def listed_as_sent(rule: ColumnRule) -> np.ndarray | None:
    """A caller sends a listed number with all its digits, and most attacks send it in float32."""
    listed = listed_numbers(rule)
    return None if listed is None else np.union1d(listed, np.array(rule.values, float))


def nearest_of(listed: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    return listed[np.searchsorted((listed[:-1].astype(float) + listed[1:]) / 2, wanted)]


def _ends(
    start: np.ndarray, rule: ColumnRule, *, whole: bool, widened: bool
) -> tuple[np.ndarray, np.ndarray]:
    """How far `by`, `direction`, `min` and `max` let each number go.

    A caller moves the number as it was before float32 rounded it. If `widened`, the ends hold every such move.
    """
    by = np.inf if rule.by is None else np.floor(rule.by) if whole else rule.by
    is_exact = whole & (np.abs(start) < _LARGEST_EXACT)
    by = np.where(start % 1 == 0, by, rule.by or by)
    ends = []
    with np.errstate(over="ignore"):
        rounding = np.where(is_exact | (not widened), 0, np.spacing(np.abs(start)).astype(float) / 2)
        for sign in (-1, 1):
            real = start.astype(float) + sign * (by + rounding)
            end = real.astype(np.float32)
            falls_short = widened & (sign * end < sign * real)
            ends.append(np.where(falls_short, np.nextafter(end, np.float32(sign * np.inf)), end))
    low, high = (
        start if rule.direction == way else end for way, end in zip(("up", "down"), ends, strict=True)
    )
    low = low if rule.min is None else np.maximum(low, _limit(rule.min))
    return low, high if rule.max is None else np.minimum(high, _limit(rule.max))


def _limit(bound: float) -> np.float32:
    return np.float32(np.clip(bound, -LARGEST, LARGEST))


def is_yes_or_no(scale: Scale) -> bool:
    return np.array_equal(scale.values, [0, 1])


def checked_rules(declared: Mapping[str, ColumnRule] | None, schema: Schema) -> Rules:
    """A rule for each column that the attacker controls, under the schema's own names."""
    if declared is None:
        return _as_levels(dict.fromkeys(schema.names, ColumnRule()), schema)
    rules: Rules = {}
    known = pd.DataFrame(columns=[*dict.fromkeys([*schema.names, *map(schema.sent, schema.names)])])
    for given, rule in declared.items():
        name = find_column(known, given, "threat.columns: the model's input")
        parts = [part for part in schema.names if schema.dates.get(part) == name]
        if rules.keys() & {name, *parts}:
            raise InputError(f"threat.columns names the column {name!r} twice.")
        if name in schema.one_hot.values() and rule not in (ColumnRule(), ColumnRule(direction="none")):
            raise InputError(
                f"threat.columns: {name!r} is a one-hot group, so it takes no limits. Give its columns a direction."
            )
        if name in schema.one_hot and rule != ColumnRule(direction=rule.direction):
            raise InputError(f"threat.columns: {name!r} is in a one-hot group, so it takes only a direction.")
        if parts and rule.direction != "none" and rule != ColumnRule():
            raise InputError(
                f"threat.columns: {name!r} holds dates, so it takes no limits. Give those for its parts: "
                f"{', '.join(parts)}."
            )
        if name in schema.numbers and rule.direction != "none":
            _check_numbers(name, rule, schema.numbers[name])
        if name in schema.categories and rule.direction != "none" and rule != ColumnRule(values=rule.values):
            raise InputError(
                f"threat.columns: {name!r} holds categories, so it takes values, not by, direction, min or max."
            )
        if rule.min is not None and rule.max is not None and rule.min > rule.max:
            raise InputError(f"threat.columns: {name!r} has a min of {rule.min:g}, above its max.")
        rules |= dict.fromkeys(parts or [name], rule)
    rules |= {
        name: rules[group] for name, group in schema.one_hot.items() if group in rules and name not in rules
    }
    free = {name: rule for name, rule in rules.items() if rule.direction != "none" and name in schema.names}
    return _as_levels(free, schema)


def _as_levels(rules: Rules, schema: Schema) -> Rules:
    """The columns of one-hot groups go to 0 or 1 whatever the budget, as a category does."""
    return rules | {
        name: rules[name].with_values(values=["0", "1"]) for name in rules if name in schema.one_hot
    }


def _check_numbers(name: str, rule: ColumnRule, scale: Scale) -> None:
    if rule.values is None:
        if rule.by is not None and rule.by < 1 and scale.whole:
            raise InputError(
                f"threat.columns: {name!r} holds whole numbers, so `by: {rule.by:g}` allows no change. "
                "`by` is in the column's own unit, not a share."
            )
        return
    numbers = pd.to_numeric(pd.Series(rule.values, dtype=object), errors="coerce")
    if faulty := [*compress(rule.values, ~(numbers.abs() < MAX_MAGNITUDE))]:
        raise InputError(f"threat.columns: {name!r} holds numbers, but its values include {faulty[0]!r}.")
    if not rule.values:
        raise InputError(f"threat.columns: {name!r} has no values. To fix it, write `direction: none`.")


def described(
    rules: Rules,
    schema: Schema,
    choices: Mapping[str, list[str]],
    groups: Sequence[str],
    epsilon: float,
    linear: bool,
) -> str:
    """Completes "The attacker may ...", for what single columns and the one-hot `groups` may do."""

    def listed(names: list[str], kind: str, total: int) -> str:
        words = [_in_words(name, rules[name]) for name in names]
        is_plain = words == [name.strip() for name in names]
        if is_plain and len(names) == total > 3:
            return f"each of the {total} {kind} columns"
        shown = 8 if is_plain else 30
        return ", ".join(words[:shown]) + (f" and {len(words) - shown} more" if len(words) > shown else "")

    parts = []
    if limited := [name for name in rules if name in schema.numbers and sets_reach(rules[name])]:
        parts.append(f"move {listed(limited, 'numeric', len(schema.numbers))}")
    if numbers := _moved_by_epsilon(rules, schema):
        far = f" by up to {100 * epsilon:.3g} percentile{'s' * (epsilon != 0.01)}"
        far = "" if linear else far if epsilon < 1 else " to any percentile"
        parts.append(f"move {listed(numbers, 'numeric', len(schema.numbers))}{far}")
    by_choice: dict[str, list[str]] = {}
    for name, values in choices.items():
        which = "any category, even an empty or unseen one" if UNSEEN in values else "any known category"
        by_choice.setdefault(f" to {which}" if rules[name].values is None else "", []).append(name)
    for to, names in by_choice.items():
        parts.append(f"change {listed(names, 'categorical', len(schema.categories))}{to}")
    if groups:
        parts.append(f"choose the level of {', '.join(groups)}")
    return ", and ".join(parts) + (f", by an L2 length of up to {epsilon:g} in all" if linear else "")


def described_scale(rules: Rules, schema: Schema, source: str, linear: bool) -> str:
    """A sentence that says what the budget of `described` is measured in, or nothing if no number uses it."""
    if not (numbers := _moved_by_epsilon(rules, schema)):
        return f"A numeric column's range in {source} counts as 1" if linear else ""
    ends = (end for name in numbers for end in (rules[name].min, rules[name].max))
    unless = " where no min or max is given" if any(end is not None for end in ends) else ""
    if linear:
        return f"A column's range in {source} counts as 1, and numbers stay within it{unless}"
    return f"Percentiles are those of {source}, not counting ties, and numbers stay within its range{unless}"


def _moved_by_epsilon(rules: Rules, schema: Schema) -> list[str]:
    return [name for name in rules if name in schema.numbers and not sets_reach(rules[name])]


def described_as_few(rules: Rules, schema: Schema, count: int) -> str:
    """As `described`, for `count` columns that take any value."""
    by_column: dict[str, list[str]] = {}
    for name, rule in rules.items():
        by_column.setdefault(schema.sent(name), []).append(_in_words(name, rule))
    for date in by_column.keys() & schema.dates.values():
        if set(by_column[date]) == {name.strip() for name in schema.names if schema.sent(name) == date}:
            by_column[date] = [date]
    words = [" with ".join(parts) for parts in by_column.values()]
    is_plain = all(rule == ColumnRule() for rule in rules.values())
    is_long = len(words) > (8 if is_plain else 30)
    among = f"the {len(words)} columns" if is_long else f"the columns {', '.join(words)}"
    limits = "" if is_plain else " that threat.columns allows"
    numbers = [name for name in rules if name in schema.numbers and name not in schema.dates]
    kinds = dict.fromkeys(
        "yes/no columns stay 0 or 1"
        if is_yes_or_no(schema.numbers[name]) and rules[name].by is None
        else "whole numbers stay whole"
        for name in numbers
        if schema.numbers[name].whole and rules[name].values is None
    )
    return f"set any {count} of {among} to any value{limits}" + (f" ({'; '.join(kinds)})" if kinds else "")


def _in_words(name: str, rule: ColumnRule) -> str:
    limits = limits_in_words(rule)
    return f"{name.strip()} ({limits})" if limits else name.strip()


def limits_in_words(rule: ColumnRule) -> str:
    """Such as "up by at most 20, max 100"."""
    limits: list[str] = [] if rule.direction == "any" else [rule.direction]
    if rule.by is not None:
        limits = [" ".join([*limits, f"by at most {rule.by:,.10g}"])]
    bounds = (("min", rule.min), ("max", rule.max))
    limits += [f"{word} {bound:,.10g}" for word, bound in bounds if bound is not None]
    if rule.values is not None:
        is_few = len(rule.values) <= 4
        limits.append("to " + " or ".join(rule.values) if is_few else f"{len(rule.values)} values")
    return ", ".join(limits)
