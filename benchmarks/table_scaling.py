"""Do time and memory grow faster than a table does?

Writes 50,000 and 500,000 KDD99 rows as a user's CSV files. For each, a fresh process reads the file and trains
one hardened member for one epoch. Run `python benchmarks/table_scaling.py` on an idle Linux or macOS machine.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import click


def write_files(paths: dict[int, Path]) -> None:
    import pandas as pd

    from mtd_tf.modalities.table import kdd99

    table = pd.concat(map(kdd99.read_connections, (kdd99.TRAINING_FILE, kdd99.TEST_FILE)))
    for rows, path in paths.items():
        table.sample(rows, random_state=0).to_csv(path, index=False, float_format="%.10g")


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def measure(path: Path) -> dict[str, float]:
    """Imports are left out: a fixed cost would hide growth."""
    from mtd_tf.runs.loading import load_config
    from mtd_tf.runs.member_jobs import job_for
    from mtd_tf.runs.resolving import resolve
    from mtd_tf.training.member import train_member

    config = load_config(data=path, overrides={"training.epochs": 1, "training.batch_size": 256})
    imported, started = peak_megabytes(), time.perf_counter()
    config, dataset = resolve(config)
    loaded = time.perf_counter()
    train_member(job_for(config, dataset, slot=0, serial=0, seed=0, imports=()))
    return {
        "training rows": len(dataset.train),
        "loading (s)": loaded - started,
        "one epoch (s)": time.perf_counter() - loaded,
        "peak memory (MB)": peak_megabytes(),
        "of that, beyond imports (MB)": peak_megabytes() - imported,
    }


def in_fresh_process(function: Callable[[Any], Any], argument: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, argument).result()


@click.command(help=__doc__)
@click.option(
    "--rows", nargs=2, type=click.IntRange(1000, 805_050), default=(50_000, 500_000), help="The two sizes."
)
def main(rows: tuple[int, int]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = {size: Path(folder) / f"kdd-{size}.csv" for size in rows}
        # Not here: a child's peak memory starts from its parent's.
        in_fresh_process(write_files, paths)
        small, large = ({"rows": size} | in_fresh_process(measure, paths[size]) for size in rows)
    click.echo(f"{'':30}{'small':>12}{'large':>12}{'ratio':>8}")
    for name in small:
        ratio = f"{large[name] / small[name]:.1f}" if small[name] else "-"
        click.echo(f"{name:30}{small[name]:>12,.1f}{large[name]:>12,.1f}{ratio:>8}")


if __name__ == "__main__":
    main()
