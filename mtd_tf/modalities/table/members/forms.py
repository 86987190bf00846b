"""The forms in which a user's network takes a table: one matrix, or columns of any dtype and shape."""

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.core.inputs import Inputs
from mtd_tf.core.progress import log
from mtd_tf.defense.classifiers import input_spec, spec_of
from mtd_tf.modalities.base import placeholders_for
from mtd_tf.modalities.table.members.knowledge import refused_categories, vocabularies
from mtd_tf.modalities.table.members.layers import FillNumbers, SpellCategories
from mtd_tf.modalities.table.reading.reader import Columns
from mtd_tf.modalities.table.schema import UNSEEN, Schema, distinct
from mtd_tf.modalities.table.settings import Spelling


def symbolic_columns(raw: Any, names: Iterable[str]) -> dict[str, keras.KerasTensor]:
    """As `to_columns`, for what `placeholders_for` gave."""
    if not isinstance(raw, dict):
        raw = {name: raw[:, place] for place, name in enumerate(names)}
    flat = {name: column[:, 0] if column.ndim > 1 else column for name, column in raw.items()}
    return {
        name: column if column.dtype in ("string", "float32") else keras.ops.cast(column, "float32")
        for name, column in flat.items()
    }


def to_columns(x: Inputs, names: Iterable[str]) -> Columns:
    """Inputs of any form as raw columns. `names` are those of a matrix's columns."""
    if not isinstance(x, dict):
        x = dict(zip(names, x.T, strict=True))
    return {
        name: column.ravel().astype(object if column.dtype.kind in "OU" else np.float32, copy=False)
        for name, column in x.items()
    }


def in_form_of(like: Inputs, x: Columns) -> Inputs:
    """Raw columns in the form of `like`, which has the same rows or one. An unchanged number keeps its digits."""

    def typed_as(old: np.ndarray, new: np.ndarray) -> np.ndarray:
        if old.dtype == np.float64:
            return inputs.with_digits_of(old, new)
        return new.astype(object if old.dtype.kind == "U" else old.dtype)

    if not isinstance(like, dict):
        return typed_as(like, np.stack(list(x.values()), axis=1))
    return {name: typed_as(old, x[name].reshape(-1, *old.shape[1:])) for name, old in like.items()}


def checked_spec(model: keras.Model) -> Any:
    spec = input_spec(model)
    if isinstance(spec, dict):
        fits = all(tuple(part.shape[1:]) in ((), (1,)) for part in spec.values())
    else:
        fits = spec is None or (not isinstance(spec, list | tuple) and len(spec.shape) == 2)
    if not fits:
        raise InputError(
            "A model of a table must take one matrix of shape (rows, columns), or a dict with an input of "
            f"shape (rows,) or (rows, 1) for each column. {model.name!r} takes: {spec}"
        )
    return spec


def _check_matrix(x: Columns, spec: Any) -> None:
    if texts := [name for name, column in x.items() if column.dtype == object]:
        raise InputError(
            f"The model takes a matrix of numbers, but these columns hold categories: {texts}. "
            "Encode them as the model expects, or set them to `ignore` in table.columns."
        )
    if spec is not None and spec.shape[1] not in (None, len(x)):
        raise InputError(
            f"The model takes {spec.shape[1]} columns, and the data has {len(x)}: {', '.join(list(x)[:30])}. "
            "Set each column to `number` or `ignore` in table.columns."
        )


def _check_filled(name: str, column: np.ndarray, *, whole: bool) -> None:
    if (faulty := np.isnan(column) | ((column % 1 != 0) & whole)).any():
        raise InputError(
            f"The model needs a {'whole ' if whole else ''}number in column {name!r}, and input {faulty.argmax()} "
            f"(counted from 0) has {column[faulty.argmax()]:g}."
        )


def fed(model: keras.Model, x: Columns) -> Inputs:
    """Raw columns in the form that `model` takes."""
    spec = checked_spec(model)
    if spec is None and any(column.dtype == object for column in x.values()):
        return x
    if not isinstance(spec, dict):
        _check_matrix(x, spec)
        for name, column in x.items():
            _check_filled(name, column, whole=spec is not None and spec.dtype.is_integer)
        return np.stack(list(x.values()), axis=1)
    for name, part in spec.items():
        if part.dtype.is_integer:
            _check_filled(name, x[name], whole=True)
    return {
        name: x[name].reshape(-1, *part.shape[1:]).astype(part.dtype.as_numpy_dtype, copy=False)
        for name, part in spec.items()
    }


def behind_columns(model: keras.Model, x: Columns, spelling: Spelling) -> keras.Model:
    """A user's network behind raw columns, which are read as built-in members read them."""
    spec, raw = checked_spec(model), placeholders_for(spec_of(x), taken=model.name)
    schema = Schema.fit(x, spelling)
    scales = schema.numbers
    if gaps := ", ".join(schema.flagged):
        log.warning("Your network gets the training median where these columns are empty: %s", gaps)

    def filled(names: list[str]) -> keras.KerasTensor:
        medians = [float(scales[name].median) for name in names]
        ends = [scales[name].values[[0, -1]].tolist() for name in names]
        return FillNumbers(medians, ends)([raw[name] for name in names])

    if not isinstance(spec, dict):
        _check_matrix(x, spec)
        return keras.Model(raw, model(filled(list(x))), name=model.name)
    if absent := [name for name in spec if name not in x]:
        raise InputError(f"{model.name!r} takes columns that the table does not give it: {absent}.")
    listed, spelled = vocabularies(model), {}
    known = {
        name: distinct([*listed.get(name, []), *values], spelling)
        for name, values in schema.categories.items()
        if name in spec
    }
    if known:
        row = inputs.take(x, slice(1)) | {name: np.array([scale.median]) for name, scale in scales.items()}
        row |= {name: np.array(values[:1], object) for name, values in known.items()}
        refused = refused_categories(model, fed(model, row), list(known))
        closed = [name for name in known if (name, UNSEEN) in refused]
        layer = SpellCategories(Schema({}, known, spelling).to_json(), closed)
        spelled = dict(zip(known, layer([raw[name] for name in known]), strict=True))
    shaped = {
        name: keras.ops.reshape(filled([name]) if name in scales else spelled[name], (-1, *part.shape[1:]))
        for name, part in spec.items()
    }
    return keras.Model(raw, model(shaped), name=model.name)
