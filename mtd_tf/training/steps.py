"""What one member is fed and how it is updated, for each method and kind of threat."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mtd_tf import inputs
from mtd_tf.attacks.descent import bounds_of, contest, descend
from mtd_tf.datasets.splits import Split
from mtd_tf.defense.classifiers import as_tensors, logits_of, scores_of, spec_of
from mtd_tf.errors import InputError
from mtd_tf.threats.array_lens import straight_through
from mtd_tf.threats.base import ContinuousThreat, DiscreteThreat, Threat
from mtd_tf.training.settings import TrainingSettings

_VALIDATION_STEPS = 10


class Stepper(ABC):
    """Trains `network` with Madry et al.'s PGD training, Zhang et al.'s TRADES, or plainly."""

    batches_at_once = 32

    def __init__(self, network: keras.Model, settings: TrainingSettings, optimizer: keras.Optimizer) -> None:
        self.network, self.settings, self.optimizer = network, settings, optimizer
        self.hardens = settings.method != "plain"
        optimizer.build(network.trainable_variables)

    @abstractmethod
    def train(self, rows: Split, share: float, rng: np.random.Generator) -> float:
        """Updates on each batch of `rows`, against `share` of the budget. Gives the mean loss."""

    @abstractmethod
    def logits(self, rows: Split, rng: np.random.Generator, *, attacked: bool) -> np.ndarray: ...

    def _update(self, clean: Any, attacked: Any, y: tf.Tensor) -> tf.Tensor:
        def logits(x: Any) -> tf.Tensor:
            output = tf.nest.flatten(self.network(x, training=True))[0]
            return logits_of(output[:, None] if output.shape.rank == 1 else output)

        entropy = tf.nn.sparse_softmax_cross_entropy_with_logits
        weight = self.settings.clean_weight
        with tf.GradientTape() as tape:
            if self.settings.method == "trades":
                on_clean = logits(clean)
                shift = tf.nn.log_softmax(on_clean) - tf.nn.log_softmax(logits(attacked))
                losses = entropy(y, on_clean) + self.settings.beta * tf.reduce_sum(
                    tf.nn.softmax(on_clean) * shift, 1
                )
            elif self.hardens and weight:
                losses = weight * entropy(y, logits(clean)) + (1 - weight) * entropy(y, logits(attacked))
            else:
                losses = entropy(y, logits(attacked))
            loss = tf.reduce_mean(losses) + sum(self.network.losses)
        weights = self.network.trainable_variables
        # Keras's Adam mishandles an embedding's sparse gradient when a row repeats.
        slopes = [g if g is None else tf.convert_to_tensor(g) for g in tape.gradient(loss, weights)]
        self.optimizer.apply(slopes, weights)
        return loss


class RegionStepper(Stepper):
    """Attacks each batch inside the compiled step."""

    def __init__(self, member: keras.Model, threat: ContinuousThreat, *rest: Any) -> None:
        self.space = threat.training_space(member)
        self.norm = "l2" if threat.norm == "l2" else "linf"
        super().__init__(self.space.network, *rest)
        self._functions: dict[Any, Any] = {}

    def compiled(self, method: Any, *arguments: Any) -> Any:
        """Calls one of the methods below as a graph, traced once for any number of rows."""
        if method not in self._functions:
            specs = [spec_of(part) for part in arguments]
            self._functions[method] = tf.function(method, input_signature=specs, autograph=False)
        return self._functions[method](*arguments)

    def attack(self, start: tf.Tensor, bounds: Any, y: tf.Tensor) -> tf.Tensor:
        return self._attack(start, bounds, y, self.settings.attack_steps)

    def _attack(self, start: tf.Tensor, bounds: Any, y: tf.Tensor, steps: int) -> tf.Tensor:
        def gradient(z: tf.Tensor, step: tf.Tensor, state: Any) -> tuple[tf.Tensor, Any]:
            with straight_through(z.graph):
                logits = logits_of(scores_of(self.network, z))
            truth = tf.one_hot(y, logits.shape[-1], True, False)
            slope = tf.gradients(logits, z, contest(logits, ~truth, truth, 1.0))[0]
            if slope is None:
                raise InputError(
                    "No gradient reaches this network's input, so it cannot be hardened. Remove its casts to "
                    "integers, or set training.method to plain."
                )
            return slope, state

        return descend(gradient, start, bounds, steps=steps, step_size=min(2, 3.2 / steps), norm=self.norm)

    def _step(self, start: tf.Tensor, bounds: Any, y: tf.Tensor) -> tf.Tensor:
        return self._update(bounds[0], self.attack(start, bounds, y), y)

    def plain_step(self, z: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return self._update(z, z, y)

    def _logits(self, z: tf.Tensor) -> tf.Tensor:
        return logits_of(scores_of(self.network, z))

    def _validation_attack(self, start: tf.Tensor, bounds: Any, y: tf.Tensor) -> tf.Tensor:
        return self._attack(start, bounds, y, _VALIDATION_STEPS)

    def train(self, rows: Split, share: float, rng: np.random.Generator) -> float:
        region = self.space.region(rows.x, share * self.settings.overshoot if self.hardens else 0.0)
        start = region.random_point(rng) if self.hardens else region.centre
        losses = [
            self.compiled(self._step, start[batch], bounds_of(region.take(batch)), rows.y[batch])
            if self.hardens
            else self.compiled(self.plain_step, start[batch], rows.y[batch])
            for batch in inputs.batches(len(rows), self.settings.batch_size)
        ]
        return float(np.mean(losses))

    def logits(self, rows: Split, rng: np.random.Generator, *, attacked: bool) -> np.ndarray:
        region = self.space.region(rows.x, float(attacked))
        z = region.centre
        if attacked:
            z = self.compiled(self._validation_attack, region.random_point(rng), bounds_of(region), rows.y)
        return self.compiled(self._logits, z).numpy()


class RawStepper(Stepper):
    """Trains on raw inputs, which a discrete threat edits a few batches ahead."""

    batches_at_once = 4

    def __init__(
        self, member: keras.Model, threat: DiscreteThreat | None, example: Split, *rest: Any
    ) -> None:
        super().__init__(member, *rest)
        self.adversary = threat.adversary(member) if threat is not None and self.hardens else None
        spec = spec_of(example.x)
        self._step = tf.function(
            self._update, input_signature=[spec, spec, spec_of(example.y)], autograph=False
        )
        self._logits = tf.function(
            lambda x: logits_of(scores_of(member, x)), input_signature=[spec], autograph=False
        )

    def train(self, rows: Split, share: float, rng: np.random.Generator) -> float:
        share *= self.settings.overshoot
        attacked = rows.x if self.adversary is None else self.adversary(rows.x, rows.y, share, rng)
        losses = [
            self._step(*(as_tensors(inputs.take(x, batch)) for x in (rows.x, attacked)), rows.y[batch])
            for batch in inputs.batches(len(rows), self.settings.batch_size)
        ]
        return float(np.mean(losses))

    def logits(self, rows: Split, rng: np.random.Generator, *, attacked: bool) -> np.ndarray:
        x = self.adversary(rows.x, rows.y, 1.0, rng) if attacked and self.adversary else rows.x
        return self._logits(as_tensors(x)).numpy()


def stepper_for(
    member: keras.Model,
    threat: Threat,
    example: Split,
    settings: TrainingSettings,
    optimizer: keras.Optimizer,
) -> Stepper:
    if isinstance(threat, ContinuousThreat):
        return RegionStepper(member, threat, settings, optimizer)
    assert isinstance(threat, DiscreteThreat)
    return RawStepper(member, threat, example, settings, optimizer)
