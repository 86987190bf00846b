"""Whether the time that an image run's export takes for one row tells a caller that its members disagree.

Blends of two test images give inputs of both kinds. An AUC of 0.5 means that timing tells nothing, and 1 that it
tells all. The range beside it holds 95% of the AUCs with the kinds shuffled. No network is in the way, which
favours the caller.
"""

import tempfile
from functools import partial

import click
import numpy as np
import tensorflow as tf
from scipy.stats import rankdata

import mtd_tf
from benchmarks.shared import take_turns, test_rows

_INPUTS_OF_A_KIND, _CALLS, _SHUFFLES = 50, 100, 2000


@click.command(help=__doc__)
@click.argument("run")
def main(run: str) -> None:
    model, x, rng = mtd_tf.load(run), test_rows(run, 1000).x, np.random.default_rng(0)
    blends = np.rint(x / 2 + rng.permutation(x) / 2).astype(x.dtype)
    labels = model.member_labels(blends)
    is_split = (labels != labels[:, :1]).any(axis=1)
    kinds = [np.flatnonzero(is_split == kind)[:_INPUTS_OF_A_KIND] for kind in (False, True)]
    if not all(map(len, kinds)):
        raise click.ClickException(
            "The members agree on every blend or on none, so there is nothing to compare."
        )
    rows = rng.permutation(np.concatenate(kinds))
    with tempfile.TemporaryDirectory() as base:
        loaded = tf.saved_model.load(str(mtd_tf.export(model, base)))
    serve = loaded.signatures["serving_default"]
    calls = {str(row): partial(serve, inputs=tf.constant(blends[[row]], tf.int32)) for row in rows}
    seconds, is_split = np.array(list(take_turns(calls, _CALLS).values())), is_split[rows]

    click.echo(f"{model.k} of {len(model.members)} members vote")
    for name, kind in (("agree", ~is_split), ("disagree", is_split)):
        click.echo(f"Members {name} on {kind.sum()} inputs: median {1000 * np.median(seconds[kind]):.2f} ms")
    for repeats in (1, 10, _CALLS):
        means = seconds.reshape(len(rows), -1, repeats).mean(axis=2)
        ranks = rankdata(means).reshape(means.shape).mean(axis=1) / means.size
        # The Mann-Whitney form of the AUC. Inputs are shuffled whole, since one input's calls are not independent.
        orders = [is_split, *(rng.permutation(is_split) for _ in range(_SHUFFLES))]
        auc, *by_chance = (0.5 + ranks[split].mean() - ranks[~split].mean() for split in orders)
        low, high = np.quantile(by_chance, [0.025, 0.975])
        click.echo(
            f"AUC from the mean time of {repeats} calls: {auc:.2f} (by chance {low:.2f} to {high:.2f})"
        )


if __name__ == "__main__":
    main()
