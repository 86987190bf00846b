"""The vote of a random subset, after "HybridMTD" by Tahayori, Saad, Mamun and Samet."""

import inspect
import json
import numbers
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn, Self, TypeVar
from weakref import WeakSet

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.core.errors import InputError
from mtd_tf.core.inputs import batch_size, batches, count, take
from mtd_tf.core.progress import log
from mtd_tf.defense.calibration import Decision, Reading, fit_decision
from mtd_tf.defense.classifiers import as_tensors, conform, declared_classes, input_spec, network_of, spec_of
from mtd_tf.defense.distributed import DistributedFit
from mtd_tf.defense.member import BackboneMember, encoded_together, shared_backbone
from mtd_tf.defense.pool_training import like_members, plain_refusals, train_members
from mtd_tf.defense.shared_layers import deserialized, serialized
from mtd_tf.defense.vote_rule import Answers, VoteRule, least_lead
from mtd_tf.defense.voters import Voter, as_column, run_drawn_voters, secret_turns, with_padded_batch

_DEFAULT_K = 4
_calibrated_pools: "WeakSet[RandomSubsetVotingModel]" = WeakSet()
"""Pools share their members, so training one can make another's decision stale."""


@keras.saving.register_keras_serializable(package="mtd_tf")
class RandomSubsetVotingModel(DistributedFit, keras.Model):
    """Answers by the majority vote of `k` members, drawn independently for each row.

    A tie goes to the tied class whose voter was drawn first, which by symmetry is a uniform tie-break.
    Exactly the `k` drawn members run, so the work does not show whether they agreed. No seed affects the draws,
    in Python or in an export; the price is that the model cannot be compiled with XLA.

    The output is the winner, one-hot. Members may be trained beforehand, or together by `fit`.

    Args:
        members: Keras classifiers of the same input and classes. Each gives logits, probabilities, or one
            column (a sigmoid or a logit) for two classes. Of a `Hardened`, the pool's `members` holds the network.
        k: How many members vote, from 1 to `len(members)`. `None`: 4, or all if there are fewer or in a run-off.
        runoff: Vote twice, the second time between the two classes with the most votes. It needs all members.
        class_names: Optional names of the classes, for reports and exports.
        threat: The keys of a config's `threat` section. An audit uses those that it is not given.
        modality: The `name` and the `settings` of the members' kind of data. `mtd_tf.load` fills in both
            this and `threat`, and a `.keras` file keeps them.
        decision: The threshold, the flag's margin and the calibration, as `calibrated` fits them.

    Example:

    >>> members = [keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)]) for _ in range(5)]
    >>> model = mtd_tf.RandomSubsetVotingModel(members, k=3)
    >>> model.predict(np.zeros((2, 4)), verbose=0).argmax(axis=1)
    array([0, 0])
    """

    votes_at_random = True
    built: bool

    def __init__(
        self,
        members: Sequence[keras.Model],
        k: int | None = None,
        *,
        runoff: bool = False,
        class_names: Sequence[str] | None = None,
        threat: dict[str, Any] | None = None,
        modality: dict[str, Any] | None = None,
        decision: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        members = list(members)
        if not members or not all(isinstance(member, keras.Model) for member in members):
            kinds = [type(member).__name__ for member in members]
            raise ValueError(f"`members` must be a non-empty list of Keras models. Received: {kinds}")
        if k is None:
            k = len(members) if runoff else min(_DEFAULT_K, len(members))
        if isinstance(k, bool) or not isinstance(k, numbers.Integral) or not 1 <= k <= len(members):
            raise ValueError(
                f"`k` must be an integer from 1 to the number of members, {len(members)}. Received: k={k!r}"
            )
        if runoff and k != len(members):
            raise ValueError(f"A run-off needs all {len(members)} members to vote. Received: k={k}")
        self.runoff: bool = bool(runoff)
        self._hardened: list[Any] = [member for member in members if member is not network_of(member)]
        members = [*map(network_of, members)]
        self.members: list[keras.Model] = members
        self.k: int = int(k)
        self.class_names: list[str] | None = None if class_names is None else list(map(str, class_names))
        # As text, since Keras and SavedModel would wrap and track a dict.
        self._threat_json: str = json.dumps(threat)
        self._modality_json: str = json.dumps(modality)
        self._decision: Decision | None = None if decision is None else Decision(**decision)
        if self._decision and (self._decision.k, len(self._decision.readings)) != (k, len(members)):
            raise ValueError(
                "`decision` was fitted for another k or other members. Fit it with `calibrated`."
            )
        if self._decision:
            _calibrated_pools.add(self)
        self.supports_jit = False
        self.jit_compile = False
        # Out of sight of Keras and of SavedModel, which would save the traced functions of a plain dict.
        self._traced: SimpleNamespace = SimpleNamespace(functions={})
        spec = input_spec(self)
        if spec is not None:
            self._check_inputs_agree(spec)
            self.built = True
        _check_classes_agree([*filter(None, map(declared_classes, members))])

    @property
    def rule(self) -> VoteRule:
        rule = VoteRule(self.k) if self._decision is None else self._decision.rule
        return replace(rule, k=self.k, runoff=self.runoff)

    @property
    def decision(self) -> dict[str, Any] | None:
        return None if self._decision is None else self._decision.model_dump(mode="json")

    @property
    def readings(self) -> Sequence[Reading]:
        return [Reading()] * len(self.members) if self._decision is None else self._decision.readings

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
        """Members hold all the weights."""

    def compute_output_spec(self, inputs: Any) -> keras.KerasTensor:
        output = tf.nest.flatten(self.members[0].compute_output_spec(inputs))[0]
        return keras.KerasTensor((output.shape[0], max((2, *output.shape[1:]))), dtype="float32")

    def call(self, inputs: Any) -> tf.Tensor:
        return self._run(self._vote, inputs)

    def _run(self, method: Callable[[Any], Any], inputs: Any) -> Any:
        # Traced even when called eagerly: reading a member's last operation takes a graph.
        spec, functions = spec_of(inputs), self._traced.functions
        if (key := f"{method.__name__} {spec!r}") not in functions:
            functions[key] = tf.function(method, input_signature=[spec], autograph=False)
            # Traced ahead of the call, or TensorFlow would warn of retracing after a few pools.
            functions[key].get_concrete_function()
        return functions[key](inputs)

    def decide(self, x: Any) -> Answers:
        """Gives one batch's `class_id`, calibrated `scores` and `unsure` flag, as tensors.

        The scores are NaN unless the pool is `calibrated`, as a run's is.

        Example:

        >>> mtd_tf.load("saved_models/digits").decide(x_test[:5]).scores.shape
        TensorShape([5, 10])
        """
        return self.decide_with_lead(x)[0]

    def decide_with_lead(self, x: Any) -> tuple[Answers, tf.Tensor]:
        """As `decide`, and also the least lead that a voter gave each answer. That is for a watcher, not a caller."""
        return self._run(self._decide, self.as_inputs(x))

    def calibrated(
        self,
        x: Any,
        y: Any,
        *,
        benign: int | None = None,
        false_alarms: float | None = None,
        review: float | None = None,
    ) -> Self:
        """Gives a pool of the same members, with its scores, threshold and flag fitted to held-out data.

        Args:
            x: Clean inputs that no member was trained on.
            y: Their class numbers.
            benign: The number of the class that raises no alarm.
            false_alarms: The share of benign inputs that may raise an alarm. `None`: members answer as trained.
            review: The share of inputs that may be flagged `unsure`. `None`: those on which the voters disagree.

        Example:

        >>> model = mtd_tf.load("saved_models/digits").calibrated(x_test, y_test, review=0.25)
        >>> model.decision["review"]
        0.25
        """
        if not all(share is None or 0 < share < 1 for share in (false_alarms, review)):
            raise ValueError(f"A share must lie between 0 and 1. Received: {false_alarms=}, {review=}")
        if self.runoff and (false_alarms or review):
            raise ValueError("A run-off takes no threshold and no review flag.")
        if false_alarms is not None and benign is None:
            raise ValueError("`false_alarms` needs `benign`, the number of the class that raises no alarm.")
        plain, y = self.with_decision(None), np.asarray(y)
        x = tf.nest.map_structure(np.asarray, self.as_inputs(x))
        parts = (as_tensors(take(x, rows)) for rows in batches(count(x), batch_size(x, 4096)))
        logits = np.concatenate([plain._run(plain._run_all_members, part)[1] for part in parts], axis=1)
        if y.shape != logits.shape[1:2] or not np.isin(y, np.arange(logits.shape[2])).all():
            raise ValueError(f"`y` must hold a class number below {logits.shape[2]} for each row of `x`.")
        shares = {"false_alarms": false_alarms, "review": review}
        decision = fit_decision(logits, y.astype(int), self.k, benign=benign, **shares)
        return self.with_decision(decision.model_dump())

    def with_decision(self, decision: dict[str, Any] | None) -> Self:
        """Gives a pool of the same members with another pool's `decision`, or with none."""
        return rebuilt(self, self._as_given(), decision)

    @plain_refusals()
    def fit(self, x: Any = None, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """Trains every member on its own loss. As `keras.Model.fit`, with the inputs that `predict` takes.

        A `Hardened` member trains on its own attacked batches, and any other on the clean ones. The logs of
        training are the mean over the members, and those of validation are the vote's. Training drops the
        threshold and calibration of every pool that holds these members.

        Example:

        >>> members = [keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "softmax")]) for _ in range(3)]
        >>> model = mtd_tf.RandomSubsetVotingModel(members)
        >>> model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
        >>> sorted(model.fit(np.eye(4), np.array([0, 1, 2, 2]), verbose=0).history)
        ['accuracy', 'loss']
        """
        given = inspect.signature(super().fit).bind(self._accepted(x), *args, **kwargs).arguments
        if isinstance(validation := given.get("validation_data"), tuple | list):
            given["validation_data"] = (self._accepted(validation[0]), *validation[1:])
        schedules = []
        for member in self._hardened:
            given["x"], schedule = member._prepared(given["x"], given.get("y"), given.get("callbacks"))
            if member.trainable_weights:
                schedules.append(schedule)
        if schedules:
            given["callbacks"] = [*schedules[0].callbacks, *schedules]
        return super().fit(**given)

    @plain_refusals()
    def train_on_batch(self, x: Any, y: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.train_on_batch`. Only `fit` ramps a hardened member's budget."""
        for member in self._hardened:
            member.prepare(x, y)
        return super().train_on_batch(self._accepted(x), y, *args, **kwargs)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        # Keras builds a `Sequential` only after its pool exists, and restores only a built model's optimizer.
        self.built = all(member.built for member in self.members)
        super().compile_from_config(config)

    def _as_given(self) -> list[keras.Model]:
        """The members, with each hardened one in its `Hardened`."""
        wrappers = {id(hardened.network): hardened for hardened in self._hardened}
        return [wrappers.get(id(member), member) for member in self.members]

    def make_train_function(self, force: bool = False) -> Any:
        """Keras calls this before any training, also for `train_on_batch`."""
        trained = set(map(id, self.trainable_weights))
        for pool in [*_calibrated_pools]:
            if not trained.isdisjoint(map(id, pool.weights)):
                pool._drop_decision()
        return super().make_train_function(force)

    def _drop_decision(self) -> None:
        log.warning(
            "The members of %r are being trained, so its threshold, flag and calibration no longer fit and were "
            "dropped. Fit them again with `calibrated`.",
            self.name,
        )
        _calibrated_pools.discard(self)
        self._decision = self.test_function = self.predict_function = None
        self._traced.functions.clear()

    def train_step(self, data: Any) -> dict[str, Any]:
        train_members(self, self._as_given(), *keras.utils.unpack_x_y_sample_weight(data))
        return self.get_metrics_result()

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Any:
        self._clear_losses()  # What the voters' layers added belongs to graphs of their own.
        return super().compute_loss(x, y, like_members(self, y, y_pred), sample_weight, training)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> dict[str, Any]:
        return super().compute_metrics(x, y, like_members(self, y, y_pred), sample_weight)

    @plain_refusals()
    def predict(self, x: Any, *args: Any, **kwargs: Any) -> np.ndarray:
        """Gives each row's winner, one-hot. As `keras.Model.predict`, and also takes strings or a DataFrame."""
        return super().predict(self._accepted(x), *args, **kwargs)

    @plain_refusals()
    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Gives the loss and metrics of the vote. As `keras.Model.evaluate`, with the inputs that `predict` takes."""
        return super().evaluate(self._accepted(x), *args, **kwargs)

    def export(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """As `keras.Model.export`, for the members' input. For TF Serving, use `mtd_tf.export`."""
        if "litert" in (*args[:1], kwargs.get("format")):
            self._get_save_spec()
        if len(args) < 3 and (spec := input_spec(self)) is not None:
            kwargs.setdefault("input_signature", [spec])
        super().export(filepath, *args, **kwargs)

    def _get_save_spec(self, dynamic_batch: bool = True) -> NoReturn:
        """Only TFLite's converter asks for this."""
        raise InputError(
            "TFLite cannot hold a vote, since it has no operation for the secret draw. Convert one member instead, "
            "such as `pool.members[0]`, and audit it by itself: the pool's figures do not hold for it."
        )

    def member_labels(self, x: Any) -> np.ndarray:
        """Gives every member's label for one batch, in the shape (rows, members) that `chance_right` takes.

        In a run-off, they are those of the second round.

        Example:

        >>> model = mtd_tf.load("saved_models/digits")
        >>> mtd_tf.chance_right(model.member_labels(x_test[:5]), y_test[:5], model.k).shape
        (5,)
        """
        return self.rule.ballots(*self._run(self._run_all_members, self.as_inputs(x))).numpy()

    def member_logits(self, x: Any) -> np.ndarray:
        """Gives the logits that the members vote with for one batch, in the shape (members, rows, classes).

        Example:

        >>> mtd_tf.load("saved_models/digits").member_logits(x_test[:3]).shape[1:]
        (3, 10)
        """
        return self._run(self._run_all_members, self.as_inputs(x))[1].numpy()

    def as_inputs(self, x: Any) -> Any:
        """Gives what `predict` takes, such as a DataFrame, as the members' tensors."""
        return tf.nest.map_structure(tf.convert_to_tensor, self._accepted(x))

    def _accepted(self, x: Any) -> Any:
        spec = input_spec(self)
        if isinstance(spec, dict) and hasattr(x, "keys"):
            if missing := [name for name in spec if name not in x]:
                raise ValueError(f"`x` lacks columns that the members take: {missing}")
            return {name: as_column(x[name], part) for name, part in spec.items()}
        is_text = isinstance(spec, tf.TensorSpec) and spec.dtype == tf.string
        return as_column(x, spec) if is_text and not isinstance(x, tf.data.Dataset) else x

    def _voters(self, inputs: Any, *, with_logits: bool = False) -> list[Voter]:
        members = list(self.members)
        if (backbone := shared_backbone(members)) is not None:
            raw = tf.nest.map_structure(conform, inputs, input_spec(backbone))
            inputs = with_padded_batch(backbone, lambda x: backbone(x, training=False), raw)
            members = [member.head for member in members]
        fed = encoded_together(members, inputs) or [(member, inputs) for member in members]
        pairs = zip(fed, self.readings, strict=True)
        voters = [Voter(member, reading, x, with_logits=with_logits) for (member, x), reading in pairs]
        _check_classes_agree([voter.classes for voter in voters])
        return voters

    def _vote(self, inputs: Any) -> tf.Tensor:
        if self.runoff:
            answers, _ = self._decide(inputs)
            return tf.one_hot(answers.class_id, answers.scores.shape[1])
        voters = self._voters(inputs)
        classes = voters[0].classes
        return tf.one_hot(self.rule.poll(voters, secret_turns(inputs, len(voters)), classes), classes)

    def _decide(self, inputs: Any) -> tuple[Answers, tf.Tensor]:
        voters = self._voters(inputs, with_logits=True)
        labels, logits = run_drawn_voters(voters, secret_turns(inputs, len(voters)), self.k)
        answers = self.rule.decide(labels, logits)
        return answers, least_lead(logits, answers.class_id)

    def _run_all_members(self, inputs: Any) -> tuple[tf.Tensor, tf.Tensor]:
        heard = [voter.on_all_rows() for voter in self._voters(inputs, with_logits=True)]
        return tf.stack([labels for labels, _ in heard], axis=1), tf.stack([logits for _, logits in heard])

    def get_config(self) -> dict[str, Any]:
        members, shared = self._as_given(), {}
        if (backbone := shared_backbone(members)) is not None:
            names = [member.name for member in members]
            shared = {"backbone": keras.saving.serialize_keras_object(backbone), "names": names}
            members = [member.head for member in members]
        return {
            "name": self.name,
            "members": serialized(members),
            **shared,
            "k": self.k,
            "runoff": self.runoff,
            "class_names": None if self.class_names is None else list(self.class_names),
            "threat": self._threat_json,
            "modality": self._modality_json,
            "decision": json.dumps(self.decision),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        members = [*map(deserialized, config["members"])]
        if "backbone" in (config := dict(config)):
            backbone = keras.saving.deserialize_keras_object(config.pop("backbone"))
            members = [*map(partial(BackboneMember, backbone), members, config.pop("names"))]
        stored = {key: json.loads(config.get(key, "null")) for key in ("threat", "modality", "decision")}
        return cls(**{**config, **stored, "members": members})


Pool = TypeVar("Pool", bound=RandomSubsetVotingModel)


def rebuilt(pool: Pool, members: Sequence[keras.Model], decision: dict[str, Any] | None) -> Pool:
    """Gives a pool like `pool`, with these members and this decision."""
    kept = {key: getattr(pool, key) for key in ("name", "runoff", "class_names", "threat", "modality")}
    return type(pool)(members, pool.k, decision=decision, **kept)


def _check_classes_agree(counts: list[int]) -> None:
    if len(set(counts)) > 1:
        raise ValueError(f"`members` must have the same number of classes. Received: {counts}")
