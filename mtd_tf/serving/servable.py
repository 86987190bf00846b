"""One version in memory. It runs in a session, as in TF Serving, so all its memory goes when it is dropped."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.json_format import MessageToDict
from tensorflow.core.protobuf.config_pb2 import CallableOptions
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from mtd_tf.core.errors import InputError, suggest
from mtd_tf.core.saved_models import CLASSES_FILE, refuse_impure
from mtd_tf.serving.rest import Arrays, parse_request, read_inputs, reply_body
from mtd_tf.serving.saved_model import WARM_UP_FILE

_ROWS_AT_ONCE = 512


class Servable:
    """A SavedModel that is checked, loaded and warmed up. Several threads may call it at once."""

    def __init__(self, path: Path) -> None:
        refuse_impure(path)
        self.number = int(path.name)
        session = tf.compat.v1.Session(graph=tf.Graph())
        signatures = tf.compat.v1.saved_model.load(session, ["serve"], str(path)).signature_def
        style: Any = {"preserving_proto_field_name": True, "always_print_fields_with_no_presence": True}
        self.metadata = {name: MessageToDict(signature, **style) for name, signature in signatures.items()}
        self._calls = {name: _Call(session, part) for name, part in signatures.items() if part.inputs}
        if not self._calls:
            raise InputError("It has no signature to call.")
        self._has_independent_rows = (path / CLASSES_FILE).is_file()
        if (path / WARM_UP_FILE).is_file():
            for record in tf.compat.v1.io.tf_record_iterator(str(path / WARM_UP_FILE)):
                self._warm_up(PredictionLog.FromString(record).predict_log.request)

    def predict(self, body: bytes) -> bytes:
        """The reply to a REST request. A bad request raises InputError."""
        request = parse_request(body)
        call = self._call(request["signature_name"])
        inputs = read_inputs(request, call.specs)
        outputs = call.in_batches(inputs) if self._has_independent_rows else call(inputs)
        return reply_body(outputs, by_row="instances" in request)

    def _call(self, name: str) -> "_Call":
        if name not in self._calls:
            name = name[:100]
            raise InputError(
                f'Serving signature name: "{name}" not found in signature def. {suggest(name, self._calls)}'
            )
        return self._calls[name]

    def _warm_up(self, request: Any) -> None:
        if request.inputs:
            call = self._call(request.model_spec.signature_name or "serving_default")
            call({name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()})


class _Call:
    """One signature."""

    def __init__(self, session: tf.compat.v1.Session, signature: Any) -> None:
        inputs, outputs = sorted(signature.inputs.items()), sorted(signature.outputs.items())
        self.specs = {name: tf.TensorSpec(tf.TensorShape(i.tensor_shape), i.dtype) for name, i in inputs}
        self._outputs = [name for name, _ in outputs]
        options = CallableOptions(feed=[i.name for _, i in inputs], fetch=[o.name for _, o in outputs])
        # `Session.run` would look up every tensor on each call, and put this process's stack into its errors.
        self._run = session._make_callable_from_options(options)

    def __call__(self, inputs: Arrays) -> Arrays:
        try:
            outputs = self._run(*(inputs[name] for name in self.specs))
        except (tf.errors.InvalidArgumentError, tf.errors.OutOfRangeError) as error:
            raise InputError(_reason(error.message)) from None
        return dict(zip(self._outputs, outputs, strict=True))

    def in_batches(self, inputs: Arrays) -> Arrays:
        """A small request of many short texts or compressed images must not take much memory."""
        rows, *others = set(map(len, inputs.values()))
        if others:
            raise InputError("Every input must have the same number of rows.")
        if rows <= _ROWS_AT_ONCE:
            return self(inputs)
        parts = [
            self({name: values[start : start + _ROWS_AT_ONCE] for name, values in inputs.items()})
            for start in range(0, rows, _ROWS_AT_ONCE)
        ]
        return {name: np.concatenate([part[name] for part in parts]) for name in self._outputs}


def _reason(message: str) -> str:
    """The graph's own words, without the names of its functions and nodes."""
    message = re.sub(r"\{\{function_node \S*\}\}|\s*\[\[.*", "", message, flags=re.S).strip()
    return re.sub(r"^assertion failed: \[(.*)\]$", r"\1", message, flags=re.S)
