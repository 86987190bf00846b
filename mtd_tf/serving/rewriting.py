"""Rewrites a saved graph for stock TF Serving: the names of its inputs, and the XLA that it does not need.

TensorFlow saves only input names that are valid for an op, while TF Serving takes any string, such as
"weight (g/m)". So other inputs are saved under stand-ins, and renamed in the saved file.

Keras compiles every grouped convolution with XLA, which TF Serving lacks. TensorFlow's plain kernel runs those of one
and two dimensions, and lacks only their gradient.
"""

import keyword
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.types_pb2 import DT_HALF
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from mtd_tf.core.errors import InputError

_FILE = "saved_model.pb"
_PLAIN = re.compile(r"(?!stand_in_)[A-Za-z]\w*", re.ASCII)
_MUST_COMPILE = "_XlaMustCompile"
_ADVICE = {
    ("PyFunc", "EagerPyFunc"): "Remove calls of Python, such as tf.numpy_function.",
    ("Cudnn",): "Give recurrent layers use_cudnn=False.",
    ("Xla",): (
        "Keras uses XLA for a convolution with channels first, a grouped Conv3D and a mean in float16. "
        "Use channels_last, no groups in a Conv3D, and float32."
    ),
}


def saved_names(names: Iterable[str]) -> dict[str, str]:
    """For each input, the name to save it under."""
    names, seen = sorted(set(names)), dict[str, str]()
    for name in names:
        # This is how TensorFlow's Python loader matches arguments.
        if (other := seen.setdefault(re.sub(r"\W", "_", name.lower()), name)) != name:
            raise InputError(f"TensorFlow cannot tell the inputs {other!r} and {name!r} apart. Rename one.")
    return {
        name: name if _PLAIN.fullmatch(name) and not keyword.iskeyword(name.lower()) else f"stand_in_{place}"
        for place, name in enumerate(names)
    }


def restore_names(path: Path, saved: dict[str, str]) -> None:
    """Gives the inputs of the SavedModel at `path` their real names back."""
    real_names = {stand_in: name for name, stand_in in saved.items() if stand_in != name}
    if not real_names:
        return
    model = SavedModel.FromString((path / _FILE).read_bytes())
    graph = model.meta_graphs[0]
    for signature in graph.signature_def.values():
        for stand_in in real_names.keys() & set(signature.inputs):
            signature.inputs[real_names[stand_in]].CopyFrom(signature.inputs[stand_in])
            del signature.inputs[stand_in]
    for node in graph.object_graph_def.nodes:
        if node.HasField("bare_concrete_function"):
            keywords = node.bare_concrete_function.argument_keywords
            keywords[:] = [real_names.get(word, word) for word in keywords]
    (path / _FILE).write_bytes(model.SerializeToString())


def served_specs(path: Path, signature: str = "serving_default") -> dict[str, tf.TensorSpec]:
    """The inputs of a signature, as TF Serving names them."""
    graph = SavedModel.FromString((path / _FILE).read_bytes()).meta_graphs[0]
    return {
        name: tf.TensorSpec(tf.TensorShape(info.tensor_shape), tf.as_dtype(info.dtype))
        for name, info in sorted(graph.signature_def[signature].inputs.items())
    }


def free_of_xla(path: Path) -> None:
    """Rewrites the SavedModel at `path` for stock TF Serving, or refuses it."""
    file = path / "saved_model.pb"
    model = SavedModel.FromString(file.read_bytes())
    make_servable(model.meta_graphs[0].graph_def, "so nothing was published")
    file.write_bytes(model.SerializeToString())


def make_servable(graph: Any, consequence: str) -> None:
    """Has a `GraphDef` use plain kernels in place of XLA, and refuses it if TF Serving still could not run it."""
    functions = graph.library.function
    nodes = [*graph.node, *(node for function in functions for node in function.node_def)]
    by_name = {function.signature.name: function for function in functions}

    def needs_xla(function: Any) -> bool:
        called = (by_name[node.attr["f"].func.name] for node in function.node_def if "f" in node.attr)
        return any(map(_needs_xla, function.node_def)) or any(map(needs_xla, called))

    used = {node.op for node in nodes}
    if any(_is_compiled(function) and needs_xla(function) for function in functions):
        used.add("XlaMustCompile")
    for kinds, advice in _ADVICE.items():
        if found := sorted(op for op in used if op.startswith(kinds)):
            raise InputError(f"Stock TF Serving cannot run {', '.join(found)}, {consequence}. {advice}")
    # Each function keeps its `_noinline`, or a grouped convolution would be fused with its bias, and then fail.
    for part in filter(_is_compiled, (*functions, *nodes)):
        del part.attr[_MUST_COMPILE]


def _is_compiled(part: Any) -> bool:
    return _MUST_COMPILE in part.attr and part.attr[_MUST_COMPILE].b


def _needs_xla(node: Any) -> bool:
    """Whether the plain CPU kernel is missing or wrong. oneDNN has some of them, but a server may lack it."""
    if "data_format" in node.attr and node.attr["data_format"].s.startswith(b"NC"):
        return node.op.startswith(("Conv", "DepthwiseConv"))
    return node.op == "Conv3D" or (node.op == "Mean" and node.attr["T"].type == DT_HALF)
