"""Reads a traced network into nodes with sparse matrices, so that a bound on one unit costs only what it sees."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from mtd_tf.proofs.intervals import Interval, Operand, replayed
from mtd_tf.proofs.linear_ops import CONVOLUTIONS, MOVES, PER_VALUE, SPARE_TERMS, is_linear
from mtd_tf.proofs.propagation import Propagation
from mtd_tf.proofs.relaxations import (
    CURVES,
    Affine,
    Box,
    Largest,
    Matrix,
    Node,
    Product,
    Rectifier,
    Smooth,
    gathering,
)
from mtd_tf.threats.base import Cover

_MOST_ENTRIES = 2**24
"""In all matrices together: they then take up to 340 MB, and float32 numbers every value exactly."""
_POOLS = {"AvgPool", "AvgPool3D", "MaxPool", "MaxPool3D"}
_DENSE = {"MatMul": ("transpose_a", "transpose_b"), "BatchMatMulV2": ("adj_x", "adj_y")}


class Values(NamedTuple):
    """Of one operation, on a batch of one input: first as tensors, then as arrays."""

    operands: list[Any]
    """The centre stands for one that varies."""
    centres: list[Any]
    radii: list[Any]
    origins: list[Any]
    """Of an operation that moves values: the place of each among all varying operands, from 1, or else 0."""


def traced_values(bounds: Propagation) -> list[Values]:
    """In the graph of `bounds`: what its matrices are read from, or nothing if they would be too large."""
    return (
        [_step_values(op, operands, step.outputs) for op, operands, step in bounds.steps]
        if _fits(bounds)
        else []
    )


def _fits(bounds: Propagation, sizes: Sequence[int] | None = None) -> bool:
    """`sizes` are those of each step's output. Without them it goes by the trace, which may hide some."""
    total = 0
    for number, (op, _, step) in enumerate(bounds.steps):
        output = step.outputs[0]
        size = sizes[number] if sizes else math.prod(filter(None, output.centre.shape))
        if op.type in _POOLS:
            size *= math.prod(op.get_attr("ksize"))
        elif op.type in CONVOLUTIONS or op.type in _DENSE:
            size *= output.terms
        total += size * len(step.outputs)
    return total <= _MOST_ENTRIES


class MatrixNetwork:
    """A member as `nodes`, each after its operands. The first is the input and the last gives the logits.

    Args:
        bounds: The member's traced intervals.
        run: Gives `traced_values(bounds)` on the cover of one input.
        cover: Of any one input.
    """

    def __init__(self, bounds: Propagation, run: Callable[[Cover], list[Values]], cover: Cover) -> None:
        self._bounds, self._values = bounds, run
        self._unread: dict[Node, tuple[int, int]] = {}
        """The step and output behind each node of which only a box is known."""
        values = tf.nest.map_structure(np.asarray, run(cover))
        is_small = bool(values) and _fits(bounds, [step.centres[0].size for step in values])
        self.nodes = self._read(values, cover.low.size) if is_small else []
        """Empty if the member is too large, or its logits do not depend on its input."""

    def _read(self, values: list[Values], width: int) -> list[Node]:
        steps, start = self._bounds.steps, Node((), width)
        known, made = {id(self._bounds.start): start}, [start]
        uses = Counter(id(operand) for _, operands, _ in steps for operand in operands)
        for number, ((op, operands, step), found) in enumerate(zip(steps, values, strict=True)):
            varying = {at: known[id(one)] for at, one in enumerate(operands) if isinstance(one, Interval)}
            for index, output in enumerate(step.outputs):
                if not is_linear(op, operands):
                    node = _nonlinear(op, varying, found)
                elif node := _affine(op, varying, found, index, output.terms):
                    node = _fused(node, len(op.inputs)) if uses[id(operands[min(varying)])] == 1 else node
                if node is None:
                    node = Node((), found.centres[index].size)
                    self._unread[node] = number, index
                known[id(output)] = node
                made.append(node)
        if (end := known.get(id(self._bounds.end))) is None:
            return []
        needed = {start, end}
        for node in reversed(made):
            needed.update(node.operands if node in needed else ())
        self._unread = {node: place for node, place in self._unread.items() if node in needed}
        return [node for node in made if node in needed]

    def unread_boxes(self, cover: Cover) -> dict[Node, Box]:
        """What intervals say of the operations that have no planes, on the cover of one input."""
        values, boxes = self._values(cover) if self._unread else [], {}
        for node, (number, index) in self._unread.items():
            centre, radius = (np.ravel(part[index]).astype(float) for part in values[number][1:3])
            boxes[node] = Box(centre - radius, centre + radius)
        return boxes


def _step_values(op: tf.Operation, operands: list[Operand], outputs: Sequence[Interval]) -> Values:
    plain, origins = [one.centre if isinstance(one, Interval) else one for one in operands], []
    if op.type in MOVES and is_linear(op, operands):
        numbered, count = [*plain], 1
        for place in range(len(operands))[MOVES[op.type]]:
            numbered[place] = tf.zeros_like(plain[place], tf.float32)
            if isinstance(operands[place], Interval):
                numbers = tf.range(count, count := count + tf.size(plain[place]))
                numbered[place] = tf.reshape(tf.cast(numbers, tf.float32), tf.shape(plain[place]))
        origins = replayed(op, numbered, as_floats=True)
    return Values(plain, [out.centre for out in outputs], [out.radius for out in outputs], origins)


def _places(array: np.ndarray) -> np.ndarray:
    return np.arange(array.size, dtype=np.int32).reshape(array.shape)


def _affine(
    op: tf.Operation, varying: dict[int, Node], found: Values, index: int, terms: int
) -> Affine | None:
    """`None` for a linear operation that has no matrix here."""
    output, shifts, matrices = found.centres[index], [], []
    if not _has_channels_last(op):
        return None

    def per_value(array: Any) -> np.ndarray:
        return np.broadcast_to(array, output.shape).reshape(-1, 1)

    if op.type in MOVES:
        origins = per_value(found.origins[index]).astype(np.int32) - 1
        shifts.append(np.where(origins < 0, per_value(output), 0))
        for node in varying.values():
            matrices.append(gathering(np.where(origins < node.width, origins, -1), 1.0, node.width))
            origins = origins - node.width
    elif op.type in PER_VALUE:
        for place, operand in enumerate(found.operands):
            weight: Any = -1.0 if (op.type, place) in (("Sub", 1), ("Neg", 0)) else 1.0
            if place in varying:
                if op.type in ("Mul", "RealDiv"):
                    weight = np.float64(found.operands[1 - place]) ** (1 if op.type == "Mul" else -1)
                matrices.append(gathering(per_value(_places(operand)), per_value(weight), operand.size))
            elif op.type not in ("Mul", "RealDiv"):
                shifts.append(weight * per_value(operand))
    elif 0 in varying and (matrix := _weighted_sums(op, *found.operands)) is not None:
        matrices.append(matrix)
    else:
        return None
    parts = np.hstack([np.zeros((output.size, 1)), *shifts])
    bias, bias_size = parts.sum(axis=1), np.abs(parts).sum(axis=1)
    return Affine(tuple(varying.values()), output.size, matrices, bias, bias_size, terms + SPARE_TERMS)


def _weighted_sums(op: tf.Operation, x: np.ndarray, kernel: Any = None) -> Matrix | None:
    if op.type in _DENSE:
        turns_x, turns_kernel = map(op.get_attr, _DENSE[op.type])
        if turns_x or kernel.ndim != 2:
            return None
        weights = np.float64(kernel if turns_kernel else kernel.T)
        vectors = _places(x).reshape(-1, 1, x.shape[-1])
        return np.ascontiguousarray(weights) if len(vectors) == 1 else gathering(vectors, weights, x.size)
    if op.type in CONVOLUTIONS:
        *sizes, channels, filters = kernel.shape
        if channels != x.shape[-1] or (places := _windows(op, x, sizes)) is None:
            return None
        weights = kernel.reshape(-1, channels, filters).transpose(1, 2, 0)
        if op.type == "DepthwiseConv2dNative":
            return gathering(places[:, :, None], weights, x.size)
        places = places.swapaxes(1, 2).reshape(len(places), 1, -1)
        return gathering(places, kernel.reshape(-1, filters).T, x.size)
    if (places := _groups(op, x, kernel)) is None:
        return None
    return gathering(
        places, 1.0 if op.type == "Sum" else 1 / (places >= 0).sum(axis=1, keepdims=True), x.size
    )


def _groups(op: tf.Operation, x: np.ndarray, axes: Any = None) -> np.ndarray | None:
    """For a pooling or a reduction: the places that each output is made from."""
    if op.type in ("Sum", "Mean", "Max"):
        axes = np.unique(axes % x.ndim)
        grouped = np.moveaxis(_places(x), axes, range(-len(axes), 0))
        return grouped.reshape(-1, math.prod(x.shape[axis] for axis in axes))
    if op.type not in _POOLS or op.get_attr("ksize")[-1] > 1:
        return None
    places = _windows(op, x, op.get_attr("ksize")[1:-1])
    return None if places is None else places.reshape(-1, places.shape[-1])


def _has_channels_last(op: tf.Operation) -> bool:
    return "data_format" not in op.node_def.attr or op.get_attr("data_format").endswith(b"C")


def _windows(op: tf.Operation, x: np.ndarray, sizes: Sequence[int]) -> np.ndarray | None:
    """The places under a sliding window, or -1 for padding: (positions, channels, values in a window)."""
    padding, (first, *strides, last) = op.get_attr("padding"), op.get_attr("strides")
    if padding == b"EXPLICIT" or (first, last) != (1, 1) or not _has_channels_last(op):
        return None
    gaps = op.get_attr("dilations")[1:-1] if op.type in CONVOLUTIONS else [1] * len(sizes)
    spans, sides = (np.array(sizes) - 1) * gaps + 1, np.array(x.shape[1:-1])
    extra = np.maximum((sides - 1) // strides * strides + spans - sides, 0) * (padding == b"SAME")
    padded = np.pad(_places(x), [(0, 0), *((n // 2, n - n // 2) for n in extra), (0, 0)], constant_values=-1)
    views = np.lib.stride_tricks.sliding_window_view(padded, tuple(spans), tuple(range(1, x.ndim - 1)))
    chosen = views[tuple(slice(None, None, step) for step in (1, *strides, 1, *gaps))]
    return chosen.reshape(-1, x.shape[-1], math.prod(sizes))


def _fused(node: Affine, terms: int) -> Affine:
    """Folds a bias, a scaling or a reshaping into the linear operation before it."""
    (before, *others), matrix = node.operands, node.matrices[0]
    if (
        others
        or not isinstance(before, Affine)
        or isinstance(matrix, np.ndarray)
        or before.width != node.width
    ):
        return node
    if np.count_nonzero(scale := matrix.diagonal()) < matrix.nnz:
        return node
    return before.followed_by(scale, node.bias, node.bias_size, terms + SPARE_TERMS)


def _nonlinear(op: tf.Operation, varying: dict[int, Node], found: Values) -> Node | None:
    """`None` for an operation that has no planes here."""
    operands, output = tuple(varying.values()), found.centres[0]
    if op.outputs[0].dtype != tf.float32:
        return None
    if op.type in ("Max", "MaxPool", "MaxPool3D"):
        windows = _groups(op, *found.operands)
        return None if windows is None else Largest(operands, output.size, windows)
    if any(node.width != output.size for node in operands):
        return None
    if len(operands) > 1:
        return Product(operands, output.size) if op.type == "Mul" else None
    if op.type in CURVES:
        return Smooth(operands, output.size, CURVES[op.type])
    if op.type == "LeakyRelu":
        return Rectifier(operands, output.size, leak=op.get_attr("alpha"))
    shapes: dict[str, tuple[Any, ...]] = {"Relu": (), "Relu6": (0.0, 6.0), "Abs": (0.0, np.inf, -1.0)}
    if op.type in ("Maximum", "Minimum", "ClipByValue"):
        fixed = (one for place, one in enumerate(found.operands) if place not in varying)
        limits = [np.broadcast_to(np.float64(one), output.shape).ravel() for one in fixed]
        if op.type != "ClipByValue" or (0 in varying and (limits[0] <= limits[1]).all()):
            shapes[op.type] = (-np.inf, *limits) if op.type == "Minimum" else (*limits,)
    return Rectifier(operands, output.size, *shapes[op.type]) if op.type in shapes else None
