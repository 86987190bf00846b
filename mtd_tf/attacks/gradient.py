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

    It follows the members' summed cross-entropy. That is taken in a form that cannot underflow,
    so a confident model does not pass for a robust one.

    Args:
        steps: How many steps to take.
        step_size: Each step, as a share of the budget. `None`: 2.5 / `steps`, and at least a quarter.
        random_start: Start from a random allowed input.
        stop_early: Leave an input alone once it fools every member there is. To transfer it, go on.
        decays: Shrink the step toward zero. From a `step_size` of 1, half as many steps then do as well.
    """

    name = "pgd"
    steps: int = 40
    step_size: float | None = None
    random_start: bool = True
    stop_early: bool = True
    decays: bool = False

    def propose(self, target: Target, batch: Batch, rng: np.random.Generator) -> Inputs:
        assert self.members is not None
        region = target.continuous.region(batch.x)
        sign = 1 if batch.goal.wanted is None else -1
        arguments = (
            region.random_point(rng) if self.random_start else region.centre,
            bounds_of(region),
            batch.goal.sides(),
            np.array([np.isin(self.members, self.aimed(rng)) for _ in range(self.steps)]),
            np.array([self.step_size or np.clip(2.5 / self.steps, 0.25, 1), sign], np.float32),
        )
        members = tuple(target.members[place] for place in self.members)
        # Under L2, making a real input of a point may move it back across the boundary.
        stops = self.stop_early and len(members) == target.n and region.norm == "linf"
        key = (PGD, members, region.norm, self.aim == "redrawn" and len(members) > 1, stops, self.decays)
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


def _loop(members: tuple[Member, ...], norm: str, redraws: bool, stops: bool, decays: bool) -> Any:
    probes = [member.probe for member in members]

    def run(
        start: tf.Tensor, bounds: Bounds, sides: Any, schedule: tf.Tensor, options: tf.Tensor
    ) -> tf.Tensor:
        step_size, sign = options[0], options[1]

        def pull(place: int, z: tf.Tensor, sides: Any) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
            """A member's gradient, the logarithm of the factor that makes it the cross-entropy's, its margin."""
            sharpness = members[place].own_sharpness
            logits, taps = probes[place](z, *sides, tf.constant(sharpness))
            up, down = (tf.where(side, sharpness * logits, -1e30) for side in sides)
            factor = tf.math.log_sigmoid(sign * (tf.reduce_logsumexp(up, 1) - tf.reduce_logsumexp(down, 1)))
            taps = tf.where(tf.math.is_finite(taps), taps, 0.0)
            return members[place].to_search_space(taps), factor, tf.reduce_max(up, 1) - tf.reduce_max(down, 1)

        def on_one(z: tf.Tensor, step: tf.Tensor, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            branches = [lambda place=place: pull(place, z, sides)[0] for place in range(len(members))]
            drawn = tf.argmax(tf.cast(schedule[step], tf.int32), output_type=tf.int32)
            return tf.switch_case(drawn, branches), rows

        def on_all(z: tf.Tensor, step: tf.Tensor, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            def slope_and_rows() -> tuple[tf.Tensor, tf.Tensor]:
                open_z, *open_sides = (tf.gather(part, rows) for part in (z, *sides))
                slopes, factors, margins = zip(
                    *(pull(p, open_z, open_sides) for p in range(len(members))), strict=True
                )
                goes_on = tf.reduce_min(margins, axis=0) <= (1e-3 if stops else np.inf)
                weights = tf.nn.softmax(factors, axis=0) * tf.cast(goes_on, tf.float32)
                weights = tf.reshape(weights, (len(members), -1, *(1,) * (z.shape.rank - 1)))
                total = tf.add_n([weights[place] * slope for place, slope in enumerate(slopes)])
                return tf.math.unsorted_segment_sum(total, rows, tf.shape(z)[0]), tf.boolean_mask(
                    rows, goes_on
                )

            return tf.cond(tf.size(rows) > 0, slope_and_rows, lambda: (tf.zeros_like(z), rows))

        steps, every = tf.shape(schedule)[0], tf.range(tf.shape(start)[0])
        return descend(
            on_one if redraws else on_all,
            start,
            bounds,
            steps=steps,
            step_size=step_size,
            norm=norm,
            state=every,
            decays=decays,
        )

    return run
