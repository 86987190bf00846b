"""How gradients are taken: through rounding, and quickly through the convolutions that a CPU is slow at."""

from typing import Any

import tensorflow as tf
from tensorflow.python.framework.ops import gradient_registry

STEPS = {"Round", "Rint", "Floor", "Ceil", "Sign", "StopGradient"}
_FEW_CHANNELS = 4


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
    by_kernel = tf.raw_ops.Conv2DBackpropFilter(
        input=padded,
        filter_sizes=kernel.shape,
        out_backprop=gradient,
        strides=op.get_attr("strides"),
        padding="VALID",
    )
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


@tf.RegisterGradient("MtdTfConv2D")
def _convolution_gradient(op: tf.Operation, gradient: tf.Tensor) -> list[tf.Tensor]:
    """A CPU's vector units idle on a gradient of few channels. Behind a stride, the same numbers come from an
    ordinary convolution with a channel for each place in the stride, several times as fast."""
    image, kernel = op.inputs
    by_image, by_kernel = gradient_registry.lookup("Conv2D")(op, gradient)
    _, stride, other_stride, _ = op.get_attr("strides")
    if not (_is_plain(op) and stride == other_stride > 1 and image.shape[3] <= _FEW_CHANNELS):
        return [by_image, by_kernel]
    *sizes, channels, filters = kernel.shape
    taps = [-(-size // stride) for size in sizes]
    kernel = tf.pad(
        kernel, [(0, tap * stride - size) for tap, size in zip(taps, sizes, strict=True)] + [(0, 0)] * 2
    )
    kernel = tf.reshape(kernel, (taps[0], stride, taps[1], stride, channels, filters))[::-1, :, ::-1]
    kernel = tf.reshape(tf.transpose(kernel, (0, 2, 5, 1, 3, 4)), (*taps, filters, stride**2 * channels))
    # One more place at the end covers the pixels that no window reached.
    border = [(0, 0), *((tap - 1, tap) for tap in taps), (0, 0)]
    spread = tf.nn.depth_to_space(tf.nn.conv2d(gradient, kernel, 1, border), stride)
    (top, _), (left, _) = _padding(op)
    return [spread[:, top : top + image.shape[1], left : left + image.shape[2]], by_kernel]
