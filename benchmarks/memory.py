"""Peak memory on ten times the data, each command in a fresh process."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import numpy as np
from PIL import Image

_SIDE = 64


def peak_bytes(*arguments: object) -> int:
    command = [sys.executable, "-m", "mtd_tf", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException(f"mtd-tf {arguments[0]} failed.")
    return usage.ru_maxrss * 1024


def compare(work: str, few: int, many: int) -> None:
    click.echo(f"{work}: {many / few:.3f} times the memory, {few / 1e6:.0f} MB and then {many / 1e6:.0f} MB")


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command(context_settings={"ignore_unknown_options": True})
@click.argument("run")
@click.argument("options", nargs=-1)
def audit(run: str, options: tuple[str, ...]) -> None:
    """An audit of 10,000 inputs against one of 1,000."""
    with tempfile.TemporaryDirectory() as out:
        peaks = (
            peak_bytes("evaluate", run, "--samples", samples, "--out", Path(out, str(samples)), *options)
            for samples in (1000, 10_000)
        )
        compare("evaluate", *peaks)


def _write_images(folder: Path, count: int) -> None:
    """Noisy squares, darker or lighter by class."""
    rng = np.random.default_rng(0)
    for number in range(count):
        (place := folder / ("dark", "light")[number % 2]).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(128, size=(_SIDE, _SIDE, 3), dtype=np.uint8) + 100 * (number % 2)
        Image.fromarray(pixels).save(place / f"{number}.jpg")


@main.command()
@click.option("--images", default=4000, help="The smaller folder's size.")
def photographs(images: int) -> None:
    """Training, an attack and `predict` on a folder of generated images. Both sizes get the same few updates."""
    peaks: dict[str, list[int]] = {"train": [], "evaluate": [], "predict": []}
    for count in (images, 10 * images):
        with tempfile.TemporaryDirectory() as place:
            data, run = Path(place, "images"), Path(place, "run")
            _write_images(data, count)
            brief = ("--set", "training.epochs=1", "--train-effort", 2000 / count, "--set", "pool.n=1")
            peaks["train"].append(peak_bytes("train", "--data", data, "--out", run, "--jobs", 1, *brief))
            peaks["evaluate"].append(peak_bytes("evaluate", run, "--attack", "fgsm", "--samples", 100))
            peaks["predict"].append(peak_bytes("predict", run, data))
    for work, (few, many) in peaks.items():
        compare(work, few, many)


if __name__ == "__main__":
    main()
