"""Export inputs under any name, such as "weight (g/m)".

TensorFlow saves only names that are valid for an op, while TF Serving takes any string. So other inputs are
saved under stand-ins, and renamed in the saved file.
"""

import keyword
import re
from collections.abc import Iterable
from pathlib import Path

import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from mtd_tf.core.errors import InputError

_FILE = "saved_model.pb"
_PLAIN = re.compile(r"(?!stand_in_)[A-Za-z]\w*", re.ASCII)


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
    """Gives the inputs of the SavedModel at `path` their own names back."""
    own = {stand_in: name for name, stand_in in saved.items() if stand_in != name}
    if not own:
        return
    model = SavedModel.FromString((path / _FILE).read_bytes())
    graph = model.meta_graphs[0]
    for signature in graph.signature_def.values():
        for stand_in in own.keys() & set(signature.inputs):
            signature.inputs[own[stand_in]].CopyFrom(signature.inputs[stand_in])
            del signature.inputs[stand_in]
    for node in graph.object_graph_def.nodes:
        if node.HasField("bare_concrete_function"):
            keywords = node.bare_concrete_function.argument_keywords
            keywords[:] = [own.get(word, word) for word in keywords]
    (path / _FILE).write_bytes(model.SerializeToString())


def served_specs(path: Path, signature: str = "serving_default") -> dict[str, tf.TensorSpec]:
    """The inputs of a signature, as TF Serving names them."""
    graph = SavedModel.FromString((path / _FILE).read_bytes()).meta_graphs[0]
    return {
        name: tf.TensorSpec(tf.TensorShape(info.tensor_shape), tf.as_dtype(info.dtype))
        for name, info in sorted(graph.signature_def[signature].inputs.items())
    }
