"""Columns of whole numbers that a user's network looks up. They are categories, so no amount can move them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Self

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from mtd_tf.defense.classifiers import input_spec, members_of
from mtd_tf.modalities.multi_input.embeddings import looked_up_ids
from mtd_tf.modalities.table.threat.view import encoding_layer
from mtd_tf.threats.settings import ThreatSettings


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
                back = keras.layers.IntegerLookup(
                    vocabulary=self.known[name], invert=True, oov_token=self._unseen(name)
                )
                fed[name] = keras.ops.cast(back(places), spec.dtype.name)
        return keras.Model(raw, network(fed), name=network.name)

    def restored(self, x: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The columns with those codes as numbers again."""

        def numbers(name: str) -> np.ndarray:
            codes = {str(code): code for code in self.known[name]}
            found = [codes.get(text, self._unseen(name)) for text in x[name].ravel()]
            return np.array(found, self.spec[name].dtype.as_numpy_dtype).reshape(x[name].shape)

        return x | {name: numbers(name) for name in self.known}
