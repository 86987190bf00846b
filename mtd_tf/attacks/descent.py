"""The one descent loop, behind FGSM, BIM, PGD and adversarial training."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from cleverhans.tf2.utils import clip_eta, optimize_linear

from mtd_tf.threats.base import Region

Bounds = tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]


def bounds_of(region: Region) -> Bounds:
    return region.centre, region.low, region.high, region.radius


def descend(
    gradient: Callable[[tf.Tensor, tf.Tensor, Any], tuple[tf.Tensor, Any]],
    start: tf.Tensor,
    bounds: Bounds,
    *,
    steps: tf.Tensor | int,
    step_size: tf.Tensor | float,
    norm: str,
    state: Any = (),
    decays: bool = False,
) -> tf.Tensor:
    """In a graph: climbs by `step_size` radii a step, or ever less if it `decays`, inside the bounds.

    `gradient(z, step, state)` gives the slope, and the state for its next call.
    """
    centre, low, high, radius = bounds
    order, stride = np.inf if norm == "linf" else 2, step_size * radius

    def advance(step: tf.Tensor, z: tf.Tensor, state: Any) -> tuple[tf.Tensor, tf.Tensor, Any]:
        slope, state = gradient(z, step, state)
        if norm == "l2":
            # CleverHans guards its division with 1e-12, which would swallow a small gradient.
            axes = list(range(1, slope.shape.rank))
            slope = tf.math.divide_no_nan(slope, tf.reduce_max(tf.abs(slope), axes, keepdims=True))
        left = 1 - tf.cast(step / steps, tf.float32)
        moved = z + optimize_linear(slope, stride * left**2 if decays else stride, order)
        if norm == "l2":
            moved = centre + clip_eta(moved - centre, order, radius)
        return step + 1, tf.ensure_shape(tf.minimum(tf.maximum(moved, low), high), z.shape), state

    return tf.while_loop(lambda step, *_: step < steps, advance, (0, start, state), parallel_iterations=1)[1]


def contest(logits: tf.Tensor, up: tf.Tensor, down: tf.Tensor, sharpness: tf.Tensor | float) -> tf.Tensor:
    """The derivative, by each logit, of a soft maximum over the classes `up` less one over those `down`.

    With the true class down and the others up, this points the same way as the cross-entropy's derivative at
    sharpness 1, and as the margin's at high sharpness. Unlike the cross-entropy's, it never underflows.
    """

    def shares(mask: tf.Tensor) -> tf.Tensor:
        return tf.where(mask, tf.nn.softmax(tf.where(mask, sharpness * logits, -1e30)), 0.0)

    return shares(up) - shares(down)
