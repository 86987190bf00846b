"""A REST server that runs in background threads, so that it works in a notebook too."""

import asyncio
import logging
import socket
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from aiohttp import web
from aiohttp.http import HttpProcessingError

from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.serving.guard import Guard, caller_at
from mtd_tf.serving.instructions import MODEL_NAME
from mtd_tf.serving.monitoring import Monitor
from mtd_tf.serving.rotator import Rotator
from mtd_tf.serving.routes import Routes
from mtd_tf.serving.servable import Watcher
from mtd_tf.serving.upstream import Upstream

_SECONDS_BETWEEN_POLLS = 0.5
_SECONDS_TO_FINISH = 2


class Server:
    """Answers from the newest version under `base` until it is closed. `url` is the model's address."""

    def __init__(
        self,
        base: Path,
        host: str,
        port: int,
        most_bytes: int,
        *,
        on_probing: str,
        caller_header: str | None,
        upstream: Upstream | None,
        rotation_command: Sequence[str] | None,
    ) -> None:
        self.base, self._watcher, self._upstream = base, Watcher(base), upstream
        self._monitor = Monitor()
        self._rotator = Rotator(rotation_command) if rotation_command else None
        self._guard = Guard(on_probing, caller_header, self._monitor, self._rotator)
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, port), family=family)
        except (OSError, OverflowError) as error:
            raise InputError(
                f"Cannot listen on {host}, port {port}: {error}. Try another --port or --host."
            ) from None
        address, self.port = listener.getsockname()[:2]
        self.url = (
            f"http://{f'[{address}]' if ':' in address else address}:{self.port}/v1/models/{MODEL_NAME}"
        )
        if not address.startswith(("127.", "::1")):
            log.warning(
                "Whoever can reach %s may query the model: there is no password and no rate limit.", address
            )
        self._closing = threading.Event()
        # The socket already queues callers, so nobody need wait for these to start.
        self._threads = [
            threading.Thread(target=asyncio.run, args=[self._listen(listener, most_bytes)], daemon=True),
            threading.Thread(target=self._follow, daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """Gives the requests under way 2 seconds to finish, and frees the port and the model."""
        self._closing.set()
        for thread in self._threads:
            thread.join()
        if self._rotator:
            self._rotator.close()
        self._watcher.live = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Server({self.url!r})"

    async def _listen(self, listener: socket.socket, most_bytes: int) -> None:
        routes = Routes(self._watcher, most_bytes, self._guard, self._monitor, self._upstream)
        protocol_log = logging.Logger("aiohttp", logging.DEBUG)
        protocol_log.addFilter(self._record_unparsed)
        server = web.Server(
            routes.respond,
            access_log=None,
            logger=protocol_log,
            auto_decompress=False,  # aiohttp would unpack on this thread, even a body that was refused.
            handler_cancellation=True,
        )
        runner = web.ServerRunner(server, shutdown_timeout=_SECONDS_TO_FINISH + 0.5)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        # Waiting in an executor's thread would keep a program that never closes us from ending.
        while not self._closing.is_set():
            await asyncio.sleep(0.1)
            routes.connections.sweep(server.connections)
            self._guard.catch_up()
            self._monitor.publish_batches()
        routes.scheduler.stop_within(_SECONDS_TO_FINISH)
        await runner.cleanup()
        self._guard.catch_up()
        if self._upstream:
            await self._upstream.close()
        if live := self._watcher.live:
            live.close()
        routes.scheduler.close()

    def _record_unparsed(self, record: logging.LogRecord) -> bool:
        """aiohttp itself refuses what is not HTTP, and would log the bytes that it was sent."""
        if record.exc_info and isinstance(record.exc_info[1], HttpProcessingError):
            address = record.args[0] if isinstance(record.args, tuple) and record.args else None
            self._monitor.record_request(caller_at(str(address)).name, "other", 400, 0)
        elif record.exc_info and record.levelno >= logging.ERROR:
            log.error("A connection failed with %s.", type(record.exc_info[1]).__name__)
        return False

    def _follow(self) -> None:
        reported = None
        while not self._closing.wait(_SECONDS_BETWEEN_POLLS):
            if self._rotator:
                self._rotator.poll(lambda result: self._monitor.rotations.labels(result).inc())
            try:
                self._watcher.poll()
            except OSError as error:
                if reported != (reported := str(error)):
                    log.warning("Cannot look for a new version, and will try again: %s", error)
