"""Which requests run, which wait and which are turned away, so that a server's memory and delays stay bounded."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager

_LIGHT_WORKERS, _HEAVY_UNDER_WAY = 4, 4
_MOST_LIGHT, _MOST_HEAVY = 256, 64
_SECONDS_TO_ANSWER = 60

Steps = Iterator[bytes | None]
"""A request's work. The first step is light. `None` says that a heavy step comes next, and bytes are the reply."""


class Unavailable(Exception):
    """The request may succeed later."""


class Places:
    """A number of places, which are refused once all are taken."""

    def __init__(self, count: int) -> None:
        self._free = count

    @contextmanager
    def taken(self, count: int = 1) -> Iterator[None]:
        if count > self._free:
            raise Unavailable("The server is busy. Try again later.")
        self._free -= count
        try:
            yield
        finally:
            self._free += count


class Scheduler:
    """Heavy steps take turns on one thread, so only one is in memory, and light requests never wait for them.

    A request that is cancelled, as when its caller leaves, takes no further step.
    """

    def __init__(self, scale: float) -> None:
        self._light, self._heavy = ThreadPoolExecutor(_LIGHT_WORKERS), ThreadPoolExecutor(1)
        self._light_places, self._heavy_places = Places(_MOST_LIGHT), Places(_MOST_HEAVY)
        self._under_way = asyncio.Semaphore(_HEAVY_UNDER_WAY)
        self.seconds = _SECONDS_TO_ANSWER * scale
        self._deadlines: set[asyncio.Timeout] = set()
        self._is_stopping = False

    async def reply(self, steps: Steps) -> bytes:
        deadline = asyncio.timeout(self.seconds)
        try:
            async with deadline:
                self._deadlines.add(deadline)
                return await self._run(steps)
        except TimeoutError:
            late = (
                f"There was no answer within {self.seconds:g} seconds. Send fewer rows, or try again later."
            )
            raise Unavailable("The server is stopping." if self._is_stopping else late) from None
        finally:
            self._deadlines.discard(deadline)

    def stop_within(self, seconds: float) -> None:
        """Turns away the requests that are not answered by then."""
        self._is_stopping, end = True, asyncio.get_running_loop().time() + seconds
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(end)

    def close(self) -> None:
        for workers in (self._light, self._heavy):
            workers.shutdown(cancel_futures=True)

    async def _run(self, steps: Steps) -> bytes:
        async def step(workers: Executor) -> bytes | None:
            return await asyncio.get_running_loop().run_in_executor(workers, next, steps)

        with self._light_places.taken():
            reply = await step(self._light)
        if reply is None:
            with self._heavy_places.taken():
                async with self._under_way:
                    while reply is None:
                        reply = await step(self._heavy)
        return reply
