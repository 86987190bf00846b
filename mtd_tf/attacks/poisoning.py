"""Attacks on the training data: feature collisions and flipped labels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.attacks.base import Batch
from mtd_tf.attacks.classifier import Classifier
from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.gradient.apgd import AutoStep
from mtd_tf.attacks.gradient.per_byte import ByteStep
from mtd_tf.attacks.gradient.search import GradientSearch, Loss, is_keyed
from mtd_tf.attacks.query.edits import EditSearch
from mtd_tf.attacks.target import Target
from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs
from mtd_tf.data.splits import Split
from mtd_tf.defense.classifiers import as_tensors, input_spec, spec_of
from mtd_tf.defense.member import Member, as_member
from mtd_tf.defense.vote_rule import VoteRule
from mtd_tf.threats.base import Threat

_BASES_TO_CHOOSE_FROM = 500


@dataclass(frozen=True)
class Poisons:
    rows: Split
    bases: Inputs
    """The training inputs that they were made from."""
    distance_left: np.ndarray
    """For each, its distance from the target's features as a share of its base's, averaged over the members."""


class _Distance(keras.layers.Layer):
    """Scores two classes: the distance from `aim`, and 0. Any attack that lowers the first one collides."""

    def build(self, shape: tuple[int, ...]) -> None:
        self.aim = self.add_weight(shape=shape[1:], initializer="zeros", trainable=False)

    def call(self, features: Any) -> Any:
        offsets = tf.reshape(features - self.aim, (-1, math.prod(self.aim.shape)))
        distance = tf.sqrt(tf.reduce_sum(offsets**2, axis=1) + 1e-8)
        return tf.stack([distance, tf.zeros_like(distance)], axis=1)


class Collider:
    """Crafts poisons against all of `members` at once. `x` holds some clean inputs.

    After Shafahi et al., "Poison Frogs! Targeted Clean-Label Poisoning Attacks on Neural Networks".
    A poison keeps its true label and looks like its class, but has the hidden features of a chosen test input. A model
    that learns the poison then gives that input the poison's label. Where the paper puts a price on the change, this
    keeps it within a threat, which also makes every poison a valid input.
    """

    def __init__(self, members: Sequence[keras.Model], threat: Threat, x: Inputs) -> None:
        self._heads = [_Distance() for _ in members]
        views = [_views(member, head, x) for member, head in zip(members, self._heads, strict=True)]
        traced = partial(tf.function, input_signature=[spec_of(x)], autograph=False)
        self._features = [traced(features) for features, _ in views]
        gauges = [Classifier(gauge, threat, x) for _, gauge in views]
        self._target = Target(gauges, VoteRule(len(members)), threat)

    def poisons(self, aim: Inputs, bases: Split, count: int, steps: int, rng: np.random.Generator) -> Poisons:
        """Moves the `count` bases that are nearest to the one input `aim` toward it."""
        for head, features in zip(self._heads, self._features, strict=True):
            head.aim.assign(features(as_tensors(aim))[0])
        bases = bases.sample(max(count, _BASES_TO_CHOOSE_FROM))
        distances = self._distances(bases.x)
        nearest = np.resize(np.argsort(distances.mean(axis=0), kind="stable"), count)
        bases, before = bases.take(nearest), distances[:, nearest]
        batches = inputs.batches(count, inputs.batch_size(bases.x))
        x = inputs.join([self._moved(inputs.take(bases.x, rows), steps, rng) for rows in batches])
        left = (self._distances(x) / before).mean(axis=0)
        failed = ~self._target.threat.allows(bases.x, x) | (left > 1)
        inputs.put(x, failed, inputs.take(bases.x, failed))
        return Poisons(replace(bases, x=x), bases.x, np.where(failed, 1.0, left))

    def _distances(self, x: Inputs) -> np.ndarray:
        """(members, rows)"""
        batches = inputs.batches(inputs.count(x), inputs.batch_size(x))
        return np.hstack([self._target.run(inputs.take(x, rows))[1][..., 0] for rows in batches])

    def _moved(self, x: Inputs, steps: int, rng: np.random.Generator) -> Inputs:
        target, goal = self._target, Goal(np.zeros(inputs.count(x), int), 2)
        if not target.has_gradients:
            return EditSearch(candidates=steps, beam=1).propose(target, Batch(x, goal, x), rng)
        threat, rule = target.continuous, ByteStep if is_keyed(target) else AutoStep
        region = threat.region(x)
        nearest = GradientSearch(target, region, rng).climb(region.centre, Loss(goal), rule, steps)
        return threat.realise(x, threat.snap(region, nearest))


def _views(member: keras.Model, head: _Distance, x: Inputs) -> tuple[keras.Model, keras.Model]:
    """Models of raw input that give the member's features, and `head`'s scores of them.

    The features are what the last layer reads. In a user's network they are its outputs.
    """
    parts = as_member(member)
    if parts is None:
        spec = input_spec(member) or spec_of(x)
        raw = tf.nest.map_structure(lambda part: keras.Input(part.shape[1:], dtype=part.dtype.name), spec)
        return member, keras.Model(raw, head(member(raw)))
    encoder, body = parts.encoder, parts.body
    hidden = body.layers[-1].input
    features, gauge = (
        Member(encoder, keras.Model(body.input, end, name="body"), member.name)
        for end in (hidden, head(hidden))
    )
    return features, gauge


def flipped(rows: Split, classes: int, share: float, rng: np.random.Generator, *, randomly: bool) -> Split:
    """Gives a random `share` of the rows the next class, or `randomly` any other.

    After Biggio et al., "Support Vector Machines Under Adversarial Label Noise".
    Random flips scatter, so with many classes the true one stays the commonest. Flips that agree do more harm.
    """
    chosen = rng.permutation(len(rows))[: round(share * len(rows))]
    y = rows.y.copy()
    y[chosen] = (y[chosen] + (rng.integers(1, classes, len(chosen)) if randomly else 1)) % classes
    return replace(rows, y=y)
