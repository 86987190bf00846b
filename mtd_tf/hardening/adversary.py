"""Runs a training method on a user's network and batches, as Keras hands them to a step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.data.splits import Split
from mtd_tf.defense.classifiers import final_op, input_spec, labels_of, scores_of, spec_of
from mtd_tf.defense.keyed_xor import KeyedXOR
from mtd_tf.hardening.budget import Budget, class_numbers
from mtd_tf.threats.array_view import on_floats
from mtd_tf.threats.ascent import Feedback, GradientStep, ascend
from mtd_tf.threats.scenes import Scenes
from mtd_tf.training.intervals import bounded
from mtd_tf.training.methods import (
    AfterOneStep,
    Gradients,
    Method,
    NoGradient,
    as_logits,
    kl_divergence,
    method_for,
    misleads_one_step,
    output_of,
)
from mtd_tf.training.physical import LossOnly, PhysicalAttack, leads, validation_tries
from mtd_tf.training.settings import TrainingSettings

_FEWEST_VALIDATION_STEPS = 10


class _TensorDraws:
    """Draws tensors in the shape of a batch, as a NumPy generator draws arrays."""

    def __init__(self, batch: tf.Tensor) -> None:
        self._shape = tf.shape(batch)

    def random(self, shape: Any, dtype: Any) -> tf.Tensor:
        return tf.random.uniform(self._shape, dtype=dtype)

    def standard_normal(self, shape: Any, dtype: Any) -> tf.Tensor:
        return tf.random.normal(self._shape, dtype=dtype)


def _augments(network: keras.Model) -> bool:
    """Whether it has a random layer that is, or subclasses, one of Keras's preprocessing layers."""
    random_layers = (layer for layer in network._flatten_layers() if layer._seed_generators)
    return any("preprocessing" in kind.__module__ for layer in random_layers for kind in type(layer).__mro__)


def _augmented_scores(network: keras.Model, z: tf.Tensor) -> tf.Tensor:
    """The scores behind the very augmentation that the next training pass will draw.

    A change that was made for an image does no harm to its flipped or shifted copy. Dropout stays off, and the
    scope discards all updates: those of the random streams, and those of batch normalisation.
    """
    rates = {
        layer: layer.rate for layer in network._flatten_layers() if isinstance(layer, keras.layers.Dropout)
    }
    try:
        for layer in rates:
            layer.rate = 0.0
        with keras.StatelessScope():
            return scores_of(lambda x, training: network(x, training=True), z)
    finally:
        for layer, rate in rates.items():
            layer.rate = rate


def _longer_method(settings: TrainingSettings, budget: Budget) -> Method | None:
    """What takes over from a single step that is misled, or from the default steps on a wide budget."""
    if settings.method == "n-fgsm":
        return AfterOneStep(settings.with_values(attack_steps=max(2, settings.attack_steps)))
    has_default_steps = (
        settings.method in ("pgd", "trades") and "attack_steps" not in settings.model_fields_set
    )
    if has_default_steps and budget.is_wide(settings.overshoot):
        return method_for(settings.with_values(attack_steps=2 * settings.attack_steps))
    return None


class Adversary:
    """Attacks `network` within `scenes` and then `budget`, to train and to validate. `row` is an input's shape."""

    def __init__(
        self,
        network: keras.Model,
        budget: Budget,
        settings: TrainingSettings,
        row: tuple[int, ...],
        scenes: Scenes | None,
    ) -> None:
        spec = input_spec(network)
        if any(isinstance(layer, KeyedXOR) for layer in network._flatten_layers()):
            raise InputError(
                "No gradient shows an attack the way through KeyedXOR. Harden a keyed network with mtd_tf.train, "
                "which searches each byte's values."
            )
        self._network = (
            on_floats(network, tf.TensorSpec(spec.shape)) if spec and spec.dtype.is_integer else network
        )
        self.settings, self._method = settings, method_for(settings) if budget.reach else LossOnly(settings)
        self.budget, self._scenes, self._row = budget, scenes, row
        self._longer = _longer_method(settings, budget)
        self._is_bounded = settings.method == "interval"
        self.loss_reads_graph = settings.method in ("trades", "interval")
        self._functions: dict[Any, Any] = {}
        tf.function(self._note_output, autograph=False).get_concrete_function(tf.TensorSpec((None, *row)))

    def _note_output(self, z: tf.Tensor) -> None:
        scores = scores_of(self._network, z)
        labels_of(scores)  # It refuses one number whose meaning is unclear.
        self._activation, self._units = final_op(scores).type, scores.shape[1]

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._functions:
            self._functions[key] = make()
        return self._functions[key]

    def compiled(self, function: Callable[..., Any], *first: Any) -> Callable[..., Any]:
        """`function` as a graph, even under `run_eagerly`: only a graph shows the logits behind a softmax."""
        compile_it = partial(tf.function, autograph=False, reduce_retracing=True)
        return self._once(function, lambda: compile_it(lambda *rest: function(*first, *rest)))

    def _gradients(self, z: tf.Tensor, *, training: bool = False) -> Gradients:
        spec = spec_of(z)
        plain = self._once(spec, lambda: Gradients(self._network, spec))
        if not training or not _augments(self._network):
            return plain

        def behind_augmentation() -> Gradients:
            gradients = Gradients(self._network, spec, _augmented_scores)
            try:
                _ = gradients.from_label.concrete
            except (NoGradient, LookupError):
                log.warning(
                    "No gradient passes this network's augmentation, so it follows the attack and weakens it. "
                    "Move the augmentation into your tf.data pipeline."
                )
                return plain
            return gradients

        return self._once((spec, training), behind_augmentation)

    def _in_scene(self, x: tf.Tensor, labels: tf.Tensor, share: tf.Tensor, *, training: bool) -> tf.Tensor:
        """`x` after the physical part of the attack."""
        if self._scenes is None or (training and self.settings.method == "plain"):
            return x
        gradients = self._gradients(tf.cast(x, tf.float32), training=training)
        attack = PhysicalAttack(self._scenes, gradients, self._row)
        seed = tf.random.uniform([2], maxval=2**31, dtype=tf.int64)
        tries = self.settings.attack_steps if training else validation_tries(self.settings)
        return attack(x, labels, share, seed, tries, or_clean=not training)

    def attacked(self, x: tf.Tensor, y: tf.Tensor, share: tf.Tensor, is_misled: tf.Tensor) -> tf.Tensor:
        return tf.stop_gradient(self.compiled(self._attacked)(x, class_numbers(y), share, is_misled))

    def _attacked(self, x: tf.Tensor, labels: tf.Tensor, share: tf.Tensor, is_misled: tf.Tensor) -> tf.Tensor:
        region = self.budget.region(self._in_scene(x, labels, share, training=True), share)
        gradients = self._gradients(region.centre, training=self.settings.method not in ("plain", "interval"))

        def by(method: Any) -> tf.Tensor:
            return method.attacked(gradients, method.start(region, _TensorDraws(x)), region, labels)

        if self._longer is None:
            return by(self._method)
        needs_longer = is_misled if self.settings.method == "n-fgsm" else self.budget.is_wide(share)
        return tf.cond(needs_longer, lambda: by(self._longer), lambda: by(self._method))

    def loss(
        self,
        x: tf.Tensor,
        attacked: tf.Tensor,
        y: tf.Tensor,
        share: tf.Tensor,
        loss_of: Callable[[tf.Tensor], tf.Tensor],
        sample_weight: tf.Tensor | None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The loss of a batch, and the output under attack."""

        def divergence(clean: tf.Tensor, worst: tf.Tensor) -> tf.Tensor:
            weights = None if sample_weight is None else tf.cast(tf.reshape(sample_weight, [-1]), tf.float32)
            return tf.nn.compute_average_loss(kl_divergence(as_logits(clean), as_logits(worst)), weights)

        if self._is_bounded:
            clean, logits = bounded(
                self._network, self.budget.region(x, share), class_numbers(y), training=True
            )
            worst = self.as_output(logits)
            return self._method.loss(lambda: clean, worst, loss_of), worst
        worst = output_of(self._network, attacked)
        on_clean = partial(output_of, self._network, tf.cast(x, tf.float32))
        return self._method.loss(on_clean, worst, loss_of, divergence), worst

    def validated(self, x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The worst logits that are found, and whether they are still right."""
        return self.compiled(self._validated)(x, class_numbers(y))

    def _validated(self, x: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        share = tf.constant(1.0)
        return self._within_budget(self._in_scene(x, labels, share, training=False), labels, share)

    def _within_budget(
        self, x: tf.Tensor, labels: tf.Tensor, share: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        region = self.budget.region(x, share)
        if self._is_bounded:
            found = [bounded(self._network, region, labels, training=False)[1]]
        else:
            found = self._logits_on_the_way(region, labels)
        tried = tf.stack(found, 1)
        ahead = leads(tried, labels)
        return tf.gather(tried, tf.argmin(ahead, 1), batch_dims=1), tf.reduce_all(ahead > 0, 1)

    def _logits_on_the_way(self, region: Any, labels: tf.Tensor) -> list[tf.Tensor]:
        """At the clean inputs, and at each point of an attack that is longer and finer than the training one."""
        gradients = self._gradients(region.centre)
        found = [gradients.logits(region.centre)]
        if not self.budget.reach:
            return found

        def evaluate(z: tf.Tensor, *_: Any) -> Feedback:
            gradient, logits = gradients.from_label(z, labels)
            found.append(logits)
            return Feedback(gradient)

        rule = GradientStep(max(_FEWEST_VALIDATION_STEPS, 4 * self.settings.attack_steps), 2.0, decays=True)
        _, last = ascend(region.random_point(_TensorDraws(region.centre)), region, rule, evaluate)
        return [*found, gradients.logits(last)]

    def as_output(self, logits: tf.Tensor) -> tf.Tensor:
        """Logits in the form that the network gives, and that the user's loss therefore takes."""
        scores = logits if self._units > 1 else logits[:, 1:] - logits[:, :1]
        if self._activation in ("Softmax", "Sigmoid"):
            return keras.activations.get(self._activation.lower())(scores)
        return scores

    def is_right(self, output: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        if self._units > 1:
            return tf.argmax(output, 1, tf.int32) == class_numbers(y)
        threshold = 0.5 if self._activation == "Sigmoid" else 0.0
        return (tf.reshape(output, [-1]) > threshold) == (class_numbers(y) > 0)

    def answers(self, x: np.ndarray) -> np.ndarray:
        z = np.float32(x)
        return np.argmax(self._gradients(z).logits(z), axis=1)

    def is_misled(self, rows: Split, share: float) -> bool:
        """Whether the network withstands a single step on `rows` far more often than it does several."""
        region = self.budget.region(rows.x, share)
        region = region.with_arrays(*map(np.asarray, region.arrays))

        def robust() -> float:
            attack = self.compiled(self._within_budget)
            return float(np.mean(attack(region.centre, class_numbers(rows.y), tf.constant(share))[1]))

        return misleads_one_step(self._gradients(region.centre), region, rows.y, robust)
