"""What one member is fed and how it is updated, for each method and kind of threat."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.core.tracing import Traced
from mtd_tf.data.splits import Split
from mtd_tf.defense.classifiers import as_tensors, logits_of, scores_of, spec_of
from mtd_tf.threats.ascent import (
    Feedback,
    GradientStep,
    ascend,
    input_gradients,
    margin_gradient,
    weight_gradients,
)
from mtd_tf.threats.base import ContinuousThreat, DiscreteThreat, TrainingSpace
from mtd_tf.threats.geometry import Region
from mtd_tf.training.settings import TrainingSettings

_MOST_VALIDATION_STEPS = 10
_TRADES_NOISE = 0.001 / 0.031
"""In radii: the paper's starting noise over its budget."""
_entropy = tf.nn.sparse_softmax_cross_entropy_with_logits
_MOST_LEAD = 0.15


class Trainer(ABC):
    """Trains `network` with Madry et al.'s PGD training, Zhang et al.'s TRADES, or plainly."""

    batches_at_once = 32
    most_gradient_norm: float | None = None

    def __init__(self, network: keras.Model, settings: TrainingSettings, optimizer: keras.Optimizer) -> None:
        self.network, self.settings, self.optimizer = network, settings, optimizer
        self.hardened = network
        self.hardens = settings.method != "plain"
        optimizer.build(network.trainable_variables)

    @abstractmethod
    def train(self, rows: Split, share: float, rng: np.random.Generator) -> np.ndarray:
        """Updates on each batch of `rows`, against `share` of the budget. Gives each row's loss."""

    @abstractmethod
    def logits(self, rows: Split, rng: np.random.Generator, *, attacked: bool) -> np.ndarray: ...

    def has_overfitted(self, rows: Split, rng: np.random.Generator) -> bool:
        """Whether the member has just been seen to mislead its training attack, and should go back."""
        return False

    def _logits_of(self, x: Any, *, training: bool = True, attacked: bool = False) -> tf.Tensor:
        with weight_gradients(tf.compat.v1.get_default_graph()):
            output = tf.nest.flatten((self.hardened if attacked else self.network)(x, training=training))[0]
        return logits_of(output[:, None] if output.shape.rank == 1 else output)

    def _update(self, clean: Any, attacked: Any, y: tf.Tensor) -> tf.Tensor:
        worst = self._logits_of(attacked, attacked=True)
        if self.settings.method == "trades":
            on_clean = self._logits_of(clean)
            shift = tf.nn.log_softmax(on_clean) - tf.nn.log_softmax(worst)
            divergence = tf.reduce_sum(tf.nn.softmax(on_clean) * shift, 1)
            return self._descend(_entropy(y, on_clean) + self.settings.beta * divergence)
        if self.hardens:
            return self._descend(self._hardened_losses(lambda: self._logits_of(clean), worst, y))
        return self._descend(_entropy(y, worst))

    def _hardened_losses(self, clean: Callable[[], tf.Tensor], worst: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        losses, weight = _entropy(y, worst), self.settings.clean_weight
        if q := self.settings.give_up:  # Zhang and Sabuncu's (1 - p^q) / q.
            losses = -tf.math.expm1(-q * losses) / q
        return weight * _entropy(y, clean()) + (1 - weight) * losses if weight else losses

    def _descend(self, losses: tf.Tensor) -> tf.Tensor:
        losses += sum(self.network.losses)
        weights = self.network.trainable_variables
        found = tf.gradients(tf.reduce_mean(losses), [weight.value for weight in weights])
        # Keras's Adam mishandles an embedding's sparse gradient when a row repeats.
        slopes = [g if g is None else tf.convert_to_tensor(g) for g in found]
        if self.most_gradient_norm:
            slopes = tf.clip_by_global_norm(slopes, self.most_gradient_norm)[0]
        self.optimizer.apply(slopes, weights)
        return losses


def _climbed(start: Any, region: Region, gradient: Callable[[Any], tf.Tensor], steps: int) -> Any:
    rule = GradientStep(steps, min(2, 3.2 / steps))
    return ascend(start, region, rule, lambda z, *_: Feedback(gradient(z)))[1]


class RegionTrainer(Trainer):
    """Attacks each batch inside the compiled step."""

    def __init__(self, member: keras.Model, threat: ContinuousThreat, example: Split, *rest: Any) -> None:
        self.space, self._attackers = self._space(threat, member), threat.attackers
        super().__init__(self.space.network, *rest)
        if self.hardens and self.space.hardened is not None:
            self.hardened = self.space.hardened
        region = self.space.region(inputs.take(example.x, slice(1)), 1.0)
        self._geometry, self._per_value = region.with_arrays, region.per_value
        self._specs = z, y = spec_of(region.centre), spec_of(example.y)
        self._gradient = Traced(self._trace_gradient, z, y)
        self._logits = Traced(self._trace_logits, z)
        self._step = self._traced_step()

    def _space(self, threat: ContinuousThreat, member: keras.Model) -> TrainingSpace:
        return threat.training_space(member)

    def _traced_step(self) -> Any:
        z, y = self._specs
        return Traced(self._trace_step, z, (z,) * 4, y)

    def _start(self, region: Region, rng: np.random.Generator) -> np.ndarray:
        return region.random_point(rng) if self.hardens else region.centre

    def _trace_logits(self, z: tf.Tensor) -> tf.Tensor:
        return logits_of(scores_of(self.network, z))

    def _trace_gradient(self, z: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        def away_from_label(logits: tf.Tensor) -> tf.Tensor:
            truth = tf.one_hot(y, logits.shape[-1], True, False)
            return margin_gradient(logits, ~truth, truth, 1.0)

        return self._input_gradient(z, away_from_label)

    def _input_gradient(self, z: tf.Tensor, by_logits: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        """The gradient at `z` of a loss whose derivative by the logits is `by_logits`."""
        with input_gradients(z.graph):
            logits = logits_of(scores_of(self.hardened, z))
        gradient = tf.gradients(logits, z, by_logits(logits))[0]
        if gradient is None:
            raise InputError(
                "No gradient reaches this network's input, so it cannot be hardened. Remove its casts to "
                "integers, or set training.method to plain."
            )
        return tf.where(tf.math.is_nan(gradient), 0.0, gradient)

    def _attacked(self, start: Any, region: Region, y: Any, steps: int) -> Any:
        return _climbed(start, region, lambda z: self._gradient(z, y), steps)

    def _trace_step(self, start: tf.Tensor, arrays: Any, y: tf.Tensor) -> tf.Tensor:
        region = self._geometry(*arrays)
        attacked = self._attacked(start, region, y, self.settings.attack_steps) if self.hardens else start
        return self._update(region.centre, tf.stop_gradient(attacked), y)

    def train(self, rows: Split, share: float, rng: np.random.Generator) -> np.ndarray:
        region = self.space.region(rows.x, share * self.settings.overshoot if self.hardens else 0.0)
        region = region.only(self._attackers(rows.y))
        start = self._start(region, rng)
        batches = inputs.batches(len(rows), self.settings.batch_size)
        losses = [self._step(start[batch], region.take(batch).arrays, rows.y[batch]) for batch in batches]
        return np.concatenate(losses)

    def logits(self, rows: Split, rng: np.random.Generator, *, attacked: bool) -> np.ndarray:
        region = self.space.region(rows.x, float(attacked)).only(self._attackers(rows.y))
        # Longer than the attack that was trained on, which a member may have learnt to mislead.
        steps = min(_MOST_VALIDATION_STEPS, 4 * self.settings.attack_steps)
        z = self._attacked(region.random_point(rng), region, rows.y, steps) if attacked else region.centre
        return self._logits(z).numpy()


class TradesTrainer(RegionTrainer):
    """TRADES, from Zhang et al., "Theoretically Principled Trade-off between Robustness and Accuracy".

    The attack starts next to the clean input and maximises the KL divergence from the clean output, which is
    the term that the loss then weighs by `beta`. Validation attacks the label, as for the other methods.
    """

    def _start(self, region: Region, rng: np.random.Generator) -> np.ndarray:
        noise = rng.standard_normal(region.centre.shape, np.float32)
        return region.project(region.centre + _TRADES_NOISE * region.radius * noise)

    def _trace_step(self, start: tf.Tensor, arrays: Any, y: tf.Tensor) -> tf.Tensor:
        region = self._geometry(*arrays)
        on_clean = tf.nn.softmax(self._logits(region.centre))
        # The derivative of KL(clean || attacked) by the attacked logits.
        gradient = Traced(
            lambda z, clean: self._input_gradient(z, lambda logits: tf.nn.softmax(logits) - clean),
            self._specs[0],
            spec_of(on_clean),
        )
        attacked = _climbed(start, region, lambda z: gradient(z, on_clean), self.settings.attack_steps)
        return self._update(region.centre, tf.stop_gradient(attacked), y)


class RawTrainer(Trainer):
    """Trains on raw inputs, which a discrete threat edits a few batches ahead."""

    batches_at_once = 4

    def __init__(self, member: keras.Model, threat: DiscreteThreat, example: Split, *rest: Any) -> None:
        super().__init__(member, *rest)
        self.adversary = threat.adversary(member) if self.hardens else None
        spec = spec_of(example.x)
        self._step = Traced(self._update, spec, spec, spec_of(example.y))
        self._logits = Traced(lambda x: logits_of(scores_of(member, x)), spec)

    def train(self, rows: Split, share: float, rng: np.random.Generator) -> np.ndarray:
        share *= self.settings.overshoot
        attacked = rows.x if self.adversary is None else self.adversary(rows.x, rows.y, share, rng)
        losses = [
            self._step(*(as_tensors(inputs.take(x, batch)) for x in (rows.x, attacked)), rows.y[batch])
            for batch in inputs.batches(len(rows), self.settings.batch_size)
        ]
        return np.concatenate(losses)

    def logits(self, rows: Split, rng: np.random.Generator, *, attacked: bool) -> np.ndarray:
        x = self.adversary(rows.x, rows.y, 1.0, rng) if attacked and self.adversary else rows.x
        return self._logits(as_tensors(x)).numpy()


class OneStepTrainer(RegionTrainer):
    """N-FGSM, from de Jorge et al., "Make Some Noise: Reliable and Efficient Single-Step Adversarial Training".

    It adds noise, and takes one signed step of the whole budget from there, without projecting.
    A member may still learn to mislead that step, which is called catastrophic overfitting. From then on it
    is trained as `pgd` would.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._is_misled = False
        if not self._per_value:
            raise InputError("training.method: n-fgsm is for the norm linf. Set it to pgd.")

    def _start(self, region: Region, rng: np.random.Generator) -> np.ndarray:
        noise = self.settings.noise * (rng.random(region.centre.shape, np.float32) - 0.5)
        noisy = (region.low + region.high) / 2 + noise * (region.high - region.low)
        return region.project(noisy) if self._is_misled else noisy

    def _trace_step(self, start: tf.Tensor, arrays: Any, y: tf.Tensor) -> tf.Tensor:
        if self._is_misled:
            return super()._trace_step(start, arrays, y)
        region = self._geometry(*arrays)
        attacked = start + (region.high - region.low) / 2 * tf.sign(self._gradient(start, y))
        return self._update(region.centre, tf.stop_gradient(attacked), y)

    def has_overfitted(self, rows: Split, rng: np.random.Generator) -> bool:
        if self._is_misled:
            return False
        region = self.space.region(rows.x, 1.0).only(self._attackers(rows.y))
        one_step = region.corner(self._gradient(region.centre, rows.y).numpy())
        least = (np.argmax(self._logits(one_step), axis=1) == rows.y).mean()
        least -= _MOST_LEAD + 0.5 / np.sqrt(len(rows))
        if least > 0 and (self.logits(rows, rng, attacked=True).argmax(axis=1) == rows.y).mean() < least:
            log.info("A member learnt to mislead a single step. It goes back, and trains on against several.")
            self._is_misled, self._step = True, self._traced_step()
        return self._is_misled
