"""A proof is of one input, whatever else is sent with it. So no operation may look across the batch.

In a traced graph only the batch has an unknown size, which shows the axis that the rows lie along.
"""

import math
from collections.abc import Iterable
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.tensor_util import try_evaluate_constant

from mtd_tf.threats.base import NoProof

_READS_SIZE = {"Shape", "ShapeN", "Size"}
_MOVES_SIZES = {"StridedSlice", "Unpack", "Pack", "ConcatV2", "GatherV2", "Identity", "Cast"}
_SHAPE_ARITHMETIC = {*_MOVES_SIZES, "Prod", "Mul"}
_SHAPE_OPERAND = {"Reshape": 1, "BroadcastTo": 1, "Tile": 1, "Fill": 0}
_AXIS_OPERAND = {"ConcatV2": -1, "Split": 0, "SplitV": 2, "GatherV2": 2, "ReverseV2": 1}
_CONTRACTIONS = {"MatMul", "BatchMatMulV2", "Einsum"}
_WINDOWS = ("Conv", "Depthwise", "AvgPool", "MaxPool", "Resize", "SpaceTo", "BatchTo", "DepthTo")
_MIXES = "may make an answer depend on the rest of its batch"


def refuse_mixed_rows(ops: Iterable[tf.Operation], source: tf.Tensor) -> None:
    """Raises `NoProof` unless `ops`, which follow `source` in order, treat each row alone and all rows alike."""
    # For each tensor that has the rows: how many entries of its unknown axis belong to one input.
    folds: dict[Any, int] = {source.ref(): 1}
    sizes: set[Any] = set()
    for op in ops:
        with_rows = [tensor for tensor in op.inputs if tensor.ref() in folds]
        sized = {place for place, tensor in enumerate(op.inputs) if tensor.ref() in sizes}
        if not with_rows and not sized:
            continue
        if op.type == "IdentityN":
            pairs = [(tensor.ref(), copy.ref()) for tensor, copy in zip(op.inputs, op.outputs, strict=True)]
            folds |= {copy: folds[tensor] for tensor, copy in pairs if tensor in folds}
            sizes |= {copy for tensor, copy in pairs if tensor in sizes}
            continue
        if op.type == "Reshape":
            _infer_width(op.outputs[0])
        is_whole = all(tensor.dtype.is_integer for tensor in op.outputs)
        if op.type in _READS_SIZE or (op.type in _SHAPE_ARITHMETIC and is_whole and not with_rows):
            sizes |= {tensor.ref() for tensor in op.outputs if try_evaluate_constant(tensor) is None}
            continue
        if sized - {_SHAPE_OPERAND.get(op.type)} or (op.type in _CONTRACTIONS and len(with_rows) > 1):
            raise NoProof(_MIXES, op)
        axes = [_row_axis(tensor, op) for tensor in op.outputs]
        if any(_crosses(op, tensor) for tensor in with_rows):
            raise NoProof(_MIXES, op)
        if op.type == "Tile" and not with_rows and op.inputs[0].shape[axes[0]] != 1:
            raise NoProof(_MIXES, op)
        fold = max((folds[tensor.ref()] for tensor in with_rows), default=1)
        if op.type == "Reshape" and with_rows:
            (before, after), (new_before, new_after) = (_around(x, op) for x in (op.inputs[0], op.outputs[0]))
            fold, rest = divmod(fold * after, new_after)
            if rest or before != new_before:
                raise NoProof(_MIXES, op)
        folds |= {tensor.ref(): fold for tensor in op.outputs}


def _infer_width(matrix: tf.Tensor) -> None:
    """`tensordot` folds its operand into a matrix of unknown shape, whose width only the kernel shows."""
    for op in matrix.consumers():
        if op.type == "MatMul" and op.inputs[0] is matrix and not op.get_attr("transpose_a"):
            matrix.set_shape((None, op.inputs[1].shape[int(op.get_attr("transpose_b"))]))


def _row_axis(tensor: tf.Tensor, op: tf.Operation) -> int:
    if tensor.shape.rank is None or tensor.shape.as_list().count(None) > 1:
        raise NoProof("has an unknown shape", op)
    if tensor.shape.is_fully_defined():
        raise NoProof(_MIXES, op)
    return tensor.shape.as_list().index(None)


def _around(tensor: tf.Tensor, op: tf.Operation) -> tuple[int, int]:
    """How many values the axes before the rows hold, and those after."""
    axis = _row_axis(tensor, op)
    return math.prod(tensor.shape[:axis]), math.prod(tensor.shape[axis + 1 :])


def _crosses(op: tf.Operation, tensor: tf.Tensor) -> bool:
    """Whether `op` works along the rows of its operand `tensor`, although its output still has rows."""
    axis, rank = _row_axis(tensor, op), tensor.shape.rank

    def constant(place: int) -> Any:
        if (value := try_evaluate_constant(op.inputs[place])) is None:
            raise NoProof("has an unknown shape", op)
        return value

    if op.type in _AXIS_OPERAND:
        is_indices = op.type == "GatherV2" and tensor is op.inputs[1]
        return not is_indices and axis in constant(_AXIS_OPERAND[op.type]).ravel() % rank
    if op.type in ("Pad", "PadV2", "MirrorPad"):
        return bool(constant(1)[axis].any())
    if op.type == "Tile":
        return constant(1)[axis] != 1
    if op.type == "Slice":
        return (constant(1)[axis], constant(2)[axis]) != (0, -1)
    if op.type == "StridedSlice":
        return not _takes_whole_axis(op, axis, rank, constant(3))
    return op.type.startswith(_WINDOWS) and axis != 0


def _takes_whole_axis(op: tf.Operation, axis: int, rank: int, strides: Any) -> bool:
    def has(mask: str, entry: int) -> bool:
        return bool(op.get_attr(f"{mask}_mask") >> entry & 1)

    entries = [entry for entry in range(len(strides)) if not has("new_axis", entry)]
    whole: list[bool] = []
    for entry in entries:
        if has("ellipsis", entry):
            whole += [True] * (rank - len(entries) + 1)
        else:
            whole.append(has("begin", entry) and has("end", entry) and strides[entry] == 1)
    return axis >= len(whole) or whole[axis]
