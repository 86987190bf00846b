"""Rotations that probing asks for: one at a time, each in a process of its own, and ever further apart."""

import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import IO

from mtd_tf.core.progress import duration, log

_FIRST_PAUSE, _LONGEST_PAUSE = 600, 86_400


class Rotator:
    """Runs `command`, which exits with 0 if it published a version, and whose last line of output says what it did."""

    def __init__(self, command: Sequence[str]) -> None:
        self._command = command
        self._running: tuple[subprocess.Popen[bytes], IO[bytes]] | None = None
        self._is_wanted, self._earliest, self._pause = False, 0.0, _FIRST_PAUSE

    def request(self) -> None:
        """Requests during a pause come to one rotation after it. Those during a rotation are met by that one."""
        self._is_wanted = True

    def poll(self, count: Callable[[str], None]) -> None:
        """Starts a rotation that is due, or gives `count` the result of one that has ended."""
        if self._running is None:
            if self._is_wanted and time.monotonic() >= self._earliest:
                self._start(count)
            return
        process, output = self._running
        if process.poll() is not None:
            with output:
                output.seek(0)
                lines = output.read().decode(errors="replace").strip().splitlines()
            said = lines[-1] if lines else f"It ended with status {process.returncode}."
            self._end("failed" if process.returncode else "published", said, count)

    def close(self) -> None:
        """The next rotation resumes one that is broken off here."""
        if self._running:
            process, output = self._running
            process.kill()
            process.wait()
            output.close()
            self._running = None

    def _start(self, count: Callable[[str], None]) -> None:
        log.warning("Rotating the pool, because of probing. The live version is served meanwhile.")
        try:
            output = tempfile.TemporaryFile()  # noqa: SIM115
            process = subprocess.Popen(
                self._command, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.DEVNULL
            )
        except OSError as error:
            self._end("failed", str(error), count)
        else:
            self._running = process, output

    def _end(self, result: str, said: str, count: Callable[[str], None]) -> None:
        """A failure pauses too, or a pool that cannot pass the gates would be trained without end."""
        log.warning("Rotation %s: %s The next waits at least %s.", result, said, duration(self._pause))
        count(result)
        self._running, self._is_wanted = None, False
        self._earliest, self._pause = time.monotonic() + self._pause, min(2 * self._pause, _LONGEST_PAUSE)
