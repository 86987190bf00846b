"""What one member is fed and how it is updated, for each kind of threat."""

from abc import ABC, abstractmethod
from functools import partial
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
from mtd_tf.threats.base import ContinuousThreat, DiscreteThreat, TrainingSpace
from mtd_tf.training.methods import (
    AfterOneStep,
    Gradients,
    as_logits,
    method_for,
    misleads_one_step,
    output_of,
    pgd,
)
from mtd_tf.training.settings import TrainingSettings

_MOST_VALIDATION_STEPS = 10
entropy = tf.nn.sparse_softmax_cross_entropy_with_logits


class Trainer(ABC):
    """Trains `network` by the method that `settings` name."""

    batches_at_once = 32
    most_gradient_norm: float | None = None

    def __init__(self, network: keras.Model, settings: TrainingSettings, optimizer: keras.Optimizer) -> None:
        self.network, self.settings, self.optimizer = network, settings, optimizer
        self.hardened, self.method = network, method_for(settings)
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

    def _update(self, clean: Any, attacked: Any, y: tf.Tensor) -> tf.Tensor:
        worst = as_logits(output_of(self.hardened, attacked))
        losses = self.method.loss(
            lambda: as_logits(output_of(self.network, clean)), worst, partial(entropy, y)
        )
        return self._descend(losses)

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


class RegionTrainer(Trainer):
    """Attacks each batch inside the compiled step."""

    def __init__(self, member: keras.Model, threat: ContinuousThreat, example: Split, *rest: Any) -> None:
        self.space, self._attackers = self._space(threat, member), threat.attackers
        super().__init__(self.space.network, *rest)
        if self.hardens and self.space.hardened is not None:
            self.hardened = self.space.hardened
        region = self.space.region(inputs.take(example.x, slice(1)), 1.0)
        self._geometry, self._per_value = region.with_arrays, region.per_value
        self._specs = z, _ = spec_of(region.centre), spec_of(example.y)
        self.gradients = Gradients(self.hardened, z)
        self._logits = Traced(lambda z: logits_of(scores_of(self.network, z)), z)
        self._step = self._traced_step()

    def _space(self, threat: ContinuousThreat, member: keras.Model) -> TrainingSpace:
        return threat.training_space(member)

    def _traced_step(self) -> Any:
        z, y = self._specs
        return Traced(self._trace_step, z, z, (z,) * 4, y)

    def _trace_step(self, clean: tf.Tensor, start: tf.Tensor, arrays: Any, y: tf.Tensor) -> tf.Tensor:
        region = self._geometry(*arrays)
        attacked = self.method.attacked(self.gradients, start, region, y)
        return self._update(clean, tf.stop_gradient(attacked), y)

    def train(self, rows: Split, share: float, rng: np.random.Generator, clean: Any = None) -> np.ndarray:
        """`clean` holds the inputs as they were, if another attack has changed `rows` already."""
        region = self.space.region(rows.x, share * self.settings.overshoot if self.hardens else 0.0)
        region = region.only(self._attackers(rows.y))
        start = self.method.start(region, rng)
        batches = inputs.batches(len(rows), self.settings.batch_size)
        clean = region.centre if clean is None else self.space.region(clean, 0.0).centre
        losses = [
            self._step(clean[batch], start[batch], region.take(batch).arrays, rows.y[batch])
            for batch in batches
        ]
        return np.concatenate(losses)

    def logits(self, rows: Split, rng: np.random.Generator, *, attacked: bool) -> np.ndarray:
        region = self.space.region(rows.x, float(attacked)).only(self._attackers(rows.y))
        # Longer than the attack that was trained on, which a member may have learnt to mislead.
        steps = min(_MOST_VALIDATION_STEPS, 4 * self.settings.attack_steps)
        z = (
            pgd(self.gradients, region.random_point(rng), region, rows.y, steps)
            if attacked
            else region.centre
        )
        return self._logits(z).numpy()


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
    """Trains with N-FGSM, and as `pgd` would once the member has learnt to mislead a single step."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if not self._per_value:
            raise InputError("training.method: n-fgsm is for the norm linf. Set it to pgd.")

    def has_overfitted(self, rows: Split, rng: np.random.Generator) -> bool:
        def robust() -> float:
            return (self.logits(rows, rng, attacked=True).argmax(axis=1) == rows.y).mean()

        if isinstance(self.method, AfterOneStep):
            return False
        region = self.space.region(rows.x, 1.0).only(self._attackers(rows.y))
        if is_misled := misleads_one_step(self.gradients, region, rows.y, robust):
            log.info("A member learnt to mislead a single step. It goes back, and trains on against several.")
            self.method, self._step = AfterOneStep(self.settings), self._traced_step()
        return is_misled
