"""Giving a function or an estimator its inputs as its owner would: in the same container, names and dtypes."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from mtd_tf.auditing.user_models.model_io import is_several
from mtd_tf.core.inputs import Inputs
from mtd_tf.data.sheets import looks_like_text
from mtd_tf.modalities.table.reader import as_frame
from mtd_tf.modalities.table.spelling import category_key

_MOST_CODES = 1000
"""Of a column of numbers, which the audited model may read as categories."""


def spelled(category: Any) -> str:
    """A category as the audit holds it."""
    if isinstance(category, str):
        return category
    return "" if pd.isna(category) else category_key(str(category), "exact")


class Column:
    """The way back from a column of float32 or of text to the user's own."""

    def __init__(self, like: pd.Series) -> None:
        self.dtype, self.is_number = like.dtype, like.dtype.kind in "biuf"
        self.originals: dict[str, Any] = {}
        if self.is_number:
            # The audit holds float32, and a number that it leaves alone should arrive as it was given.
            self._exact = np.unique(np.append(like.to_numpy(float, na_value=np.nan), np.nan))
            with np.errstate(over="ignore"):
                self._rounded = self._exact.astype(np.float32)
            self.originals = {spelled(cell): cell for cell in like.unique()[:_MOST_CODES]}
        else:
            self.originals = {"": np.nan} | {spelled(cell): cell for cell in like.unique()}
            self.originals |= {spelled(value): value for value in getattr(like.dtype, "categories", ())}
        self.known: list[Any] | None = None
        """The categories that the model tells apart, if those can be read from it."""

    def learn(self, categories: Iterable[Any], *, as_codes: bool) -> None:
        """Takes in the model's own categories. With `as_codes`, it needs them as a pandas category."""
        self.known = list(categories)
        self.originals = {spelled(value): value for value in self.known} | self.originals
        if isinstance(self.dtype, pd.CategoricalDtype):
            listed = dict.fromkeys([*self.dtype.categories, *self.known])
            self.dtype = pd.CategoricalDtype([*listed], self.dtype.ordered)
        elif as_codes:
            self.dtype = pd.CategoricalDtype(self.known)

    def respell(self) -> None:
        """For categories that a run has read, and so trimmed: sends the model's own spelling of each."""
        self.originals[""] = "" if "" in (self.known or ()) else np.nan
        self.originals |= {category_key(spelled(value), "exact"): value for value in self.known or ()}
        self.originals |= {spelled(value): value for value in self.known or ()}
        if not isinstance(self.dtype, pd.CategoricalDtype):
            self.dtype = np.dtype(object)

    def restored(self, values: np.ndarray) -> Any:
        if values.dtype != object:
            return self._numbers(values.astype(np.float32)) if self.is_number else values
        codes, names = pd.factorize(values)
        cells = pd.Series([self.originals.get(name, name) for name in names], dtype=object)
        if isinstance(self.dtype, pd.CategoricalDtype):
            return pd.Categorical.from_codes(
                self.dtype.categories.get_indexer(cells)[codes], dtype=self.dtype
            )
        if self.dtype.kind != "O":  # Dates or numbers, among which an unseen category can only be a gap.
            cells = cells.where([name in self.originals for name in names])
        return cells.astype(float if self.is_number else self.dtype).array[codes]

    def _numbers(self, values: np.ndarray) -> Any:
        places = np.searchsorted(self._rounded, values)
        exact = np.where(self._rounded[places] == values, self._exact[places], values)
        own = getattr(self.dtype, "numpy_dtype", self.dtype)
        is_masked = own is not self.dtype
        known = exact[~np.isnan(exact)] if is_masked else exact
        with np.errstate(invalid="ignore"):
            fits = own.kind == "f" or (known.astype(own) == known).all()
        if not fits:
            return exact
        return pd.Series(exact).astype(self.dtype).array if is_masked else exact.astype(own)


class Form:
    """The form of the user's inputs `like`: a DataFrame, a dict of columns, texts, or one or more arrays."""

    def __init__(self, like: Any) -> None:
        self._like, self.columns = like, dict[str, Column]()
        self.specs: Any
        is_keyed = hasattr(like, "keys") and not isinstance(like, pd.Series)
        if is_keyed and all(np.shape(like[name])[1:] in ((), (1,)) for name in like):
            frame = as_frame(like)
            self._is_text = frame.shape[1] == 1 and looks_like_text(frame)
            self.columns = {} if self._is_text else {name: Column(frame[name]) for name in frame}
            kinds = {name: tf.float32 if own.is_number else tf.string for name, own in self.columns.items()}
            specs = {name: tf.TensorSpec([None], kind) for name, kind in kinds.items()}
            self.specs = specs or tf.TensorSpec([None], tf.string)
        elif is_keyed or is_several(
            like, len(like[0]) if isinstance(like, list) and np.ndim(like[0]) else None
        ):
            self._is_text, self.specs = False, tf.nest.map_structure(_spec, like)
        else:
            self.specs = _spec(like)
            self._is_text = self.specs.dtype == tf.string

    def __call__(self, x: Inputs) -> Any:
        """A copy of `x`, so that a model may change what it is given."""
        like = self._like
        if self.columns:
            given = x if isinstance(x, dict) else dict(zip(self.columns, x.T, strict=True))
            names = dict(zip(self.columns, like, strict=True))
            cells = {
                names[n]: own.restored(given[n].ravel()) for n, own in self.columns.items() if n in given
            }
            if isinstance(like, pd.DataFrame):
                return pd.DataFrame({n: pd.Series(own, dtype=own.dtype) for n, own in cells.items()})
            return {n: np.asarray(own).reshape(-1, *np.shape(like[n])[1:]) for n, own in cells.items()}
        if self._is_text:
            if hasattr(like, "keys"):
                texts = pd.Series(x.ravel().copy(), name=getattr(like, "name", None))
                return texts if isinstance(like, pd.Series) else type(like)({next(iter(like)): texts})
            return x.tolist() if isinstance(like, list | tuple) else x.copy()
        if isinstance(self.specs, tf.TensorSpec):
            return _as_typed(x, like[:1])
        return tf.nest.map_structure(_as_typed, x, like)


def _spec(part: Any) -> tf.TensorSpec:
    array = np.asarray(part[:1] if isinstance(part, list) else part)
    dtype = tf.string if array.dtype.kind in "OUS" else tf.uint8 if array.dtype == np.uint8 else tf.float32
    return tf.TensorSpec((None, *array.shape[1:]), dtype)


def _as_typed(x: np.ndarray, like: Any) -> np.ndarray:
    """Whole numbers that an attack made fractional stay floats."""
    typed = x.astype(np.asarray(like).dtype)
    return typed if typed.dtype.kind == "f" or (typed == x).all() else x.copy()
