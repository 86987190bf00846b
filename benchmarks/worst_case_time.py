"""How soon our audit reaches the worst case of ART's APGD and Square, on one member of an image run.

The peers get the budgets of AutoAttack's standard version: APGD on two losses, 100 steps each, then Square with
5,000 queries, each on the inputs that are left. They call a compiled graph, traced before their clock starts.
Our time includes tracing and the audit's self-checks. Use a run without a dead zone, such as `digits`.
"""

import time

import click
import numpy as np
import tensorflow as tf
from art.attacks.evasion import AutoProjectedGradientDescent, SquareAttack

import mtd_tf
from benchmarks.shared import art_classifier, test_rows


@click.command(help=__doc__)
@click.argument("run")
@click.option("--epsilon", default=0.1)
@click.option("--member", default=0)
@click.option("--rows", default=200)
@click.option("--steps", default=100)
@click.option("--queries", default=5000)
@click.option("--restarts", default=1, help="ART's AutoAttack makes 5.")
def main(run: str, epsilon: float, member: int, rows: int, steps: int, queries: int, restarts: int) -> None:
    model, test = mtd_tf.load(run).members[member].body, test_rows(run, rows)
    x, y, classes = (test.x / 255).astype(np.float32), test.y, model.output.shape[1]
    logits = tf.function(model, input_signature=[tf.TensorSpec((None, *x.shape[1:]))])
    art = art_classifier(lambda x: logits(tf.cast(x, tf.float32)), x.shape[1:], classes)
    truth, common = (
        np.eye(classes, dtype=np.float32)[y],
        {"eps": epsilon, "batch_size": rows, "verbose": False},
    )
    apgd = {"eps_step": 2 * epsilon, "max_iter": steps, "nb_random_init": restarts, **common}
    peers = {
        "APGD-CE": AutoProjectedGradientDescent(art, loss_type="cross_entropy", **apgd),
        "APGD-DLR": AutoProjectedGradientDescent(art, loss_type="difference_logits_ratio", **apgd),
        "Square": SquareAttack(art, max_iter=queries, nb_restarts=restarts, **common),
    }
    art.loss_gradient(x, truth)
    np.random.seed(0)
    left, started = art.predict(x).argmax(axis=1) == y, time.perf_counter()
    for name, attack in peers.items():
        if left.any():
            found = attack.generate(x[left], truth[left]).clip(x[left] - epsilon, x[left] + epsilon)
            left[left] = art.predict(found).argmax(axis=1) == y[left]
        theirs = time.perf_counter() - started
        click.echo(f"ART leaves {left.mean():.2%} after {name}, in {theirs:.1f} s")

    for effort in ("quick", "standard", "thorough"):
        started = time.perf_counter()
        worst = mtd_tf.audit(model, x, y, epsilon=epsilon, effort=effort).worst_case_accuracy
        ours = time.perf_counter() - started
        click.echo(
            f"The {effort} audit leaves {worst:.2%}, in {ours:.1f} s: {ours / theirs:.3f} of ART's time"
        )
        if worst <= left.mean() + 1e-9:
            return
    raise click.ClickException("No audit reached ART's worst case.")


if __name__ == "__main__":
    main()
