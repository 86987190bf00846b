"""What ART's APGD and Square and CleverHans's PGD leave of an image run, beside our audit's saved examples.

Peers attack the members' mean log-probabilities. Their results are rounded into the budget and scored exactly.
"""

from collections.abc import Callable

import click
import numpy as np
import tensorflow as tf
from art.attacks.evasion import AutoProjectedGradientDescent, SquareAttack
from cleverhans.tf2.attacks.projected_gradient_descent import projected_gradient_descent

import mtd_tf
from benchmarks.shared import art_classifier, on_unit_floats
from mtd_tf.modalities.image.threat import PixelThreat


@click.command(help=__doc__)
@click.argument("run")
@click.argument("examples", type=click.Path(exists=True))
@click.option("--epsilon", type=float, required=True)
@click.option("--steps", default=100, help="Of each gradient attack.")
@click.option("--queries", default=1000, help="Of Square.")
@click.option(
    "--square-rows", default=1000, help="Square takes this many inputs, those with the least margin."
)
def main(run: str, examples: str, epsilon: float, steps: int, queries: int, square_rows: int) -> None:
    model, saved, levels = mtd_tf.load(run), np.load(examples), PixelThreat(epsilon).reach
    pixels, y, ours, budget = saved["x"], saved["y"], saved["chance"], levels / 255
    x, members = (pixels / 255).astype(np.float32), [on_unit_floats(member) for member in model.members]

    @tf.function(reduce_retracing=True)
    def logits(x: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean([tf.nn.log_softmax(member(x)) for member in members], axis=0)

    classes = len(model.class_names)
    art, truth = art_classifier(logits, x.shape[1:], classes), np.eye(classes, dtype=np.float32)[y]

    def apgd(loss: str) -> Callable[[], np.ndarray]:
        attack = AutoProjectedGradientDescent(
            art,
            np.inf,
            budget,
            2 * budget,
            steps,
            nb_random_init=1,
            batch_size=250,
            loss_type=loss,
            verbose=False,
        )
        return lambda: attack.generate(x, truth)

    def square() -> np.ndarray:
        # Inputs that our audit left standing come first, since only there can Square find more.
        attacked = logits(saved["x_adv"].astype(np.float32) / 255).numpy()
        margin = (attacked * truth).sum(axis=1) - np.where(truth > 0, -np.inf, attacked).max(axis=1)
        rows, found = np.lexsort((margin, ours == 0))[:square_rows], x.copy()
        attack = SquareAttack(art, max_iter=queries, eps=budget, nb_restarts=1, batch_size=250, verbose=False)
        found[rows] = attack.generate(x[rows], truth[rows])
        return found

    def cleverhans() -> np.ndarray:
        options = {"clip_min": 0.0, "clip_max": 1.0, "y": y, "rand_init": True, "rand_minmax": budget}
        return projected_gradient_descent(
            logits, tf.constant(x), budget, 2.5 * budget / steps, steps, np.inf, **options
        ).numpy()

    np.random.seed(0)
    peers = mtd_tf.chance_right(model.member_labels(pixels), y, model.k)
    attacks = {
        "ART APGD-CE": apgd("cross_entropy"),
        "ART APGD-DLR": apgd("difference_logits_ratio"),
        "ART Square": square,
        "CleverHans PGD": cleverhans,
    }
    for name, attack in attacks.items():
        real = (pixels + np.clip(np.rint(255 * attack()) - pixels, -levels, levels)).astype(np.uint8)
        chance = mtd_tf.chance_right(model.member_labels(real), y, model.k)
        peers = np.minimum(peers, chance)
        click.echo(f"{name} leaves {chance.mean():.2%}")
    on_top = 100 * (ours - np.minimum(ours, peers)).mean()
    click.echo(
        f"All peers leave {peers.mean():.2%}; our audit {ours.mean():.2%}; peers add {on_top:.2f} points to it"
    )


if __name__ == "__main__":
    main()
