"""Ten rotations of a small pool, with train, export and rotate killed at random moments, while a reader in
another process keeps loading the newest version. Exits 1 if the reader ever fails."""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

POOL = ["pool.n=3", "pool.k=2", "pool.architectures=[mlp]", "training.method=plain", "training.epochs=6"]
ROTATION = [
    "audit.effort=quick",
    "audit.samples=16",
    "rotation.replace=1",
    "rotation.tolerance=1",
    "rotation.keep=2",
]
READER = """
import json, pathlib, sys, time
import tensorflow as tf
base, stop = map(pathlib.Path, sys.argv[1:])
seen = []
while not stop.exists():
    newest = max((int(entry.name) for entry in base.glob("[0-9]*")), default=None)
    if newest is not None:
        loaded = tf.saved_model.load(str(base / str(newest)))
        assert len(loaded.signatures["serving_default"](inputs=tf.zeros((4, 8, 8, 1), tf.int32))["label"]) == 4
        seen.append(newest)
    pause = time.monotonic() + 8
    while time.monotonic() < pause and not (base / str((newest or 0) + 1)).exists():
        time.sleep(0.005)
print(json.dumps(seen))
"""


def attempt(arguments: list[str], run: Path, kill_after: float | None) -> float:
    """Runs a command. The clock starts once it holds the run's lock, past the imports. Gives its seconds."""
    lock = run / ".lock"
    lock.unlink(missing_ok=True)
    command = [sys.executable, "-m", "mtd_tf", *arguments]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        while not lock.exists() and process.poll() is None:
            time.sleep(0.005)
        started = time.monotonic()
        try:
            _, errors = process.communicate(timeout=kill_after)
        except subprocess.TimeoutExpired:
            os.kill(process.pid, signal.SIGKILL)
            return -1.0
    if process.returncode:
        raise click.ClickException(errors.decode())
    return time.monotonic() - started


@click.command(help=__doc__)
@click.option("--rotations", default=10)
def main(rotations: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        run, stop, kills = Path(folder) / "run", Path(folder) / "stop", 0
        reader = subprocess.Popen(
            [sys.executable, "-c", READER, run / "serving", stop], stdout=subprocess.PIPE
        )
        train = ["train", "--out", str(run), "--jobs", "1", *(f"--set={value}" for value in POOL + ROTATION)]
        export, rotate = ["export", str(run)], ["rotate", str(run), "--jobs", "1"]
        lengths = {"train": 4.0, "export": 4.0, "rotate": 8.0}
        try:
            for arguments in [train, export, export, *[rotate] * rotations]:
                kills += attempt(arguments, run, random.uniform(0, lengths[arguments[0]])) < 0
                lengths[arguments[0]] = max(attempt(arguments, run, None), lengths[arguments[0]])
        finally:
            stop.touch()
            output = reader.communicate()[0]
        if reader.returncode:
            raise SystemExit(1)
        seen = json.loads(output)
        click.echo(
            f"{kills} kills; the reader loaded {len(set(seen))} versions {len(seen)} times, and never failed"
        )


if __name__ == "__main__":
    main()
