"""The one gradient ascent loop. Every projected gradient attack, and adversarial training, is a step rule in it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from mtd_tf.threats.geometry import Region


@dataclass(frozen=True)
class Feedback:
    """What the model says at one point for each row."""

    gradient: Any
    is_done: np.ndarray | None = None
    """The rows that need no further step."""


class StepRule(ABC):
    """Turns feedback into the next point. Whatever it keeps for each row goes in `state`."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.state: dict[str, np.ndarray] = {}

    @abstractmethod
    def step(self, z: Any, region: Region, feedback: Any, number: int) -> Any: ...


class GradientStep(StepRule):
    """The step of FGSM, BIM and PGD: `size` radii along the gradient, or ever less if it `decays`."""

    def __init__(self, steps: int, size: float, *, decays: bool = False) -> None:
        super().__init__(steps)
        self.size, self.decays = size, decays

    def step(self, z: Any, region: Region, feedback: Feedback, number: int) -> Any:
        size = self.size * (1 - number / self.steps) ** 2 if self.decays else self.size
        moved = region.gradient_step(z, tf.convert_to_tensor(feedback.gradient), size)
        return moved.numpy() if tf.executing_eagerly() else moved


def ascend(
    start: Any, region: Region, rule: StepRule, evaluate: Callable[[Any, Region, Any], Feedback]
) -> tuple[Any, Any]:
    """Climbs from `start`, and drops each row once it is done. Where none ever is, it also runs in a graph.

    Args:
        start: A point of `region` for each row.
        region: Where the rows may go.
        rule: How they step, and how often.
        evaluate: From the points of the rows that are left, their region and their index in `start`.

    Returns:
        The index of the rows that are left, and their last points, which have not been evaluated.
    """
    z, rows = start, slice(None)
    for number in range(rule.steps):
        feedback = evaluate(z, region, rows)
        z = rule.step(z, region, feedback, number)
        if feedback.is_done is not None and feedback.is_done.any():
            left = ~feedback.is_done
            z, region, rows = z[left], region.take(left), np.arange(len(start))[rows][left]
            rule.state = {name: values[left] for name, values in rule.state.items()}
            if not len(z):
                break
    return rows, z


def margin_gradient(logits: tf.Tensor, up: tf.Tensor, down: tf.Tensor, sharpness: Any) -> tf.Tensor:
    """The derivative, by each logit, of a soft maximum over the classes `up` less one over those `down`.

    With the true class down and the others up, this points the same way as the cross-entropy's derivative at
    sharpness 1, and as the margin's at high sharpness. Unlike the cross-entropy's, it never underflows.
    """

    def shares(mask: tf.Tensor) -> tf.Tensor:
        return tf.where(mask, tf.nn.softmax(tf.where(mask, sharpness * logits, -1e30)), 0.0)

    return shares(up) - shares(down)


def margins(logits: np.ndarray, up: np.ndarray, down: np.ndarray) -> np.ndarray:
    """The largest logit among the classes `up`, less the largest among those `down`."""
    return np.where(up, logits, -np.inf).max(axis=-1) - np.where(down, logits, -np.inf).max(axis=-1)
