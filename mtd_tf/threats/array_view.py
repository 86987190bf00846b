"""Gradients for a classifier of arrays, recovered where the classifier loses them.

Casting, rounding and XOR each act on one value at a time, so a network that starts with them starts with a
table per value. We find where those tables end in the traced graph, take true gradients there, and read the
tables off the real model. This needs nothing from the model's author.
"""

import math

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.core import inputs
from mtd_tf.core.tracing import Traced
from mtd_tf.defense.classifiers import scores_of
from mtd_tf.threats.ascent import STEPS
from mtd_tf.threats.base import EncoderView

_CLIPS = {"Relu", "Relu6", "Minimum", "Maximum", "ClipByValue"}
_FLATTENS = STEPS | _CLIPS | {"FloorDiv", "FloorMod", "FakeQuantWithMinMaxArgs", "FakeQuantWithMinMaxVars"}
_PER_VALUE = _FLATTENS | set(
    """Identity IdentityN Cast EnsureShape Reshape ExpandDims Squeeze Add AddV2 Sub Mul RealDiv DivNoNan Neg
    Abs Square Sqrt Pow Exp Log Log1p Tanh Sigmoid Select SelectV2
    Greater GreaterEqual Less LessEqual BitwiseXor BitwiseAnd BitwiseOr Invert LeftShift RightShift""".split()  # noqa: SIM905
)
_LOOKUPS = {"GatherV2", "ResourceGather"}
_READS_SHAPE = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"}
_LEVELS = 256


class ArrayView(EncoderView):
    """Views `member` at raw arrays of `spec`. Tables are read at 256 points of `value_range`."""

    def __init__(self, member: keras.Model, spec: tf.TensorSpec, value_range: tuple[float, float] | None):
        self.member, self.spec = member, spec
        self._at_tables = False
        self._encoder = Traced(self._trace_encoder, spec)
        _ = self._encoder.concrete
        if not self._ends_in_floats:
            # Integers reach a resize, a crop or the like: the same layers on floats have gradients.
            self.member = on_floats(member, spec)
        elif self._loses_gradient and (value_range is not None or spec.dtype.is_integer):
            self._at_tables = True
            self._read_tables(*(value_range or (spec.dtype.min, spec.dtype.max)))

    def trace(self, z: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        raw = tf.identity(z + tf.stop_gradient(tf.round(z) - z) if self.spec.dtype.is_integer else z)
        if not self._at_tables:
            return scores_of(self.member, raw), [raw]
        raw = tf.identity(self._raw(z))
        scores = scores_of(self.member, raw)
        return scores, _table_ends(raw, scores)[0]

    def encoded(self, z: np.ndarray) -> np.ndarray:
        if not self._at_tables:
            return z[None]
        return self._encoder(self._raw(z)).numpy()

    def _raw(self, z: np.ndarray | tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.round(z) if self.spec.dtype.is_integer else z, self.spec.dtype)

    def _trace_encoder(self, raw: tf.Tensor) -> tf.Tensor:
        """Gives the tensors at which the tables end, and notes what lies before them."""
        ends, self._loses_gradient = _table_ends(raw, scores_of(self.member, raw))
        self._ends_in_floats = all(end.dtype.is_floating for end in ends)
        return tf.stack([tf.reshape(tf.cast(end, tf.float32), tf.shape(raw)) for end in ends])

    def _read_tables(self, low: float, high: float) -> None:
        shape = tuple(self.spec.shape[1:])
        grid = np.linspace(low, high, _LEVELS, dtype=np.float32)
        # The same table for every pixel is the usual case, and is kept once.
        flat = np.broadcast_to(grid.reshape(-1, *(1,) * len(shape)), (_LEVELS, *shape))
        batches = (self.encoded(flat[rows]) for rows in inputs.batches(_LEVELS, inputs.batch_size(flat)))
        levels = [_collapsed(level) for batch in batches for level in batch.swapaxes(0, 1)]
        tables = np.stack(np.broadcast_arrays(*levels), axis=1)
        offsets = (grid - grid.mean()).reshape(1, -1, *(1,) * len(shape))
        self.slopes = (tables * offsets).sum(axis=1) / (offsets**2).sum()
        bend = tables - tables.mean(axis=1, keepdims=True) - self.slopes[:, None] * offsets
        if np.abs(bend).max() > 1e-3 * np.ptp(tables, axis=1).max():
            self.tables, self.grid = tables, grid


def _collapsed(array: np.ndarray) -> np.ndarray:
    """`array` with each later axis cut to one entry where all its entries are equal."""
    for axis in range(1, array.ndim):
        first = array.take([0], axis=axis)
        if (array == first).all():
            array = first
    return array


def on_floats(member: keras.Model, spec: tf.TensorSpec) -> keras.Model:
    """The member's layers behind a float input, if they accept one."""
    if not getattr(member, "inputs", None):
        return member
    floats = keras.Input(member.inputs[0].shape[1:])
    try:
        relaxed = keras.models.clone_model(member, input_tensors=floats, clone_function=lambda layer: layer)
        _ = Traced(lambda x: scores_of(relaxed, x), tf.TensorSpec(spec.shape)).concrete
    except (ValueError, TypeError):
        return member
    return relaxed


def _table_ends(raw: tf.Tensor, scores: tf.Tensor) -> tuple[list[tf.Tensor], bool]:
    """The last tensors that depend on `raw` value by value, and whether a gradient is lost before them."""
    needed = set()
    pending = [scores.op]
    while pending:
        op = pending.pop()
        if op not in needed and op.type not in _READS_SHAPE and op is not raw.op:
            needed.add(op)
            pending.extend(tensor.op for tensor in op.inputs)

    size = _row_size(raw)
    per_value, derived = {raw.ref()}, {raw.ref()}
    ends = {}
    loses_gradient = not raw.dtype.is_floating
    for op in filter(needed.__contains__, raw.graph.get_operations()):
        sources = [tensor for tensor in op.inputs if tensor.ref() in derived]
        if not sources:
            continue
        derived.update(output.ref() for output in op.outputs)
        is_lookup = op.type in _LOOKUPS and op.inputs[0].ref() not in derived
        if (
            (op.type in _PER_VALUE or is_lookup)
            and all(source.ref() in per_value for source in sources)
            and _row_size(op.outputs[0]) == size
        ):
            per_value.add(op.outputs[0].ref())
            loses_gradient |= op.type in _FLATTENS or not op.outputs[0].dtype.is_floating
        else:
            ends.update({source.ref(): source for source in sources if source.ref() in per_value})
    return list(ends.values()) or [raw], loses_gradient


def _row_size(tensor: tf.Tensor) -> int | None:
    known = tensor.shape.rank is not None and tensor.shape[1:].is_fully_defined()
    return math.prod(tensor.shape[1:]) if known else None
