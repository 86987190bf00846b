"""The time of a request to `mtd-tf serve` on this machine, beside a direct call of the same export's signature."""

import json
from functools import partial
from pathlib import Path

import click
import numpy as np
import tensorflow as tf

from benchmarks.serve_soak import call, connect, served
from benchmarks.shared import take_turns
from mtd_tf.serving.instructions import VERSION_REQUEST
from mtd_tf.serving.rest import read_inputs
from mtd_tf.serving.rewriting import served_specs
from mtd_tf.serving.versions import newest_version


@click.command(help=__doc__)
@click.argument("base", type=click.Path(exists=True, path_type=Path))
@click.option("--rounds", default=200)
def main(base: Path, rounds: int) -> None:
    version = newest_version(base)
    loaded = tf.saved_model.load(str(version))
    row = json.loads((version / VERSION_REQUEST).read_bytes())["instances"]
    with served(base) as (port, _), connect(port) as connection:
        for rows in (1, 64):
            request = {"instances": row * rows}
            tensors = tf.nest.map_structure(tf.constant, read_inputs(request, served_specs(version)))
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
