"""A model behind a serving signature. A SavedModel is a Keras model where it has gradients, and else a black box."""

import io
from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from PIL import Image
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2 as freeze

from mtd_tf.core.errors import InputError
from mtd_tf.core.saved_models import refuse_impure, saved_model_in, stored_class_names
from mtd_tf.defense.classifiers import conform, varying_op
from mtd_tf.modalities.base import placeholders_for
from mtd_tf.modalities.multi_input.embeddings import vocabulary_sizes
from mtd_tf.modalities.table.members.forms import looked_up_columns
from mtd_tf.serving.rewriting import served_specs
from mtd_tf.subjects.base import Subject
from mtd_tf.subjects.black_box import BlackBox
from mtd_tf.subjects.function import Column
from mtd_tf.subjects.network import Network
from mtd_tf.subjects.settings import EndpointLimits

Specs = dict[str, tf.TensorSpec]
Call = Callable[[dict[str, tf.Tensor]], dict[str, tf.Tensor]]
_WEIGHTED = {"MatMul", "BatchMatMulV2", "Einsum", "Conv2D", "Conv3D", "DepthwiseConv2dNative", "Mul", "Sum"}
_WEIGHTED |= {"Mean", "PartitionedCall", "StatefulPartitionedCall"}
_GRAPH_ERRORS = (ValueError, TypeError, LookupError, NotImplementedError, tf.errors.OpError)


class Served(BlackBox):
    """Takes named arrays, and gives named outputs."""

    signature: Specs
    _takes_image_files = False

    def declare(self, signature: Specs, outputs: Any) -> None:
        self.signature, self._codes = signature, dict[str, Column]()
        specs: Any = signature if len(signature) > 1 else next(iter(signature.values()))
        if len(signature) == 1 and specs.dtype.is_integer and "class_id" in outputs:
            specs = tf.TensorSpec(specs.shape, tf.uint8)  # Our own exports take pixels as int32.
        self.takes(specs)

    def adapt(self, like: Any, numbers: Sequence[str]) -> None:
        if isinstance(self.specs, tf.TensorSpec) and self.specs.dtype == tf.string:
            self._takes_image_files = not hasattr(like, "keys") and np.ndim(like[:1]) > 2
            if self._takes_image_files:
                self.takes(tf.TensorSpec((None, *np.shape(like[:1])[1:]), tf.uint8))
        elif isinstance(self.specs, dict) and hasattr(like, "keys"):
            looked_up = {name: codes for name, codes in self._looked_up().items() if name not in numbers}
            for name in [name for name in self.specs if name in like and self.specs[name].dtype != tf.string]:
                if name in looked_up or isinstance(getattr(like[name], "dtype", None), pd.CategoricalDtype):
                    self._codes[name] = Column(pd.to_numeric(pd.Series(np.ravel(like[name]))))
                    self._codes[name].learn(looked_up.get(name, ()), as_pandas_category=False)
            self.categories = {name: [*map(str, codes)] for name, codes in looked_up.items()}
            self.takes(self.specs | {name: tf.TensorSpec([None], tf.string) for name in self._codes})

    def _looked_up(self) -> dict[str, list[int]]:
        """The columns that the model is seen to read as codes."""
        return {}

    def reply(self, x: Any) -> Any:
        if self._takes_image_files:
            x = np.array([*map(_png, x)], object)
        named = x if isinstance(x, dict) else dict.fromkeys(self.signature, x)
        if absent := [name for name in self.signature if name not in named]:
            raise InputError(f"{self.name} takes inputs that the data does not give it: {absent[:20]}.")
        named = named | {name: column.restored(named[name].ravel()) for name, column in self._codes.items()}
        return self.request({key: self._conformed(named[key], spec) for key, spec in self.signature.items()})

    def _conformed(self, part: np.ndarray, spec: tf.TensorSpec) -> np.ndarray:
        if spec.shape.rank and spec.shape[1:].is_fully_defined():
            if part[:1].size != spec.shape[1:].num_elements():
                raise InputError(
                    f"{self.name} takes the shape {spec.shape}, and the inputs have {part.shape}."
                )
            part = part.reshape(-1, *spec.shape[1:])
        if (part.dtype.kind in "OU") != (spec.dtype == tf.string):
            raise InputError(f"{self.name} takes {spec.dtype.name}, and the inputs are {part.dtype.name}.")
        if spec.dtype.is_integer and np.isnan(part).any():
            raise InputError(f"{self.name} takes {spec.dtype.name}, and the inputs have a gap.")
        return part.astype(spec.dtype.as_numpy_dtype)

    @abstractmethod
    def request(self, named: dict[str, np.ndarray]) -> Any: ...


def _png(pixels: np.ndarray) -> bytes:
    file, image = io.BytesIO(), Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    image.save(file, "png", compress_level=1)
    return file.getvalue()


def main_signature(names: Collection[str], model: str) -> str:
    """`serving_default`, or else the only one."""
    public = [name for name in names if not name.startswith("__")]
    if "serving_default" not in public and len(public) != 1:
        raise InputError(
            f"{model} has no `serving_default` among its signatures {public}. Export it with model.export()."
        )
    return "serving_default" if "serving_default" in public else public[0]


class SavedModel(Served):
    """A SavedModel that can only be queried. `open` gives a `Network` for one that has gradients."""

    name = "saved_model"

    def __init__(self, path: Path, name: str) -> None:
        refuse_impure(path)
        self._loaded = tf.saved_model.load(str(path))
        key = main_signature(self._loaded.signatures, str(path))
        self.name, self.class_names, self._call = name, stored_class_names(path), self._loaded.signatures[key]
        self._is_our_export = "class_id" in self._call.structured_outputs
        self.declare(served_specs(path, key), self._call.structured_outputs)
        self.is_random = any(varying_op(output) for output in self._call.graph.outputs)

    @classmethod
    def open(cls, given: Any, limits: EndpointLimits) -> Subject | None:
        if not isinstance(given, str | Path) or (saved := saved_model_in(Path(given))) is None:
            return None
        queried = cls(saved, Path(given).name)
        return queried if (model := queried.differentiable()) is None else Network(model)

    def request(self, named: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        try:
            reply = self._call(**{key: tf.constant(named[key], self.signature[key].dtype) for key in named})
        except tf.errors.InvalidArgumentError as error:
            raise InputError(f"{self.name} refuses these inputs. {error.message[-300:]}") from None
        return {name: part.numpy() for name, part in reply.items()}

    def vocabulary_sizes(self, parts: Sequence[np.ndarray]) -> list[int]:
        if self._is_our_export:
            return super().vocabulary_sizes(parts)
        return vocabulary_sizes(self._as_layer, self.signature, [*self.signature.values()])

    def _looked_up(self) -> dict[str, list[int]]:
        return {} if self._is_our_export else looked_up_columns(self._as_layer, self.signature)

    def _as_layer(self, named: dict[str, tf.Tensor], training: bool = False) -> dict[str, tf.Tensor]:
        return self._call(**named)

    def differentiable(self) -> keras.Model | None:
        """The same graph as a Keras model, if a gradient reaches its inputs or the rows that they look up."""
        if self.is_random or self._is_our_export:
            return None
        for make in (self._inlined, lambda: self._as_layer):
            with suppress(*_GRAPH_ERRORS):
                if _has_gradients(call := make(), self.signature):
                    return self._as_keras(call)
        return None

    def _inlined(self) -> Call:
        """Copies the operations into the caller's graph, where the audit can see past a softmax or a rounding."""
        frozen = freeze(self._call, lower_control_flow=False, aggressive_inlining=True)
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
        raw = placeholders_for(self.signature, taken="saved_model")
        outputs = _Signature(call, self)([*raw.values()])
        model = keras.Model(raw if len(raw) > 1 else next(iter(raw.values())), outputs, name="saved_model")
        model.class_names = self.class_names
        return model


class _Signature(keras.Layer):
    def __init__(self, call: Call, box: SavedModel) -> None:
        super().__init__(autocast=False)
        # Keras would search the loaded object for weights.
        self._traced, self._box, self.built = call, lambda: box, True

    def compute_output_spec(self, parts: Any) -> dict[str, keras.KerasTensor]:
        outputs = self._box()._call.structured_outputs.items()
        return {name: keras.KerasTensor((None, *spec.shape[1:]), spec.dtype.name) for name, spec in outputs}

    def call(self, parts: list[tf.Tensor]) -> dict[str, tf.Tensor]:
        box = self._box()
        named = dict(zip(box.signature, map(conform, parts, box.signature.values()), strict=True))
        return box._call(**named) if tf.executing_eagerly() else self._traced(named)


def _has_gradients(call: Call, signature: Specs) -> bool:
    found: list[tf.Tensor | None] = []

    def trace(named: dict[str, tf.Tensor]) -> None:
        scores = [part for part in call(named).values() if part.dtype.is_floating]
        # Behind a cast, a rounding or a lookup, the gradient ends at the first floats that follow the input.
        derived, floats = {part.ref() for part in named.values()}, []
        for op in tf.compat.v1.get_default_graph().get_operations():
            sources = [source for source in op.inputs if source.ref() in derived]
            if sources and op.type != "Shape":
                derived |= {output.ref() for output in op.outputs}
                floats += [source for source in sources if op.type in _WEIGHTED and source.dtype.is_floating]
        found.extend(tf.gradients(scores, floats) if scores and floats else [])

    tf.function(trace, autograph=False).get_concrete_function(signature)
    return any(gradient is not None for gradient in found)
