"""Training on bounds, so that a member can be proved right.

After Gowal et al., "On the Effectiveness of Interval Bound Propagation for Training Verifiably Robust Models", and
Shi et al., "Fast Certified Robust Training with Short Warmup".
"""

import math
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.core.errors import InputError
from mtd_tf.data.splits import Split
from mtd_tf.proofs.augmentation import augmentations_of
from mtd_tf.proofs.propagation import Propagation, why_not
from mtd_tf.threats.base import ContinuousThreat, NoProof, TrainingSpace
from mtd_tf.threats.geometry import Region
from mtd_tf.training.methods import as_logits, output_of
from mtd_tf.training.steps import RegionTrainer, entropy

_FIRST_INPUTS = 4
_SHRINKAGE = 0.1
"""Of the learning rate. Adam's noise would otherwise keep thousands of weights just off zero, and each adds to
an interval's width."""
_NORMALISED_SHRINKAGE = 0.02
"""Batch normalisation undoes a kernel's scale, so little resists shrinking: at 0.1, 99% of the weights reach zero."""


def _kernels(network: keras.Model) -> list[keras.Variable]:
    return [weight for weight in network.trainable_weights if weight.name == "kernel"]


def start_sparse(member: keras.Model, rng: np.random.Generator) -> None:
    """Gives each hidden unit only a few inputs, so that signals pass through and intervals hardly grow.

    It takes the place of Shi et al.'s small weights, which need a longer warm-up.
    """
    for kernel in _kernels(member)[:-1]:
        fan_in, units = math.prod(kernel.shape[:-1]), kernel.shape[-1]
        is_kept = rng.permuted(np.tile(np.arange(fan_in) < _FIRST_INPUTS, (units, 1)), axis=1).T
        weights = rng.normal(0, math.sqrt(2 / _FIRST_INPUTS), is_kept.shape)
        kernel.assign((is_kept * weights).reshape(kernel.shape))
    for last in _kernels(member)[-1:]:
        last.assign(last / 10)


def bounded(
    network: keras.Model, region: Region, y: tf.Tensor, *, training: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """In a graph: the network's clean output, and logits that are no better than those of any allowed input."""
    source = tf.identity(region.centre)
    with augmentations_of(network) as found:
        output = output_of(network, source, training=training)
    logits = as_logits(output)
    try:
        bounds = Propagation(source, logits, region.low, region.high, training=True, augmentations=found)
    except NoProof as obstacle:
        raise _refusal(obstacle, network) from None
    return output, tf.where(tf.one_hot(y, logits.shape[1], True, False), 0.0, -bounds.least_leads(y))


class IntervalTrainer(RegionTrainer):
    """Takes the loss on the worst logits that intervals allow, in place of an attack's."""

    most_gradient_norm = 10.0

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        z, y = self._specs
        self._proved = tf.function(
            lambda arrays, y: bounded(self.network, self._geometry(*arrays), y, training=False)[1],
            input_signature=[(z,) * 4, y],
            autograph=False,
        )

    def _space(self, threat: ContinuousThreat, member: keras.Model) -> TrainingSpace:
        if threat.norm in ("l0", "l2"):
            raise InputError(
                f"training.method: interval would train on a box far wider than the norm {threat.norm} allows. "
                "Set it to pgd; for proofs under l0, set pool.split to features."
            )
        try:
            return threat.interval_space(member)
        except NoProof as obstacle:
            raise _refusal(obstacle, member) from None

    def _trace_step(self, centre: tf.Tensor, start: tf.Tensor, arrays: Any, y: tf.Tensor) -> tf.Tensor:
        clean, worst = bounded(self.network, self._geometry(*arrays), y, training=True)
        losses = self._descend(self.method.loss(lambda: as_logits(clean), worst, partial(entropy, y)))
        layers = self.network._flatten_layers()
        is_normalised = any(isinstance(layer, keras.layers.BatchNormalization) for layer in layers)
        least = (_NORMALISED_SHRINKAGE if is_normalised else _SHRINKAGE) * self.optimizer.learning_rate
        for kernel in _kernels(self.network):
            kernel.assign(kernel - tf.clip_by_value(kernel, -least, least))
        return losses

    def logits(self, rows: Split, rng: np.random.Generator, *, attacked: bool) -> np.ndarray:
        if not attacked:
            return super().logits(rows, rng, attacked=False)
        region = self.space.region(rows.x, 1.0).only(self._attackers(rows.y))
        return self._proved(region.arrays, rows.y).numpy()


def _refusal(obstacle: NoProof, network: keras.Model) -> InputError:
    return InputError(f"training.method cannot be interval, because {why_not(obstacle, network)}.")
