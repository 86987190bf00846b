"""The one gradient ascent loop. Every projected gradient attack, and adversarial training, is a step rule in it.

Its gradients pass through rounding, and quickly through the convolutions that a CPU is slow at.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.ops import gradient_registry

from mtd_tf.threats.geometry import Region

STEPS = {"Round", "Rint", "Floor", "Ceil", "Sign", "StopGradient"}
_FEW_CHANNELS = 4
_SMALL_WINDOW = 3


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


def input_gradients(graph: tf.Graph) -> Any:
    """A context in which rounding passes gradients on unchanged, which is Athalye et al.'s BPDA."""
    return graph.gradient_override_map(dict.fromkeys(STEPS, "Identity") | {"Conv2D": "MtdTfConv2D"})


def weight_gradients(graph: tf.Graph) -> Any:
    """A context for a forward pass that is trained on."""
    return graph.gradient_override_map({"Conv2D": "MtdTfSmallConv2D"})


@tf.RegisterGradient("MtdTfSmallConv2D")
def _small_map_gradient(op: tf.Operation, gradient: tf.Tensor) -> list[tf.Tensor]:
    """oneDNN has only a reference kernel, 200 times slower, for the weights of a window that is larger than its
    input, as at the end of a ResNet on small images. An input that is already padded avoids it."""
    image, kernel = op.inputs
    by_image, by_kernel = gradient_registry.lookup("Conv2D")(op, gradient)
    if not _is_plain(op) or all(image.shape[axis] >= kernel.shape[axis - 1] for axis in (1, 2)):
        return [by_image, by_kernel]
    padded = tf.pad(image, [(0, 0), *_padding(op), (0, 0)])
    strides = op.get_attr("strides")
    by_kernel = tf.compat.v1.nn.conv2d_backprop_filter(padded, kernel.shape, gradient, strides, "VALID")
    return [by_image, by_kernel]


def _is_plain(op: tf.Operation) -> bool:
    image, kernel = op.inputs
    return (
        (op.get_attr("data_format"), op.get_attr("dilations")) == (b"NHWC", [1] * 4)
        and op.get_attr("padding") != b"EXPLICIT"
        and image.shape[1:].is_fully_defined()
        and image.shape[3] == kernel.shape[2]
    )


def _padding(op: tf.Operation) -> list[tuple[int, int]]:
    """What a plain convolution adds before and after its input, down and across."""
    (image, kernel), strides = op.inputs, op.get_attr("strides")
    totals = (
        max(0, (op.outputs[0].shape[axis] - 1) * strides[axis] + kernel.shape[axis - 1] - image.shape[axis])
        for axis in (1, 2)
    )
    return [(total // 2, total - total // 2) for total in totals]


def _one_channel_gradient(op: tf.Operation, gradient: tf.Tensor) -> tf.Tensor:
    """One matrix product gives a plane for each place in the window. Shifted, they add up to the gradient."""
    image, kernel = op.inputs
    height, width, _, filters = kernel.shape
    planes = tf.matmul(
        tf.reshape(kernel, (-1, filters)), tf.reshape(gradient, (-1, filters)), transpose_b=True
    )
    planes = tf.unstack(tf.reshape(planes, (height * width, -1, *op.outputs[0].shape[1:3])))
    shifts = (
        [(0, 0), (down, height - 1 - down), (across, width - 1 - across)]
        for down, across in np.ndindex(height, width)
    )
    (top, _), (left, _) = _padding(op)
    return tf.add_n([*map(tf.pad, planes, shifts)])[
        :, top : top + image.shape[1], left : left + image.shape[2], None
    ]


@tf.RegisterGradient("MtdTfConv2D")
def _convolution_gradient(op: tf.Operation, gradient: tf.Tensor) -> list[tf.Tensor]:
    """A CPU's vector units idle on a gradient of few channels. Behind a stride, the same numbers come from an
    ordinary convolution with a channel for each place in the stride, several times as fast."""
    image, kernel = op.inputs
    by_image, by_kernel = gradient_registry.lookup("Conv2D")(op, gradient)
    _, stride, other_stride, _ = op.get_attr("strides")
    if (
        _is_plain(op)
        and stride == other_stride == image.shape[3] == 1
        and max(kernel.shape[:2]) <= _SMALL_WINDOW
    ):
        return [_one_channel_gradient(op, gradient), by_kernel]
    if not (_is_plain(op) and stride == other_stride > 1 and image.shape[3] <= _FEW_CHANNELS):
        return [by_image, by_kernel]
    *sizes, channels, filters = kernel.shape
    taps = [-(-size // stride) for size in sizes]
    missing = [(0, tap * stride - size) for tap, size in zip(taps, sizes, strict=True)]
    kernel = tf.pad(kernel, [*missing, (0, 0), (0, 0)])
    kernel = tf.reshape(kernel, (taps[0], stride, taps[1], stride, channels, filters))[::-1, :, ::-1]
    kernel = tf.reshape(tf.transpose(kernel, (0, 2, 5, 1, 3, 4)), (*taps, filters, stride**2 * channels))
    # One more place at the end covers the pixels that no window reached.
    border = [(0, 0), *((tap - 1, tap) for tap in taps), (0, 0)]
    spread = tf.nn.depth_to_space(tf.nn.conv2d(gradient, kernel, 1, border), stride)
    (top, _), (left, _) = _padding(op)
    return [spread[:, top : top + image.shape[1], left : left + image.shape[2]], by_kernel]
