"""8 clients call `mtd-tf serve` on a small pool, through a rotation, a rollback, further versions and malformed
requests. Prints the failures and the server's memory, and exits 1 if any request got the wrong kind of answer.

With --callers, that many callers send a request each instead, and it prints the server's memory as they come."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import click
import numpy as np
import psutil

import mtd_tf
from benchmarks.rotation_soak import POOL, ROTATION

CLIENTS = 8
CALLER_HEADER = "X-Caller"
MOST_REQUESTS_EACH = 20_000
MALFORMED = [
    b"{",
    b'{"instances": [[1, 2]]}',
    b'{"instances": [{"b64": "AAAA"}], "signature_name": "encoded"}',
    json.dumps({"instances": [[[[300]] * 8] * 8]}).encode(),
]


def call(connection: HTTPConnection, path: str, body: Any = None, caller: str = "") -> tuple[int, Any]:
    headers = {CALLER_HEADER: caller} if caller else {}
    connection.request("GET" if body is None else "POST", f"/v1/models/{path}", body, headers)
    response = connection.getresponse()
    return response.status, json.load(response)


def connect(port: int) -> closing[HTTPConnection]:
    return closing(HTTPConnection("127.0.0.1", port, timeout=30))


def wait_for(port: int, version: int | None, state: str = "AVAILABLE") -> None:
    """Until `version` is in that state. `None`: until no version is available."""
    with connect(port) as connection:
        for _ in range(1200):
            listed = call(connection, "pool")[1].get("model_version_status", [])
            found = [int(entry["version"]) for entry in listed if entry["state"] == state]
            if found == ([] if version is None else [version]):
                return
            time.sleep(0.05)
    raise TimeoutError(f"Version {version} never became {state}")


@contextmanager
def clients(port: int, good: bytes, pause: float) -> Iterator[Counter[str]]:
    """Keeps calling during the block, with every other request malformed. The counts are there after it."""
    stop, counts = threading.Event(), Counter[str]()
    requests = [request for bad in MALFORMED for request in (("good", good), ("malformed", bad))]

    def client() -> Iterator[str]:
        with connect(port) as connection:
            for kind, body in islice(cycle(requests), MOST_REQUESTS_EACH):
                try:
                    status, reply = call(connection, "pool:predict", body)
                except (OSError, HTTPException):
                    status, reply = 0, {}
                    connection.close()
                expected = (200, "predictions") if kind == "good" else (400, "error")
                yield kind if (status, *reply) == expected else "failed"
                if stop.wait(pause):
                    return

    with ThreadPoolExecutor(CLIENTS) as threads:
        running = [threads.submit(Counter, client()) for _ in range(CLIENTS)]
        try:
            yield counts
        finally:
            stop.set()
        for done in running:
            counts += done.result()


@contextmanager
def served(base: Path) -> Iterator[tuple[int, psutil.Process]]:
    """Runs the command on a free port of this machine. Gives the port and the process."""
    command = [
        sys.executable,
        "-m",
        "mtd_tf",
        "serve",
        str(base),
        "--port",
        "0",
        "--caller-header",
        CALLER_HEADER,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield int(re.findall(r":(\d+)/v1/", process.stdout.readline())[0]), psutil.Process(process.pid)
        finally:
            process.terminate()


def republish(version: Path) -> Path:
    """A copy under the next number, which is quicker than an export."""
    return shutil.copytree(version, version.with_name("copy")).rename(
        version.with_name(str(int(version.name) + 1))
    )


def crowd(run: Path, callers: int) -> None:
    """Random pixels are new and often doubtful, so they fill the watcher's tables fastest."""
    rng = np.random.default_rng(0)
    with served(run) as (port, process), connect(port) as connection:
        for number in range(1, callers + 1):
            body = json.dumps({"instances": rng.integers(256, size=(1, 8, 8, 1)).tolist()}).encode()
            if call(connection, "pool:predict", body, f"caller {number}")[0] != 200:
                raise SystemExit(f"Caller {number} was refused")
            if number % max(1, callers // 10) == 0:
                click.echo(
                    f"{number:,} callers: the server holds {process.memory_info().rss / 2**20:.1f} MiB"
                )


@click.command(help=__doc__)
@click.option("--versions", type=click.IntRange(0, 200), default=10, help="Versions after the rollback.")
@click.option("--callers", type=click.IntRange(1, 10**6))
def main(versions: int, callers: int | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        run = mtd_tf.train("digits", out=Path(folder) / "run", overrides=POOL + ROTATION, jobs=1)
        version = mtd_tf.publish(run)
        if callers:
            crowd(run, callers)
            return
        good = (version.parent / "request.json").read_bytes()
        steps = [lambda _: mtd_tf.rotate(run, jobs=1).version, lambda _: mtd_tf.rollback(run)]
        with served(run) as (port, process), clients(port, good, pause=0.1) as counts:
            for step in [lambda first: first, *steps, *[republish] * versions]:
                version = step(version)
                wait_for(port, int(version.name))
                click.echo(f"Version {version.name}: the server holds {process.memory_info().rss >> 20} MiB")
    click.echo(f"Requests: {counts['good']} good, {counts['malformed']} malformed, {counts['failed']} failed")
    raise SystemExit(counts["failed"] > 0)


if __name__ == "__main__":
    main()
