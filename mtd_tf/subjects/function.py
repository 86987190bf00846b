"""A Python function as a subject. It gets its inputs as its owner gave them: the same container, names and dtypes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import tensorflow as tf

from mtd_tf.core.errors import InputError
from mtd_tf.core.inputs import Inputs
from mtd_tf.data.sheets import looks_like_text
from mtd_tf.data.splits import Split
from mtd_tf.modalities.base import Range
from mtd_tf.modalities.multi_input.layout import Layout
from mtd_tf.modalities.table.reading.reader import as_frame
from mtd_tf.modalities.table.schema import UNSEEN, category_key
from mtd_tf.subjects.black_box import BlackBox
from mtd_tf.subjects.network import is_several
from mtd_tf.subjects.settings import EndpointLimits


class Function(BlackBox):
    """Any function from a batch of inputs to labels or scores."""

    name = "function"

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        if (name := getattr(function, "__name__", type(function).__name__)) != "<lambda>":
            self.name = name

    @classmethod
    def open(cls, given: Any, limits: EndpointLimits) -> Self | None:
        return cls(given) if callable(given) and not isinstance(given, type) else None

    def adapt(self, like: Any, numbers: Sequence[str]) -> None:
        self.form = Form(like)
        self.to_user = self._to_user
        self.takes(self.form.specs)

    def _to_user(self, x: Inputs) -> Any:
        return self.form(self.sent(x))

    def join(self, layout: Layout) -> None:
        super().join(layout)
        self.to_user = self._to_user

    def _match_inputs(self, some: Split, pixel_range: Range | None, *, are_respelled: bool) -> None:
        for column in self.form.columns.values():
            if are_respelled and not column.is_number:
                column.respell()

    def reply(self, x: Any) -> Any:
        try:
            return self._function(self.form(x))
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"{self.name} fails on inputs that the audit must try. If it refuses some values, keep them out "
                f"of the threat. {type(error).__name__}: {str(error)[:300]}"
            ) from error


def spelled(category: Any) -> str:
    """A category as the audit holds it."""
    if isinstance(category, str):
        return category
    return "" if pd.isna(category) else category_key(str(category), "exact")


class Column:
    """Converts a column of numbers or of text back to the user's dtype."""

    def __init__(self, like: pd.Series) -> None:
        self.dtype, self.is_number, self._like = like.dtype, like.dtype.kind in "biuf", like
        self.originals: dict[str, Any] = {}
        """The user's value for each category."""
        self.known: list[Any] | None = None
        """The categories that the model tells apart, if those can be read from it."""
        if not self.is_number:
            self.hold_categories()

    def hold_categories(self) -> None:
        """From now on the audit holds this column as text, even if the user's is one of numbers."""
        values = [*self._like.unique(), *getattr(self._like.dtype, "categories", ())]
        self.is_number, self.originals = False, {"": np.nan} | {spelled(value): value for value in values}
        self._add_unseen_code()

    def _add_unseen_code(self) -> None:
        codes = pd.Series([value for name, value in self.originals.items() if name not in ("", UNSEEN)])
        if codes.dtype.kind in "iuf" and len(codes):
            self.originals[UNSEEN] = codes.max() + 1

    def learn(self, categories: Iterable[Any], *, as_pandas_category: bool) -> None:
        """Adds the categories that the model knows."""
        if self.is_number:
            self.hold_categories()
        self.known = [value for value in categories if not pd.isna(value)]
        self.originals = {spelled(value): value for value in self.known} | self.originals
        self._add_unseen_code()
        if isinstance(self.dtype, pd.CategoricalDtype):
            listed = dict.fromkeys([*self.dtype.categories, *self.known])
            self.dtype = pd.CategoricalDtype([*listed], self.dtype.ordered)
        elif as_pandas_category:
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
            return self._numbers(values.astype(float)) if self.dtype.kind in "biuf" else values
        if self.is_number:  # A baseline's numbers, which the audited model reads as categories.
            self.hold_categories()
        codes, names = pd.factorize(values)
        cells = pd.Series([self.originals.get(name, name) for name in names], dtype=object)
        if isinstance(self.dtype, pd.CategoricalDtype):
            places = self.dtype.categories.get_indexer(cells)
            return pd.Categorical.from_codes(places[codes], dtype=self.dtype)
        if self.dtype.kind in "biuf":
            return self._numbers(pd.to_numeric(cells, errors="coerce").to_numpy(float)[codes])
        if self.dtype.kind != "O":  # Dates, among which an unseen category can only be a gap.
            cells = cells.where([name in self.originals for name in names])
        return cells.astype(self.dtype).array[codes]

    def _numbers(self, exact: np.ndarray) -> Any:
        """In the user's dtype, if they fit it."""
        plain = getattr(self.dtype, "numpy_dtype", self.dtype)
        is_masked = plain is not self.dtype
        known = exact[~np.isnan(exact)] if is_masked else exact
        with np.errstate(invalid="ignore"):
            fits = plain.kind == "f" or (known.astype(plain) == known).all()
        if not fits:
            return exact
        return pd.Series(exact).astype(self.dtype).array if is_masked else exact.astype(plain)


class Form:
    """The form of the user's inputs `like`: a DataFrame, a dict of columns, texts, or one or more arrays."""

    def __init__(self, like: Any) -> None:
        self._like, self.columns = like, dict[str, Column]()
        is_keyed = hasattr(like, "keys") and not isinstance(like, pd.Series)
        rows = len(like[0]) if isinstance(like, list) and np.ndim(like[0]) else None
        if is_keyed and all(np.shape(like[name])[1:] in ((), (1,)) for name in like):
            frame = as_frame(like)
            self._is_text = frame.shape[1] == 1 and looks_like_text(frame)
            self.columns = {} if self._is_text else {name: Column(frame[name]) for name in frame}
            self._specs = tf.TensorSpec([None], tf.string)
        elif is_keyed or is_several(like, rows):
            self._is_text, self._specs = False, tf.nest.map_structure(_spec, like)
        else:
            self._specs = _spec(like)
            self._is_text = self._specs.dtype == tf.string

    @property
    def specs(self) -> Any:
        kinds = {name: tf.float32 if column.is_number else tf.string for name, column in self.columns.items()}
        return {name: tf.TensorSpec([None], kind) for name, kind in kinds.items()} or self._specs

    def __call__(self, x: Inputs) -> Any:
        """A copy of `x`, so that a model may change what it is given."""
        like = self._like
        if self.columns:
            given = x if isinstance(x, dict) else dict(zip(self.columns, x.T, strict=True))
            names = dict(zip(self.columns, like, strict=True))
            cells = {names[n]: self.columns[n].restored(given[n].ravel()) for n in names if n in given}
            if isinstance(like, pd.DataFrame):
                return pd.DataFrame({n: pd.Series(values, dtype=values.dtype) for n, values in cells.items()})
            return {n: np.asarray(values).reshape(-1, *np.shape(like[n])[1:]) for n, values in cells.items()}
        if self._is_text:
            if hasattr(like, "keys"):
                texts = pd.Series(x.ravel().copy(), name=getattr(like, "name", None))
                return texts if isinstance(like, pd.Series) else type(like)({next(iter(like)): texts})
            return x.tolist() if isinstance(like, list | tuple) else x.copy()
        if isinstance(self._specs, tf.TensorSpec):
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
