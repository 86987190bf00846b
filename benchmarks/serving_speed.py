"""An image run's export against an export of each single member: throughput, and latency for one row."""

import tempfile
from functools import partial

import click
import numpy as np
import tensorflow as tf

import mtd_tf
from benchmarks.shared import take_turns, test_rows


@click.command(help=__doc__)
@click.argument("run")
def main(run: str) -> None:
    model, x = mtd_tf.load(run), tf.constant(test_rows(run, 256).x, tf.int32)
    with tempfile.TemporaryDirectory() as base:
        models = {"pool": model} | {member.name: member for member in model.members}
        loaded = {name: tf.saved_model.load(str(mtd_tf.export(one, base))) for name, one in models.items()}

    def seconds(batch: tf.Tensor, rounds: int) -> dict[str, np.ndarray]:
        return take_turns(
            {name: partial(one.signatures["serving_default"], inputs=batch) for name, one in loaded.items()},
            rounds,
        )

    def ratio(times: dict[str, np.ndarray], percentile: int) -> float:
        figures = {name: np.percentile(values, percentile) for name, values in times.items()}
        return figures.pop("pool") / np.mean(list(figures.values()))

    single = seconds(x[:1], 1000)
    click.echo(f"Throughput at batch 256: {1 / ratio(seconds(x, 30), 50):.2f} times the average member's")
    click.echo(f"Latency at batch 1: p50 {ratio(single, 50):.2f} times, p99 {ratio(single, 99):.2f} times")


if __name__ == "__main__":
    main()
