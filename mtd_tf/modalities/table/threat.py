"""The threat for tables, whose budget is a shift in each column's training quantiles."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Self

import keras
import numpy as np

from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError, suggest
from mtd_tf.core.inputs import Inputs
from mtd_tf.modalities.table.forms import in_form_of, to_columns
from mtd_tf.modalities.table.listing import every_row
from mtd_tf.modalities.table.moves import Options, category_options, number_options, single_moves
from mtd_tf.modalities.table.reader import Columns
from mtd_tf.modalities.table.rules import Rules, Span, checked_rules, in_words
from mtd_tf.modalities.table.schema import UNSEEN, Schema
from mtd_tf.modalities.table.space import Space
from mtd_tf.modalities.table.spelling import distinct
from mtd_tf.modalities.table.view import PointModel, TableView
from mtd_tf.threats.base import Changes, ContinuousThreat, Cuts, EditGuide, EncoderView, TrainingSpace
from mtd_tf.threats.geometry import LinfRegion, Region
from mtd_tf.threats.settings import ThreatSettings

# A row's own category never scores 0, so a forbidden one, which always does, is never the highest.
_OWN_SCORE = 1e-3


@dataclass(frozen=True, eq=False)
class TableThreat(ContinuousThreat):
    """Lets an attacker change the columns in `rules`, all at once.

    A number may pass over at most `epsilon` of its column's training rows, and stays whole if those all are.
    A category may become any that its rule allows, whatever the budget. A rule that lists none allows every
    string, for which the search tries the known ones, the empty one and an unseen one.
    """

    epsilon: float
    space: Space
    rules: Rules
    norm: str = "quantiles"

    @classmethod
    def declared(
        cls,
        settings: ThreatSettings,
        schema: Schema,
        *,
        from_training: bool = True,
        refused: Collection[tuple[str, str]] = (),
    ) -> Self:
        """The threat that a config describes. Unless `schema` is `from_training`, it may lack categories.

        `refused` holds the columns and odd categories to which the model gives no answer.
        """
        assert settings.epsilon is not None
        if settings.epsilon > 1:
            raise InputError(
                "For tables, epsilon is a shift in each column's training quantiles, at most 1. "
                f"Received: {settings.epsilon:g}. For {settings.epsilon:g}%, write {settings.epsilon:g}/100."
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
        threat = cls(settings.epsilon, Space(replace(schema, categories=categories)), rules)
        if not any(map(threat._can_change, rules)):
            raise InputError(
                "The threat allows no change to any training row, so an audit would mean nothing. "
                "Name other columns in threat.columns, or widen their bounds."
            )
        return threat

    @property
    def schema(self) -> Schema:
        return self.space.schema

    def _columns(self, x: Inputs) -> Columns:
        return to_columns(x, self.schema.names)

    def _span(self, name: str, column: np.ndarray) -> Span:
        return Span.around(column, self.schema.numbers[name], self.rules[name], self.epsilon)

    def _spans(self, x: Columns) -> dict[str, Span]:
        return {name: self._span(name, x[name]) for name in self.rules if name in self.schema.numbers}

    @property
    def _choices(self) -> dict[str, list[str]]:
        known = self.schema.categories
        return {
            name: known[name] if rule.values is None else rule.values
            for name, rule in self.rules.items()
            if name in known
        }

    def _can_change(self, name: str) -> bool:
        if name in self.schema.categories:
            return bool(self._choices[name]) and len(self.schema.categories[name]) > 1
        span = self._span(name, self.schema.numbers[name].values)
        return bool((np.less(*span.hull()) | span.may_blank).any())

    def describe(self) -> str:
        def listed(names: list[str], kind: str, total: int) -> str:
            words = [in_words(name, self.rules[name]) for name in names]
            if words == names and len(names) == total > 3:
                return f"each of the {total} columns of {kind}"
            return ", ".join(words[:30]) + (f" and {len(words) - 30} more" if len(words) > 30 else "")

        parts = []
        if numbers := [name for name in self.rules if name in self.schema.numbers]:
            moved = listed(numbers, "numbers", len(self.schema.numbers))
            parts.append(f"move {moved} past up to {100 * self.epsilon:.3g}% of the column's training values")
        if self._choices:
            swapped = listed(list(self._choices), "categories", len(self.schema.categories))
            parts.append(f"choose any valid category for {swapped}")
            if any(UNSEEN in choices for choices in self._choices.values()):
                parts[-1] += ", even an empty or unseen one"
        return ", and ".join(parts)

    def allows(self, x: Inputs, x_adv: Inputs) -> np.ndarray:
        old, new = self._columns(x), self._columns(x_adv)
        valid = {name: span.holds(new[name]) for name, span in self._spans(old).items()}
        for name, choices in self._choices.items():
            allowed = self.space.codes(name, np.array(choices, object))
            is_free = self.rules[name].values is None
            valid[name] = is_free | np.isin(self.space.codes(name, new[name]), allowed)
        both_nan = {name: (old[name] != old[name]) & (new[name] != new[name]) for name in old}
        same = {name: (old[name] == new[name]) | both_nan[name] for name in old}
        return np.all([same[name] | valid.get(name, False) for name in old], axis=0)

    def distortion(self, x: Inputs, x_adv: Inputs) -> np.ndarray:
        old, new = self._columns(x), self._columns(x_adv)
        scales = self.schema.numbers.items()
        shifts = [s.shift(s.filled(old[name]), s.filled(new[name])) for name, s in scales]
        return np.max([np.zeros(inputs.count(old)), *shifts], axis=0)

    def scaled(self, factor: float) -> Self | None:
        return replace(self, epsilon=min(1.0, self.epsilon * factor)) if factor > 0 else None

    def unbounded(self, x: Inputs) -> Self:
        return replace(self, epsilon=1.0, rules=checked_rules(None, self.schema))

    def embed(self, x: Inputs) -> np.ndarray:
        return self.space.points(self._columns(x))

    def region(self, x: Inputs) -> Region:
        space, columns = self.space, self._columns(x)
        centre = space.points(columns)
        low, high = centre.copy(), centre.copy()
        for name, span in self._spans(columns).items():
            place = space.position[name]
            low[:, place], high[:, place] = (space.positions(name, edge) for edge in span.hull())
            if name in space.flag:
                low[span.is_open, space.flag[name]] = 0
                high[span.may_blank, space.flag[name]] = 1
        for name, choices in self._choices.items():
            group = space.group[name]
            low[:, group] *= _OWN_SCORE
            high[:, group.start + space.codes(name, np.array(choices, object))] = 1
        return LinfRegion(centre, low, high, np.maximum(high - centre, centre - low))

    def realise(self, x: Inputs, z: np.ndarray) -> Inputs:
        space, old = self.space, self._columns(x)
        new = dict(old)
        for name, span in self._spans(old).items():
            at = z[:, space.position[name]]
            # A float32 position cannot tell large neighbours apart, so edges and centre are matched exactly.
            wanted = space.numbers(name, at)
            for exact in (*span.hull(), span.start):
                wanted = np.where(at == space.positions(name, exact), exact, wanted)
            moved, was_blank = span.nearest(wanted), np.isnan(old[name])
            stays = np.abs(wanted - span.start) <= np.abs(wanted - moved)
            if name in space.flag:
                is_blank = z[:, space.flag[name]] > 0.5
                moved = np.where(is_blank & span.may_blank, np.float32(np.nan), moved)
                stays = np.where(was_blank, is_blank, stays & ~np.isnan(moved))
            new[name] = np.where(stays | ~span.is_open, old[name], moved)
        for name in self._choices:
            known = self.schema.categories[name]
            best = z[:, space.group[name]].argmax(axis=1)
            new[name] = np.where(best == len(known), old[name], np.array([*known, ""], object)[best])
        return in_form_of(x, new)

    def sample(self, x: Inputs, rng: np.random.Generator) -> Inputs:
        region = self.region(x)
        z = region.corner(rng.standard_normal(region.centre.shape, np.float32))
        # A corner ties half of the categories, and the first of those would always win.
        for group in self.space.group.values():
            z[:, group] = region.high[:, group] * rng.uniform(_OWN_SCORE, 1, z[:, group].shape)
        return self.realise(x, z)

    def every_change(self, row: Inputs, cuts: Cuts | None = None) -> Changes | None:
        return every_row(self, row, cuts)

    def view(self, member: keras.Model, spec: Any) -> EncoderView:
        return TableView(member, self.space, spec)

    def training_space(self, member: keras.Model) -> TrainingSpace:
        def region(x: Inputs, share: float) -> Region:
            if not share:
                centre = self.embed(x)
                return LinfRegion(centre, centre, centre, np.zeros_like(centre))
            if share < 1:  # A smaller epsilon would not do: ties and categories cost none of it.
                return self.region(x).shrunk(share)
            return replace(self, epsilon=self.epsilon * share).region(x)

        return TrainingSpace(PointModel(member, self.space), region)

    @property
    def depth(self) -> int:
        """As `DiscreteThreat.depth`: one edit for each column that can change."""
        return sum(map(self._can_change, self.rules))

    def edits(
        self,
        x: Inputs,
        current: Inputs,
        *,
        most: int,
        rng: np.random.Generator,
        guide: EditGuide | None = None,
    ) -> tuple[Inputs, np.ndarray]:
        """As `DiscreteThreat.edits`, one column at a time. They ignore `guide`, to check on the gradients."""
        old, now = self._columns(x), self._columns(current)
        options: dict[str, Options] = {
            name: number_options(self.space, name, span, old[name], now[name], rng)
            for name, span in self._spans(old).items()
        }
        options |= {name: category_options(choices, old[name]) for name, choices in self._choices.items()}
        edited, rows = single_moves(now, options, most, rng)
        return in_form_of(x, edited), rows
