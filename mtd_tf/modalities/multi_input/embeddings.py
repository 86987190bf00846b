"""Finding where a traced model looks its inputs up as ids, and taking gradients there."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from mtd_tf.core import inputs
from mtd_tf.defense.classifiers import CALL_OPS, logits_of, scores_of
from mtd_tf.modalities.multi_input.layout import JoinedModel

_RESHAPES = {"Identity", "Cast", "Reshape", "Squeeze", "ExpandDims", "EnsureShape"}
# Keras's `take` wraps negative ids with Less, AddV2 and SelectV2.
_KEEPS_IDS = {*_RESHAPES, "AddV2", "SelectV2"}


def lookups_of(ids: tf.Tensor) -> list[tf.Operation]:
    """The operations that turn `ids` into rows of a matrix, or into one-hot rows."""
    found, pending = {}, [ids]
    while pending:
        tensor = pending.pop()
        for op in tensor.consumers():
            if op.type in _KEEPS_IDS and op not in found:
                found[op] = False
                pending.append(op.outputs[0])
            elif op.type == "OneHot":
                found[op] = op.inputs[0] is tensor
            elif op.type in ("GatherV2", "ResourceGather") and op.inputs[1] is tensor:
                found[op] = op.outputs[0].shape.rank == tensor.shape.rank + 1
    return [op for op, is_lookup in found.items() if is_lookup and vocabulary_size(op)]


def table_of(lookup: tf.Operation) -> tf.Tensor:
    """The matrix with a row per id, for a lookup that is not one-hot."""
    table = lookup.inputs[0]
    is_variable = table.dtype == tf.resource
    return tf.raw_ops.ReadVariableOp(resource=table, dtype=lookup.outputs[0].dtype) if is_variable else table


def vocabulary_size(lookup: tf.Operation) -> int | None:
    if lookup.type == "OneHot":
        return lookup.outputs[0].shape[-1]
    with lookup.graph.as_default():
        return table_of(lookup).shape[0]


def _traced_inputs(
    model: Callable[..., Any], spec: object, parts: Sequence[tf.TensorSpec]
) -> tuple[list[tf.Tensor], dict[str, tf.Tensor]]:
    """The inputs in a traced graph, and the resources that it captures by their names there."""
    call = tf.function(lambda *x: model(tf.nest.pack_sequence_as(spec, x), training=False), autograph=False)
    traced = call.get_concrete_function(*parts)
    captured = {inner.name: outer for outer, inner in traced.graph.captures}
    if any(op.type in CALL_OPS for raw in traced.inputs[: len(parts)] for op in _near(raw)):
        # A loaded SavedModel is one opaque call until it is inlined.
        traced = convert_variables_to_constants_v2(traced, lower_control_flow=False)
    return traced.inputs[: len(parts)], captured


def vocabulary_sizes(model: Callable[..., Any], spec: object, parts: Sequence[tf.TensorSpec]) -> list[int]:
    """For each input, how many ids the model knows; 0 for one that it does not look up."""
    raws = _traced_inputs(model, spec, parts)[0]
    return [min((vocabulary_size(op) or 0 for op in lookups_of(raw)), default=0) for raw in raws]


def looked_up_ids(model: Callable[..., Any], spec: object) -> list[list[int] | None]:
    """For each input, the ids that the model is seen to know; `None` for one that it neither looks up nor hashes."""
    raws, captured = _traced_inputs(model, spec, tf.nest.flatten(spec))
    found: list[list[int] | None] = []
    for raw in raws:
        by_key = [op for op in _near(raw) if op.type in ("LookupTableFindV2", "AsString")]
        ids = [*range(max((vocabulary_size(op) or 0 for op in lookups_of(raw)), default=0))]
        for op in (op for op in by_key if op.type != "AsString" and op.inputs[1].dtype.is_integer):
            table = op.inputs[0]
            while table.op.type == "Identity":
                table = table.op.inputs[0]
            if table.name in captured:
                types = op.inputs[1].dtype, op.outputs[0].dtype
                keys = tf.raw_ops.LookupTableExportV2(
                    table_handle=captured[table.name], Tkeys=types[0], Tvalues=types[1]
                )
                ids += sorted(keys[0].numpy().tolist())
        found.append(ids if ids or by_key else None)
    return found


def _near(tensor: tf.Tensor) -> list[tf.Operation]:
    """The operations that read `tensor`, perhaps cast or reshaped."""
    direct = tensor.consumers()
    return direct + [far for op in direct if op.type in _RESHAPES for far in _near(op.outputs[0])]


class LookupProbe:
    """A member's logits, and their gradients at the rows that it looks up."""

    def __init__(self, member: keras.Model, sizes: tuple[int, ...]) -> None:
        assert isinstance(member, JoinedModel)
        self._member, self._sizes = member, sizes
        spec = tf.TensorSpec((None, member.layout.columns[-1].stop))
        self._logits = tf.function(lambda x: logits_of(scores_of(member, x)), [spec], autograph=False)
        self._slopes = tf.function(self._trace_slopes, [spec, tf.TensorSpec((None, None))], autograph=False)
        self._owners: list[int] = []
        self.tables: list[np.ndarray | None] = []
        tables = tf.function(self._trace_tables, autograph=False)(tf.zeros((1, spec.shape[1])))
        if set(self._owners) == set(np.flatnonzero(sizes)):
            self.tables = [None if table is None else table.numpy().astype(np.float32) for table in tables]

    def _traced(self, x: tf.Tensor) -> tuple[tf.Tensor, list[tf.Operation]]:
        parts = self._member.layout.split(x)
        scores = scores_of(lambda x, training: self._member.answer(parts), x)
        with_ids = np.flatnonzero(self._sizes).tolist()
        found = [(number, op) for number in with_ids for op in lookups_of(parts[number])]
        self._owners = [number for number, _ in found]
        return logits_of(scores), [op for _, op in found]

    def _trace_tables(self, x: tf.Tensor) -> list[tf.Tensor | None]:
        return [None if op.type == "OneHot" else table_of(op) for op in self._traced(x)[1]]

    def _trace_slopes(self, x: tf.Tensor, margin_gradients: tf.Tensor) -> list[tf.Tensor]:
        logits, lookups = self._traced(x)
        rows = [op.outputs[0] for op in lookups]
        slopes = tf.gradients(logits, rows, margin_gradients, unconnected_gradients="zero")
        return [tf.reshape(tf.cast(g, tf.float32), (tf.shape(x)[0], -1, tf.shape(g)[-1])) for g in slopes]

    def logits(self, x: np.ndarray) -> np.ndarray:
        batches = inputs.batches(len(x), inputs.batch_size(x))
        return np.concatenate([self._logits(x[rows]) for rows in batches])

    def slopes(
        self, row: np.ndarray, margin_gradients: np.ndarray
    ) -> list[tuple[int, np.ndarray | None, np.ndarray]]:
        """For each lookup: its input's number, its table, and each margin's gradient, (margins, places, width)."""
        found = self._slopes(np.tile(row, (len(margin_gradients), 1)), margin_gradients.astype(np.float32))
        return list(zip(self._owners, self.tables, (slope.numpy() for slope in found), strict=True))
