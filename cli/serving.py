"""The commands that put a pool to use: predict, export, serve, rotate and rollback."""

import signal
import threading
from pathlib import Path
from typing import Any

import click
from threadpoolctl import threadpool_limits

import mtd_tf
from mtd_tf.cli import options
from mtd_tf.cli.help import Command
from mtd_tf.cli.output import (
    say,
    start_tensorflow_for_answers,
    tensorflow_with_workers,
    write_all_or_nothing,
)
from mtd_tf.core.errors import printable
from mtd_tf.reports.blocks import percent
from mtd_tf.runs.commands.serve import checked_arguments
from mtd_tf.runs.config.loading import Overrides
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.serving.instructions import first_request, instructions
from mtd_tf.serving.versions import newest_version

run_argument = click.argument("run", type=options.PATH)


def show_export(version: Path) -> None:
    say(instructions(version))


def _start(run: Path, settings: Overrides, imports: tuple[str, ...]) -> None:
    RunFolder.open(run).config(settings)
    start_tensorflow_for_answers(imports)


@click.command(cls=Command)
@run_argument
@click.argument("data", metavar="INPUT", type=click.Path(exists=True, path_type=Path))
@options.detector
@options.settings
@options.imports
def predict(run: Path, data: Path, imports: tuple[str, ...], **given: Any) -> None:
    """Label and score new data: CSV on standard output, a row per input."""
    settings = options.overrides(given)
    _start(run, settings, imports)
    from mtd_tf.reports.spreadsheet import safe_csv
    from mtd_tf.runs.commands.predict import predict_in_chunks

    tables = predict_in_chunks(run, data, overrides=settings, imports=imports)
    write_all_or_nothing(safe_csv(table, header=place == 0) for place, table in enumerate(tables))


@click.command(cls=Command)
@run_argument
@click.option(
    "--to",
    type=options.PATH,
    metavar="BASE",
    help="The folder that the server watches. Default: RUN/serving.",
)
@options.detector
@options.force
@options.settings
@options.imports
def export(run: Path, **given: Any) -> None:
    """Publish the pool as the next SavedModel version."""
    settings = options.overrides(given)
    _start(run, settings, given["imports"])
    show_export(mtd_tf.publish(run, overrides=settings, **given))


@click.command(cls=Command)
@click.argument("run_or_base", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    default=8501,
    help="The port. Default: 8501. 0: any that is free.",
)
@click.option("--max-request-mb", default=16.0, metavar="MIB", help="The largest request. Default: 16.")
@click.option(
    "--on-probing",
    type=click.Choice(["log", "refuse", "rotate"]),
    default="log",
    help="Log a caller that probes (the default), also refuse it with 429, or also rotate the pool.",
)
@click.option(
    "--caller-header",
    metavar="NAME",
    help="The header in which your proxy names the caller. Default: by address.",
)
@click.option("--upstream", metavar="URL", help="Watch, and pass requests on to TF Serving at this URL.")
@options.imports
def serve(run_or_base: Path, **given: Any) -> None:
    """Answer REST requests from the newest export.

    It takes TF Serving's predict, status and metadata calls, for a model named `pool`. It watches for probing,
    and has /healthz and /monitoring/prometheus/metrics. It is not TF Serving, and is meant for trying out and
    for small deployments.
    """
    checked = ("host", "max_request_mb", "on_probing", "caller_header", "upstream")
    checked_arguments(run_or_base, *(given[name] for name in checked))
    start_tensorflow_for_answers(given["imports"])
    threadpool_limits(
        1, "blas"
    )  # After the watcher's small products, idle threads would spin on the model's cores.
    stop = threading.Event()
    with mtd_tf.serve(run_or_base, **given) as server:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())
        version = newest_version(server.base) or server.base
        say(f"Serving {version} at {server.url}, and following new versions. Ctrl-C stops it.")
        say(f"  Ask it: {first_request(version, server.url)}")
        # A signal that lands on another thread does not end a wait.
        while not stop.wait(0.5):
            pass


@click.command(cls=Command)
@run_argument
@click.option("--leaked", is_flag=True, help="Replace every member, and bar every earlier version.")
@click.option(
    "--data", type=click.Path(exists=True), metavar="PATH", help="Retrain every member on new data."
)
@click.option("--reset-baseline", is_flag=True, help="Measure the baseline again, on the present pool.")
@options.force
@options.settings
@options.workers
@options.imports
def rotate(run: Path, settings: tuple[str, ...], **given: Any) -> None:
    """Replace the oldest members and keys, audit, and publish.

    A candidate that falls too far below the first pool is dropped, with exit status 1.
    """
    RunFolder.open(run).config(settings)
    with tensorflow_with_workers(given):
        done = mtd_tf.rotate(run, overrides=settings, **given)
    for name, figure in done.candidate.items():
        say(f"Validation {name}: {percent(figure)} (baseline {percent(done.baseline[name])})")
    old, new = (percent(done.old_attacks[f"{age}_pool_accuracy"]) for age in ("old", "new"))
    lost = done.old_attacks["effect_lost"]
    effect = "" if lost is None else f": they lose {lost:.0%} of their effect"
    say(f"Inputs crafted against the old pool left it {old}, and leave the new {new}{effect}.")
    old, new = (percent(done.old_attacks.get(f"caller_{age}_pool_accuracy")) for age in ("old", "new"))
    say(f"Those that a caller found by queries left it {old}, and leave the new {new}.")
    if done.version is None:
        message = " ".join(["The candidate was dropped, and the live version stays.", *done.faults])
        click.echo(printable(message), err=True)
        raise SystemExit(1)
    say(f"Replaced {done.replaced} members, and published {done.version}")


@click.command(cls=Command)
@run_argument
@click.option("--force", is_flag=True, help="Publish even over another model's version.")
@options.imports
def rollback(run: Path, force: bool, imports: tuple[str, ...]) -> None:
    """Republish the version before, under a higher number."""
    _start(run, (), imports)
    say(f"Published the earlier pool as {mtd_tf.rollback(run, force=force, imports=imports)}")
