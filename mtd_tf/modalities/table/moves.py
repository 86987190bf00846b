"""Changes to one column at a time, for a search that needs no gradients."""

from dataclasses import dataclass

import numpy as np

from mtd_tf.modalities.table.reader import Columns
from mtd_tf.modalities.table.rules import Span
from mtd_tf.modalities.table.space import Space


@dataclass(frozen=True)
class Options:
    """Allowed values for one column."""

    values: np.ndarray
    """(rows, options)"""
    weights: np.ndarray
    """For each option, how readily it is drawn when not all can be tried."""


def number_options(
    space: Space, name: str, span: Span, original: np.ndarray, current: np.ndarray, rng: np.random.Generator
) -> Options:
    """Both bounds, a random point on the way to each, the original, and no value where that is allowed."""
    here = space.positions(name, space.schema.numbers[name].filled(current))
    values = [span.low, span.high]
    for edge in span.hull():
        position = here + rng.random(len(here)) * (space.positions(name, edge) - here)
        values.append(span.nearest(space.numbers(name, position)))
    values = [np.where(span.is_open, value, current) for value in values]
    values += [original, np.where(span.may_blank, np.float32(np.nan), current)]
    return Options(np.stack(values, axis=1), np.array([4, 4, 1, 1, 1, 2]))


def category_options(choices: list[str], original: np.ndarray) -> Options:
    values = np.empty((len(original), len(choices) + 1), object)
    values[:, :-1], values[:, -1] = choices, original
    # A column of many categories must not crowd out the others.
    return Options(values, np.full(values.shape[1], min(4, 64 / values.shape[1])))


def single_moves(
    current: Columns, options: dict[str, Options], most: int, rng: np.random.Generator
) -> tuple[Columns, np.ndarray]:
    """Up to `most` different copies of each row with one column changed, and the row that each came from."""
    is_new = np.hstack([_is_new(option.values, current[name]) for name, option in options.items()])
    draws = [rng.exponential(1 / option.weights, option.values.shape) for option in options.values()]
    waits = np.where(is_new, np.hstack(draws), np.inf)
    first = np.argsort(waits, axis=1)[:, :most]
    rows, turn = np.nonzero(np.isfinite(np.take_along_axis(waits, first, axis=1)))
    drawn = first[rows, turn]
    edited = {name: column[rows] for name, column in current.items()}
    for name, option in options.items():
        mine = (drawn >= 0) & (drawn < len(option.weights))
        edited[name][mine] = option.values[rows[mine], drawn[mine]]
        drawn = drawn - len(option.weights)
    return edited, rows


def _is_new(values: np.ndarray, current: np.ndarray) -> np.ndarray:
    """Whether each option differs from the current value and from the options before it."""
    if values.dtype == object:
        is_new = values != current[:, None]
        is_new[:, -1] &= (values[:, :-1] != values[:, -1:]).all(axis=1)
        return is_new
    known = np.nan_to_num(np.column_stack([current, values]), nan=np.inf)
    return ~np.tril(known[:, :, None] == known[:, None, :], -1).any(axis=2)[:, 1:]
