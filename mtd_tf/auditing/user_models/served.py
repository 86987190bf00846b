"""A model behind a serving signature. A SavedModel is a Keras model where it has gradients, and else a black box."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from mtd_tf.auditing.black_box import BlackBox, placeholders_for
from mtd_tf.core.errors import InputError
from mtd_tf.core.saved_models import refuse_impure, stored_class_names
from mtd_tf.defense.classifiers import conform
from mtd_tf.serving.input_names import served_specs
from mtd_tf.threats.embeddings import vocabulary_sizes

Specs = dict[str, tf.TensorSpec]
Call = Callable[[dict[str, tf.Tensor]], dict[str, tf.Tensor]]
_WEIGHTED = {
    "MatMul",
    "BatchMatMulV2",
    "Einsum",
    "Conv2D",
    "Conv3D",
    "DepthwiseConv2dNative",
    "Mul",
    "Sum",
    "Mean",
}
_WEIGHTED |= {"PartitionedCall", "StatefulPartitionedCall"}
_GRAPH_ERRORS = (ValueError, TypeError, LookupError, NotImplementedError, tf.errors.OpError)


class ServedBox(BlackBox):
    """Takes named arrays, and gives named outputs."""

    signature: Specs

    def declare(self, signature: Specs, outputs: Any) -> None:
        self.signature, self.specs = signature, signature
        if len(signature) == 1:
            (self.specs,) = signature.values()
            if self.specs.dtype.is_integer and "class_id" in outputs:  # Our own exports take pixels as int32.
                self.specs = tf.TensorSpec(self.specs.shape, tf.uint8)

    def reply(self, x: Any) -> Any:
        named = x if isinstance(x, dict) else dict.fromkeys(self.signature, x)
        if absent := [name for name in self.signature if name not in named]:
            raise InputError(f"{self.name} takes inputs that the data does not give it: {absent[:20]}.")
        return self.request({name: self._conformed(named[name], own) for name, own in self.signature.items()})

    def _conformed(self, part: np.ndarray, spec: tf.TensorSpec) -> np.ndarray:
        if spec.shape.rank and spec.shape[1:].is_fully_defined():
            if part[:1].size != spec.shape[1:].num_elements():
                raise InputError(
                    f"{self.name} takes the shape {spec.shape}, and the inputs have {part.shape}."
                )
            part = part.reshape(-1, *spec.shape[1:])
        if (part.dtype.kind in "OU") != (spec.dtype == tf.string):
            raise InputError(f"{self.name} takes {spec.dtype.name}, and the inputs are {part.dtype.name}.")
        return part.astype(spec.dtype.as_numpy_dtype)

    @abstractmethod
    def request(self, named: dict[str, np.ndarray]) -> Any: ...


class SavedModelBox(ServedBox):
    """The `serving_default` signature of a SavedModel."""

    def __init__(self, path: Path, name: str) -> None:
        refuse_impure(path)
        self._loaded = tf.saved_model.load(str(path))
        if "serving_default" not in self._loaded.signatures:
            raise InputError(f"{path} has no `serving_default` signature. Export it with model.export().")
        self.name, self.class_names = name, stored_class_names(path)
        self._call = self._loaded.signatures["serving_default"]
        self.declare(served_specs(path), self._call.structured_outputs)
        self.is_random = self._draws()

    def _draws(self) -> bool:
        """Whether the signature itself draws at random. Other functions in the file may, such as those for training."""
        graph = self._call.graph.as_graph_def()
        nodes = (*graph.node, *(node for function in graph.library.function for node in function.node_def))
        return any("Random" in node.op or "NonDeterministic" in node.op for node in nodes)

    def request(self, named: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        try:
            reply = self._call(
                **{name: tf.constant(part, self.signature[name].dtype) for name, part in named.items()}
            )
        except tf.errors.InvalidArgumentError as error:
            raise InputError(f"{self.name} refuses these inputs. {error.message[-300:]}") from None
        return {name: part.numpy() for name, part in reply.items()}

    def vocabulary_sizes(self) -> list[int]:
        if "class_id" in self._call.structured_outputs:
            return super().vocabulary_sizes()
        return vocabulary_sizes(
            lambda x, training: self._call(**x), self.signature, [*self.signature.values()]
        )

    def differentiable(self) -> keras.Model | None:
        """The same graph as a Keras model, if a gradient reaches its inputs or the rows that they look up."""
        if self.is_random or "class_id" in self._call.structured_outputs:
            return None
        for make in (self._inlined, lambda: lambda named: self._call(**named)):
            with suppress(*_GRAPH_ERRORS):
                if _has_gradients(call := make(), self.signature):
                    return self._as_keras(call)
        return None

    def _inlined(self) -> Call:
        """Copies the operations into the caller's graph, where the audit can see past a softmax or a rounding."""
        frozen = convert_variables_to_constants_v2(
            self._call, lower_control_flow=False, aggressive_inlining=True
        )
        graph, outputs = frozen.graph.as_graph_def(), sorted(self._call.structured_outputs)
        for node in graph.node:
            # The leftovers of variables' reads would make every trace run every node.
            node.input[:] = [source for source in node.input if not source.startswith("^")]
        feeds = dict(zip(self._call._arg_keywords, (tensor.name for tensor in frozen.inputs), strict=True))
        ends = [tensor.name for tensor in frozen.outputs]

        def call(named: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
            given = {feeds[name]: part for name, part in named.items()}
            return dict(zip(outputs, tf.graph_util.import_graph_def(graph, given, ends), strict=True))

        return call

    def _as_keras(self, call: Call) -> keras.Model:
        raw = placeholders_for(self.signature)
        outputs = _Signature(call, self)([*raw.values()])
        model = keras.Model(raw if len(raw) > 1 else next(iter(raw.values())), outputs, name="saved_model")
        model.class_names = self.class_names
        return model


class _Signature(keras.Layer):
    def __init__(self, call: Call, box: SavedModelBox) -> None:
        super().__init__(autocast=False)
        # Keras would search the loaded object for weights.
        self._traced, self._box, self.built = call, lambda: box, True

    def compute_output_spec(self, parts: Any) -> dict[str, keras.KerasTensor]:
        outputs = self._box()._call.structured_outputs.items()
        return {name: keras.KerasTensor((None, *own.shape[1:]), own.dtype.name) for name, own in outputs}

    def call(self, parts: list[tf.Tensor]) -> dict[str, tf.Tensor]:
        box = self._box()
        named = {
            name: conform(part, own) for (name, own), part in zip(box.signature.items(), parts, strict=True)
        }
        return box._call(**named) if tf.executing_eagerly() else self._traced(named)


def _has_gradients(call: Call, signature: Specs) -> bool:
    found: list[tf.Tensor | None] = []

    def trace(named: dict[str, tf.Tensor]) -> None:
        scores = [part for part in call(named).values() if part.dtype.is_floating]
        # Behind a cast, a rounding or a lookup, the gradient ends at the first floats that follow the input.
        derived, floats = {part.ref() for part in named.values()}, []
        for op in tf.compat.v1.get_default_graph().get_operations():
            if op.type != "Shape" and any(source.ref() in derived for source in op.inputs):
                derived |= {output.ref() for output in op.outputs}
                if op.type in _WEIGHTED:
                    floats += [
                        source for source in op.inputs if source.ref() in derived and source.dtype.is_floating
                    ]
        found.extend(tf.gradients(scores, floats) if scores and floats else [])

    tf.function(trace, autograph=False).get_concrete_function(signature)
    return any(gradient is not None for gradient in found)
