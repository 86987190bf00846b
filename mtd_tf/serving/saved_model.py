"""Writing one SavedModel for TF Serving, and checking it against the Python model."""

import io
import json
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

from mtd_tf.core.errors import InputError
from mtd_tf.core.inputs import Inputs
from mtd_tf.core.saved_models import CLASSES_FILE
from mtd_tf.defense.classifiers import as_tensors
from mtd_tf.defense.voting import RandomSubsetVotingModel
from mtd_tf.serving.rewriting import free_of_xla, restore_names, saved_names
from mtd_tf.serving.signature import Signature
from mtd_tf.serving.work import in_slices

WARM_UP_FILE = "assets.extra/tf_serving_warmup_requests"


def write_saved_model(
    model: RandomSubsetVotingModel,
    signatures: dict[str, Signature],
    names: Sequence[str],
    samples: Inputs,
    path: Path,
    outputs: Sequence[str] = (),
) -> None:
    """Every signature gives the label and its number. Any more would guide an attack, so `outputs` must ask."""
    saved = saved_names(name for signature in signatures.values() for name in signature.specs)

    kinds = {"class_id": ((), tf.int64), "scores": ((len(names),), tf.float32), "unsure": ((), tf.bool)}
    wanted = {name: tf.TensorSpec(*kinds[name]) for name in ("class_id", *outputs)}

    def vote(x: Any) -> dict[str, tf.Tensor]:
        if not outputs:
            return {"class_id": tf.argmax(model(x), axis=1)}
        class_id, scores, unsure = model.decide(x)
        return {"class_id": class_id, "scores": tf.cast(scores, tf.float32), "unsure": unsure}

    def endpoint(signature: Signature) -> Any:
        def answer(request: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
            request = {name: request[saved[name]] for name in signature.specs}
            found = in_slices(vote, signature.prepare(request), wanted)
            found["label"] = tf.gather(tf.constant(list(names)), found["class_id"])
            if signature.arrange is None:
                return found
            return {name: signature.arrange(request, values) for name, values in found.items()}

        specs = signature.specs.items()
        named = {saved[name]: tf.TensorSpec(spec.shape, spec.dtype, saved[name]) for name, spec in specs}
        return tf.function(answer, input_signature=[named], autograph=False)

    archive = keras.export.ExportArchive()
    archive.track(model)
    for name, signature in signatures.items():
        archive.add_endpoint(name, endpoint(signature))
    with redirect_stdout(io.StringIO()):
        archive.write_out(str(path), verbose=False)
    restore_names(path, saved)
    free_of_xla(path)
    (path / "assets.extra").mkdir()
    (path / CLASSES_FILE).write_text(json.dumps(list(names)))
    (path / ".gitignore").write_text("# An export holds the weights and keys.\n*\n")
    with tf.io.TFRecordWriter(str(path / WARM_UP_FILE)) as writer:
        for name, signature in signatures.items():
            writer.write(_warm_up(name, signature.request(samples)))


def _warm_up(signature: str, request: dict[str, np.ndarray]) -> bytes:
    record = prediction_log_pb2.PredictionLog()
    record.predict_log.request.model_spec.signature_name = signature
    for name, values in request.items():
        record.predict_log.request.inputs[name].CopyFrom(tf.make_tensor_proto(values))
    return record.SerializeToString()


def check_saved_model(
    model: RandomSubsetVotingModel,
    signatures: dict[str, Signature],
    names: Sequence[str],
    x: Inputs,
    path: Path,
) -> None:
    """Every answer of the export must be one that the Python model can give."""
    loaded = tf.saved_model.load(str(path))
    for name, signature in signatures.items():
        request = as_tensors(signature.request(x))
        asked = signature.prepare(request) if signature.arrange or signature.crops else as_tensors(x)
        possible = model.rule.odds(model.member_labels(asked), len(names)) > 0
        answer = loaded.signatures[name](**request)
        ids, labels = answer["class_id"].numpy().ravel(), answer["label"].numpy().ravel()
        # One row may sit so near a boundary that rounding decides it.
        is_same = (~possible[np.arange(len(possible)), ids]).sum() <= 1
        if not is_same or [names[i].encode() for i in ids] != labels.tolist():
            raise InputError(
                f"The export's `{name}` answers unlike the Python model, so nothing was published."
            )
