"""The rows that an attacker can make, as a choice among the few values of each column that trees tell apart.
Of the relations, only the range of each derived column is kept, which can only add rows."""

from dataclasses import replace

import keras
import numpy as np

from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs
from mtd_tf.modalities.table.members.trees import forests_of, raw_features
from mtd_tf.modalities.table.reading.reader import Columns
from mtd_tf.modalities.table.threat.allowed import AllowedRows
from mtd_tf.modalities.table.threat.one_hot import Group
from mtd_tf.modalities.table.threat.reach import Reach
from mtd_tf.modalities.table.threat.relations import Term, differ
from mtd_tf.modalities.table.threat.rules import LARGEST, Span, listed_as_sent
from mtd_tf.modalities.table.threat.space import Space
from mtd_tf.modalities.table.threat.view import encoding_layer
from mtd_tf.threats.base import Choices, ColumnChoices, Cuts
from mtd_tf.threats.listing import NOT_FINITE, cuts_above, number_choices
from mtd_tf.trees.forest import TreeModel
from mtd_tf.trees.search import Budget

_ROUNDING = 2e-6
"""More than an equation allows for float32, in each number and each result."""


class ChosenRows(AllowedRows):
    """The allowed rows as a search of trees needs them."""

    def trees(self, member: keras.Model, x: Inputs) -> TreeModel | None:
        if (forests := forests_of(member)) is None or (layer := encoding_layer(member)) is None:
            return None
        # TensorFlow reads a number that is too small to be normal as zero.
        tiny = np.nextafter(np.finfo(np.float32).tiny, 0)
        forests = [
            replace(one, threshold=np.where(one.threshold == 0, tiny, one.threshold)) for one in forests
        ]
        space, cuts = Space(layer.schema), dict.fromkeys(self._columns(x), np.zeros(0, np.float32))
        for name, place in space.position.items():
            limits = np.concatenate([[], *(forest.thresholds.get(place, []) for forest in forests)])
            cuts[name] = cuts_above(limits)
        cuts |= {name: np.array(known, object) for name, known in layer.schema.categories.items()}

        def features(rows: Inputs) -> np.ndarray:
            return raw_features(space, self._columns(rows))

        return TreeModel(forests, features, [*cuts.values()], member.body.layers[-1].benign)

    def choices(self, x: Inputs, cuts: Cuts) -> Choices | None:
        old, spans = self._columns(x), self._spans(self._columns(x))
        reach, columns = self.reach(x, spans), []
        spans |= self._derived_spans(reach, spans)
        for place, (name, given, known) in enumerate(zip(old, inputs.flat_columns(x), cuts, strict=True)):
            if known is None:
                if name in spans or name in self._choices:
                    return None
            elif name in self._choices:
                columns.append(self._category_choices(place, name, old[name], known))
            elif name in spans and name not in self.schema.one_hot:
                listed = listed_as_sent(self.rules[name]) if name in self.rules else None
                columns.append(_number_choices(place, given, spans[name], known, listed))
        columns += [self._group_choices(group, old, spans) for group in self.groups]
        return Choices(columns, self._budgets(reach, columns, [*old]), self._mended)

    def _group_choices(self, group: Group, old: Columns, spans: dict[str, Span]) -> ColumnChoices:
        names = [self.schema.names[place] for place in group.places]
        given = np.column_stack([old[name] for name in names])
        cells, numbers = np.unique(np.vstack([group.levels, given]), axis=0, return_inverse=True)
        start, every = numbers[len(group.levels) :], np.arange(len(cells))
        is_allowed = np.tile(np.isin(every, numbers[: len(group.levels)]), (len(given), 1))
        for name, values in zip(names, cells.T, strict=True):
            may_become = spans[name].holds(values[:, None]).T if name in spans else False
            is_allowed &= (values == old[name][:, None]) | may_become
        by_place = {[*old].index(name): np.tile(cells[:, n], (len(given), 1)) for n, name in enumerate(names)}
        return ColumnChoices(by_place, is_allowed | (every == start[:, None]), start)

    def _category_choices(
        self, place: int, name: str, column: np.ndarray, known: np.ndarray
    ) -> ColumnChoices:
        allowed = [*self._choices[name], *(known if self.is_free(name) else ())]
        cells = {category: cell for cell, category in enumerate(dict.fromkeys([*allowed, *column]))}
        start, every = np.array([cells[category] for category in column]), np.arange(len(cells))
        values = np.tile(np.array([*cells], object), (len(column), 1))
        return ColumnChoices({place: values}, (every < len({*allowed})) | (every == start[:, None]), start)

    def _derived_spans(self, reach: Reach, spans: dict[str, Span]) -> dict[str, Span]:
        """Wherever a formula, or what stands in for it, can take each derived column."""
        names, found = self.schema.names, {}
        moving = {names.index(name) for name in self._free}
        # NaN stands for a cell that may be anything but a number.
        ends = np.where(np.isfinite(reach.original), np.stack([reach.original] * 2), np.nan)
        for name, span in spans.items():
            is_odd = np.isnan(ends[0, :, names.index(name)]) | span.may_blank | bool(span.infinities)
            ends[:, :, names.index(name)] = np.where(is_odd, np.nan, span.hull())
        ends[:, :, len(self.schema.numbers) :] = np.nan
        for formula in self.constraints.formulas:
            if not (self.constraints.sources({place := formula.place}) & moving):
                continue
            equation, odd = formula.relation.conclusion, np.concatenate([s.values for s in formula.stand_ins])
            slack = 0 if equation.decimals is None else 10.0**-equation.decimals
            least, most = _range_of(equation.right, ends) + np.c_[[-slack, slack]]
            low = np.fmax(reach.low[:, place], least).clip(-LARGEST, LARGEST).astype(np.float32)
            high = np.fmin(reach.high[:, place], most).clip(-LARGEST, LARGEST).astype(np.float32)
            may_blank = np.isnan(formula.stand_ins[0].values).any() | np.isnan(least) & np.isnan(odd).any()
            found[names[place]] = Span(
                reach.start[:, place], low, high, may_blank, False, (*odd[np.isinf(odd)],)
            )
            hull = np.minimum(least, ends[0, :, place]), np.maximum(most, ends[1, :, place])
            ends[:, :, place] = np.nan if len(formula.stand_ins[0].values) else hull
        return found

    def _budgets(self, reach: Reach, columns: list[ColumnChoices], names: list[str]) -> list[Budget]:
        if reach.most is None and reach.length is None:
            return []
        changes, lengths = [], []
        for column in columns:
            is_changed, length = False, 0.0
            for flat, values in column.values.items():
                name, place = names[flat], np.array([self.schema.names.index(names[flat])])
                if name in self._choices:
                    values = np.tile(self.space.codes(name, values[0]), (len(values), 1))
                with np.errstate(over="ignore"):
                    cells = values.astype(np.float32)
                is_changed = is_changed | differ(reach.original[:, place], cells) & (
                    name not in self._derived
                )
                length = length + reach.costs(cells, place)
            changes.append(is_changed)
            lengths.append(length)
        budgets, owners = [], self._owners_of(names[min(column.values)] for column in columns)
        if reach.length is not None:
            budgets.append(
                Budget(np.hstack(lengths), np.arange(len(columns)), reach.length**2, is_count=False)
            )
        if reach.most is not None:
            budgets.append(Budget(np.hstack(changes, dtype=float), owners, reach.most, is_count=True))
        return budgets

    def _mended(self, x: Inputs, chosen: Inputs) -> Inputs:
        reach, cells = self.reach(x), self.cells(chosen)
        return self.rows(x, reach.settled(cells, reach.costs(cells)))


def _number_choices(
    place: int, column: np.ndarray, span: Span, cuts: np.ndarray, listed: np.ndarray | None
) -> ColumnChoices:
    found = number_choices(
        place, column, span.start, span.low, span.high, cuts, whole=span.whole, listed=listed
    )
    odd = found.is_allowed[:, -len(NOT_FINITE) :]
    odd |= np.isin(NOT_FINITE, span.infinities) | np.isnan(NOT_FINITE) & span.may_blank[:, None]
    return found


def _range_of(term: Term, ends: np.ndarray) -> np.ndarray:
    """The lowest and highest value of a term, (2, rows), for cells between `ends`. NaN where it may be undefined."""
    if isinstance(term, tuple):
        operation, left, right = term[0], _range_of(term[1], ends), _range_of(term[2], ends)
        with np.errstate(all="ignore"):
            corners = operation(left[:, None], right).reshape(4, -1)
        is_unsure = np.abs(corners).max(axis=0) > LARGEST / 2
        is_unsure |= (operation is np.divide) & (right[0] <= 0) & (right[1] >= 0)
        is_unsure |= (operation is np.power) & ~((left[0] > 0) | (left[0] == 0) & (right[0] > 0))
        low, high = np.where(is_unsure, np.nan, [corners.min(axis=0), corners.max(axis=0)])
    else:
        low, high = ends[:, :, term] if isinstance(term, int) else np.full(ends.shape[:2], term)
    return np.stack([low - _ROUNDING * np.abs(low), high + _ROUNDING * np.abs(high)])
