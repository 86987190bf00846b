"""A model behind TF Serving's REST predict call."""

import json
import re
import time
from base64 import b64encode
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self
from urllib.parse import parse_qsl, unquote, urlsplit

import numpy as np
import tensorflow as tf
import urllib3
from tensorflow.core.framework.types_pb2 import DataType

from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.subjects.black_box import OutOfQueries
from mtd_tf.subjects.function import Form
from mtd_tf.subjects.saved_model import Served, main_signature
from mtd_tf.subjects.settings import EndpointLimits, is_url

_MODEL_PATH = re.compile(r"(.*/models/([^/:]+)(?:/(?:versions|labels)/[^/:]+)?)(?::predict|/metadata)?/?")
_ROWS_PER_REQUEST, _VALUES_PER_REQUEST = 256, 100_000
_MOST_REPLY_BYTES = 64 * 2**20
_MAY_PASS = (408, 429, 500, 502, 503, 504)
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 60.0


class Endpoint(Served):
    """Sends only to `url`, and follows no redirect. Its user, password and query string are never shown."""

    name = "endpoint"

    def __init__(self, url: str, limits: EndpointLimits) -> None:
        try:
            parts = urlsplit(url)
            path, _ = _MODEL_PATH.fullmatch(parts.path), parts.port
        except ValueError:
            path = None
        if path is None or not parts.hostname or parts.scheme not in ("http", "https"):
            raise InputError(
                "The URL must look like http://HOST:8501/v1/models/NAME. Percent-encode a password's / ? and #."
            )
        host = parts.netloc.rpartition("@")[2]
        self.model_name, self.name = path[2], f"{path[2]} at {host}"
        self._base, self._query = f"{parts.scheme}://{host}{path[1]}", parts.query and f"?{parts.query}"
        self._limits, self.queries_left, self._next_turn = limits, limits.max_queries, 0.0
        self._headers = {"Content-Type": "application/json"}
        given = [parts.username, parts.password, *(p.rpartition("=")[2] for p in parts.query.split("&"))]
        secrets = {*given, *(unquote(s) for s in given if s), *dict(parse_qsl(parts.query)).values()}
        if parts.username is not None:
            token = b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
            self._headers["Authorization"] = f"Basic {token}"
            secrets.add(token)
        self._secrets = sorted(filter(None, secrets), key=len, reverse=True)
        self._connections = urllib3.PoolManager(retries=False, timeout=urllib3.Timeout(total=limits.timeout))
        self._signature_key: dict[str, str] = {}
        self._read_metadata()

    @classmethod
    def open(cls, given: Any, limits: EndpointLimits) -> Self | None:
        return cls(given, limits) if is_url(given) else None

    def _read_metadata(self) -> None:
        """A server without it gets the inputs in the form of the data."""
        status, body = self._send("GET", "/metadata")
        if status in (401, 403):
            raise self._failure(status, body)
        try:
            signatures = json.loads(body)["metadata"]["signature_def"]["signature_def"]
            signature = signatures[key := main_signature(signatures, self.name)]
            specs = {name: _spec(described) for name, described in sorted(signature["inputs"].items())}
        except InputError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError):
            return
        self._signature_key = {} if key == "serving_default" else {"signature_name": key}
        if specs and all(spec.shape.rank for spec in specs.values()):
            self.declare(specs, signature.get("outputs", ()))

    def adapt(self, like: Any, numbers: Sequence[str]) -> None:
        if self.specs is not None:
            super().adapt(like, numbers)
            return
        specs = Form(like).specs
        if isinstance(specs, list | tuple):
            raise InputError(f"{self.name} gives no metadata, so its inputs need names: give a dict.")
        self.declare(specs if isinstance(specs, dict) else {"inputs": specs}, ())
        # Whatever the server takes, it is sent every digit.
        self.signature = {
            name: tf.TensorSpec(spec.shape, tf.float64) if spec.dtype.is_floating else spec
            for name, spec in self.signature.items()
        }

    def request(self, named: dict[str, np.ndarray]) -> Any:
        rows = inputs.count(named)
        if rows > self.queries_left:
            raise self._out_of_queries()
        values = sum(part[:1].size for part in named.values())
        size = int(np.clip(_VALUES_PER_REQUEST // values, 1, _ROWS_PER_REQUEST))
        parts = (inputs.take(named, part) for part in inputs.batches(rows, size))
        found = [row for part in parts for row in self._predict(part)]
        if all(isinstance(row, dict) and row.keys() == found[0].keys() for row in found):
            return {name: [row[name] for row in found] for name in found[0]}
        return found

    def _predict(self, named: dict[str, np.ndarray]) -> list[Any]:
        rows = [*zip(*(part.tolist() for part in named.values()), strict=True)]
        instances = [dict(zip(named, row, strict=True)) if len(named) > 1 else row[0] for row in rows]
        request = {"instances": instances} | self._signature_key
        text = json.dumps(request, default=lambda file: {"b64": b64encode(file).decode()})
        status, body = self._send("POST", ":predict", text, len(rows))
        if status != 200:
            raise self._failure(status, body)
        try:
            predictions = json.loads(body)["predictions"]
        except (ValueError, LookupError, TypeError):
            predictions = None
        if not isinstance(predictions, list) or len(predictions) != len(rows):
            raise InputError(f"{self.name} did not answer with one of `predictions` for each of `instances`.")
        return predictions

    def _send(self, method: str, call: str, body: str | None = None, queries: int = 0) -> tuple[int, bytes]:
        """Every attempt counts against the cap and the rate, since the server may have done its work."""
        url, tries = self._base + call + self._query, self._limits.retries + 1
        for attempt in range(tries):
            if queries > self.queries_left:
                raise self._out_of_queries()
            self.queries_left -= queries
            time.sleep(max(0.0, self._next_turn - time.monotonic()))
            self._next_turn, wait = time.monotonic() + 1 / self._limits.rate, _FIRST_WAIT * 2**attempt
            try:
                reply = self._connections.request(
                    method, url, body=body, headers=self._headers, redirect=False, preload_content=False
                )
                content = self._content(reply)
            except (urllib3.exceptions.HTTPError, OSError) as error:
                # Its message may quote the URL.
                failure = InputError(f"{self.name} gave no answer in {tries} tries: {type(error).__name__}.")
            else:
                if reply.status not in _MAY_PASS:
                    return reply.status, content
                failure = self._failure(reply.status, content)
                with suppress(urllib3.exceptions.InvalidHeader):
                    wait = urllib3.Retry().get_retry_after(reply) or wait
            self._next_turn = max(self._next_turn, time.monotonic() + min(wait, _LONGEST_WAIT))
        raise failure

    def _content(self, reply: Any) -> bytes:
        """The whole body, within the time-out however slowly it comes."""
        content, deadline = bytearray(), time.monotonic() + self._limits.timeout
        with reply:
            while chunk := reply.read1(2**16):
                content += chunk
                if len(content) > _MOST_REPLY_BYTES:
                    raise InputError(f"{self.name} sent a reply of over {_MOST_REPLY_BYTES >> 20} MB.")
                if time.monotonic() > deadline:
                    raise TimeoutError
            reply.release_conn()
        return bytes(content)

    def _failure(self, status: int, body: bytes) -> InputError:
        if 300 <= status < 400:
            return InputError(
                f"{self.name} redirects (HTTP {status}), which is not followed. Give the final URL."
            )
        said = body[:10_000].decode(errors="replace")
        for secret in self._secrets:
            said = said.replace(secret, "***").replace(json.dumps(secret)[1:-1], "***")
        return InputError(f"{self.name} answered HTTP {status}: {' '.join(said.split())[:300]}")

    def _out_of_queries(self) -> OutOfQueries:
        return OutOfQueries(
            f"{self.name} would get over {self._limits.max_queries:,} queries. Raise --max-queries, or lower --samples."
        )


def _spec(described: dict[str, Any]) -> tf.TensorSpec:
    sizes = [int(dimension["size"]) for dimension in described["tensor_shape"].get("dim", [])]
    dtype = tf.as_dtype(DataType.Value(described["dtype"]))
    return tf.TensorSpec([None if size < 0 else size for size in sizes], dtype)
