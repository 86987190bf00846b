"""Reading any Keras classifier: the inputs it takes, and the class it answers."""

import re
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph

from mtd_tf.core.errors import InputError

_SQUASHES = {"Sigmoid", "Softmax", "Relu", "Relu6", "ClipByValue", "Maximum"}
CALL_OPS = {"PartitionedCall", "StatefulPartitionedCall"}
_KEEPS_VALUES = {"Identity", "Reshape", "Squeeze", "ExpandDims", "EnsureShape", "Cast"}
_DRAWS = re.compile(
    "Random|TruncatedNormal|Multinomial|Shuffle$|SampleDistorted|NonDeterministic|Rng|Timestamp"
)
_WRITES = re.compile("Assign|ResourceScatter|ResourceApply|LookupTable(Insert|Remove|Import)")


def is_pool(model: Any) -> bool:
    """Whether this is our voting model. A user's own ensemble may have `members` too."""
    return getattr(model, "votes_at_random", False)


def network_of(model: Any) -> Any:
    """The network inside a `Hardened`, which alone decides its answers. Any other model as it is."""
    return model.network if getattr(model, "hardens_network", False) else model


def members_of(model: keras.Model) -> list[keras.Model]:
    return list(model.members) if is_pool(model) else [model]


def input_spec(model: keras.Model) -> Any:
    """The `TensorSpec` of a model's input, or a dict of them. `None` if the model declares none."""
    if is_pool(model):
        return next((spec for spec in map(input_spec, model.members) if spec is not None), None)
    if not getattr(model, "inputs", None):
        return None
    declared = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
    if isinstance(declared, list | tuple) and len(declared) == 1:
        declared = declared[0]
    return tf.nest.map_structure(lambda x: tf.TensorSpec((None, *x.shape[1:]), x.dtype), declared)


def declared_classes(model: keras.Model) -> int | None:
    """How many classes a model's declared output has. `None` if it declares none."""
    if is_pool(model):
        return next(filter(None, map(declared_classes, model.members)), None)
    return max((2, *model.outputs[0].shape[1:])) if getattr(model, "outputs", None) else None


def spec_of(x: Any) -> Any:
    """The spec of a batch of arrays or tensors, for any number of rows."""

    def spec(column: Any) -> tf.TensorSpec:
        is_text = getattr(column.dtype, "kind", "") in ("O", "U", "S")
        return tf.TensorSpec((None, *column.shape[1:]), tf.string if is_text else column.dtype)

    return tf.nest.map_structure(spec, x)


def scores_of(model: keras.Model, x: Any) -> tf.Tensor:
    """A classifier's output as a matrix with a row per input."""
    output = tf.nest.flatten(model(x, training=False))
    if len(output) != 1 or output[0].shape.rank not in (1, 2):
        shapes = [tuple(part.shape) for part in output]
        raise InputError(
            f"A classifier must give one output of shape (rows, classes). Received from {model.name!r}: {shapes}"
        )
    return output[0][:, None] if output[0].shape.rank == 1 else output[0]


def _source(scores: tf.Tensor) -> tf.Tensor:
    while scores.op.type in _KEEPS_VALUES and scores.op.inputs[0].dtype.is_floating:
        scores = scores.op.inputs[0]
    return scores


def final_op(scores: tf.Tensor) -> tf.Operation:
    """The graph operation that gave a traced output its values, such as its softmax."""
    return _source(scores).op


def _inside_calls(scores: tf.Tensor) -> tf.Operation:
    """As `final_op`, looking into calls: a loaded SavedModel is one."""
    source = _source(scores)
    while source.op.type in CALL_OPS:
        # Only the graph under trace knows the functions, so each is rebuilt within it.
        with scores.graph.as_default():
            called = scores.graph._get_function(source.op.get_attr("f").name)
            source = _source(function_def_to_graph(called.cached_definition).outputs[source.value_index])
    return source.op


def labels_of(scores: tf.Tensor) -> tf.Tensor:
    """The class that traced scores stand for. One column is a sigmoid's probability, or else a logit."""
    if scores.shape[-1] > 1:
        return tf.argmax(scores, axis=-1, output_type=tf.int32)
    op = _inside_calls(scores)
    if op.type != "Sigmoid" and _may_be_probability(op):
        raise InputError(
            "The classifier gives one number that is neither a plain sigmoid nor a logit, so it is unclear "
            "where its classes divide. End it with a sigmoid, or with one column per class."
        )
    threshold = 0.5 if op.type == "Sigmoid" else 0.0
    return tf.cast(tf.cast(scores[:, 0], tf.float32) > threshold, tf.int32)


def _may_be_probability(op: tf.Operation) -> bool:
    """Whether a squashing function comes after the last layer of weights."""
    if op.type in ("MatMul", "BatchMatMulV2", "Einsum", "Conv2D", "Log", "Shape"):
        return False
    return op.type in _SQUASHES or any(_may_be_probability(source.op) for source in op.inputs)


def logits_of(scores: tf.Tensor) -> tf.Tensor:
    """The logits behind traced scores, with a column per class: a final softmax or sigmoid is undone."""
    op = final_op(scores)
    # A softmax over anything but the classes, such as groups of them, may change which one leads.
    is_over_classes = op.type == "Softmax" and op.inputs[0].shape[-1] == scores.shape[-1] > 1
    if is_over_classes or op.type == "Sigmoid":
        scores = tf.reshape(op.inputs[0], (-1, scores.shape[-1]))
    scores = tf.cast(scores, tf.float32)
    if op.type in CALL_OPS and scores.shape[-1] == 1 and _inside_calls(scores).type == "Sigmoid":
        scores = tf.math.log(scores + 1e-30) - tf.math.log(1 - scores + 1e-30)
    return scores if scores.shape[-1] > 1 else tf.concat([tf.zeros_like(scores), scores], axis=1)


def ancestors(output: tf.Tensor, source: tf.Tensor | None = None) -> Iterator[tf.Operation]:
    """The operations that `output` is made from, after `source`, in an order in which they can run."""
    needed, waiting = set(), [output.op]
    while waiting:
        op = waiting.pop()
        if op not in needed and (source is None or op is not source.op):
            needed.add(op)
            waiting.extend(tensor.op for tensor in op.inputs)
    return iter([op for op in output.graph.get_operations() if op in needed])


def varying_op(output: tf.Tensor, source: tf.Tensor | None = None) -> tf.Operation | None:
    """An operation that can change a traced output from call to call, by a draw or by state that the graph writes.

    Keras draws with stateless operations, and a layer may do so on a few inputs only. So neither TensorFlow's own
    mark of state nor calling the model twice would show it.
    """

    ops = [*ancestors(output, source)]
    draws = (op for op in ops if any(map(_DRAWS.search, _op_types_of(op))))
    reads = (op for op in ops if any(map(_is_written_variable, op.inputs)))
    return next(draws, None) or next(reads, None)


def _is_written_variable(tensor: tf.Tensor) -> bool:
    users = tensor.consumers() if tensor.dtype == tf.resource else []
    return any(_WRITES.search(kind) for user in users for kind in _op_types_of(user))


def _op_types_of(op: tf.Operation) -> set[str]:
    """Its type, and those in the functions that it calls, such as a loop's body."""
    types: set[str] = set()
    called: set[str] = set()
    nodes = [] if op.type == "Const" else [op.node_def]  # A constant's definition holds all of its values.
    while nodes:
        node = nodes.pop()
        types.add(node.op)
        names = {function.name for value in node.attr.values() for function in (value.func, *value.list.func)}
        for function in filter(None, map(op.graph._get_function, names - called - {""})):
            nodes.extend(function.cached_definition.node_def)
        called |= names
    return types


def as_tensors(x: Any) -> Any:
    return tf.nest.map_structure(lambda column, spec: tf.convert_to_tensor(column, spec.dtype), x, spec_of(x))


def conform(x: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
    """Casts `x` to the dtype of `spec`. Where Keras would wrap or truncate values, this refuses them."""
    if x.dtype == spec.dtype or tf.string in (x.dtype, spec.dtype):
        return x
    if spec.dtype.is_integer:
        values = tf.cast(x, tf.float64)
        fits = (values >= spec.dtype.min) & (values <= spec.dtype.max) & (values == tf.round(values))
        message = (
            f"The model takes {spec.dtype.name}: whole numbers from {spec.dtype.min} to {spec.dtype.max}. "
            "Received other values."
        )
        with tf.control_dependencies([tf.debugging.Assert(tf.reduce_all(fits), [message])]):
            return tf.cast(x, spec.dtype)
    return tf.cast(x, spec.dtype)
