"""FGSM, BIM and PGD: CleverHans's steps, in one compiled loop."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from mtd_tf.attacks.base import AimedAttack, Batch
from mtd_tf.attacks.descent import Bounds, bounds_of, descend
from mtd_tf.attacks.member import Member
from mtd_tf.attacks.target import Target
from mtd_tf.defense.classifiers import spec_of
from mtd_tf.inputs import Inputs


@dataclass(frozen=True, kw_only=True)
class PGD(AimedAttack):
    """Madry et al., "Towards Deep Learning Models Resistant to Adversarial Attacks", in the threat's norm.

    It follows the members' summed cross-entropy. That is taken on scaled logits, in a form that cannot
    underflow, so a confident model does not pass for a robust one.

    Args:
        steps: How many steps to take.
        step_size: Each step, as a share of the budget. `None`: 2.5 / `steps`.
        random_start: Start from a random allowed input.
    """

    name = "pgd"
    steps: int = 40
    step_size: float | None = None
    random_start: bool = True

    def propose(self, target: Target, batch: Batch, rng: np.random.Generator) -> Inputs:
        assert self.members is not None
        region = target.continuous.region(batch.x)
        sign = 1 if batch.goal.wanted is None else -1
        arguments = (
            region.random_point(rng) if self.random_start else region.centre,
            bounds_of(region),
            batch.goal.sides(),
            np.array([np.isin(self.members, self.aimed(rng)) for _ in range(self.steps)]),
            np.array([self.step_size or min(1, 2.5 / self.steps), sign], np.float32),
        )
        members = tuple(target.members[place] for place in self.members)
        key = (PGD, members, region.norm, self.aim == "redrawn")
        if key not in target.compiled:
            specs = [spec_of(argument) for argument in arguments]
            target.compiled[key] = tf.function(_loop(*key[1:]), input_signature=specs, autograph=False)
        return target.continuous.realise(batch.x, region.project(target.compiled[key](*arguments).numpy()))


@dataclass(frozen=True, kw_only=True)
class BIM(PGD):
    """Kurakin et al., "Adversarial Examples in the Physical World"; also called IGSM. PGD from the clean input."""

    name = "bim"
    random_start: bool = False


@dataclass(frozen=True, kw_only=True)
class FGSM(BIM):
    """Goodfellow et al., "Explaining and Harnessing Adversarial Examples". One step of the whole budget."""

    name = "fgsm"
    steps: int = 1


def _loop(members: tuple[Member, ...], norm: str, redraws: bool) -> Any:
    probes = [member.probe for member in members]

    def run(
        start: tf.Tensor, bounds: Bounds, sides: Any, schedule: tf.Tensor, options: tf.Tensor
    ) -> tf.Tensor:
        step_size, sign = options[0], options[1]

        def pull(place: int, z: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            """A member's gradient, and the logarithm of the factor that makes it the cross-entropy's."""
            logits, taps = probes[place](z, *sides, tf.constant(1.0))
            up, down = (tf.reduce_logsumexp(tf.where(side, logits, -1e30), axis=1) for side in sides)
            return members[place].to_search_space(taps), tf.math.log_sigmoid(sign * (up - down))

        def gradient(z: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
            if redraws or len(members) == 1:
                branches = [lambda place=place: pull(place, z)[0] for place in range(len(members))]
                drawn = tf.argmax(tf.cast(schedule[step], tf.int32), output_type=tf.int32)
                return tf.switch_case(drawn, branches) if len(members) > 1 else branches[0]()
            slopes, factors = zip(*(pull(place, z) for place in range(len(members))), strict=True)
            weights = tf.reshape(
                tf.nn.softmax(factors, axis=0), (len(members), -1, *(1,) * (z.shape.rank - 1))
            )
            return tf.add_n([weights[place] * slope for place, slope in enumerate(slopes)])

        return descend(gradient, start, bounds, steps=tf.shape(schedule)[0], step_size=step_size, norm=norm)

    return run
