"""Peak memory of auditing 10,000 images against 1,000, each in a fresh process."""

import os
import subprocess
import sys
import tempfile

import click


def peak_bytes(run: str, samples: int, options: tuple[str, ...]) -> int:
    with tempfile.TemporaryDirectory() as out:
        command = [
            sys.executable,
            "-m",
            "mtd_tf",
            "evaluate",
            run,
            "--samples",
            str(samples),
            "--out",
            out,
            *options,
        ]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException("The audit failed.")
    return usage.ru_maxrss * 1024


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.argument("run")
@click.argument("options", nargs=-1)
def main(run: str, options: tuple[str, ...]) -> None:
    few, many = (peak_bytes(run, samples, options) for samples in (1000, 10_000))
    click.echo(f"{many / few:.3f} times the memory: {few / 1e6:.0f} MB, then {many / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
