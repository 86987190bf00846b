"""The time of a request to `mtd-tf serve` on this machine, beside a direct call of the same export's signature.

With --watching, BASE is a run folder. Its pool is exported with and without a calibration, and two servers take turns
to answer its test rows."""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from http.client import HTTPConnection
from itertools import cycle
from pathlib import Path

import click
import numpy as np
import psutil
import tensorflow as tf

import mtd_tf
from benchmarks.serve_soak import call, connect, served
from benchmarks.shared import take_turns
from mtd_tf.core import inputs
from mtd_tf.defense.classifiers import input_spec
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.runs.store.models import load_data
from mtd_tf.serving.instructions import VERSION_REQUEST
from mtd_tf.serving.rest import read_inputs, request_body
from mtd_tf.serving.rewriting import served_specs
from mtd_tf.serving.versions import newest_version


def compare_watching(run: Path, rounds: int, callers: int) -> None:
    folder, model = RunFolder.open(run), mtd_tf.load(run)
    data = load_data(folder, folder.config())
    signature = data.modality.serving.signatures(input_spec(model))["serving_default"]
    x = inputs.loaded(data.test.sample(2000).x)
    with tempfile.TemporaryDirectory() as temporary:
        plain = mtd_tf.export(model, Path(temporary, "plain")).parent
        watched = mtd_tf.export(
            model, Path(temporary, "watched"), validation=inputs.loaded(data.validation.x)
        ).parent
        with (
            served(plain) as (first, one),
            served(watched) as (second, other),
            connect(first) as a,
            connect(second) as b,
        ):
            for rows in (1, 64):
                batches = [slice(start, start + rows) for start in range(0, inputs.count(x) - rows + 1, rows)]
                requests = (signature.request(inputs.take(x, batch)) for batch in batches)
                bodies = [request_body("serving_default", request, by_row=True) for request in requests]
                contenders = {"plain": asker(a, bodies), "watched": asker(b, bodies)}
                take_turns(contenders, 20)
                for _ in range(callers if rows == 1 else 0):
                    contenders["watched"]()
                start = cpu_seconds(one, other)
                medians = [np.median(times) for times in take_turns(contenders, rounds, 0).values()]
                for measure, seconds in (
                    ("median", medians),
                    ("CPU", (cpu_seconds(one, other) - start) / rounds),
                ):
                    before, after = 1000 * np.array(seconds)
                    click.echo(
                        f"{rows} rows, {measure} time: unwatched {before:.2f} ms, watched {after:.2f} ms, "
                        f"{after / before - 1:+.1%}"
                    )


def cpu_seconds(*processes: psutil.Process) -> np.ndarray:
    return np.array([sum(process.cpu_times()[:2]) for process in processes])


def asker(connection: HTTPConnection, bodies: list[bytes]) -> Callable[[], None]:
    """Each request comes from a new caller, so that none is passed over as a retry."""
    turns = enumerate(cycle(bodies))

    def ask() -> None:
        number, body = next(turns)
        status, reply = call(connection, "pool:predict", body, f"caller {number} of {len(bodies)}")
        assert status == 200, reply

    return ask


@click.command(help=__doc__)
@click.argument("base", type=click.Path(exists=True, path_type=Path))
@click.option("--rounds", default=200)
@click.option("--watching", is_flag=True)
@click.option("--callers", default=0, help="Callers who come first. 20,000 fill the watcher's memory.")
def main(base: Path, rounds: int, watching: bool, callers: int) -> None:
    if watching:
        compare_watching(base, rounds, callers)
        return
    version = newest_version(base)
    loaded = tf.saved_model.load(str(version))
    row = json.loads((version / VERSION_REQUEST).read_bytes())["instances"]
    with served(base) as (port, _), connect(port) as connection:
        for rows in (1, 64):
            request = {"instances": row * rows}
            tensors = tf.nest.map_structure(tf.constant, read_inputs(request, served_specs(version), {}))
            contenders = {
                "direct": partial(loaded.signatures["serving_default"], **tensors),
                "served": partial(call, connection, "pool:predict", json.dumps(request).encode()),
            }
            assert len(contenders["served"]()[1]["predictions"]) == rows
            direct, rest = (1000 * np.median(times) for times in take_turns(contenders, rounds, 5).values())
            click.echo(
                f"{rows} rows: direct {direct:.2f} ms, served {rest:.2f} ms, ratio {rest / direct:.2f}"
            )


if __name__ == "__main__":
    main()
