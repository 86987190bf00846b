"""Carries intervals through the traced graph of a network, and a linear bound back.

It reads operations and not layers, so a `Lambda` or a subclass is bounded by what it really computes.
"""

import math
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from mtd_tf.defense.classifiers import CALL_OPS, ancestors, varying_op
from mtd_tf.proofs.augmentation import Augmentation
from mtd_tf.proofs.intervals import ROUNDING, Bounded, Interval, Operand, replayed
from mtd_tf.proofs.linear_ops import is_linear, through_linear
from mtd_tf.proofs.nonlinear_ops import through_nonlinear
from mtd_tf.proofs.rows import refuse_mixed_rows
from mtd_tf.threats.base import NoProof

_COPIES = {"Identity", "IdentityN", "StopGradient", "EnsureShape", "Snapshot"}
_SAME_FOR_ALL = {"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike", "IsNan", "IsInf", "IsFinite"}
"""They give the same for all finite values."""
_READS_WEIGHTS = {"ReadVariableOp", "ResourceGather", "VariableShape"}
_FITS_FLOAT32 = {tf.float32, tf.bool, tf.uint8, tf.int8, tf.uint16, tf.int16, tf.int32}


class Propagation:
    """Bounds on `output` while `source` lies between `low` and `high`. All are tensors of the graph under trace.

    Args:
        training: Leaves out the allowance for rounding, and lets batch normalisation use the statistics of
            `source` itself (Shi et al., "Fast Certified Robust Training with Short Warmup").
        augmentations: For training, from `augmentations_of`. The box is drawn again behind each.

    Raises:
        NoProof: If an operation between the two has no bound, is random, or mixes the rows of a batch.
    """

    def __init__(
        self,
        source: tf.Tensor,
        output: tf.Tensor,
        low: tf.Tensor,
        high: tf.Tensor,
        *,
        training: bool = False,
        augmentations: Sequence[Augmentation] = (),
    ) -> None:
        self._rounding = 0.0 if training else ROUNDING
        self.start = Interval.between(low, high, self._rounding)
        self._known: dict[Any, Operand] = {source.ref(): self.start}
        self.steps: list[tuple[tf.Operation, list[Operand], Bounded]] = []
        ops, varying = [*ancestors(output, source)], None if training else varying_op(output, source)
        augmenting = {op for augmentation in augmentations for op in augmentation.ops}
        for op in ops:
            if op in augmenting:
                for ended in (one for one in augmentations if one.after.op is op):
                    if isinstance(box := self._known.get(ended.before.ref()), Interval):
                        self._known[ended.after.ref()] = ended.redraw(box)
                continue
            if op.type in CALL_OPS and not training:
                raise NoProof("calls a function that was compiled separately, which has no bound", op)
            if op is varying or (not training and op._is_stateful and op.type not in _READS_WEIGHTS):
                raise NoProof(f"uses the operation {op.type}, whose result can change from call to call", op)
            if not (training and _is_batch_statistic(op)):
                self._follow(op)
        if not training:
            refuse_mixed_rows(ops, source)
        found = self._known.get(output.ref(), output)
        self.end = found if isinstance(found, Interval) else Interval(found, tf.zeros_like(found))

    def _follow(self, op: tf.Operation) -> None:
        if not any(tensor.ref() in self._known for tensor in op.inputs):
            return
        operands = [self._known.get(tensor.ref(), tensor) for tensor in op.inputs]
        if op.type in _COPIES or (op.type == "Cast" and _keeps_values(op, operands[0])):
            results = operands
        elif op.type in _SAME_FOR_ALL or not any(isinstance(value, Interval) for value in operands):
            plain = (value.centre if isinstance(value, Interval) else value for value in operands)
            results = replayed(op, [*map(_as_type_of, plain, op.inputs)])
        elif dtypes := {tensor.dtype for tensor in op.outputs} - _FITS_FLOAT32:
            raise NoProof(f"computes in {dtypes.pop().name}, and bounds are for float32", op)
        else:
            rule = through_linear if is_linear(op, operands) else through_nonlinear
            self.steps.append((op, operands, bounded := rule(op, operands, self._rounding)))
            results = [*bounded.outputs]
        self._known |= {tensor.ref(): value for tensor, value in zip(op.outputs, results, strict=True)}

    @property
    def is_finite(self) -> tf.Tensor:
        """Whether no bound overflowed or lost its meaning, anywhere in the batch."""
        watched = [self.end.size, *(part for *_, step in self.steps for part in step.must_be_finite)]
        return tf.math.is_finite(tf.add_n([tf.reduce_sum(part) for part in watched]))

    def least_leads(self, y: tf.Tensor) -> tf.Tensor:
        """For an output of logits: a lower bound on how far that of `y` is above each, by intervals alone.

        The difference is folded into a last dense layer before it is bounded (Gowal et al., "On the Effectiveness
        of Interval Bound Propagation for Training Verifiably Robust Models").
        """

        def of_y(values: tf.Tensor) -> tf.Tensor:
            return tf.gather(values, y, batch_dims=1)[:, None]

        centre, radius = self.end.centre, self.end.radius
        spread = of_y(radius) + radius
        if (dense := self._last_dense()) is not None:
            features, kernel = dense
            apart = tf.abs(tf.gather(tf.transpose(kernel), y)[:, :, None] - kernel)
            folded = tf.einsum("rf,rfc->rc", features.radius, apart)
            if self._rounding:  # What is left of `spread` without the features' share is the rounding.
                plain = features.radius @ tf.abs(kernel)
                folded += spread - of_y(plain) - plain + 2 * self._rounding * (kernel.shape[0] + 4) * spread
            spread = folded
        return of_y(centre) - centre - spread - 2 * self._rounding * (of_y(tf.abs(centre)) + tf.abs(centre))

    def _last_dense(self) -> tuple[Interval, tf.Tensor] | None:
        current = self.end
        for op, operands, step in reversed(self.steps):
            varying = [value for value in operands if isinstance(value, Interval)]
            if step.outputs[0] is not current or len(varying) > 1 or varying[0].centre.shape.rank != 2:
                return None
            if op.type == "MatMul" and operands[0] is varying[0]:
                is_plain = not (op.get_attr("transpose_a") or op.get_attr("transpose_b"))
                return (varying[0], operands[1]) if is_plain else None
            keeps_width = varying[0].centre.shape[1] == current.centre.shape[1]
            if op.type not in ("BiasAdd", "AddV2", "Reshape") or not keeps_width:
                return None
            current = varying[0]
        return None

    def linear_bound(self, weights: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Lower bounds on each row's `sum(weights * output)`, from a pass back through the graph.

        Returns:
            The best bound that stopping the pass at any operation gives; and the `offset` and `slope` of the bound
            `offset + sum(slope * (source - start.centre))`. The first two are float64, and may be NaN.
        """
        rows = tf.shape(weights)[0]

        total = partial(_row_sums, rows=rows)

        def least(interval: Interval, slope: tf.Tensor) -> tf.Tensor:
            return -total(tf.abs(slope) * interval.radius) * (1 + 4 * ROUNDING)

        offset = total(weights * self.end.centre)
        pending = {id(self.end): (self.end, weights)}
        best = offset + least(self.end, weights)
        for op, operands, step in reversed(self.steps):
            if not any(id(output) in pending for output in step.outputs):
                continue
            slopes = [pending.pop(id(out), (out, tf.zeros_like(out.centre)))[1] for out in step.outputs]
            if step.pass_back is None:
                offset += sum(map(least, step.outputs, slopes))
                continue
            if step.must_be_finite:  # Only an activation can lose more than rounding does.
                here = offset + sum(map(least, step.outputs, slopes))
                here += sum(least(*value) for value in pending.values())
                best = tf.where(here > best, here, best)
            passed, gains = step.pass_back(slopes)
            offset += sum(total(gain, is_folded=_is_folded(op)) for gain in gains)
            for place, slope in passed.items():
                if (key := id(operands[place])) in pending:
                    slope += pending[key][1]
                    offset += 2 * ROUNDING * least(operands[place], slope)
                pending[key] = (operands[place], slope)
        return best, offset, pending.get(id(self.start), (None, tf.zeros_like(self.start.centre)))[1]


def _row_sums(values: tf.Tensor, *, rows: tf.Tensor, is_folded: bool = False) -> tf.Tensor:
    """In float64. They are NaN unless one axis alone has the rows, since each value's row is then unknown."""
    values = tf.cast(values, tf.float64)
    if is_folded:
        return tf.reduce_sum(tf.reshape(values, (rows, -1)), axis=1)
    sizes = [] if values.shape.rank is None else values.shape.as_list()
    if sizes.count(None) != 1:
        return tf.fill([rows], tf.constant(math.nan, tf.float64))
    sums = tf.reduce_sum(values, [axis for axis, size in enumerate(sizes) if size is not None])
    return tf.where(tf.size(sums) == rows, tf.pad(sums, [(0, rows)])[:rows], math.nan)


def _is_folded(op: tf.Operation) -> bool:
    """Whether it belongs to a dense layer on a sequence, which folds the rows into a longer axis, in order."""
    if op.type == "MatMul" and not op.get_attr("transpose_a"):
        op = op.inputs[0].op
    return op.type == "Reshape" and op.inputs[0].shape[1:].is_fully_defined()


def _keeps_values(cast: tf.Operation, operand: Operand) -> bool:
    before, after = cast.inputs[0].dtype, cast.outputs[0].dtype
    widens = after == tf.int32 and not before.is_floating
    return isinstance(operand, Interval) and (after in (before, tf.float32) or widens)


def _as_type_of(value: tf.Tensor, original: tf.Tensor) -> tf.Tensor:
    return value if value.dtype == original.dtype else tf.cast(value, original.dtype)


def _is_batch_statistic(op: tf.Operation) -> bool:
    axes = tf.get_static_value(op.inputs[1]) if op.type == "Mean" else None
    return axes is not None and 0 in axes.ravel()


def why_not(obstacle: NoProof, network: keras.Model) -> str:
    """Names the layer that an operation without a bound belongs to."""
    if obstacle.op is None:
        return str(obstacle)
    # Keras casts a layer's input before it enters the layer's scope.
    op = obstacle.op
    is_autocast = op.type == "Cast" and op.outputs[0].dtype.is_floating and op.outputs[0].consumers()
    layer = network
    for scope in (is_autocast[0] if is_autocast else op).name.split("/")[:-1]:
        # Nested models may reuse a name, so the nearest layers go first.
        inside = [*layer._flatten_layers(include_self=False, recursive=False), *layer._flatten_layers()]
        # TensorFlow numbers a scope that it has seen before.
        names = scope, re.sub(r"_\d+$", "", scope)
        layer = next((found for name in names for found in inside if found.name == name), layer)
    return f"the layer {layer.name!r} ({type(layer).__name__}) {obstacle}"
