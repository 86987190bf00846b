"""The vote of a random subset, after "HybridMTD" by Tahayori, Saad, Mamun and Samet."""

import json
import numbers
import secrets
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.defense.classifiers import (
    class_count,
    conform,
    declared_classes,
    input_spec,
    labels_of,
    scores_of,
    spec_of,
)
from mtd_tf.defense.vote_rule import VoteRule


@keras.saving.register_keras_serializable(package="mtd_tf")
class RandomSubsetVotingModel(keras.Model):
    """Answers each row by the majority vote of `k` members, drawn afresh for that row.

    A tie goes to the tied class whose voter was drawn first, which by symmetry is a uniform tie-break.
    Only the drawn members run, and only until the rest cannot change the result. No seed affects the draws,
    in Python or in an export; the price is that the model cannot be compiled with XLA.

    The output is the winner, one-hot. Members are trained beforehand, each on its own.

    Args:
        members: Keras classifiers of the same input and classes. Each gives logits, probabilities, or one
            column (a sigmoid or a logit) for two classes.
        k: How many members vote, from 1 to `len(members)`.
        class_names: Optional names of the classes, for reports and exports.
        threat: The keys of a config's `threat` section. An audit uses those that it is not given.
        modality: The `name` and the `settings` of the members' kind of data. `mtd_tf.load` fills in both
            this and `threat`, and a `.keras` file keeps them.

    Example:

    >>> members = [keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)]) for _ in range(5)]
    >>> model = mtd_tf.RandomSubsetVotingModel(members, k=3)
    >>> model.predict(np.zeros((2, 4)), verbose=0).argmax(axis=1)
    array([0, 0])
    """

    votes_at_random = True

    def __init__(
        self,
        members: Sequence[keras.Model],
        k: int = 4,
        *,
        class_names: Sequence[str] | None = None,
        threat: dict[str, Any] | None = None,
        modality: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        members = list(members)
        if not members or not all(isinstance(member, keras.Model) for member in members):
            kinds = [type(member).__name__ for member in members]
            raise ValueError(f"`members` must be a non-empty list of Keras models. Received: {kinds}")
        if isinstance(k, bool) or not isinstance(k, numbers.Integral) or not 1 <= k <= len(members):
            raise ValueError(
                f"`k` must be an integer from 1 to the number of members, {len(members)}. Received: k={k!r}"
            )
        self.members: list[keras.Model] = members
        self.k: int = int(k)
        self.class_names: list[str] | None = None if class_names is None else list(map(str, class_names))
        # As text, since Keras and SavedModel would wrap and track a dict.
        self._threat_json: str = json.dumps(threat)
        self._modality_json: str = json.dumps(modality)
        self.supports_jit = False
        self.jit_compile = False
        self._traced: _Traces = _Traces()
        spec = input_spec(self)
        if spec is not None:
            self._check_inputs_agree(spec)
            self.built = True
        if declared := list(filter(None, map(declared_classes, members))):
            _agreed_classes(declared)

    @property
    def rule(self) -> VoteRule:
        return VoteRule(self.k)

    @property
    def threat(self) -> dict[str, Any] | None:
        return json.loads(self._threat_json)

    @property
    def modality(self) -> dict[str, Any] | None:
        return json.loads(self._modality_json)

    def _check_inputs_agree(self, spec: Any) -> None:
        def shapes(spec: Any) -> Any:
            return tf.nest.map_structure(lambda part: str(part.shape), spec)

        for index, other in enumerate(map(input_spec, self.members)):
            if other is not None and shapes(other) != shapes(spec):
                raise ValueError(
                    f"`members` must take the same input. Received: {shapes(spec)}, "
                    f"and {shapes(other)} for member {index}"
                )

    def build(self, input_shape: Any) -> None:
        """Members own all the weights."""

    def compute_output_spec(self, inputs: Any) -> keras.KerasTensor:
        output = tf.nest.flatten(self.members[0].compute_output_spec(inputs))[0]
        return keras.KerasTensor((output.shape[0], max((2, *output.shape[1:]))), dtype="float32")

    def call(self, inputs: Any) -> tf.Tensor:
        # Traced even when called eagerly: reading a member's last operation takes a graph.
        spec = spec_of(inputs)
        functions = self._traced.functions
        if repr(spec) not in functions:
            functions[repr(spec)] = tf.function(self._vote, input_signature=[spec], autograph=False)
        return functions[repr(spec)](inputs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> np.ndarray:
        """Gives each row's winner, one-hot. As `keras.Model.predict`, and also takes strings or a DataFrame."""
        return super().predict(self._accepted(x), *args, **kwargs)

    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.evaluate`, with the inputs that `predict` takes."""
        return super().evaluate(self._accepted(x), *args, **kwargs)

    def export(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """As `keras.Model.export`, for the members' own input. For TF Serving, use `mtd_tf.export`."""
        if len(args) < 3 and (spec := input_spec(self)) is not None:
            kwargs.setdefault("input_signature", [spec])
        super().export(filepath, *args, **kwargs)

    def member_labels(self, x: Any) -> np.ndarray:
        """Gives every member's label for one batch, in the shape (rows, members) that `chance_right` takes.

        Example:

        >>> model = mtd_tf.load("saved_models/digits")
        >>> mtd_tf.chance_right(model.member_labels(x_test[:5]), y_test[:5], model.k).shape
        (5,)
        """
        x = tf.nest.map_structure(tf.convert_to_tensor, self._accepted(x))
        voters = [_Voter(member, x) for member in self.members]
        return np.stack([voter.label(voter.inputs) for voter in voters], axis=1)

    def _accepted(self, x: Any) -> Any:
        spec = input_spec(self)
        if isinstance(spec, dict) and hasattr(x, "keys"):
            if missing := [name for name in spec if name not in x]:
                raise ValueError(f"`x` lacks columns that the members take: {missing}")
            return {name: _as_column(x[name], part) for name, part in spec.items()}
        is_text = isinstance(spec, tf.TensorSpec) and spec.dtype == tf.string
        return _as_column(x, spec) if is_text and not isinstance(x, tf.data.Dataset) else x

    def _vote(self, inputs: Any) -> tf.Tensor:
        rows = tf.shape(tf.nest.flatten(inputs)[0])[0]
        # Every seeded generator would replay its draws in each process that loads an export.
        seed = tf.raw_ops.NonDeterministicInts(shape=[2], dtype=tf.int64)
        # That op's generator has only a 32-bit seed, which a caller could search. These 128 bits are the system's.
        seed = tf.bitwise.bitwise_xor(seed, np.frombuffer(secrets.token_bytes(16), np.int64))
        noise = tf.random.stateless_uniform((rows, len(self.members)), seed, dtype=tf.float64)
        voters = [_Voter(member, inputs) for member in self.members]
        classes = _agreed_classes([voter.classes for voter in voters])
        order = tf.math.top_k(noise, len(voters)).indices
        return tf.one_hot(self.rule.poll(voters, order, classes)[0], classes)

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "members": [keras.saving.serialize_keras_object(member) for member in self.members],
            "k": self.k,
            "class_names": None if self.class_names is None else list(self.class_names),
            "threat": self._threat_json,
            "modality": self._modality_json,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        members = [keras.saving.deserialize_keras_object(member) for member in config["members"]]
        stored = {key: json.loads(config.get(key, "null")) for key in ("threat", "modality")}
        return cls(**{**config, **stored, "members": members})


class _Traces:
    """Holds traced functions out of sight of Keras and of SavedModel, which would save them."""

    def __init__(self) -> None:
        self.functions: dict[str, Any] = {}


class _Voter:
    """One member inside the traced vote."""

    def __init__(self, member: keras.Model, inputs: Any) -> None:
        spec = input_spec(member)
        if isinstance(spec, dict):
            inputs = {name: inputs[name] for name in spec}
        self.inputs = inputs if spec is None else tf.nest.map_structure(conform, inputs, spec)

        def label(x: Any) -> tf.Tensor:
            scores = scores_of(member, x)
            self.classes = class_count(scores)
            return labels_of(scores)

        # Inlined, a member that is not drawn would still cost a visit to each of its ops.
        traced = tf.function(label, autograph=False, experimental_attributes={"_noinline": True})
        self.label = traced.get_concrete_function(spec_of(self.inputs))

    def __call__(self, rows: tf.Tensor) -> tf.Tensor:
        return self.label(tf.nest.map_structure(lambda x: tf.gather(x, rows), self.inputs))


def _agreed_classes(counts: list[int]) -> int:
    if len(set(counts)) > 1:
        raise ValueError(f"`members` must have the same number of classes. Received: {counts}")
    return counts[0]


def _as_column(values: Any, spec: tf.TensorSpec) -> Any:
    if tf.is_tensor(values):
        return values
    if spec.dtype != tf.string:
        return np.asarray(values, dtype=np.float32 if spec.dtype.is_floating else None)
    cells = np.asarray(values, dtype=object)
    text = [cell if isinstance(cell, str | bytes) else _as_text(cell) for cell in cells.ravel()]
    return tf.constant(text, tf.string, shape=cells.shape)


def _as_text(cell: Any) -> str:
    """A missing value is the empty string, and a whole number that pandas holds as 80.0 is "80"."""
    if isinstance(cell, numbers.Real) and not isinstance(cell, bool):
        return "" if cell != cell else str(int(float(cell)) if float(cell).is_integer() else cell)
    return "" if cell is None or type(cell).__name__ == "NAType" else str(cell)
