"""How gradients with respect to an input are taken: through rounding, and quickly through a first convolution."""

from typing import Any

import tensorflow as tf
from tensorflow.python.framework.ops import gradient_registry

STEPS = {"Round", "Rint", "Floor", "Ceil", "Sign", "StopGradient"}
_FEW_CHANNELS = 4


def input_gradients(graph: tf.Graph) -> Any:
    """A context in which rounding passes gradients on unchanged, which is Athalye et al.'s BPDA."""
    return graph.gradient_override_map(dict.fromkeys(STEPS, "Identity") | {"Conv2D": "MtdTfConv2D"})


@tf.RegisterGradient("MtdTfConv2D")
def _convolution_gradient(op: tf.Operation, gradient: tf.Tensor) -> list[tf.Tensor]:
    """A CPU's vector units idle on a gradient of few channels. Behind a stride, the same numbers come from an
    ordinary convolution with a channel for each place in the stride, several times as fast."""
    image, kernel = op.inputs
    by_image, by_kernel = gradient_registry.lookup("Conv2D")(op, gradient)
    _, stride, other_stride, _ = op.get_attr("strides")
    is_usual = (op.get_attr("data_format"), op.get_attr("dilations"), stride) == (
        b"NHWC",
        [1] * 4,
        other_stride,
    )
    is_known = image.shape[1:].is_fully_defined() and op.get_attr("padding") != b"EXPLICIT"
    if not (is_usual and is_known and stride > 1 and image.shape[3] == kernel.shape[2] <= _FEW_CHANNELS):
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
    top, left = (
        max(0, (op.outputs[0].shape[axis] - 1) * stride + sizes[axis - 1] - image.shape[axis]) // 2
        for axis in (1, 2)
    )
    return [spread[:, top : top + image.shape[1], left : left + image.shape[2]], by_kernel]
