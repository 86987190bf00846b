"""The search space of a table: a point of floats that determines a whole row."""

import numpy as np
import pandas as pd

from mtd_tf.modalities.table.schema import Scale, Schema

_TAILS = np.array([1, 32, 1024])
_TAIL_POSITIONS = np.array([0.02, 0.04, 0.06])


class Space:
    """A position per number, a flag per number that may be missing, and a score per category.

    A row is missing a number whose flag is above one half, and has the category with the highest score.
    Each column's scores end with one for "a category that training did not have".
    Positions follow the training quantiles, or if `linear` are scaled from the minimum to the maximum.
    """

    def __init__(self, schema: Schema, *, linear: bool = False) -> None:
        self.schema, self.linear = schema, linear
        self.slots = schema.slots(with_unseen=True)
        places = {slot: place for place, slot in enumerate(self.slots)}
        self.position = {name: places[name, "position", ""] for name in schema.numbers}
        self.flag = {name: places[name, "missing", ""] for name in schema.flagged}
        self.group = {
            name: slice(places[name, "unseen", ""] - len(values), places[name, "unseen", ""] + 1)
            for name, values in schema.categories.items()
        }
        self.curves = {name: _curve(scale, linear) for name, scale in schema.numbers.items()}
        self._indexes = {
            name: pd.Index([*map(schema.key, values)], dtype=object)
            for name, values in schema.categories.items()
        }

    def positions(self, name: str, numbers: np.ndarray) -> np.ndarray:
        values, positions = self.curves[name]
        return np.interp(numbers, values, positions).astype(np.float32)

    def numbers(self, name: str, positions: np.ndarray) -> np.ndarray:
        return np.interp(positions, *self.curves[name][::-1])

    def codes(self, name: str, column: np.ndarray) -> np.ndarray:
        """Each category's place in its group."""
        index = self._indexes[name]
        places, spellings = pd.factorize(column)
        keys = pd.Index([*map(self.schema.key, spellings)], dtype=object)
        return index.get_indexer(keys)[places] % (len(index) + 1)

    def cells(self, x: dict[str, np.ndarray]) -> np.ndarray:
        """The rows as one matrix in the order of `schema.names`, with each category as its code."""
        columns = [self.codes(name, x[name]) if name in self.group else x[name] for name in self.schema.names]
        return np.stack(columns, axis=1, dtype=float)

    def rows(self, x: dict[str, np.ndarray], cells: np.ndarray) -> dict[str, np.ndarray]:
        """`x` with those cells. A category that stays keeps its spelling."""
        new = dict(x)
        for name, column in zip(self.schema.names, cells.T, strict=True):
            if name in self.group:
                chosen = np.array([*self.schema.categories[name], ""], object)[column.astype(int)]
                new[name] = np.where(column == self.codes(name, x[name]), x[name], chosen)
            else:
                new[name] = column.astype(np.float32)
        return new

    def points(self, x: dict[str, np.ndarray]) -> np.ndarray:
        rows = len(next(iter(x.values())))
        z = np.zeros((rows, len(self.slots)), np.float32)
        for name, place in self.position.items():
            z[:, place] = self.positions(name, self.schema.numbers[name].filled(x[name]))
        for name, place in self.flag.items():
            z[:, place] = np.isnan(x[name])
        for name, group in self.group.items():
            z[np.arange(rows), group.start + self.codes(name, x[name])] = 1
        return z


def _curve(scale: Scale, linear: bool) -> tuple[np.ndarray, np.ndarray]:
    """Values and their positions. They go on past the training range, where a user's network may differ."""
    values, positions = scale.thinned().curve(linear)
    width = max(float(values[-1]) - float(values[0]), 1e-3 * float(np.abs(values).max())) or 1.0

    def extended(inner: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return np.concatenate([inner[0] - steps[::-1], inner, inner[-1] + steps]).astype(np.float32)

    return extended(values, width * _TAILS), extended(positions, _TAILS if linear else _TAIL_POSITIONS)
