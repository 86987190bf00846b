"""What ready members say about their columns, for a threat where the training data is not at hand.

A column of whole numbers that a user's network looks up is a category, so no amount can move it.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs
from mtd_tf.defense.classifiers import as_tensors, input_spec, members_of
from mtd_tf.modalities.base import StandIn
from mtd_tf.modalities.multi_input.embeddings import looked_up_ids
from mtd_tf.modalities.table.members.layers import FillNumbers, SpellCategories
from mtd_tf.modalities.table.schema import UNSEEN, Scale, Schema, distinct
from mtd_tf.modalities.table.settings import Spelling
from mtd_tf.modalities.table.threat.view import encoding_layer
from mtd_tf.threats.settings import ThreatSettings

_FROM_STRICT_TO_LOOSE: list[Spelling | None] = [None, "exact", "loose"]
_ROWS_TO_TELL_PROSE, _WORDS_OF_PROSE = 200, 5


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
        or (rule.min, rule.max) != (None, None)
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
