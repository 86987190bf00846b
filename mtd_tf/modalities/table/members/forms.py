"""A ready network of a table: the form in which it takes its columns, and what it says about them.

The latter gives a threat where the training data is not at hand.
A column of whole numbers that a user's network looks up is a category, so no amount can move it.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.core.inputs import Inputs
from mtd_tf.core.progress import log
from mtd_tf.defense.classifiers import as_tensors, input_spec, members_of, spec_of
from mtd_tf.modalities.base import StandIn, placeholders_for
from mtd_tf.modalities.multi_input.embeddings import looked_up_ids
from mtd_tf.modalities.table.members.layers import FillNumbers, SpellCategories
from mtd_tf.modalities.table.reading.reader import Columns
from mtd_tf.modalities.table.schema import UNSEEN, Scale, Schema, distinct
from mtd_tf.modalities.table.settings import Spelling
from mtd_tf.modalities.table.threat.view import encoding_layer
from mtd_tf.threats.settings import ThreatSettings

_FROM_STRICT_TO_LOOSE: list[Spelling | None] = [None, "exact", "loose"]
_BOOLEAN_WORDS = (("0", "1"), ("f", "t"), ("n", "y"), ("off", "on"), ("no", "yes"), ("false", "true"))
_ROWS_TO_TELL_PROSE, _WORDS_OF_PROSE = 200, 5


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


def takes_infinity(member: keras.Model) -> bool:
    """Whether the member reads an infinity as the end of its training range."""
    return encoding_layer(member) is not None or any(
        isinstance(layer, FillNumbers) and layer.ends is not None for layer in member.layers
    )


def _schema_of(member: keras.Model) -> Schema | None:
    if encoder := encoding_layer(member):
        return encoder.schema
    return next((layer.schema for layer in member.layers if isinstance(layer, SpellCategories)), None)


def vocabularies(network: keras.Model) -> dict[str, list[str]]:
    """For each column that goes straight into a `StringLookup`, the categories that it lists."""
    if isinstance(network, StandIn):
        return {name: [*known] for name, known in network.queried().categories.items()}
    raw, found = getattr(network, "input", None), {}
    for layer in network.layers:
        if isinstance(raw, dict) and isinstance(layer, keras.layers.StringLookup):
            for name in (name for name in raw if raw[name] is getattr(layer, "input", None)):
                found[name] = [*map(str, layer.get_vocabulary(include_special_tokens=False))]
    return found


def boolean_words(model: keras.Model) -> dict[str, tuple[str, str]]:
    """For each column of categories such as yes and no, its spellings of the two."""
    spellings: dict[str, dict[str, str]] = {}
    for member in members_of(model):
        schema = _schema_of(member)
        for name, known in (schema.categories if schema else vocabularies(member)).items():
            spellings.setdefault(name, {}).update({word.casefold(): word for word in reversed(known)})
    pairs = ((name, words, no, yes) for name, words in spellings.items() for no, yes in _BOOLEAN_WORDS)
    return {name: (words[no], words[yes]) for name, words, no, yes in pairs if no in words and yes in words}


def summarised_numbers(model: keras.Model) -> set[str]:
    """The columns of which some member keeps the training distribution."""
    return {name for member in members_of(model) if (schema := _schema_of(member)) for name in schema.numbers}


def pooled_schema(model: keras.Model, x: dict[str, np.ndarray]) -> Schema:
    """All that any member knows. The audited columns `x` add their categories, and stand in for the rest."""
    found = [_schema_of(member) for member in members_of(model)]
    # Two spellings are one choice for the attacker only if no member tells them apart.
    spelling = min((schema.spelling if schema else None for schema in found), key=_FROM_STRICT_TO_LOOSE.index)
    schemas = list({schema.to_json(): schema for schema in found if schema}.values())
    audited = Schema.fit(x, spelling)
    numbers = {
        name: Scale.pooled([schema.numbers[name] for schema in schemas if name in schema.numbers] or [scale])
        for name, scale in audited.numbers.items()
    }
    lists = [*(schema.categories for schema in (*schemas, audited)), *map(vocabularies, members_of(model))]
    categories = {
        name: distinct((value for known in lists for value in known.get(name, [])), spelling)
        for name in audited.categories
    }
    return Schema(numbers, categories, spelling)


def holds_prose(column: np.ndarray) -> bool:
    """Whether a column is of sentences that seldom repeat. Names and addresses are shorter."""
    filled = [cell for cell in column[:_ROWS_TO_TELL_PROSE] if cell]
    is_varied = 2 * len(set(filled)) > len(filled) > 1
    return is_varied and bool(np.mean([len(cell.split()) for cell in filled]) >= _WORDS_OF_PROSE)


def gives_scores(networks: Sequence[keras.Model], x: Inputs) -> np.ndarray | bool:
    """For each row, whether all the networks have finite scores. `False` if one fails on the batch."""
    if networks and isinstance(networks[0], StandIn):
        return networks[0].queried().accepts(x)
    try:
        outputs = tf.nest.flatten([network(as_tensors(x)) for network in networks])
    except tf.errors.InvalidArgumentError:
        return False
    floats = (np.reshape(output, (inputs.count(x), -1)) for output in outputs if output.dtype.is_floating)
    return np.isfinite(np.hstack([np.zeros((inputs.count(x), 0)), *floats])).all(axis=1)


def refused_categories(
    model: Callable[[Any], Any], row: Inputs, names: Sequence[str]
) -> set[tuple[str, str]]:
    """The columns and odd categories at which a network fails, as a `StringLookup` with no spare index does."""
    if isinstance(model, StandIn):
        return model.queried().refusals(row)
    refused = set()
    for name in names:
        for category in ("", UNSEEN):
            try:
                model(as_tensors({**row, name: np.full(row[name].shape, category, object)}))
            except tf.errors.InvalidArgumentError:
                refused.add((name, category))
    return refused


def moved_as_numbers(threat: Any) -> list[str]:
    """The columns that a threat gives a direction, a bound or a relation: the user says that those are numbers."""
    if not isinstance(threat, ThreatSettings):
        return [*getattr(getattr(threat, "schema", None), "numbers", ())]
    return [
        name
        for name, rule in (threat.columns or {}).items()
        if rule.direction in ("up", "down")
        or (rule.by, rule.min, rule.max) != (None, None, None)
        or any(name in relation for relation in threat.relations)
    ]


def looked_up_columns(call: Callable[..., Any], spec: Any) -> dict[str, list[int]]:
    """For each such column of a model that takes a dict of columns, the codes that it is seen to know."""
    if not isinstance(spec, dict) or any(tuple(part.shape[1:]) not in ((), (1,)) for part in spec.values()):
        return {}
    found = zip(sorted(spec), looked_up_ids(call, spec), strict=True)
    return {name: ids for name, ids in found if ids is not None and spec[name].dtype != tf.string}


@dataclass(frozen=True)
class Codes:
    """Lets a network take such columns as text, as every other category is."""

    known: dict[str, list[int]]
    spec: dict[str, tf.TensorSpec]

    @classmethod
    def of(cls, model: keras.Model, x: Any, *, but: Collection[str] = ()) -> Self | None:
        """With the codes that the model knows, and those in the columns `x`. `None` if it looks up no column."""
        known: dict[str, dict[int, None]] = {}
        for member in (member for member in members_of(model) if encoding_layer(member) is None):
            for name, codes in looked_up_columns(member, input_spec(member)).items():
                if name not in but:
                    seen = pd.to_numeric(pd.Series(np.ravel(x.get(name, []))), errors="coerce").dropna()
                    known.setdefault(name, {}).update(dict.fromkeys([*codes, *map(int, seen.unique())]))
        return cls({name: [*codes] for name, codes in known.items()}, input_spec(model)) if known else None

    def _unseen(self, name: str) -> int:
        return 1 + max(self.known[name], default=0)

    def in_front_of(self, network: keras.Model) -> keras.Model:
        raw, fed = {}, {}
        for name, spec in input_spec(network).items():
            dtype = "string" if name in self.known else spec.dtype.name
            raw[name] = fed[name] = keras.Input(spec.shape[1:], dtype=dtype, name=network.input[name].name)
            if name in self.known:
                places = keras.layers.StringLookup(vocabulary=[*map(str, self.known[name])])(raw[name])
                codes, unseen = self.known[name], self._unseen(name)
                back = keras.layers.IntegerLookup(vocabulary=codes, invert=True, oov_token=unseen)
                fed[name] = keras.ops.cast(back(places), spec.dtype.name)
        return keras.Model(raw, network(fed), name=network.name)

    def restored(self, x: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The columns with those codes as numbers again."""

        def numbers(name: str) -> np.ndarray:
            codes = {str(code): code for code in self.known[name]}
            found = [codes.get(text, self._unseen(name)) for text in x[name].ravel()]
            return np.array(found, self.spec[name].dtype.as_numpy_dtype).reshape(x[name].shape)

        return x | {name: numbers(name) for name in self.known}
