"""Which operations stock TF Serving runs, and freeing a graph of the XLA that it does not need.

Keras compiles every grouped convolution with XLA, which TF Serving lacks. TensorFlow's plain kernel runs those of one
and two dimensions, and lacks only their gradient.
"""

from pathlib import Path
from typing import Any

from tensorflow.core.framework.types_pb2 import DT_HALF
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from mtd_tf.core.errors import InputError

_MUST_COMPILE = "_XlaMustCompile"
_ADVICE = {
    ("PyFunc", "EagerPyFunc"): "Remove calls of Python, such as tf.numpy_function.",
    ("Cudnn",): "Give recurrent layers use_cudnn=False.",
    ("Xla",): (
        "Keras uses XLA for a convolution with channels first, a grouped Conv3D and a mean in float16. "
        "Use channels_last, no groups in a Conv3D, and float32."
    ),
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
