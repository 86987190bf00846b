"""The threat in which a few columns of a row take any value."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from mtd_tf.core.errors import InputError
from mtd_tf.core.inputs import Inputs
from mtd_tf.modalities.table.rules import Span, checked_rules
from mtd_tf.modalities.table.settings import MAX_MAGNITUDE
from mtd_tf.modalities.table.threat import TableThreat
from mtd_tf.threats.few_features import whole_count
from mtd_tf.threats.settings import ColumnRule, ThreatSettings

_FAR = 1024
"""In training ranges. The built-in members read anything past the range as its end."""


@dataclass(frozen=True, eq=False)
class FewColumnsThreat(TableThreat):
    """Lets an attacker set any `epsilon` of the columns in `rules`. A whole number stays whole, and a yes/no column
    yes or no."""

    @classmethod
    def declared(cls, settings: ThreatSettings, *arguments: Any, **options: Any) -> Self:
        assert settings.epsilon is not None
        count = whole_count(settings.epsilon, "columns")
        if isinstance(settings.max_columns, int) and settings.columns is None:
            raise InputError("With the norm l0, epsilon is the number of columns. Remove threat.max_columns.")
        whole_range = settings.model_copy(update={"epsilon": 1.0, "norm": "linf"})
        return replace(
            super().declared(whole_range, *arguments, **options), epsilon=count, most=count, norm="l0"
        )

    def _span(self, name: str, column: np.ndarray) -> Span:
        span, rule, scale = (
            super()._span(name, column),
            self.rules.get(name, ColumnRule()),
            self.schema.numbers[name],
        )
        if len(scale.values) == 2 and scale.whole and scale.width == 1:
            return span
        far = np.float32(min(_FAR * max(scale.width, 1.0), MAX_MAGNITUDE))
        far = np.ceil(far) if scale.whole else far
        low = span.low - far * (rule.min is None and rule.direction != "up")
        return replace(span, low=low, high=span.high + far * (rule.max is None and rule.direction != "down"))

    def describe(self) -> str:
        free, count = self._free, f"{self.epsilon:g}"
        among = f"the {len(free)} columns" if len(free) > 8 else f"the columns {', '.join(free)}"
        is_ruled = any(self.rules[name] != ColumnRule() for name in free) or self.constraints.relations
        words = (
            f"set any {count} of {among} to any value"
            + " that threat.columns and the relations allow" * bool(is_ruled)
        )
        return words + ". Rows of the benign class stay as they are" * (self.exempt is not None)

    def distortion(self, x: Inputs, x_adv: Inputs) -> np.ndarray:
        return self.reach(x).changed(self.cells(x_adv)).sum(axis=1).astype(float)

    def scaled(self, factor: float) -> Self | None:
        count = round(self.epsilon * factor)
        return replace(self, epsilon=count, most=count) if count else None

    def unbounded(self, x: Inputs) -> Self:
        return type(self)(len(self.schema.names), self.space, checked_rules(None, self.schema), self.norm)
