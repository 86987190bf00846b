"""TF Serving's REST predict, status and metadata calls, with its paths and status codes, and their connections."""

import asyncio
import re
import time
import zlib
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.serving.instructions import MODEL_NAME
from mtd_tf.serving.rest import TooLarge
from mtd_tf.serving.scheduler import Places, Scheduler, Steps, Unavailable
from mtd_tf.serving.servable import Servable, Watcher

_IDLE_SECONDS = 30
# Half of the usual limit on open files, so that a new version can still be read.
_MOST_CONNECTIONS = 512
_MODEL = r"(?i)/v1/models/(?P<name>[^/:]+)(?:/versions/(?P<version>[0-9]{1,18})|/labels/(?P<label>[^/:]+))?"
_PATHS = {
    "POST": re.compile(_MODEL + r":(?P<call>predict|classify|regress)"),
    "GET": re.compile(_MODEL + r"(?:/(?P<call>metadata))?"),
}
_SECONDS_TO_SEND = 60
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
    def in_request(self, request: web.Request) -> Iterator[None]:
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
                connection.transport.abort()  # `close` would wait for a caller that reads nothing.


class _Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message


class Routes:
    """Answers from the version that `watcher` holds. A limit above the usual `most_bytes` raises the others alike."""

    def __init__(self, watcher: Watcher, most_bytes: int) -> None:
        self._watcher, self._most_bytes = watcher, most_bytes
        self._scale = max(1, most_bytes / _USUAL_MOST_BYTES)
        self._held_bytes = Places(_LARGEST_BODIES_HELD * max(most_bytes, _USUAL_MOST_BYTES))
        self.scheduler, self.connections = Scheduler(self._scale), Connections()
        self.application = web.Application()
        self.application.router.add_route("*", "/{path:.*}", self._respond)

    async def _respond(self, request: web.Request) -> web.Response:
        try:
            with self.connections.in_request(request):
                return await _answer(request, self._watcher, self._predict)
        except _Refusal as refusal:
            status, message = refusal.status, refusal.message
        except TooLarge as error:
            status, message = 413, f"{error} Send fewer rows, or serve with a higher --max-request-mb."
        except InputError as error:
            status, message = 400, str(error)
        except Unavailable as error:
            return web.json_response({"error": str(error)}, status=503, headers={"Retry-After": "1"})
        except Exception as error:
            log.error("A request failed: %r", error)
            status, message = 500, "The request failed. The server's log says why."
        return web.json_response({"error": message}, status=status)

    async def _predict(self, request: web.Request, name: str, version: int | None) -> bytes:
        encoding = request.headers.get("Content-Encoding", "").lower() or "identity"
        if encoding not in ("identity", "gzip", "deflate"):
            raise _Refusal(415, "The request's Content-Encoding must be gzip or deflate, if it has one.")
        with ExitStack() as held:
            body = await self._body(request, held)
            servable = _servable(self._watcher, name, version)
            return await self.scheduler.reply(self._steps(servable, body, is_packed=encoding != "identity"))

    async def _body(self, request: web.Request, held: ExitStack) -> bytes:
        """The body as it was sent. Beyond a light one, its bytes count as held until `held` closes."""
        self._check_size(request.content_length or 0)
        body, counted = bytearray(), _LIGHT_BYTES
        try:
            async with asyncio.timeout(_SECONDS_TO_SEND):
                async for chunk in request.content.iter_any():
                    body += chunk
                    self._check_size(len(body))
                    while counted < len(body):
                        held.enter_context(self._held_bytes.taken(_LIGHT_BYTES))
                        counted += _LIGHT_BYTES
        except TimeoutError:
            raise _Refusal(408, f"The request did not arrive within {_SECONDS_TO_SEND} seconds.") from None
        except (web.RequestPayloadError, ConnectionError):
            raise InputError(_BROKEN_BODY) from None
        return bytes(body)

    def _steps(self, servable: Servable, body: bytes, *, is_packed: bool) -> Steps:
        if len(_unpacked(body, _LIGHT_BYTES) if is_packed else body) > _LIGHT_BYTES:
            yield None
        if is_packed:
            body = _unpacked(body, self._most_bytes)
            self._check_size(len(body))
        if body.count(b"[") + body.count(b"{") > (
            most := int(_USUAL_MOST_BYTES * self._scale / _BYTES_A_LIST)
        ):
            raise TooLarge(f"The request holds over {most:,} lists and objects.")
        steps = servable.steps(body, self._scale)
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


async def _answer(
    request: web.Request,
    watcher: Watcher,
    predict: Callable[[web.Request, str, int | None], Awaitable[bytes]],
) -> web.Response:
    found = _PATHS[request.method].fullmatch(request.path) if request.method in _PATHS else None
    if not found:
        status = 400 if request.path.lower().startswith("/v1/") else 404
        example = f"POST /v1/models/{MODEL_NAME}:predict"
        raise _Refusal(status, f"Malformed request: {request.method} {request.path}. Try {example}")
    name, version, call = found["name"], int(found["version"]) if found["version"] else None, found["call"]
    if found["label"]:
        raise InputError(f"Unrecognized servable version label: {found['label']}")
    if call is None:
        return web.json_response({"model_version_status": _states(watcher, name, version)})
    if call.lower() == "metadata":
        live = _servable(watcher, name, version)
        spec = {"name": name, "signature_name": "", "version": str(live.number)}
        metadata = {"signature_def": {"signature_def": live.metadata}}
        return web.json_response({"model_spec": spec, "metadata": metadata})
    if call.lower() != "predict":
        raise InputError(f"The model has no {call} signature. Use :predict.")
    return web.Response(body=await predict(request, name, version), content_type="application/json")


def _servable(watcher: Watcher, name: str, version: int | None) -> Servable:
    live = watcher.live
    if live and name == MODEL_NAME and version in (None, live.number):
        return live
    wanted = f"Latest({name})" if version is None else f"Specific({name}, {version})"
    hint = "" if name == MODEL_NAME else f". The model is named {MODEL_NAME}."
    raise _Refusal(404, f"Servable not found for request: {wanted}{hint}")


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
        raise _Refusal(404, f"Could not find {wanted} of model {name}")
    return states
