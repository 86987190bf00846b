"""The attack and the loss of each training method. Our trainer and `Hardened` both run them, inside a graph."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.core.errors import InputError
from mtd_tf.core.tracing import Traced
from mtd_tf.defense.classifiers import ancestors, logits_of, scores_of
from mtd_tf.threats.ascent import (
    Feedback,
    GradientStep,
    ascend,
    input_gradients,
    margin_gradient,
    weight_gradients,
)
from mtd_tf.threats.geometry import Region
from mtd_tf.training.settings import TrainingSettings

_TRADES_NOISE = 0.001 / 0.031
"""In radii: the paper's starting noise over its budget."""
_MOST_LEAD = 0.15
_FLOAT16_SCALE = 1024.0


class NoGradient(InputError):
    """A network cannot be attacked by gradient."""


def output_of(network: keras.Model, x: Any, *, training: bool = True) -> tf.Tensor:
    """The class scores of a pass that is trained on."""
    with weight_gradients(tf.compat.v1.get_default_graph()):
        return tf.nest.flatten(network(x, training=training))[0]


def as_logits(output: tf.Tensor) -> tf.Tensor:
    return logits_of(output[:, None] if output.shape.rank == 1 else output)


def kl_divergence(clean: tf.Tensor, attacked: tf.Tensor) -> tf.Tensor:
    """For each row of logits."""
    return tf.reduce_sum(tf.nn.softmax(clean) * (tf.nn.log_softmax(clean) - tf.nn.log_softmax(attacked)), 1)


class Gradients:
    """A network's logits and input gradients, each traced once. They change none of its state.

    Args:
        spec: That of a batch of points.
        scores: Calls the network.
    """

    def __init__(
        self,
        network: keras.Model,
        spec: tf.TensorSpec,
        scores: Callable[[keras.Model, tf.Tensor], tf.Tensor] = scores_of,
    ) -> None:
        self._network, self._scores = network, scores
        self.logits = Traced(lambda z: logits_of(scores(network, z)), spec)
        self.from_label = Traced(self._from_label, spec, tf.TensorSpec([None], tf.int32))
        """From points and labels: the gradient that leads away from the label, and the logits."""
        self.from_answer = Traced(self._from_answer, spec, tf.TensorSpec([None, None]))
        """From points and class probabilities: the gradient of the KL divergence from those."""

    def _from_label(self, z: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        logits = self._differentiable_logits(z)
        truth = tf.one_hot(y, logits.shape[-1], True, False)
        return _pulled_back(margin_gradient(logits, ~truth, truth, 1.0), logits, z), logits

    def _from_answer(self, z: tf.Tensor, clean: tf.Tensor) -> tf.Tensor:
        logits = self._differentiable_logits(z)
        slopes = tf.nn.softmax(logits) - clean
        # They sum to zero, but a saturated softmax rounds the leading class's away.
        leader = tf.one_hot(tf.argmax(clean, 1), logits.shape[-1])
        return _pulled_back(slopes - leader * tf.reduce_sum(slopes, 1, keepdims=True), logits, z)

    def _differentiable_logits(self, z: tf.Tensor) -> tf.Tensor:
        with input_gradients(z.graph):
            return logits_of(self._scores(self._network, z))


def _pulled_back(slopes: tf.Tensor, logits: tf.Tensor, z: tf.Tensor) -> tf.Tensor:
    """The direction of the gradient at `z` of a loss whose derivative by the logits is `slopes`."""

    def through_network(by_logits: tf.Tensor) -> tf.Tensor:
        if (gradient := tf.gradients(logits, z, by_logits)[0]) is None:
            raise NoGradient(
                "No gradient reaches this network's input, so it cannot be hardened. Remove its casts to "
                "integers, or set training.method to plain."
            )
        return tf.convert_to_tensor(gradient)

    if any(tensor.dtype == tf.float16 for op in ancestors(logits, z) for tensor in op.outputs):
        # A small gradient underflows unless it is scaled up, and a large one overflows if it is.
        slopes = tf.math.divide_no_nan(slopes, tf.reduce_max(tf.abs(slopes), 1, keepdims=True))
        scaled = through_network(_FLOAT16_SCALE * slopes)
        fits = tf.reduce_all(tf.math.is_finite(scaled), list(range(1, z.shape.rank)), keepdims=True)
        gradient = tf.where(fits, scaled, through_network(slopes))
    else:
        gradient = through_network(slopes)
    return tf.where(tf.math.is_nan(gradient), 0.0, gradient)


def _climbed(start: Any, region: Region, gradient: Callable[[Any], tf.Tensor], steps: int) -> Any:
    rule = GradientStep(steps, min(2, 3.2 / steps))
    return ascend(start, region, rule, lambda z, *_: Feedback(gradient(z)))[1]


def pgd(gradients: Gradients, start: Any, region: Region, y: Any, steps: int) -> Any:
    """Where `steps` projected steps away from the labels `y` end."""
    return _climbed(start, region, lambda z: gradients.from_label(z, tf.cast(y, tf.int32))[0], steps)


class Method:
    """Madry et al.'s PGD training. The other methods each change a part of it."""

    def __init__(self, settings: TrainingSettings) -> None:
        self.settings = settings

    def start(self, region: Region, rng: Any) -> Any:
        """Where the attack starts. `rng` is a NumPy generator or, in a graph, draws tensors as one draws arrays."""
        return region.random_point(rng)

    def attacked(self, gradients: Gradients, start: tf.Tensor, region: Region, y: tf.Tensor) -> tf.Tensor:
        """The batch to train on."""
        return pgd(gradients, start, region, y, self.settings.attack_steps)

    def loss(
        self,
        clean: Callable[[], tf.Tensor],
        worst: tf.Tensor,
        label_loss: Callable[[tf.Tensor], tf.Tensor],
        divergence: Callable[[tf.Tensor, tf.Tensor], tf.Tensor] = kl_divergence,
    ) -> tf.Tensor:
        """The loss to descend, for each row or for the batch, as `label_loss` and `divergence` give theirs.

        Args:
            clean: Gives the scores on the clean batch, which costs a pass.
            worst: The scores on the attacked batch.
        """
        losses, weight = label_loss(worst), self.settings.clean_weight
        if q := self.settings.give_up:  # Zhang and Sabuncu's (1 - p^q) / q.
            losses = -tf.math.expm1(-q * losses) / q
        return weight * label_loss(clean()) + (1 - weight) * losses if weight else losses


class NoAttack(Method):
    """Leaves the batch as it is. Interval training takes its worst scores from bounds."""

    def start(self, region: Region, rng: Any) -> Any:
        return region.centre

    def attacked(self, gradients: Gradients, start: tf.Tensor, region: Region, y: tf.Tensor) -> tf.Tensor:
        return start


class Plain(NoAttack):
    """No attack, and the loss on the labels alone."""

    def loss(self, clean: Any, worst: tf.Tensor, label_loss: Any, divergence: Any = None) -> tf.Tensor:
        return label_loss(worst)


class Trades(Method):
    """TRADES, from Zhang et al., "Theoretically Principled Trade-off between Robustness and Accuracy".

    The attack starts next to the clean input and maximises the KL divergence from the clean output, which is
    the term that the loss then weighs by `beta`. Validation attacks the label, as for the other methods.
    """

    def start(self, region: Region, rng: Any) -> Any:
        noise = rng.standard_normal(region.centre.shape, np.float32)
        return region.project(region.centre + _TRADES_NOISE * region.radius * noise)

    def attacked(self, gradients: Gradients, start: tf.Tensor, region: Region, y: tf.Tensor) -> tf.Tensor:
        clean = tf.nn.softmax(gradients.logits(region.centre))
        return _climbed(start, region, lambda z: gradients.from_answer(z, clean), self.settings.attack_steps)

    def loss(
        self, clean: Any, worst: tf.Tensor, label_loss: Any, divergence: Any = kl_divergence
    ) -> tf.Tensor:
        on_clean = clean()
        return label_loss(on_clean) + self.settings.beta * divergence(on_clean, worst)


class OneStep(Method):
    """N-FGSM, from de Jorge et al., "Make Some Noise: Reliable and Efficient Single-Step Adversarial Training".

    It adds noise, and takes one signed step of the whole budget from there, without projecting. A network may
    still learn to mislead that step, which is called catastrophic overfitting. `AfterOneStep` then takes over.
    """

    def start(self, region: Region, rng: Any) -> Any:
        noise = self.settings.noise * (rng.random(region.centre.shape, np.float32) - 0.5)
        return (region.low + region.high) / 2 + noise * (region.high - region.low)

    def attacked(self, gradients: Gradients, start: tf.Tensor, region: Region, y: tf.Tensor) -> tf.Tensor:
        gradient, _ = gradients.from_label(start, tf.cast(y, tf.int32))
        return start + (region.high - region.low) / 2 * tf.sign(gradient)


class AfterOneStep(Method):
    """PGD, from the noise of N-FGSM."""

    def start(self, region: Region, rng: Any) -> Any:
        return region.project(OneStep(self.settings).start(region, rng))


def misleads_one_step(
    gradients: Gradients, region: Region, y: np.ndarray, robust: Callable[[], float]
) -> bool:
    """Whether a network withstands one step far more often than several, for which `robust` gives its accuracy."""
    one_step = region.corner(gradients.from_label(region.centre, y.astype(np.int32))[0].numpy())
    least = (np.argmax(gradients.logits(one_step), axis=1) == y).mean() - _MOST_LEAD - 0.5 / np.sqrt(len(y))
    return bool(least > 0 and robust() < least)


def method_for(settings: TrainingSettings) -> Method:
    kinds = {"plain": Plain, "pgd": Method, "trades": Trades, "n-fgsm": OneStep, "interval": NoAttack}
    return kinds[settings.method](settings)
