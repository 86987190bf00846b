"""A version of the package in a separate folder, and what a command or a call costs with it."""

import compileall
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
_PACKAGES = ("mtd_tf", "cli", "configs")


class Failed(Exception):
    """A command or a call did not finish."""


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float
    """The peak of the process and its workers together. Pages that they share count for each."""


class Version:
    """A commit, or with `None` the working tree, copied to `folder` and run with this interpreter."""

    def __init__(self, commit: str | None, folder: Path) -> None:
        self.folder, source = folder, folder / "source"
        source.mkdir(parents=True)
        if commit is None:
            for name in _PACKAGES:
                shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns(*_PACKAGES))
        else:
            subprocess.run(
                ["git", "archive", "-o", folder / "source.tar", commit, *_PACKAGES], cwd=ROOT, check=True
            )
            shutil.unpack_archive(folder / "source.tar", source)
        for name in _PACKAGES[1:]:  # As `package_dir` in setup.cfg installs them.
            (source / name).rename(source / "mtd_tf" / name)
        compileall.compile_dir(source, quiet=1)
        self._environment = os.environ | {"PYTHONPATH": str(source)}
        self._log = folder / "log"
        self._session: subprocess.Popen[str] | None = None

    def _start(self, *arguments: object, output: int) -> subprocess.Popen[str]:
        with self._log.open("a") as log:
            command, streams = [sys.executable, "-P", *map(str, arguments)], (subprocess.PIPE, output, log)
            return subprocess.Popen(
                command, -1, None, *streams, cwd=self.folder, env=self._environment, text=True
            )

    def command(self, *arguments: object) -> Cost:
        """Of `mtd-tf ARGUMENTS`, start-up included."""
        started = time.perf_counter()
        process = self._start("-m", "mtd_tf", *arguments, output=subprocess.DEVNULL)

        def finish() -> float:
            process.communicate()
            if process.returncode:
                raise Failed(self._log.read_text().strip().splitlines()[-1])
            return time.perf_counter() - started

        return _watched(process.pid, finish)

    def call(self, name: str, *arguments: object, **keywords: object) -> Cost:
        """Of a Python function, in a process that stays until `close`. Imports are left out."""
        session = self._session = self._session or self._start(
            ROOT / "benchmarks/session.py", output=subprocess.PIPE
        )

        def finish() -> float:
            assert session.stdin and session.stdout
            session.stdin.write(json.dumps([name, arguments, keywords], default=str) + "\n")
            session.stdin.flush()
            answer = json.loads(session.stdout.readline() or '"The process died."')
            if isinstance(answer, str):
                self.close()
                raise Failed(answer)
            return answer

        # Workers linger after a call that trained, and are no cost of the next.
        return _watched(session.pid, finish, with_workers=name in ("train", "rotate", "poison"))

    def close(self) -> None:
        if self._session is not None:
            self._session.communicate()
            self._session = None


def _watched(pid: int, finish: Callable[[], float], *, with_workers: bool = True) -> Cost:
    process, peak, stop = psutil.Process(pid), 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not stop.is_set():
            with suppress(psutil.Error):
                family = [process, *(process.children(recursive=True) if with_workers else [])]
                peak = max(peak, sum(one.memory_info().rss for one in family))
            stop.wait(0.1)

    threading.Thread(target=watch, daemon=True).start()
    try:
        return Cost(finish(), peak / 1e6)
    finally:
        stop.set()
