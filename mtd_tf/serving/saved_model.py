"""Writing one SavedModel for TF Serving, and checking it against the Python model."""

import io
import json
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.python.saved_model.loader_impl import SavedModelLoader
from tensorflow_serving.apis import prediction_log_pb2

from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.core.inputs import Inputs
from mtd_tf.core.saved_models import CLASSES_FILE
from mtd_tf.defense.classifiers import as_tensors
from mtd_tf.defense.voting import RandomSubsetVotingModel
from mtd_tf.serving.rest import Arrays
from mtd_tf.serving.rewriting import free_of_xla, restore_names, saved_names
from mtd_tf.serving.signature import Signature
from mtd_tf.serving.watching import LEAD, WATCHED, Calibration, Fingerprint, describe
from mtd_tf.serving.work import in_slices

WARM_UP_FILE = "assets.extra/tf_serving_warmup_requests"
_PRIVATE_FILE, _PRIVATE = "assets.extra/private_signatures.pb", "watched_"


def write_saved_model(
    model: RandomSubsetVotingModel,
    signatures: dict[str, Signature],
    names: Sequence[str],
    samples: Inputs,
    path: Path,
    outputs: Sequence[str] = (),
    watching: tuple[Fingerprint, Inputs] | None = None,
) -> None:
    """Every signature gives the label and its number. Any more would guide an attack, so `outputs` must ask.

    With `watching`, a modality's fingerprint and validation inputs, each signature gets a private twin.
    """
    saved = saved_names(name for signature in signatures.values() for name in signature.specs)

    kinds = {"class_id": ((), tf.int64), "scores": ((len(names),), tf.float32), "unsure": ((), tf.bool)}
    wanted = {name: tf.TensorSpec(*kinds[name]) for name in ("class_id", *outputs)}
    if watching:
        wanted[LEAD] = tf.TensorSpec((), tf.float32)

    def vote(x: Any) -> dict[str, tf.Tensor]:
        if not outputs and not watching:
            return {"class_id": tf.argmax(model(x), axis=1)}
        (class_id, scores, unsure), lead = model.decide_with_lead(x)
        scores, lead = tf.cast(scores, tf.float32), tf.cast(lead, tf.float32)
        return {"class_id": class_id, "scores": scores, "unsure": unsure, LEAD: lead}

    def add_endpoints(name: str, signature: Signature) -> None:
        specs = signature.specs.items()
        named = {saved[name]: tf.TensorSpec(spec.shape, spec.dtype, saved[name]) for name, spec in specs}
        traced = partial(tf.function, input_signature=[named], autograph=False)

        def answer(request: dict[str, tf.Tensor]) -> tuple[dict[str, tf.Tensor], dict[str, tf.Tensor]]:
            request = {name: request[saved[name]] for name in signature.specs}
            found = in_slices(vote, x := signature.prepare(request), wanted)
            private = {LEAD: found.pop(LEAD), **describe(x, watching[0])} if watching else {}
            found["label"] = tf.gather(tf.constant(list(names)), found["class_id"])
            if signature.arrange is not None:
                found = {name: signature.arrange(request, values) for name, values in found.items()}
            return found, found | private

        # Saving traces each endpoint again, but not the concrete functions that it calls.
        graph = traced(answer).get_concrete_function()
        archive.add_endpoint(name, traced(lambda request: graph(request)[0]))
        if watching:
            archive.add_endpoint(_PRIVATE + name, traced(lambda request: graph(request)[1]))

    archive = keras.export.ExportArchive()
    archive.track(model)
    for name, signature in signatures.items():
        add_endpoints(name, signature)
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
    if watching:
        _hide_private_signatures(path)
        Calibration.fit(watched_outputs(model, *watching), shows_scores="scores" in outputs).write(path)


def watched_outputs(
    model: RandomSubsetVotingModel, fingerprint: Fingerprint, x: Inputs
) -> dict[str, np.ndarray]:
    """What a private signature would tell of raw inputs."""
    batches = (as_tensors(inputs.loaded(inputs.take(x, rows))) for rows in inputs.batches_of(x))
    parts = [{LEAD: model.decide_with_lead(batch)[1], **describe(batch, fingerprint)} for batch in batches]
    return {name: np.concatenate([part[name] for part in parts]) for name in WATCHED}


def _hide_private_signatures(path: Path) -> None:
    """Moves their names to a file of their own. TF Serving runs only what a signature names."""
    model, private = SavedModel.FromString((path / "saved_model.pb").read_bytes()), MetaGraphDef()
    graph = model.meta_graphs[0]
    for name in [name for name in graph.signature_def if name.startswith(_PRIVATE)]:
        private.signature_def[name.removeprefix(_PRIVATE)].CopyFrom(graph.signature_def[name])
        del graph.signature_def[name]
    # Python's loader has its own list of signatures, which a user's server may offer whole.
    for node in graph.object_graph_def.nodes:
        if node.user_object.identifier == "signature_map":
            public = [child for child in node.children if not child.local_name.startswith(_PRIVATE)]
            del node.children[:]
            node.children.extend(public)
    (path / "saved_model.pb").write_bytes(model.SerializeToString())
    (path / _PRIVATE_FILE).write_bytes(private.SerializeToString())


def private_signatures(version: Path) -> dict[str, Any]:
    """For each public signature, the `SignatureDef` that also gives the `WATCHED` outputs, if there is one."""
    file = version / _PRIVATE_FILE
    return dict(MetaGraphDef.FromString(file.read_bytes()).signature_def) if file.is_file() else {}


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
    requests = {name: signature.request(x) for name, signature in signatures.items()}
    for name, answer in _served_answers(path, requests).items():
        signature, request = signatures[name], as_tensors(requests[name])
        asked = signature.prepare(request) if signature.arrange or signature.crops else as_tensors(x)
        possible = model.rule.odds(model.member_labels(asked), len(names)) > 0
        ids, labels = answer["class_id"].ravel(), answer["label"].ravel()
        # One row may sit so near a boundary that rounding decides it.
        is_same = (~possible[np.arange(len(possible)), ids]).sum() <= 1
        if not is_same or [names[i].encode() for i in ids] != labels.tolist():
            raise InputError(
                f"The export's `{name}` answers unlike the Python model, so nothing was published."
            )


def _served_answers(path: Path, requests: dict[str, Arrays]) -> dict[str, Arrays]:
    """Runs the signatures in a session, as a server does, and in one call, so that members are optimised once."""
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        definitions = SavedModelLoader(str(path)).load(session, ["serve"]).signature_def
        feeds, fetches = dict[str, np.ndarray](), {}
        for name, request in requests.items():
            feeds |= {info.name: request[key] for key, info in definitions[name].inputs.items()}
            fetches[name] = {key: info.name for key, info in definitions[name].outputs.items()}
        return session.run(fetches, feeds)
