"""One version in memory, and the watcher that keeps the newest one loaded.

A version runs in a session, as in TF Serving, so all its memory is freed when it is dropped.
"""

import gc
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.json_format import MessageToDict
from tensorflow.core.protobuf.config_pb2 import CallableOptions
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from mtd_tf.core.errors import InputError, suggest
from mtd_tf.core.progress import log
from mtd_tf.core.saved_models import BOOLEANS_FILE, refuse_impure, stored_class_names
from mtd_tf.serving.rest import Arrays, parse_request, read_inputs, reply_body, request_body
from mtd_tf.serving.saved_model import WARM_UP_FILE, private_signatures
from mtd_tf.serving.scheduler import Steps, Unavailable
from mtd_tf.serving.versions import newest_version
from mtd_tf.serving.watching import LEAD, Calibration, pop_seen
from mtd_tf.serving.work import planned

_SECONDS_A_SLICE = 120


@dataclass
class Exchange:
    """What a server asks of one request besides the reply, and what it learns from it."""

    observe: Callable[[Arrays, Calibration], None] = lambda seen, calibration: None
    """Gets each slice's watched outputs."""
    passes_on: bool = False
    """Whether the steps end in a request for another server, in place of the reply."""
    class_ids: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    watched_rows: int = 0
    dissenting_rows: int = 0


class Servable:
    """A SavedModel that is checked, loaded and warmed up. Several threads may call it at once."""

    def __init__(self, path: Path) -> None:
        refuse_impure(path)
        self.number = int(path.name)
        self._session = session = tf.compat.v1.Session(graph=tf.Graph())
        signatures = tf.compat.v1.saved_model.load(session, ["serve"], str(path)).signature_def
        style: Any = {"preserving_proto_field_name": True, "always_print_fields_with_no_presence": True}
        self.metadata = {name: MessageToDict(signature, **style) for name, signature in signatures.items()}
        private = private_signatures(path)
        self.calibration = Calibration.read(path) if private else None
        run = {**signatures, **(private if self.calibration else {})}
        self._calls = {name: _Call(session, part) for name, part in run.items() if part.inputs}
        if not self._calls:
            raise InputError("It has no signature to call.")
        self.classes = stored_class_names(path) or []
        """Empty for another program's model."""
        words = path / BOOLEANS_FILE
        self._boolean_words = json.loads(words.read_bytes()) if words.is_file() else {}
        if (path / WARM_UP_FILE).is_file():
            for record in tf.compat.v1.io.tf_record_iterator(str(path / WARM_UP_FILE)):
                self._warm_up(PredictionLog.FromString(record).predict_log.request)

    def steps(self, body: bytes, scale: float = 1, exchange: Exchange | None = None) -> Steps:
        """The work of a REST request, with `scale` times the usual limits. A bad request raises InputError."""
        exchange = exchange or Exchange()
        name, inputs, by_row = self._read(body)
        call, parts = self._calls[name], []
        del body
        if self.classes:
            plan = planned(inputs, call.specs, self._member_shape(), scale)
            for rows in plan.slices if self.calibration or not exchange.passes_on else ():
                if not plan.is_light:
                    yield None
                outputs = call({name: values[rows] for name, values in inputs.items()})
                parts.append(self._public_part(outputs, exchange))
        if exchange.passes_on:
            yield request_body(name, inputs, by_row=by_row)
        elif self.classes:
            outputs = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
            exchange.class_ids = outputs["class_id"].ravel()
            yield reply_body(outputs, by_row=by_row)
        else:  # Another program's model cannot be sliced, and its cost is unknown.
            yield reply_body(call(inputs), by_row=by_row)

    def close(self) -> None:
        """Also breaks off the calls that are under way."""
        self._session.close()

    def _public_part(self, outputs: Arrays, exchange: Exchange) -> Arrays:
        if self.calibration:
            seen = pop_seen(outputs)
            exchange.watched_rows += len(seen[LEAD])
            exchange.dissenting_rows += int(np.count_nonzero(seen[LEAD] < 0))
            exchange.observe(seen, self.calibration)
        return outputs

    def _read(self, body: bytes) -> tuple[str, Arrays, bool]:
        """The parsed JSON is many times the size of the arrays, so it does not outlive this."""
        request = parse_request(body)
        name = request["signature_name"]
        return name, read_inputs(request, self._call(name).specs, self._boolean_words), "instances" in request

    def _member_shape(self) -> tuple[int, ...]:
        spec, *_ = self._call("serving_default").specs.values()
        return tuple(size or 1 for size in spec.shape[1:])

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
        options.run_options.timeout_in_ms = 1000 * _SECONDS_A_SLICE
        # `Session.run` would look up every tensor on each call, and put this process's stack into its errors.
        self._run = session._make_callable_from_options(options)

    def __call__(self, inputs: Arrays) -> Arrays:
        try:
            outputs = self._run(*(inputs[name] for name in self.specs))
        except (tf.errors.InvalidArgumentError, tf.errors.OutOfRangeError) as error:
            raise InputError(_reason(error.message)) from None
        except tf.errors.DeadlineExceededError:
            raise Unavailable(f"The model gave no answer within {_SECONDS_A_SLICE} seconds.") from None
        return dict(zip(self._outputs, outputs, strict=True))


def _reason(message: str) -> str:
    """The graph's error message, without the names of its functions and nodes."""
    message = re.sub(r"\{\{function_node \S*\}\}|\s*\[\[.*", "", message, flags=re.S).strip()
    return re.sub(r"^assertion failed: \[(.*)\]$", r"\1", message, flags=re.S)


class Watcher:
    """`live` changes only once its successor can answer. A request keeps the version that it began with.

    No version but the newest is ever loaded: an older one may have leaked, or been rolled back.
    """

    def __init__(self, base: Path) -> None:
        self.base = base
        self.failed: int | None = None
        """The number of the newest version, if it could not be loaded."""
        if (newest := newest_version(base)) is None:
            raise InputError(f"{base} holds no numbered version. Make one with `mtd-tf export`.")
        self._path, self._tried = newest, _stamp(newest)
        self.live: Servable | None = _load(newest)

    def poll(self) -> None:
        newest = newest_version(self.base)
        try:
            self._load_newest(newest)
        finally:
            # A leaked version is deleted. It must go even if nothing can take its place.
            if self.live and not self._path.is_dir() and newest_version(self.base) == newest != self._path:
                self.live = None
                log.warning("Version %s was deleted, and no other can be served.", self._path.name)

    def _load_newest(self, newest: Path | None) -> None:
        if newest is None:
            self._tried, self.failed = set(), None
        elif (stamp := _stamp(newest)) != self._tried:
            self._tried = stamp
            try:
                self.live, self._path, self.failed = _load(newest), newest, None
                log.info("Serving version %s", newest.name)
            except InputError as error:
                self.failed = int(newest.name)
                log.warning("%s", error)
            gc.collect()  # A graph is full of cycles, and a quiet server would keep the old ones.


def _load(version: Path) -> Servable:
    try:
        servable = Servable(version)
    except Exception as error:  # TensorFlow raises errors of every kind for a damaged file.
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"{version} cannot be served. Export again, or delete it. The cause: {cause}"
        ) from None
    if servable.calibration is None:
        log.warning(
            "Version %s is not watched: it has no calibration, so probing is not logged, refused or met with a "
            "rotation. To get one, run `mtd-tf export` on its run folder, with the run's data in place.",
            version.name,
        )
    return servable


def _stamp(version: Path) -> set[tuple[Path, int, int]]:
    """Changes when a slow copy goes on, when access is granted, and when the version is replaced."""
    return {
        (path, (facts := path.lstat()).st_size, facts.st_ctime_ns) for path in (version, *version.rglob("*"))
    }
