"""Bounds through operations whose extremes lie at the ends of their operands' intervals, or at known points.

The lines around an activation are those of Zhang et al., "Efficient Neural Network Robustness Certification with
General Activation Functions" (CROWN), and for smooth ones of Singh et al., "Fast and Effective Robustness
Certification".
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from typing import Any

import tensorflow as tf

from mtd_tf.proofs.intervals import Bounded, Interval, Operand, PassBack, replayed
from mtd_tf.threats.base import NoProof

_PIECEWISE_LINEAR = {"Relu", "Relu6", "LeakyRelu", "Abs", "Maximum", "Minimum", "ClipByValue"}
_SMOOTH = set("Sigmoid Tanh Erf Erfc Softplus Softsign Elu Selu Exp Expm1 Log Log1p Sqrt Rsqrt".split())  # noqa: SIM905
"""Each is monotone, and on any interval it is flattest at one of the ends."""
_RISING = {"Relu", "Relu6", "Maximum", "Minimum", "ClipByValue", "MaxPool", "MaxPool3D", "Max", "Min"}
_STEPS = {"Floor", "Ceil", "Round", "Rint", "Sign", "Greater", "GreaterEqual", "Less", "LessEqual"}
_TURN_AT_ZERO = {"Abs", "LeakyRelu", "Square", "Pow", "Reciprocal", "RealDiv"}
_OTHERS = {"Mul", "SelectV2", "SquaredDifference", "LogicalAnd", "LogicalOr", "LogicalNot"}
_KNOWN = _PIECEWISE_LINEAR | _SMOOTH | _RISING | _STEPS | _TURN_AT_ZERO | _OTHERS
_WAVES = {"Cos": 0.0, "Sin": math.pi / 2}
"""Where each peaks."""
_APPROXIMATED = _SMOOTH | {"Pow"}
APPROXIMATION_ERROR = 1e-5
"""Relative and absolute: far more than that of Eigen's and oneDNN's polynomials."""

Function = Callable[[tf.Tensor], tf.Tensor]


def through_nonlinear(op: tf.Operation, operands: Sequence[Operand], rounding: float) -> Bounded:
    varying = {place: operand for place, operand in enumerate(operands) if isinstance(operand, Interval)}
    if op.type == "BitwiseXor" and len(varying) == 1 and op.outputs[0].dtype == tf.uint8:
        ((place, pixels),) = varying.items()
        return Bounded([_xor(pixels, operands[1 - place])])
    if op.type in _WAVES and op.outputs[0].dtype == tf.float32:
        return _wave(varying[0], _WAVES[op.type], rounding)
    is_arithmetic = op.type not in _RISING | _STEPS | {"SelectV2"} and op.outputs[0].dtype.is_integer
    if op.type not in _KNOWN or is_arithmetic or (op.type in ("Pow", "Max", "Min") and 1 in varying):
        raise NoProof(f"uses the operation {op.type}, which has no bound", op)

    def at(*values: tf.Tensor) -> tf.Tensor:
        chosen = dict(enumerate(operands)) | dict(zip(varying, values, strict=True))
        return tf.cast(replayed(op, [*chosen.values()])[0], tf.float32)

    points = [_ends(operand, op.inputs[place].dtype) for place, operand in varying.items()]
    ends = [end for pair in points for end in pair if end.dtype.is_floating]
    if op.type in _TURN_AT_ZERO:
        points = [(*pair, tf.clip_by_value(tf.zeros_like(pair[0]), *pair)) for pair in points]
    if op.type in _RISING:
        values = low, high = tuple(at(*corner) for corner in zip(*points, strict=True))
    else:
        values = tuple(at(*corner) for corner in product(*points))
        low, high = reduce(tf.minimum, values), reduce(tf.maximum, values)
    if op.type == "SquaredDifference":
        first, second = (varying.get(place) or Interval(operands[place], 0.0) for place in (0, 1))
        meet = (first.ends[0] <= second.ends[1]) & (second.ends[0] <= first.ends[1])
        low = tf.where(meet, 0.0, low)
    error = APPROXIMATION_ERROR * (1 + tf.maximum(-low, high)) if op.type in _APPROXIMATED else 0.0
    output = Interval.between(low, high, rounding, error)
    pass_back = None
    if len(varying) == 1 and op.type in _PIECEWISE_LINEAR | _SMOOTH and op.outputs[0].dtype == tf.float32:
        ((place, operand),) = varying.items()
        if op.inputs[place].shape.as_list() == op.outputs[0].shape.as_list():
            kinks = None if op.type in _SMOOTH else _kinks(op, operands)
            pass_back = _between_lines(at, place, operand, output, kinks, rounding)
    return Bounded([output], pass_back, [*ends, *values])


def _ends(interval: Interval, dtype: tf.DType) -> tuple[tf.Tensor, tf.Tensor]:
    low, high = interval.ends
    if dtype.is_floating:
        return low, high
    least, most = (0, 1) if dtype.is_bool else (dtype.min, dtype.max)
    whole = (tf.clip_by_value(end, float(least), float(most)) for end in (tf.math.ceil(low), tf.floor(high)))
    return tuple(tf.cast(end, dtype) for end in whole)


def _xor(pixels: Interval, key: tf.Tensor) -> Interval:
    """Exact: from the highest bit down, take the wanted bit wherever an allowed value has it."""
    low, high, key = (tf.cast(part, tf.int32) for part in (*_ends(pixels, tf.uint8), key))

    def extreme(wanted: tf.Tensor) -> tf.Tensor:
        chosen = tf.zeros_like(low)
        for bit in (128, 64, 32, 16, 8, 4, 2, 1):
            is_set = tf.where(wanted & bit > 0, chosen + bit <= high, chosen + bit <= low)
            chosen += bit * tf.cast(is_set, tf.int32)
        return tf.cast(chosen ^ key, tf.float32)

    return Interval.between(extreme(key), extreme(255 - key), 0.0)


def _wave(x: Interval, peak: float, rounding: float) -> Bounded:
    """By Taylor's theorem, it stays within half the squared radius of its tangent."""
    height, slope = tf.cos(x.centre - peak), -tf.sin(x.centre - peak)
    bend = x.radius**2 / 2 + (APPROXIMATION_ERROR * (1 + x.size) if rounding else 0.0)
    reach = tf.abs(slope) * x.radius + bend
    low, high = tf.maximum(height - reach, -1.0), tf.minimum(height + reach, 1.0)
    y = Interval.between(low, high, rounding, APPROXIMATION_ERROR)

    def pass_back(slopes: list[tf.Tensor]) -> tuple[dict[int, tf.Tensor], list[tf.Tensor]]:
        (outer,), is_narrow = slopes, x.radius < 1
        by_tangent = outer * (height - y.centre) - tf.abs(outer) * bend
        gain = tf.where(is_narrow, by_tangent, -tf.abs(outer) * y.radius)
        return {0: tf.where(is_narrow, outer * slope, 0.0)}, [gain - tf.abs(outer) * APPROXIMATION_ERROR]

    return Bounded([y], pass_back, [reach])


def _kinks(op: tf.Operation, operands: Sequence[Operand]) -> list[Any]:
    limits = [operand for operand in operands if not isinstance(operand, Interval)]
    return limits or ([0.0, 6.0] if op.type == "Relu6" else [0.0])


def _between_lines(
    function: Function, place: int, x: Interval, y: Interval, kinks: list[Any] | None, rounding: float
) -> PassBack:
    """Whatever a line's slope, it is moved until it clears the function at the ends and the kinks. So a poor
    slope only loosens the bound."""

    def pass_back(slopes: list[tf.Tensor]) -> tuple[dict[int, tf.Tensor], list[tf.Tensor]]:
        (slope,), (low, high) = slopes, x.ends
        points = [low, high, *(tf.minimum(tf.maximum(kink, low), high) for kink in kinks or [])]
        values = [*map(function, points)]
        derivative = partial(_derivative, function)
        if kinks is None:
            first, second = derivative(low), derivative(high)
            lines = [0.999 * tf.where(tf.abs(first) < tf.abs(second), first, second)]
            error = 2 * APPROXIMATION_ERROR * (1 + y.size + x.radius)
        else:
            lines = [tf.math.divide_no_nan(values[1] - values[0], high - low), derivative(x.centre)]
            error = 0.0

        def gain(line: tf.Tensor) -> tf.Tensor:
            pairs = zip(points, values, strict=True)
            gaps = (value - y.centre - line * (point - x.centre) for point, value in pairs)
            slack = 8 * rounding * (y.size + tf.abs(line) * x.size) + error
            return reduce(tf.minimum, [slope * gap for gap in gaps]) - tf.abs(slope) * slack

        gains = [*map(gain, lines)]
        is_first = gains[0] >= gains[-1]
        line, best = (tf.where(is_first, found[0], found[-1]) for found in (lines, gains))
        return {place: slope * line}, [best]

    return pass_back


def _derivative(function: Function, point: tf.Tensor) -> tf.Tensor:
    point = tf.identity(point)
    return tf.gradients(function(point), point)[0]
