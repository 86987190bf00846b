"""Bounds through operations that are linear in what depends on the input.

A float32 sum of n products is off by at most n roundings of the sum of their magnitudes, in whatever order it is
taken (Higham, "Accuracy and Stability of Numerical Algorithms"). Each radius includes that.
"""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from mtd_tf.proofs.intervals import Bounded, Interval, Operand, replayed, row_size

_FIRST, _ALL = slice(1), slice(None)
MOVES = {
    **dict.fromkeys(
        """Reshape Squeeze ExpandDims Transpose Slice StridedSlice Pad MirrorPad Tile BroadcastTo GatherV2
        ReverseV2 SplitV Unpack SpaceToDepth DepthToSpace SpaceToBatchND BatchToSpaceND
        ResizeNearestNeighbor""".split(),  # noqa: SIM905
        _FIRST,
    ),
    "Pack": _ALL,
    "ConcatV2": slice(-1),
    "PadV2": slice(0, None, 2),
    "Split": slice(1, None),
    "SelectV2": slice(1, None),
}
"""Operations that only move values about, and which operands hold those values."""
_SUMS = {
    **dict.fromkeys(("Add", "AddV2", "AddN", "BiasAdd", "Sub", "Neg"), _ALL),
    **dict.fromkeys(("Sum", "Mean", "AvgPool", "AvgPool3D", "ResizeBilinear"), _FIRST),
}
CONVOLUTIONS = {"Conv2D", "Conv3D", "DepthwiseConv2dNative"}
_PRODUCTS = {"MatMul", "BatchMatMulV2", "Einsum", "Mul", "RealDiv", *CONVOLUTIONS}
PER_VALUE = {"Add", "AddV2", "AddN", "BiasAdd", "Sub", "Neg", "Mul", "RealDiv"}
SPARE_TERMS = 4


def is_linear(op: tf.Operation, operands: Sequence[Operand]) -> bool:
    varying = {place for place, operand in enumerate(operands) if isinstance(operand, Interval)}
    if op.type not in MOVES and op.outputs[0].dtype != tf.float32:  # Integers wrap around.
        return False
    if op.type in _PRODUCTS:
        return len(operands) == 2 and varying in ({0}, {0} if op.type == "RealDiv" else {1})
    return op.type in MOVES | _SUMS and varying <= set(range(len(operands))[(MOVES | _SUMS)[op.type]])


def through_linear(op: tf.Operation, operands: Sequence[Operand], rounding: float) -> Bounded:
    varying = {place: operand for place, operand in enumerate(operands) if isinstance(operand, Interval)}
    summed = range(len(operands))[(MOVES | _SUMS).get(op.type, slice(0))]
    fixed = {place: tf.cast(operands[place], tf.float32) for place in summed if place not in varying}

    def run(values: dict[int, tf.Tensor]) -> list[tf.Tensor]:
        chosen = [values.get(place, operand) for place, operand in enumerate(operands)]
        return replayed(op, chosen, as_floats=True)

    def spread(values: dict[int, tf.Tensor]) -> list[tf.Tensor]:
        """The operation with every sign made positive."""
        if op.type in _PRODUCTS:
            return run({place: tf.abs(operands[place]) for place in {0, 1} - values.keys()} | values)
        return [sum(values.values())] if op.type in ("Sub", "Neg") else run(values)

    # Copies give each operand a separate slope, even where one is made from the other.
    centres = {place: tf.identity(operand.centre) for place, operand in varying.items()}
    outputs = run(fixed | centres)
    radii = {place: operand.radius for place, operand in varying.items()}
    zeros = {place: tf.zeros_like(operand) for place, operand in fixed.items()}
    if op.type in MOVES:
        slack, widths = [0.0] * len(outputs), run(zeros | radii)
        terms = max(operand.terms for operand in varying.values())
    elif not rounding:
        slack, terms = [0.0], 0
        shapes = [centre.shape.as_list() for centre in centres.values()]
        is_shifted = op.type in PER_VALUE - _PRODUCTS and shapes == [outputs[0].shape.as_list()]
        widths = [*radii.values()] if is_shifted else spread(zeros | radii)
    else:
        terms = _terms(op, varying)
        sizes = {place: operand.size for place, operand in varying.items()}
        sizes |= {place: tf.abs(operand) for place, operand in fixed.items()}
        if op.type == "ResizeBilinear":
            # It subtracts neighbours before it weighs them, so one of little weight still adds its whole error.
            sizes[0] = tf.zeros_like(sizes[0]) + tf.reduce_max(sizes[0], (1, 2), keepdims=True)
        errors = {at: _error_share(op, terms, size, at, rounding) * size for at, size in sizes.items()}
        slack = spread(errors)
        widths = spread({place: error + radii.get(place, 0.0) for place, error in errors.items()})

    def pass_back(slopes: list[tf.Tensor]) -> tuple[dict[int, tf.Tensor], list[tf.Tensor]]:
        found = tf.gradients(outputs, [*centres.values()], slopes, unconnected_gradients="zero")
        # The slopes are sums too, of at most one term for each output.
        share = tf.math.expm1(rounding * (SPARE_TERMS + sum(map(_values_in_a_row, outputs))))
        margins = (error + share * width for error, width in zip(slack, widths, strict=True))
        gains = [-tf.abs(slope) * margin for slope, margin in zip(slopes, margins, strict=True)]
        return dict(zip(centres, map(tf.convert_to_tensor, found), strict=True)), gains

    return Bounded([Interval(*pair, terms) for pair in zip(outputs, widths, strict=True)], pass_back)


def _values_in_a_row(tensor: tf.Tensor) -> Any:
    """Or in the whole batch, where that is unclear."""
    sizes = [] if tensor.shape.rank is None else tensor.shape.as_list()
    return math.prod(filter(None, sizes)) if sizes.count(None) == 1 else tf.cast(tf.size(tensor), tf.float32)


def _terms(op: tf.Operation, varying: dict[int, Interval]) -> int:
    """How many roundings one output can have been through."""
    if op.type in PER_VALUE:
        return len(op.inputs) + max(operand.terms for operand in varying.values())
    place = min(varying)
    if op.type.startswith("AvgPool"):
        return math.prod(op.get_attr("ksize"))
    if op.type == "ResizeBilinear":  # Three interpolations, whose weights come from rounded positions.
        return 24 + 2 * sum(filter(None, op.inputs[0].shape[1:3]))
    if op.type in ("MatMul", "BatchMatMulV2") and place == 0:
        is_turned = op.get_attr("transpose_b" if op.type == "MatMul" else "adj_y")
        return op.inputs[1].shape[-1 if is_turned else -2] or row_size(op.inputs[0], op)
    if op.type in CONVOLUTIONS and place == 0:
        return row_size(op.inputs[1], op) // op.inputs[1].shape[-1]
    if op.type in ("Sum", "Mean"):
        return row_size(op.inputs[0], op) // row_size(op.outputs[0], op)
    return row_size(op.inputs[place], op)


def _error_share(op: tf.Operation, terms: int, size: tf.Tensor, place: int, rounding: float) -> Any:
    if op.type == "MatMul" and place == 0 and not op.get_attr("transpose_a"):
        # Adding zero is exact, and behind a ReLU most values are.
        terms = tf.math.count_nonzero(size, axis=1, keepdims=True, dtype=tf.float32)
    return tf.math.expm1(rounding * (terms + SPARE_TERMS))
