"""Training a preset with two jobs against one, start-up included."""

import subprocess
import sys
import tempfile
import time

import click


def seconds_with(config: str, jobs: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        started = time.perf_counter()
        command = [sys.executable, "-m", "mtd_tf", "train", config, "--out", out, "--jobs", str(jobs)]
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - started


@click.command(help=__doc__)
@click.argument("config", default="digits")
def main(config: str) -> None:
    one, two = seconds_with(config, 1), seconds_with(config, 2)
    click.echo(f"Two jobs are {one / two:.2f} times as fast as one ({two:.0f} s against {one:.0f} s)")


if __name__ == "__main__":
    main()
