"""The threat for tables: how the rows that it allows are searched."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import keras
import numpy as np

from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs
from mtd_tf.modalities.table.members.architectures import hardened_part
from mtd_tf.modalities.table.members.forms import in_form_of
from mtd_tf.modalities.table.threat.choices import ChosenRows
from mtd_tf.modalities.table.threat.constraints import Constraints
from mtd_tf.modalities.table.threat.cover import CoveredRows
from mtd_tf.modalities.table.threat.reach import SharedRegion
from mtd_tf.modalities.table.threat.relations import differ
from mtd_tf.modalities.table.threat.rules import Span, listed_as_sent
from mtd_tf.modalities.table.threat.space import Options, category_options, number_options
from mtd_tf.modalities.table.threat.view import PointModel, TableView
from mtd_tf.threats import base
from mtd_tf.threats.base import Changes, Cuts, EditGuide, EncoderView, TrainingSpace
from mtd_tf.threats.geometry import LinfRegion, Region
from mtd_tf.threats.listing import combinations, other_numbers

# A row's current category never scores 0, so a forbidden one, which always does, is never the highest.
_LEAST_CURRENT_SCORE = 1e-3
_LEAST_KEPT_LENGTH = 0.95
_FAR_NUMBERS = 12
"""Magnitudes that are drawn on each side of the training range, shared among the columns."""


@dataclass(frozen=True, eq=False)
class TableThreat(CoveredRows, ChosenRows, base.ContinuousThreat, base.EditThreat):
    """The allowed rows as a region for gradients, as moves of single cells, and as a list."""

    def embed(self, x: Inputs) -> np.ndarray:
        return self.space.points(self._columns(x))

    def region(self, x: Inputs) -> Region:
        space, columns = self.space, self._columns(x)
        centre = space.points(columns)
        low, high = centre.copy(), centre.copy()
        # Hardening knows no relations, so there a derived column moves like any other.
        spans = self._spans(columns) | {name: self._span(name, columns[name]) for name in self._derived}
        for name, span in spans.items():
            place = space.position[name]
            low[:, place], high[:, place] = (space.positions(name, edge) for edge in span.hull())
            if name in space.flag:
                low[span.is_open, space.flag[name]] = 0
                high[span.may_blank, space.flag[name]] = 1
        for name, choices in self._choices.items():
            group = space.group[name]
            low[:, group] *= _LEAST_CURRENT_SCORE
            high[:, group.start + space.codes(name, np.array(choices, object))] = 1
        furthest = np.maximum(high - centre, centre - low)
        radius = np.full_like(centre, self.epsilon) if space.linear else furthest
        has_list = any(span.listed is not None for span in spans.values())
        if not self.ties_columns and not has_list:
            return LinfRegion(centre, low, high, radius)
        rows = columns if self.constraints.relations or space.linear or has_list else None
        return SharedRegion(centre, low, high, radius, self._owners, self._limit, space.linear, rows)

    @cached_property
    def _owners(self) -> tuple[int, ...]:
        return tuple(self._owners_of(name for name, _, _ in self.space.slots).tolist())

    def snap(self, region: Region, z: np.ndarray) -> np.ndarray:
        if not isinstance(region, SharedRegion) or region.rows is None:
            return z
        real = self.embed(self.realise(region.rows, z))
        if region.is_l2:
            # Fractions of a yes/no column or a small count round to nothing. Their length goes to what did move.
            kept, meant = (np.linalg.norm(point - region.centre, axis=1) for point in (real, z))
            if len(rows := np.flatnonzero(kept < _LEAST_KEPT_LENGTH * meant)):
                part = region.take(rows)
                real[rows] = self.embed(self.realise(part.rows, part.corner(real[rows] - part.centre)))
        return real

    def realise(self, x: Inputs, z: np.ndarray) -> Inputs:
        space, old = self.space, self._columns(x)
        new, spans = dict(old), self._stepped_spans(old)
        for name, span in spans.items():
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
        if not self.ties_columns:
            return in_form_of(x, new)
        reach, cells = self.reach(x, spans), space.cells(new)
        priority = reach.costs(cells)
        if places := [place for group in reach.groups for place in group.places]:
            # Of several columns that round to 1, the one that moved furthest is set.
            priority[:, places] *= np.abs(z - space.points(old))[:, places]
        return self.rows(x, reach.settled(cells, priority))

    def sample(self, x: Inputs, rng: np.random.Generator) -> Inputs:
        if self.ties_columns and not self.space.linear:
            cells = self.cells(replace(self, most=None, constraints=Constraints(), groups=()).sample(x, rng))
            return self.rows(x, self.reach(x).settled(cells, rng.random(cells.shape)))
        region = self.region(x)
        z = region.corner(rng.standard_normal(region.centre.shape, np.float32))
        # A corner ties half of the categories, and the first of those would always win.
        for group in self.space.group.values():
            z[:, group] = region.high[:, group] * rng.uniform(_LEAST_CURRENT_SCORE, 1, z[:, group].shape)
        return self.realise(x, z)

    def every_change(self, row: Inputs, cuts: Cuts | None = None) -> Changes | None:
        old, ways = self._columns(row), self.constraints.ways
        spans, others = self._spans(old), {}
        given = row if isinstance(row, dict) else dict(zip(old, row.T, strict=True))
        for (name, cell), known in zip(old.items(), cuts or [None] * len(old), strict=True):
            values: np.ndarray | None = cell[:0]
            if name in spans:
                values = self._other_numbers(name, given[name].ravel()[0], spans[name], known)
            elif name in self._choices:
                values = self._other_categories(name, cell[0], known)
            if values is None or ways is None:
                return None
            others[name] = values
        # The parts of a date or a one-hot group change as one column, whose values are the rows of a matrix.
        sent: dict[str, list[str]] = {}
        for name in old:
            sent.setdefault(self.schema.sent(name), []).append(name)
        groups = {group.name: group for group in self.groups}

        def grid(column: str, names: list[str]) -> np.ndarray:
            values = [np.concatenate([old[name], others[name]]) for name in names]
            if column not in groups:
                return np.array([*product(*values)]) if len(names) > 1 else values[0][:, None]
            levels, original = groups[column].levels, np.concatenate([old[name] for name in names])
            is_allowed = np.all([*map(np.isin, levels.T, values)], axis=0)
            return np.vstack([original, levels[is_allowed & (levels != original).any(axis=1)]])

        grids = [grid(column, names) for column, names in sent.items()]

        def as_inputs(columns: list[np.ndarray]) -> Inputs:
            new = dict(old)
            for names, matrix in zip(sent.values(), columns, strict=True):
                new |= zip(names, matrix.T, strict=True)
            if self.constraints.formulas:
                cells = self.space.cells(new)
                rows, cells = self.constraints.variants(self.cells(row).repeat(len(cells), axis=0), cells)
                new = inputs.take(new, rows)
                filled = self.space.rows(new, cells)
                new |= {name: filled[name] for name in self._derived}
            return in_form_of(row, new)

        most = self._limit or len(self._sent)
        changes = combinations([grid[:1] for grid in grids], [grid[1:] for grid in grids], most, as_inputs)
        return replace(changes, size=changes.size * (ways or 1))

    def _other_numbers(
        self, name: str, number: float, span: Span, cuts: np.ndarray | None
    ) -> np.ndarray | None:
        if (listed := listed_as_sent(self.rules[name])) is not None:
            listed = np.unique(listed if isinstance(number, np.float64) else listed.astype(np.float32))
            is_same = (listed == number) | (listed == np.float32(number))
            return listed[span.holds(listed.astype(np.float32)) & ~is_same]
        # Where other columns have a say, one number cannot stand for its neighbours.
        cuts = None if name in self._tied or self.space.linear else cuts
        values = other_numbers(number, span.low[0], span.high[0], cuts, whole=span.whole)
        not_finite = np.array([*span.infinities, *([np.nan] if span.may_blank[0] else [])], np.float32)
        return None if values is None else np.append(values, not_finite[differ(not_finite, np.array(number))])

    def _other_categories(self, name: str, category: str, known: np.ndarray | None) -> np.ndarray | None:
        """A free column takes any string, so only the model's own list of categories can bound it."""
        choices = self._choices[name]
        if self.is_free(name):
            if known is None:
                return None
            choices = [*choices, *known] if len(known) or name in self._tied else []
        return np.array([choice for choice in dict.fromkeys(choices) if choice != category], object)

    def view(self, member: keras.Model, spec: Any) -> EncoderView:
        return TableView(member, self.space, spec)

    def training_space(self, member: keras.Model) -> TrainingSpace:
        def region(x: Inputs, share: float) -> Region:
            if not share:
                centre = self.embed(x)
                return LinfRegion(centre, centre, centre, np.zeros_like(centre))
            if share < 1:  # A smaller epsilon would not do: ties and categories cost none of it.
                return self.region(x).shrunk(share)
            return (self if share == 1 else self._times(share)).region(x)

        part = hardened_part(member)
        hardened = None if part is None else PointModel(part, self.space)
        return TrainingSpace(PointModel(member, self.space), region, hardened)

    @property
    def depth(self) -> int:
        """As `EditThreat.depth`: one edit for each column that can change, and for each further part of a date."""
        one_hot = self.schema.one_hot
        if self._limit is None:
            return len({one_hot.get(name, name) for name in self.movable})
        sizes = (1 if names[0] in one_hot else len(names) for names in self._sent.values())
        return sum(sorted(sizes, reverse=True)[: self._limit])

    def options(self, x: Inputs, current: np.ndarray, inner: int, rng: np.random.Generator) -> Options:
        """Values for single cells of `current`, which were made of `x`. See `number_options`."""
        spans, choices, parts = self._spans(self._columns(x)), self._choices, {}
        reach = self.reach(x)
        for place, name in enumerate(self.schema.names):
            if name in choices:
                codes = self.space.codes(name, np.array(choices[name], object))
                parts[place] = category_options(codes, reach.original[:, place])
            elif name in spans:
                values, weights = number_options(self.space, reach, place, current, inner, rng)
                odd = self._odd_numbers(name, spans[name], inner, rng)
                odd = np.where(spans[name].holds(odd.T).T, odd, values[:, :1])
                weights = np.concatenate([weights, [2], np.ones(odd.shape[1] - 1)])
                parts[place] = np.hstack([values, odd]), weights
        return Options.joined(parts)

    def _odd_numbers(self, name: str, span: Span, inner: int, rng: np.random.Generator) -> np.ndarray:
        """What steps through the training quantiles would miss, (rows, options): a gap, a zero, and far numbers."""
        rows, (lowest, highest) = len(span.start), self.space.curves[name][0][[0, -1]]
        is_far = bool((span.low < lowest).any() or (span.high > highest).any())
        odd = np.tile([np.nan, 0] if is_far or name in self._tied else [np.nan], (rows, 1))
        if not is_far:
            return odd
        count = max(inner, _FAR_NUMBERS // len(self._free))
        return np.hstack([odd, self._extremes(name).drawn(self.schema.numbers[name], rows, count, rng)])

    def edits(
        self,
        x: Inputs,
        current: Inputs,
        *,
        most: int,
        rng: np.random.Generator,
        guide: EditGuide | None = None,
    ) -> tuple[Inputs, np.ndarray]:
        """As `EditThreat.edits`, one column at a time. They ignore `guide`, to check on the gradients."""
        now = self.cells(current)
        options = self.options(x, now, 1, rng)
        rows, taken = options.drawn(now, most, rng)
        cells = options.applied(now, rows, taken)
        if self.ties_columns:
            priority = np.where(differ(now[rows], cells), np.inf, rng.random(cells.shape))
            reach = self.reach(x).take(rows)
            cells = reach.varied(reach.settled(cells, priority), rng)
        return self.rows(inputs.take(x, rows), cells), rows
