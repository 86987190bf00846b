"""TF Serving's REST predict, status and metadata calls, with its paths and status codes, and their connections."""

import asyncio
import json
import re
import time
import traceback
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.serving.guard import Caller, Guard, caller_at
from mtd_tf.serving.instructions import MODEL_NAME
from mtd_tf.serving.monitoring import HEALTH_PATH, METRICS_PATH, Monitor
from mtd_tf.serving.rest import TooLarge, replied_classes
from mtd_tf.serving.scheduler import Places, Scheduler, Steps, Unavailable
from mtd_tf.serving.servable import Exchange, Servable, Watcher
from mtd_tf.serving.upstream import HttpError, Upstream

_IDLE_SECONDS = 30
# Half of the usual limit on open files, so that a new version can still be read.
_MOST_CONNECTIONS = 512
_MODEL = r"(?i)/v1/models/(?P<name>[^/:]+)(?:/versions/(?P<version>[0-9]{1,18})|/labels/(?P<label>[^/:]+))?"
_PATHS = {
    "POST": re.compile(_MODEL + r":(?P<call>predict|classify|regress)"),
    "GET": re.compile(_MODEL + r"(?:/(?P<call>metadata))?"),
}
_PAGES = {METRICS_PATH: "metrics", HEALTH_PATH: "health"}
_SECONDS_TO_SEND = 60
_SECONDS_FOR_STATUS = 5
_SECONDS_REFUSED = 3600
_LIGHT_BYTES, _USUAL_MOST_BYTES = 2**18, 2**24
_LARGEST_BODIES_HELD = 16
# A list or an object of JSON takes about 90 bytes of memory, and as few as 2 in a request.
_BYTES_A_LIST = 8
_BROKEN_BODY = "The request's body is cut short, or is not encoded as its headers say."


@dataclass
class _Connection:
    transport: Any
    since: float = field(default_factory=time.monotonic)
    is_in_request: bool = False


class Connections:
    """Between requests, a connection has `_IDLE_SECONDS` to read its reply and send the next headers."""

    def __init__(self) -> None:
        self._open: dict[web.RequestHandler, _Connection] = {}

    @contextmanager
    def in_request(self, request: web.BaseRequest) -> Iterator[None]:
        self._open[request.protocol] = connection = _Connection(request.transport, is_in_request=True)
        try:
            yield
        finally:
            connection.since, connection.is_in_request = time.monotonic(), False

    def sweep(self, handlers: list[web.RequestHandler]) -> None:
        """Closes idle connections and, if there are too many, those that have waited longest."""
        self._open = {
            handler: self._open.get(handler) or _Connection(handler.transport) for handler in handlers
        }
        newest_first = sorted(self._open.values(), key=lambda connection: -connection.since)
        for place, connection in enumerate(newest_first):
            is_idle = not connection.is_in_request and time.monotonic() - connection.since > _IDLE_SECONDS
            if connection.transport and (is_idle or place >= _MOST_CONNECTIONS):
                if not is_idle and not connection.transport.is_closing():
                    caller = caller_at((connection.transport.get_extra_info("peername") or [None])[0])
                    log.warning(
                        "Closed a connection from %s: over %d are open.", caller.name, _MOST_CONNECTIONS
                    )
                connection.transport.abort()  # `close` would wait for a caller that reads nothing.


class Routes:
    """Answers from the version that `watcher` holds. A limit above the usual `most_bytes` raises the others alike."""

    def __init__(
        self, watcher: Watcher, most_bytes: int, guard: Guard, monitor: Monitor, upstream: Upstream | None
    ) -> None:
        self._watcher, self._most_bytes = watcher, most_bytes
        self._guard, self._monitor, self._upstream = guard, monitor, upstream
        self._scale = max(1, most_bytes / _USUAL_MOST_BYTES)
        self._held_bytes = Places(_LARGEST_BODIES_HELD * max(most_bytes, _USUAL_MOST_BYTES))
        self.scheduler, self.connections = Scheduler(self._scale), Connections()

    async def respond(self, request: web.BaseRequest) -> web.Response:
        started, caller = time.perf_counter(), self._guard.identify(request)
        found = _PATHS[request.method].fullmatch(request.path) if request.method in _PATHS else None
        call = (found["call"] or "status").lower() if found else _PAGES.get(request.path, "other")
        try:
            with self.connections.in_request(request):
                response = await (
                    self._model(request, found, call, caller) if found else self._page(request, call)
                )
        except Exception as error:
            response = _error_response(error)
        self._monitor.record_request(caller.name, call, response.status, time.perf_counter() - started)
        if self._guard.has_batch:
            asyncio.get_running_loop().call_soon(self._guard.catch_up)  # By then the reply is written.
        return response

    async def _page(self, request: web.BaseRequest, call: str) -> web.Response:
        live = self._watcher.live
        if call == "other" or request.method not in ("GET", "HEAD"):
            status = 400 if request.path.lower().startswith("/v1/") else 404
            example = f"POST /v1/models/{MODEL_NAME}:predict"
            raise HttpError(status, f"Malformed request: {request.method} {request.path}. Try {example}")
        if call == "metrics":
            self._monitor.version.set(live.number if live else 0)
            self._monitor.watching.set(bool(live and live.calibration))
            return web.Response(body=self._monitor.page(), headers={"Content-Type": CONTENT_TYPE_LATEST})
        if live is None:
            raise Unavailable("No version can be served. The server's log says why.")
        if self._upstream:
            states = await self._upstream.call("", None, _SECONDS_FOR_STATUS)
            if '"AVAILABLE"' not in json.dumps(states):
                raise Unavailable("The upstream server has no version available.")
        return web.json_response({"status": "ok", "version": live.number})

    async def _model(
        self, request: web.BaseRequest, found: re.Match[str], call: str, caller: Caller
    ) -> web.Response:
        name, version = found["name"], int(found["version"]) if found["version"] else None
        if found["label"]:
            raise InputError(f"Unrecognized servable version label: {found['label']}")
        if call == "status":
            states = {"model_version_status": _states(self._watcher, name, version)}
            if self._upstream:
                return web.json_response(
                    await self._upstream.call(_suffix(version), None, _SECONDS_FOR_STATUS)
                )
            return web.json_response(states)
        if call == "metadata":
            live = _servable(self._watcher, name, version)
            spec = {"name": name, "signature_name": "", "version": str(live.number)}
            metadata = {"signature_def": {"signature_def": live.metadata}}
            return web.json_response({"model_spec": spec, "metadata": metadata})
        if call != "predict":
            raise InputError(f"The model has no {call} signature. Use :predict.")
        return web.Response(
            body=await self._predict(request, name, version, caller), content_type="application/json"
        )

    async def _predict(
        self, request: web.BaseRequest, name: str, version: int | None, caller: Caller
    ) -> bytes:
        self._check_caller(caller)
        encoding = request.headers.get("Content-Encoding", "").lower() or "identity"
        if encoding not in ("identity", "gzip", "deflate"):
            raise HttpError(415, "The request's Content-Encoding must be gzip or deflate, if it has one.")
        exchange = Exchange(partial(self._guard.observe, caller), passes_on=self._upstream is not None)
        with ExitStack() as held:
            body = await self._body(request, held)
            servable = _servable(self._watcher, name, version)
            body = await self.scheduler.reply(
                self._steps(servable, body, exchange, is_packed=encoding != "identity")
            )
            if exchange.watched_rows:
                self._monitor.record_dissent(exchange.dissenting_rows / exchange.watched_rows)
            # Again, since one request can hold a whole attack, and many can be under way at once.
            self._check_caller(caller)
            if self._upstream:
                reply = await self._upstream.call(f"{_suffix(version)}:predict", body, self.scheduler.seconds)
                body, exchange.class_ids = json.dumps(reply).encode(), replied_classes(reply)
        classes = servable.classes
        self._monitor.record_answers(classes[i] for i in exchange.class_ids.tolist() if 0 <= i < len(classes))
        return body

    def _check_caller(self, caller: Caller) -> None:
        if self._guard.refuses(caller):
            raise HttpError(429, "Too many requests. Try again later.", _SECONDS_REFUSED)

    async def _body(self, request: web.BaseRequest, held: ExitStack) -> bytes:
        """The body as it was sent. Beyond a light one, its bytes count as held until `held` closes."""
        self._check_size(request.content_length or 0)
        body, counted = bytearray(), _LIGHT_BYTES
        try:
            if request.headers.get("Expect", "").lower() == "100-continue" and request.version >= (1, 1):
                await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            async with asyncio.timeout(_SECONDS_TO_SEND):
                async for chunk in request.content.iter_any():
                    body += chunk
                    self._check_size(len(body))
                    while counted < len(body):
                        held.enter_context(self._held_bytes.taken(_LIGHT_BYTES))
                        counted += _LIGHT_BYTES
        except TimeoutError:
            raise HttpError(408, f"The request did not arrive within {_SECONDS_TO_SEND} seconds.") from None
        except (web.RequestPayloadError, ConnectionError):
            raise InputError(_BROKEN_BODY) from None
        return bytes(body)

    def _steps(self, servable: Servable, body: bytes, exchange: Exchange, *, is_packed: bool) -> Steps:
        if len(_unpacked(body, _LIGHT_BYTES) if is_packed else body) > _LIGHT_BYTES:
            yield None
        if is_packed:
            body = _unpacked(body, self._most_bytes)
            self._check_size(len(body))
        if body.count(b"[") + body.count(b"{") > (
            most := int(_USUAL_MOST_BYTES * self._scale / _BYTES_A_LIST)
        ):
            raise TooLarge(f"The request holds over {most:,} lists and objects.")
        steps = servable.steps(body, self._scale, exchange)
        del body
        yield from steps

    def _check_size(self, size: int) -> None:
        if size > self._most_bytes:
            raise TooLarge(f"The request is over {self._most_bytes:,} bytes.")


def _unpacked(body: bytes, most: int) -> bytes:
    """Stops one byte past `most`."""
    unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32)  # Under a gzip or a zlib header.
    with suppress(zlib.error):
        content = unpacker.decompress(body, most + 1)
        if len(content) > most or (unpacker.eof and not unpacker.unused_data):
            return content
    raise InputError(_BROKEN_BODY)


def _error_response(error: Exception) -> web.Response:
    if isinstance(error, HttpError):
        refusal = error
    elif isinstance(error, TooLarge):
        refusal = HttpError(413, f"{error} Send fewer rows, or serve with a higher --max-request-mb.")
    elif isinstance(error, InputError):
        refusal = HttpError(400, str(error))
    elif isinstance(error, Unavailable):
        refusal = HttpError(503, str(error), retry_after=1)
    else:
        # Its message may quote the request.
        place = traceback.extract_tb(error.__traceback__)[-1]
        log.error(
            "A request failed with %s, in %s, line %s.", type(error).__name__, place.filename, place.lineno
        )
        refusal = HttpError(500, "The request failed. The server's log says where.")
    headers = {"Retry-After": str(refusal.retry_after)} if refusal.retry_after else None
    return web.json_response({"error": refusal.message}, status=refusal.status, headers=headers)


def _suffix(version: int | None) -> str:
    return "" if version is None else f"/versions/{version}"


def _servable(watcher: Watcher, name: str, version: int | None) -> Servable:
    live = watcher.live
    if live and name == MODEL_NAME and version in (None, live.number):
        return live
    wanted = f"Latest({name})" if version is None else f"Specific({name}, {version})"
    hint = "" if name == MODEL_NAME else f". The model is named {MODEL_NAME}."
    raise HttpError(404, f"Servable not found for request: {wanted}{hint}")


def _states(watcher: Watcher, name: str, version: int | None) -> list[dict[str, object]]:
    live, failed = watcher.live, watcher.failed
    known = {} if failed is None else {failed: ("END", "UNKNOWN", "Not loaded. The server's log says why.")}
    if live:
        known[live.number] = ("AVAILABLE", "OK", "")
    states: list[dict[str, object]] = [
        {"version": str(number), "state": state, "status": {"error_code": code, "error_message": message}}
        for number, (state, code, message) in known.items()
        if name == MODEL_NAME and version in (None, number)
    ]
    if not states:
        wanted = "any versions" if version is None else f"version {version}"
        raise HttpError(404, f"Could not find {wanted} of model {name}")
    return states
