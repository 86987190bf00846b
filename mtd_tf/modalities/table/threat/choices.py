"""The rows that an attacker can make, as a choice among the few values of each column that trees tell apart.
Relations are left out, which only adds rows."""

from dataclasses import replace

import keras
import numpy as np

from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs
from mtd_tf.modalities.table.members.trees import forests_of, raw_features
from mtd_tf.modalities.table.threat.allowed import AllowedRows
from mtd_tf.modalities.table.threat.reach import Reach
from mtd_tf.modalities.table.threat.relations import differ
from mtd_tf.modalities.table.threat.rules import LARGEST, Span
from mtd_tf.modalities.table.threat.space import Space
from mtd_tf.modalities.table.threat.view import encoding_layer
from mtd_tf.threats.base import Choices, ColumnChoices, Cuts
from mtd_tf.threats.listing import NOT_FINITE, float32_cuts, number_choices
from mtd_tf.trees.forest import TreeModel
from mtd_tf.trees.search import Budget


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
            cuts[name] = float32_cuts(limits)
        cuts |= {name: np.array(known, object) for name, known in layer.schema.categories.items()}

        def features(rows: Inputs) -> np.ndarray:
            return raw_features(space, self._columns(rows))

        return TreeModel(forests, features, [*cuts.values()], member.body.layers[-1].benign)

    def choices(self, x: Inputs, cuts: Cuts) -> Choices | None:
        old, columns = self._columns(x), []
        spans = self._spans(old)
        reach = self.reach(x, spans)
        spans |= self._derived_spans(reach)
        for place, (name, given, known) in enumerate(zip(old, inputs.flat_columns(x), cuts, strict=True)):
            if name in spans:
                if known is None:
                    return None
                columns.append(_number_choices(place, given, spans[name], known))
            elif name in self._choices:
                if known is None:
                    return None
                columns.append(self._category_choices(place, name, old[name], known))
        return Choices(columns, self._budgets(reach, columns, [*old]), self._mended)

    def _category_choices(
        self, place: int, name: str, column: np.ndarray, known: np.ndarray
    ) -> ColumnChoices:
        allowed = [*self._choices[name], *(known if self.is_free(name) else ())]
        cells = {category: cell for cell, category in enumerate(dict.fromkeys([*allowed, *column]))}
        start, every = np.array([cells[category] for category in column]), np.arange(len(cells))
        values = np.tile(np.array([*cells], object), (len(column), 1))
        return ColumnChoices(place, values, (every < len({*allowed})) | (every == start[:, None]), start)

    def _derived_spans(self, reach: Reach) -> dict[str, Span]:
        """Wherever a formula, or what stands in for it, can take each derived column."""
        spans, free = {}, {self.schema.names.index(name) for name in self._free}
        for formula in self.constraints.formulas:
            if self.constraints.sources({formula.place}) & free:
                odd = np.concatenate([found.values for found in formula.stand_ins])
                start, low, high = (edge[:, formula.place] for edge in (reach.start, reach.low, reach.high))
                low, high = (edge.clip(-LARGEST, LARGEST).astype(np.float32) for edge in (low, high))
                may_blank = np.full(len(start), np.isnan(odd).any()) | np.isnan(
                    reach.original[:, formula.place]
                )
                spans[self.schema.names[formula.place]] = Span(
                    start, low, high, may_blank, False, tuple(odd[np.isinf(odd)])
                )
        return spans

    def _budgets(self, reach: Reach, columns: list[ColumnChoices], names: list[str]) -> list[Budget]:
        if reach.most is None and reach.length is None:
            return []
        names, changes, lengths = [names[column.place] for column in columns], [], []
        for name, column in zip(names, columns, strict=True):
            place = self.schema.names.index(name)
            if name in self._choices:
                cells = np.tile(self.space.codes(name, column.values[0]), (len(column.values), 1))
            else:
                with np.errstate(over="ignore"):
                    cells = column.values.astype(np.float32)
            changes.append(differ(reach.original[:, [place]], cells) * float(name not in self._derived))
            lengths.append(reach.costs(cells, np.array([place])))
        budgets = []
        if reach.length is not None:
            budgets.append(Budget(np.hstack(lengths), np.arange(len(names)), reach.length**2, is_count=False))
        if reach.most is not None:
            budgets.append(Budget(np.hstack(changes), self._owners_of(names), reach.most, is_count=True))
        return budgets

    def _mended(self, x: Inputs, chosen: Inputs) -> Inputs:
        reach, cells = self.reach(x), self.cells(chosen)
        return self.rows(x, reach.settled(cells, reach.costs(cells)))


def _number_choices(place: int, column: np.ndarray, span: Span, cuts: np.ndarray) -> ColumnChoices:
    found = number_choices(
        place, column, span.start, span.low, span.high, cuts, whole=span.whole, listed=span.listed
    )
    odd = found.is_allowed[:, -len(NOT_FINITE) :]
    odd |= np.isin(NOT_FINITE, span.infinities) | np.isnan(NOT_FINITE) & span.may_blank[:, None]
    return found
