"""A table's export: one named input per column."""

import numpy as np
import tensorflow as tf

from mtd_tf.modalities.table.members.matching import tidied
from mtd_tf.modalities.table.reading.dates import order_of
from mtd_tf.modalities.table.served_dates import dates_with, parts_in_graph
from mtd_tf.modalities.table.settings import TableSettings
from mtd_tf.serving.signature import Signature, demand, demand_shape


def column_signature(spec: dict[str, tf.TensorSpec], settings: TableSettings) -> Signature:
    parts = {name: source for name, source in settings.date_parts.items() if name in spec}
    dates = dict.fromkeys((date for date, _ in parts.values()), tf.TensorSpec([None], tf.string))
    plain = {
        name: tf.TensorSpec([None], tf.string if part.dtype == tf.string else tf.float32)
        for name, part in spec.items()
        if name not in parts
    }
    specs = plain | dates

    def prepare(request: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        columns = {name: demand_shape(request[name], (), name) for name in specs}
        first = next(iter(columns))
        read = {date: parts_in_graph(date, columns[date], order_of(date, settings)) for date in dates}
        columns |= {name: read[date][part] for name, (date, part) in parts.items()}
        return {
            name: _checked(name, columns[name], spec[name], first, tf.size(columns[first]), settings)
            for name in spec
        }

    def as_request(x: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        request = {name: x[name].ravel().astype(part.dtype.as_numpy_dtype) for name, part in plain.items()}
        for date in dates:
            request[date] = dates_with(
                {part: x[name].ravel() for name, (of, part) in parts.items() if of == date}
            )
        return request

    return Signature(specs, prepare, as_request)


def _checked(
    name: str, column: tf.Tensor, spec: tf.TensorSpec, first: str, rows: tf.Tensor, settings: TableSettings
) -> tf.Tensor:
    column = demand(tf.size(column) == rows, f"`{name}` must have as many rows as `{first}`.", column)
    if spec.dtype.is_integer:
        in_range = (column >= float(spec.dtype.min)) & (column <= float(spec.dtype.max))
        fits = (column == tf.round(column)) & in_range
        column = demand(fits, f"`{name}` must hold whole numbers that fit in {spec.dtype.name}.", column)
    elif spec.dtype == tf.string:
        # A run may hold members that were stored before they did this themselves.
        column = tidied(column) if settings.spelling == "exact" else column
    elif settings.infinity == "refuse":
        message = f"`{name}` must not hold infinity. Send NaN for a missing number."
        column = demand(~tf.math.is_inf(column), message, column)
    return tf.reshape(tf.cast(column, spec.dtype), (-1, *spec.shape[1:]))
