"""Closes the connections of callers that are idle, slow or too many."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

_IDLE_SECONDS = 30
# Half of the usual limit on open files, so that a new version can still be read.
_MOST_CONNECTIONS = 512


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
        """Of too many, those that have gone longest without a new request or a reply give way."""
        self._open = {
            handler: self._open.get(handler) or _Connection(handler.transport) for handler in handlers
        }
        newest_first = sorted(self._open.values(), key=lambda connection: -connection.since)
        for place, connection in enumerate(newest_first):
            is_idle = not connection.is_in_request and time.monotonic() - connection.since > _IDLE_SECONDS
            if connection.transport and (is_idle or place >= _MOST_CONNECTIONS):
                connection.transport.abort()  # `close` would wait for a caller that reads nothing.
