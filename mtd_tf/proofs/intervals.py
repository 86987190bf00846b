"""An interval around each value of a tensor, and how one operation passes it on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import tensorflow as tf

from mtd_tf.threats.base import NoProof

ROUNDING = 2.0**-23
"""Twice float32's relative error in one operation: once for the model's arithmetic, and once for ours."""


@dataclass(frozen=True)
class Interval:
    """Whatever allowed input is sent, each value lies within `radius` of `centre`. Both are float32."""

    centre: tf.Tensor
    radius: tf.Tensor
    terms: int = 0
    """How long the sum is that ends here. A fused kernel may start that sum from a later bias."""

    @classmethod
    def between(cls, low: tf.Tensor, high: tf.Tensor, rounding: float, error: Any = 0.0) -> Self:
        centre = (low + high) * 0.5
        if not rounding:
            return cls(centre, high - centre)
        return cls(centre, high - centre + 4 * rounding * tf.maximum(-low, high) + error)

    @property
    def ends(self) -> tuple[tf.Tensor, tf.Tensor]:
        return self.centre - self.radius, self.centre + self.radius

    @property
    def size(self) -> tf.Tensor:
        """The largest magnitude that each value can have."""
        return tf.abs(self.centre) + self.radius


Operand = Interval | tf.Tensor
"""A plain tensor does not depend on the input."""

PassBack = Callable[[list[tf.Tensor]], tuple[dict[int, tf.Tensor], list[tf.Tensor]]]
"""From a slope for each output to a slope for some inputs, by their place, and a `gain` for each output, such that

    sum(slope * (output - its centre)) >= sum(input's slope * (input - its centre)) + sum(gain)
"""


@dataclass(frozen=True)
class Bounded:
    """What one operation makes of its operands' intervals."""

    outputs: Sequence[Interval]
    pass_back: PassBack | None = None
    """`None` where nothing is known of the outputs but their intervals."""
    must_be_finite: Sequence[tf.Tensor] = ()
    """A maximum or a ReLU would hide NaN in these."""


def replayed(op: tf.Operation, operands: Sequence[tf.Tensor], *, as_floats: bool = False) -> list[tf.Tensor]:
    """The same operation on other tensors. Private attributes stay behind, since they may swap its gradient."""
    attributes = {name: value for name, value in op.node_def.attr.items() if not name.startswith("_")}
    if as_floats:
        floats = tf.compat.v1.AttrValue(type=tf.float32.as_datatype_enum)
        attributes |= dict.fromkeys(attributes.keys() & {"T", "Tparams"}, floats)
    return list(op.graph.create_op(op.type, operands, attrs=attributes).outputs)


def row_size(tensor: tf.Tensor, op: tf.Operation) -> int:
    """No sum within one input's values is longer than this."""
    if tensor.shape.rank is None or sum(size is None for size in tensor.shape) > 1:
        raise NoProof("has an unknown shape", op)
    return tf.TensorShape([size or 1 for size in tensor.shape]).num_elements()
