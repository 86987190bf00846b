"""For a run with `pool.split: masks`: its clean and proved test accuracy, and the passes that an answer costs."""

import time
from pathlib import Path
from unittest.mock import patch

import click
import numpy as np
import tensorflow as tf

from mtd_tf.defense.masks import masked_vote
from mtd_tf.proofs.masks import MaskProver
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.runs.store.models import bare_pool, load_data


def passes(member, x: np.ndarray) -> np.ndarray:
    """How many images the network runs on to answer each of `x` alone, padding included."""
    vote, count = masked_vote(member), tf.Variable(0)
    logits = vote.logits

    def counted(x, *masks):
        count.assign_add(tf.shape(x)[0])
        return logits(x, *masks)

    with patch.object(vote, "logits", counted):
        answer = tf.function(member, autograph=False)
        totals = [(answer(image[None]), int(count))[1] for image in x]
    return np.diff(totals, prepend=0)


@click.command(help=__doc__)
@click.argument("run", type=click.Path(exists=True, path_type=Path))
@click.option("--samples", default=10_000, help="How many test images to prove, drawn at random.")
def main(run: Path, samples: int) -> None:
    folder = RunFolder.open(run)
    pool, test = bare_pool(folder, folder.config()), load_data(folder, folder.config()).test.loaded()
    member, some = pool.members[0], test.sample(samples)
    is_right = pool.predict(test.x, batch_size=256, verbose=0).argmax(axis=1) == test.y
    click.echo(f"Clean: {is_right.mean():.2%} of {len(test):,}")
    costs = passes(member, test.sample(300).x)
    click.echo(
        f"Passes for {len(costs)} answers: median {np.median(costs):g}, mean {costs.mean():.1f}, most {costs.max()}; "
        f"{np.mean(costs == costs.min()):.0%} take {costs.min()}"
    )
    started = time.process_time()
    proved = MaskProver(member).holds(some.x, some.y).mean()
    click.echo(f"Proved: {proved:.2%} of {len(some):,}, in {time.process_time() - started:.0f} CPU-seconds")


if __name__ == "__main__":
    main()
