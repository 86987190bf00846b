"""Every row that a table's threat allows."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from mtd_tf.core.inputs import Inputs
from mtd_tf.modalities.table.forms import in_form_of
from mtd_tf.threats.base import Changes, Cuts
from mtd_tf.threats.listing import combinations, other_numbers

if TYPE_CHECKING:
    from mtd_tf.modalities.table.threat import TableThreat


def every_row(threat: TableThreat, row: Inputs, cuts: Cuts | None) -> Changes | None:
    """As `Threat.every_change`."""
    own = threat._columns(row)
    spans, choices, others = threat._spans(own), threat._choices, []
    names, constraints = threat.schema.names, threat.constraints
    # Where other columns have a say, one number cannot stand for its neighbours.
    tied = {names[place] for relation in constraints.relations for place in relation.columns}
    for (name, cell), known in zip(own.items(), cuts or [None] * len(own), strict=True):
        values: np.ndarray | None = cell[:0]
        known = None if name in tied else known
        if span := spans.get(name):
            known = None if threat.space.linear else known
            values = other_numbers(cell[0], span.low[0], span.high[0], known, whole=span.whole)
            if values is not None and span.may_blank[0] and not np.isnan(cell[0]):
                values = np.append(values, np.float32(np.nan))
        elif name in choices:
            values = _other_categories(
                cell[0], choices[name], known, is_free=threat.rules[name].values is None
            )
        if values is None:
            return None
        others.append(values)

    def as_inputs(columns: list[np.ndarray]) -> Inputs:
        new = dict(zip(own, columns, strict=True))
        if constraints.equations:
            cells = threat.space.cells(new)
            new = threat.space.rows(
                new, constraints.derive(threat.cells(row).repeat(len(cells), axis=0), cells)
            )
        return in_form_of(row, new)

    return combinations([*own.values()], others, min(threat.most or len(own), len(own)), as_inputs)


def _other_categories(
    own: str, choices: list[str], known: np.ndarray | None, *, is_free: bool
) -> np.ndarray | None:
    """A free column takes any string, so only the model's own list of categories can bound it."""
    if is_free:
        if known is None:
            return None
        choices = [*choices, *known] if len(known) else []
    return np.array([choice for choice in dict.fromkeys(choices) if choice != own], object)
