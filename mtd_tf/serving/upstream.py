"""The TF Serving that requests are passed on to. This module imports no TensorFlow."""

import json
import re
from contextlib import suppress

import aiohttp
from yarl import URL

from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.serving.instructions import MODEL_NAME

_PATH = re.compile(r"(?P<prefix>.*?)(?:/v1/models/(?P<name>[^/:]+)(?::predict)?)?/?")
_SECONDS_TO_CONNECT = 5
_MOST_REPLY_BYTES = 2**28


class HttpError(Exception):
    """Ends a request with this status. Only the caller sees `message`."""

    def __init__(self, status: int, message: str, retry_after: int | None = None) -> None:
        self.status, self.message, self.retry_after = status, message, retry_after


class Upstream:
    """Sends only to `url`, with none of the caller's headers. Of the URL, only the host and port are ever shown."""

    def __init__(self, url: str) -> None:
        try:
            parsed = URL(url)
            path = _PATH.fullmatch(parsed.raw_path)
            is_valid = parsed.scheme in ("http", "https") and parsed.host and not parsed.fragment
        except ValueError:
            path = None
        if path is None or not is_valid or "/v1/models" in path["prefix"] or "@" in parsed.raw_path_qs:
            raise InputError(
                "--upstream must look like http://HOST:8501 or http://HOST:8501/v1/models/NAME. "
                "Percent-encode a password's / ? and #."
            )
        self.name = str(parsed.origin())
        self._url, self._path = parsed, f"{path['prefix']}/v1/models/{path['name'] or MODEL_NAME}"
        self._has_secrets = bool(parsed.user or parsed.password or parsed.query_string or path["prefix"])
        self._session: aiohttp.ClientSession | None = None

    async def call(self, suffix: str, body: bytes | None, seconds: float) -> dict[str, object]:
        """The JSON object that the model's URL plus `suffix` gives, to a POST of `body` or else to a GET."""
        try:
            status, content = await self._exchange(suffix, body, seconds)
        except TimeoutError:
            raise self._failure(504, "did not answer in time") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            # Its message may quote the URL.
            raise self._failure(502, f"cannot be reached ({type(error).__name__})") from None
        reply = None
        with suppress(ValueError):
            reply = json.loads(content)
        if 300 <= status < 400:
            raise self._failure(502, f"redirects (HTTP {status}), which is not followed")
        if status in (400, 413):
            # An error may quote the URL too, in any encoding.
            said = reply.get("error") if isinstance(reply, dict) and not self._has_secrets else None
            raise HttpError(status, str(said or "The upstream server refused the request."))
        if status != 200 or not isinstance(reply, dict):
            raise self._failure(502, "did not answer in JSON" if status == 200 else f"answered HTTP {status}")
        return reply

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _exchange(self, suffix: str, body: bytes | None, seconds: float) -> tuple[int, bytearray]:
        # A session can only be made inside the loop that uses it.
        self._session = self._session or aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar())
        async with self._session.request(
            "GET" if body is None else "POST",
            self._url.with_path(self._path + suffix, encoded=True, keep_query=True),
            data=body,
            headers={"Content-Type": "application/json"},
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=_SECONDS_TO_CONNECT),
        ) as response:
            content = bytearray()
            async for chunk in response.content.iter_any():
                content += chunk
                if len(content) > _MOST_REPLY_BYTES:
                    raise self._failure(502, f"sent over {_MOST_REPLY_BYTES >> 20} MiB")
            return response.status, content

    def _failure(self, status: int, what: str) -> HttpError:
        log.warning("The upstream server, %s, %s.", self.name, what)
        return HttpError(status, f"The upstream server {what}.")
