"""TF Serving's REST predict, status and metadata calls, with its paths and status codes."""

import asyncio
import re
from concurrent.futures import Executor

from aiohttp import web

from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.serving.instructions import MODEL_NAME
from mtd_tf.serving.servable import Servable
from mtd_tf.serving.watcher import Watcher

_MODEL = r"(?i)/v1/models/(?P<name>[^/:]+)(?:/versions/(?P<version>[0-9]{1,18})|/labels/(?P<label>[^/:]+))?"
_PATHS = {
    "POST": re.compile(_MODEL + r":(?P<call>predict|classify|regress)"),
    "GET": re.compile(_MODEL + r"(?:/(?P<call>metadata))?"),
}
_SECONDS_TO_SEND = 60


class _Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message


def application(watcher: Watcher, workers: Executor, most_bytes: int) -> web.Application:
    async def respond(request: web.Request) -> web.Response:
        try:
            return await _answer(request, watcher, workers)
        except _Refusal as refusal:
            status, message = refusal.status, refusal.message
        except InputError as error:
            status, message = 400, str(error)
        except Exception as error:
            log.error("A request failed: %r", error)
            status, message = 500, "The request failed. The server's log says why."
        return web.json_response({"error": message}, status=status)

    app = web.Application(client_max_size=most_bytes)
    app.router.add_route("*", "/{path:.*}", respond)
    return app


async def _answer(request: web.Request, watcher: Watcher, workers: Executor) -> web.Response:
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
    body = await _body(request)
    predict = _servable(watcher, name, version).predict
    reply = await asyncio.get_running_loop().run_in_executor(workers, predict, body)
    return web.Response(body=reply, content_type="application/json")


async def _body(request: web.Request) -> bytes:
    """aiohttp counts the bytes as they come, so the limit holds for chunked and compressed bodies too."""
    try:
        if (request.content_length or 0) <= request.client_max_size:
            async with asyncio.timeout(_SECONDS_TO_SEND):
                return await request.read()
    except web.HTTPRequestEntityTooLarge:
        pass
    except TimeoutError:
        raise _Refusal(408, f"The request did not arrive within {_SECONDS_TO_SEND} seconds.") from None
    except (web.RequestPayloadError, ConnectionError):
        raise InputError("The request's body is cut short, or is not encoded as its headers say.") from None
    limit = f"{request.client_max_size:,} bytes"
    raise _Refusal(413, f"The request is over {limit}. Send fewer rows, or serve with --max-request-mb.")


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
