"""Which rows an attacker may make: the budget is a shift in training quantiles, an L2 length, or a few columns."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import keras
import numpy as np

from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError, suggest
from mtd_tf.core.inputs import Inputs
from mtd_tf.modalities.table.members.forms import in_form_of, summarised_numbers, to_columns
from mtd_tf.modalities.table.reading.reader import Columns
from mtd_tf.modalities.table.schema import UNSEEN, Schema, distinct
from mtd_tf.modalities.table.settings import DATE_RANGES, MAX_MAGNITUDE, part_name
from mtd_tf.modalities.table.threat.constraints import Constraints
from mtd_tf.modalities.table.threat.one_hot import Group, checked_groups
from mtd_tf.modalities.table.threat.reach import Reach
from mtd_tf.modalities.table.threat.relations import differ
from mtd_tf.modalities.table.threat.rules import (
    Change,
    Extremes,
    Rules,
    Span,
    checked_rules,
    described,
    described_as_few,
    described_scale,
    probed,
    sets_reach,
)
from mtd_tf.modalities.table.threat.space import Space
from mtd_tf.threats.base import Threat
from mtd_tf.threats.box import whole_count
from mtd_tf.threats.settings import ColumnRule, ThreatSettings


@dataclass(frozen=True, eq=False)
class AllowedRows(Threat):
    """Lets an attacker change the columns in `rules`: at most `most` of them, and within `constraints`.

    A number may pass over at most `epsilon` of its column's training rows, and stays whole if those all are.
    A category may become any that its rule allows, whatever the budget. A rule that lists none allows every
    string, for which the search tries the known ones, the empty one and an unseen one. Under L2, all
    the changes of a row share `epsilon` instead; see `Reach.costs`. Under L0, `epsilon` columns take any value.

    A number's `by` or `values` takes the place of the quantiles. Where no number is left to those, the norm is
    "by", and `epsilon` is the multiple of the declared `by`s that `rules` hold.
    """

    epsilon: float
    space: Space
    rules: Rules
    norm: str = "quantiles"
    most: int | None = None
    constraints: Constraints = field(default_factory=Constraints)
    exempt: int | None = None
    extremes: Mapping[str, Extremes] = field(default_factory=dict)
    """What the model answers in each column of numbers; see `fitted_to`."""
    groups: tuple[Group, ...] = ()
    source: str = "the training data"
    """Where the quantiles and ranges come from, in words."""

    @classmethod
    def declared(
        cls,
        settings: ThreatSettings,
        schema: Schema,
        data: Columns,
        *,
        benign: int | None = None,
        from_training: bool = True,
        refused: Collection[tuple[str, str]] = (),
    ) -> Self:
        """The threat that a config describes. Unless `data` is `from_training`, `schema` may lack categories.

        `refused` holds the columns and odd categories to which the model gives no answer.
        """
        assert settings.epsilon is not None
        norm = "quantiles" if settings.norm == "linf" else settings.norm
        epsilon, most = settings.epsilon, None if settings.max_columns == "all" else settings.max_columns
        if norm == "l0":
            if most is not None and most < epsilon:
                raise InputError(
                    f"With the norm l0, epsilon is the number of columns: {epsilon:g}, but threat.max_columns is "
                    f"{most}. Set threat.max_columns to `all`."
                )
            epsilon = most = whole_count(epsilon, "columns")
        if epsilon > 1 and norm == "quantiles":
            raise InputError(
                "For tables, epsilon is a shift in each column's training quantiles, at most 1. "
                f"Received: {settings.epsilon:g}. For {settings.epsilon:g}%, write {settings.epsilon:g}/100."
            )
        groups = checked_groups(settings.one_hot, schema, data)
        schema = replace(
            schema, one_hot={schema.names[at]: group.name for group in groups for at in group.places}
        )
        rules, categories = checked_rules(settings.columns, schema), dict(schema.categories)
        for name, rule in rules.items():
            if name not in categories:
                continue
            known = {"", *map(schema.key, categories[name])}
            for value in rule.values or []:
                if schema.key(value) not in known and from_training:
                    raise InputError(
                        f"threat.columns: {name!r} has no category {value!r} in the training data. "
                        + suggest(value, categories[name])
                    )
            odd = [value for value in ("", UNSEEN) if (name, value) not in refused]
            added = odd if rule.values is None else rule.values
            categories[name] = distinct([*categories[name], *added], schema.spelling)
        space, constraints = Space(replace(schema, categories=categories), linear=norm == "l2"), Constraints()
        if texts := settings.relations:
            cells = space.cells(data)
            constraints = Constraints.checked(texts, space.schema, cells, from_training=from_training)
        exempt = benign if settings.benign_attacks is False else None
        threat = cls(epsilon, space, rules, norm, most, constraints, exempt, groups=groups)
        threat._check_levels()
        numbers = [rules[name] for name in threat._free if name in schema.numbers]
        if norm == "quantiles" and numbers and all(map(sets_reach, numbers)):
            threat = replace(threat, epsilon=1.0, norm="by")
        if not threat.movable:
            raise InputError(
                "The threat allows no change to any row, so an audit would mean nothing. "
                "Name other columns in threat.columns, or widen their bounds."
            )
        return threat

    def _check_levels(self) -> None:
        for name in self._derived:
            if name in self.schema.one_hot or self.rules.get(name, ColumnRule()).values is not None:
                raise InputError(
                    f"threat.relations derives {name!r}, so it cannot also have values or be in a one-hot group."
                )
        for group in self.groups:
            if len(names := self._sent.get(group.name, [])) == 1 and not group.may_be_empty:
                raise InputError(
                    f"threat.columns: {names[0]!r} cannot change while the rest of its one-hot group is fixed. "
                    f"Name the group, {group.name!r}, or more of its columns."
                )

    def fitted_to(
        self, answers: Callable[[Inputs], np.ndarray | bool], x: Inputs, *, every_column: bool = False
    ) -> Self:
        """The threat for a model that may refuse gaps, infinities or huge numbers. A refused row fools nobody.

        Args:
            answers: Whether the model answers some rows: for each of them, or for all together.
            x: Inputs that it answers.
            every_column: Also ask about those that the attacker does not control, for `unbounded`.
        """

        def answers_changed(changes: Sequence[Change]) -> np.ndarray | None:
            rows = inputs.take(x, np.zeros(len(changes), int))
            cells = self.cells(rows)
            for row, change in zip(cells, changes, strict=True):
                row[[self.space.position[name] for name in change]] = [*change.values()]
            with np.errstate(all="ignore"):
                rows = self.rows(rows, cells)
                fits_type = np.isclose(self.cells(rows), cells, rtol=0.01, equal_nan=True).all(axis=1)
                found = answers(inputs.take(rows, fits_type)) if fits_type.any() else True
            if not np.ndim(found) and not found:
                return None
            fits_type[fits_type] = found
            return fits_type

        if self.norm != "l0":
            return self
        numbers = self.schema.numbers
        scales = {name: scale for name, scale in numbers.items() if every_column or name in self._free}
        return replace(self, extremes=probed(scales, answers_changed, int(self.epsilon)))

    def column_names(self) -> Sequence[str]:
        return self.schema.names

    def repair_for(self, answers: Callable[[Inputs], bool], x: Inputs) -> Callable[[Inputs], Inputs]:
        return self.fitted_to(answers, x)._answerable

    def _answerable(self, x: Inputs) -> Inputs:
        """`x` with the nearest number in place of each that `fitted_to` found to be refused."""
        columns = self._columns(x)
        for name, extremes in self.extremes.items():
            columns[name] = extremes.nearest(columns[name], self.schema.numbers[name])
        return in_form_of(x, columns) if self.extremes else x

    @property
    def schema(self) -> Schema:
        return self.space.schema

    def _columns(self, x: Inputs) -> Columns:
        return to_columns(x, self.schema.names)

    def _span(self, name: str, column: np.ndarray, *, widened: bool = True) -> Span:
        rule, scale = self.rules.get(name, ColumnRule()), self.schema.numbers[name]
        date = self.schema.dates.get(name)
        ends = next(
            (ends for part, ends in DATE_RANGES.items() if date and part_name(date, part) == name), None
        )
        if sets_reach(rule):
            span = Span.limited(column, scale, rule, widened=widened)
            if self.space.linear:
                span = span.cut_to_length(column, self.epsilon, scale.width or 1.0)
            return span if ends is None else span.cut_to(*map(np.float32, ends))
        if self.norm != "l0":
            return Span.around(column, scale, rule, self.epsilon, self.space.linear)
        if ends is not None:
            return Span.anywhere(column, scale, rule, Extremes()).within(*ends)
        # A gap or an infinity that real rows lack would switch off every relation of the column.
        return Span.anywhere(column, scale, rule, Extremes() if name in self._tied else self._extremes(name))

    def _extremes(self, name: str) -> Extremes:
        return self.extremes.get(name, Extremes())

    def _spans(self, x: Columns) -> dict[str, Span]:
        return {name: self._span(name, x[name]) for name in self._free if name in self.schema.numbers}

    def _stepped_spans(self, x: Columns) -> dict[str, Span]:
        """The part of `_spans` in which searches step and repair. Values beyond it are tried one by one."""
        spans = {}
        for name in (name for name in self._free if name in self.schema.numbers):
            spans[name] = span = self._span(name, x[name], widened=False)
            if span.listed is not None:
                continue
            ends = self._extremes(name).up_to(MAX_MAGNITUDE, self.schema.numbers[name])
            spans[name] = span.within(ends.lowest, ends.highest)
            if name in self._tied and self.norm == "l0":
                spans[name] = spans[name].within(*self.space.curves[name][0][[0, -1]])
        return spans

    @cached_property
    def _tied(self) -> set[str]:
        """The columns that relations name."""
        names = self.schema.names
        return {names[place] for relation in self.constraints.relations for place in relation.columns}

    @property
    def _derived(self) -> list[str]:
        return [self.schema.names[place] for place in self.constraints.derived]

    @property
    def _free(self) -> list[str]:
        derived = self._derived
        return [name for name in self.rules if name not in derived]

    @cached_property
    def _sent(self) -> dict[str, list[str]]:
        """The free inputs, by the column that a caller sends for them."""
        found: dict[str, list[str]] = {}
        for name in self._free:
            found.setdefault(self.schema.sent(name), []).append(name)
        return found

    def _owners_of(self, names: Iterable[str]) -> np.ndarray:
        """Each input's number in `Schema.owners`, or -1 for a derived one, which does not count."""
        owners = dict(zip(self.schema.names, self.schema.owners, strict=True))
        return np.array([-1 if name in self._derived else owners[name] for name in names])

    @cached_property
    def movable(self) -> list[str]:
        """The columns that the attacker can change, apart from those that only follow."""
        return [name for name in self.schema.names if name in self._free and self._can_change(name)]

    @property
    def _limit(self) -> int | None:
        return self.most if self.most is not None and self.most < len(self._sent) else None

    @property
    def ties_columns(self) -> bool:
        """Whether what one column may do depends on the others."""
        return (
            self.space.linear
            or self._limit is not None
            or bool(self.constraints.relations or self._free_groups)
        )

    @property
    def _free_groups(self) -> tuple[Group, ...]:
        return tuple(group for group in self.groups if group.name in self._sent)

    @property
    def _choices(self) -> dict[str, list[str]]:
        known = self.schema.categories
        return {
            name: known[name] if rule.values is None else rule.values
            for name, rule in self.rules.items()
            if name in known and not (self.space.linear and self.epsilon**2 < 2)
        }

    def is_free(self, name: str) -> bool:
        """Whether a column of categories may take any string."""
        return self.rules[name].values is None

    def _can_change(self, name: str) -> bool:
        if name in self.schema.categories:
            return bool(self._choices.get(name)) and len(self.schema.categories[name]) > 1
        span = self._span(name, self.schema.numbers[name].values)
        return bool((np.less(*span.hull()) | span.may_blank).any())

    def without_training_data(self, model: keras.Model) -> Self:
        summarised = summarised_numbers(model)
        is_stored = [name in summarised for name in self.schema.numbers]
        if all(is_stored):
            return self
        return replace(self, source="the training or audited data" if any(is_stored) else "the audited data")

    def describe(self) -> str:
        rules = {name: self.rules[name] for name in self._free if name not in self.schema.one_hot}
        groups = [*map(self._group_in_words, self._free_groups)]
        scale = ""
        if self.norm == "l0":
            words = described_as_few(
                rules | dict.fromkeys(groups, ColumnRule()), self.schema, int(self.epsilon)
            )
        else:
            words = described(rules, self.schema, self._choices, groups, self.epsilon, self.space.linear)
            scale = described_scale(rules, self.schema, self.source, self.space.linear)
        if self._limit is not None and self.norm != "l0":
            words += f", but in no more than {self._limit} column{'s' * (self._limit > 1)} of a row"
            words += " (a date counts as one)" if len(self._sent) < len(rules) + len(groups) else ""
        if count := len({relation.text for relation in self.constraints.relations}):
            words += f", keeping to {count} relation{'s' * (count > 1)} between columns"
        exempt = "" if self.exempt is None else "Rows of the benign class stay as they are"
        return ". ".join(filter(None, (words, scale, exempt)))

    def _group_in_words(self, group: Group) -> str:
        ways = {name.strip(): self.rules[name].direction for name in self._sent[group.name]}
        words = [f"one of {len(ways)} one-hot columns" + ", or none" * group.may_be_empty]
        words += [f"{name} only {way}" for name, way in ways.items() if way != "any"]
        words += [f"{len(group.places) - len(ways)} more fixed"] * (len(ways) < len(group.places))
        return f"{group.name} ({'; '.join(words)})"

    @property
    def budget_words(self) -> str:
        moves = [f"{name.strip()} by {rule.by:,.10g}" for name, rule in self.rules.items() if rule.by]
        if not moves or self.norm in ("l2", "l0"):
            return "budget (changes nothing here)" if self.norm == "by" else super().budget_words
        moved = min(moves, key=len) + ", ..." * (len(moves) > 1)
        if self.norm == "by":
            return f"multiple of the allowed moves\n(1 is {moved})"
        return f"budget (epsilon)\n({self.epsilon:g} also moves {moved})"

    def check_uses_epsilon(self) -> None:
        if self.norm == "by":
            raise InputError(
                "Epsilon would have no effect, since every number in threat.columns moves by its own `by` or "
                "`values`. Leave epsilon out, and change those instead."
            )

    def cells(self, x: Inputs) -> np.ndarray:
        return self.space.cells(self._columns(x))

    def rows(self, x: Inputs, cells: np.ndarray) -> Inputs:
        """The inputs that `cells` stand for, which were made of `x`."""
        return in_form_of(x, self.space.rows(self._columns(x), cells))

    def reach(self, x: Inputs, spans: dict[str, Span] | None = None) -> Reach:
        columns, scales = self._columns(x), self.schema.numbers
        spans = self._stepped_spans(columns) if spans is None else spans
        original = self.space.cells(columns)
        start, low, high = original.copy(), np.ones_like(original), np.zeros_like(original)
        for name in self._derived:
            span = Span.derived(scales[name].filled(columns[name]), self.rules.get(name, ColumnRule()))
            spans = spans | {name: span}
        for name, span in spans.items():
            place = self.space.position[name]
            start[:, place], low[:, place], high[:, place] = span.start, span.low, span.high
        categories = len(self.schema.categories)
        listed = {self.space.position[name]: s.listed for name, s in spans.items() if s.listed is not None}
        whole = np.array([scale.whole for scale in scales.values()] + [True] * categories)
        whole[[*listed]] = [not (values % 1).any() for values in listed.values()]
        widths = np.array([scale.width or 1.0 for scale in scales.values()] + [np.nan] * categories)
        length = self.epsilon if self.space.linear else None
        limits = self._limit, length, self.constraints, self.schema.owners, listed, self._free_groups
        return Reach(original, start, low, high, whole, widths, *limits)

    def allows(self, x: Inputs, x_adv: Inputs) -> np.ndarray:
        old, new = self._columns(x), self._columns(x_adv)
        spans = self._spans(old)
        valid: dict[str, Any] = dict.fromkeys(self._derived, True)
        valid |= {name: span.holds(new[name]) for name, span in spans.items()}
        for name, choices in self._choices.items():
            allowed = self.space.codes(name, np.array(choices, object))
            valid[name] = self.is_free(name) | np.isin(self.space.codes(name, new[name]), allowed)
        alone = np.all([~differ(old[name], new[name]) | valid.get(name, False) for name in old], axis=0)
        return alone & self.reach(x, spans).holds(self.cells(x_adv)) if self.ties_columns else alone

    def distortion(self, x: Inputs, x_adv: Inputs) -> np.ndarray:
        if self.norm == "l0":
            return self.reach(x).count(self.cells(x_adv)).astype(float)
        if self.space.linear:
            return np.sqrt(self.reach(x).costs(self.cells(x_adv)).sum(axis=1))
        old, new = self._columns(x), self._columns(x_adv)
        shifts = [np.zeros(inputs.count(old))]
        for name, scale in self.schema.numbers.items():
            rule, start, end = (
                self.rules.get(name, ColumnRule()),
                scale.filled(old[name]),
                scale.filled(new[name]),
            )
            if rule.by is not None:
                shifts.append(self.epsilon * np.abs(end.astype(float) - start) / rule.by)
            elif rule.values is None and name not in self._derived:
                shifts.append(scale.shift(start, end))
        return np.max(shifts, axis=0)

    def scaled(self, factor: float) -> Self | None:
        if self.norm == "l0":
            count = round(self.epsilon * factor)
            return replace(self, epsilon=count, most=count) if count else None
        if self.norm == "quantiles" and self.epsilon * factor > 1:
            return replace(self._times(1 / self.epsilon), epsilon=1.0)
        return self._times(factor) if factor > 0 else None

    def _times(self, factor: float) -> Self:
        """Under L2 and L0 a `by` is a limit beside the budget, like `max`. Otherwise it is part of the budget."""
        rules = self.rules
        if self.norm not in ("l2", "l0"):
            rules = {name: rule.with_values(by=rule.by and rule.by * factor) for name, rule in rules.items()}
        return replace(self, epsilon=self.epsilon * factor, rules=rules)

    def unbounded(self, x: Inputs) -> Self:
        columns, rules = len(self.schema.names), checked_rules(None, self.schema)
        epsilon = {"l0": columns, "l2": (2 * columns + 1) ** 0.5}.get(self.norm, 1.0)
        norm = "quantiles" if self.norm == "by" else self.norm
        return type(self)(epsilon, self.space, rules, norm, extremes=self.extremes, groups=self.groups)
