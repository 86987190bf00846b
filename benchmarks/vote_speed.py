"""The random vote against running every member, both as compiled graphs."""

from functools import partial

import click
import numpy as np
import tensorflow as tf

import mtd_tf
from benchmarks.shared import take_turns, test_rows


@click.command(help=__doc__)
@click.argument("run")
def main(run: str) -> None:
    model, x = mtd_tf.load(run), test_rows(run, 1024).x

    def everyone(x: tf.Tensor) -> tf.Tensor:
        votes = [tf.one_hot(tf.argmax(member(x), axis=1), len(model.class_names)) for member in model.members]
        return tf.argmax(tf.add_n(votes), axis=1)

    spec = tf.TensorSpec((None, *x.shape[1:]), x.dtype)
    graphs = {
        "vote": tf.function(model).get_concrete_function(spec),
        "all": tf.function(everyone).get_concrete_function(spec),
    }

    def answer(name: str, batches: list[tf.Tensor]) -> None:
        for batch in batches:
            graphs[name](batch).numpy()

    for size, batches in ((1024, [tf.constant(x)]), (1, [tf.constant(row[None]) for row in x[:100]])):
        seconds = take_turns({name: partial(answer, name, batches) for name in graphs}, rounds=20)
        ratio = np.median(seconds["all"] / seconds["vote"])
        click.echo(f"batch {size}: {model.k} of {len(model.members)} is {ratio:.2f} times as fast as all")


if __name__ == "__main__":
    main()
