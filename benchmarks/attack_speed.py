"""PGD, JSMA and Carlini-Wagner against ART's and CleverHans's, on one member of a run, in one batch."""

from collections.abc import Callable
from functools import partial

import click
import numpy as np
import tensorflow as tf
from art.attacks import evasion
from cleverhans.tf2.attacks.projected_gradient_descent import projected_gradient_descent

import mtd_tf
from benchmarks.shared import art_classifier, take_turns, test_rows
from mtd_tf.attacks.base import Attack, Batch
from mtd_tf.attacks.catalog import JSMA, PGD, CarliniWagner
from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.target import Target
from mtd_tf.core.inputs import row_norms
from mtd_tf.modalities.image.threat import PixelThreat

STEPS = 40


@click.command(help=__doc__)
@click.argument("run")
@click.option("--only", type=click.Choice(["pgd", "jsma", "cw"]))
@click.option("--epsilon", default=0.1)
@click.option("--member", default=0)
def main(run: str, only: str | None, epsilon: float, member: int) -> None:
    model, rows = mtd_tf.load(run).members[member].body, test_rows(run, 128)
    x, classes, rng = (rows.x / 255).astype(np.float32), model.output.shape[1], np.random.default_rng(0)
    target = Target.of(model, PixelThreat(epsilon, value_range=(0, 1), whole=False), x)
    art, wanted = art_classifier(model, x.shape[1:], classes), (rows.y + 1) % classes

    def ours(attack: Attack, size: int, goal: Goal) -> np.ndarray:
        batch = Batch(x, goal, x).take(slice(size))
        return attack.prepared(target, batch, rng).propose(target, batch, rng)

    def race(name: str, goal: Goal, contenders: dict[str, Callable[[], np.ndarray]], rounds: int) -> None:
        if only not in (None, name):
            return
        found: dict[str, np.ndarray] = {}
        # Only the compiled contenders need a warm-up, and ART's turns are long.
        for who in contenders.keys() - {"ART"}:
            contenders[who]()
        calls = {who: partial(lambda who: found.update({who: contenders[who]()}), who) for who in contenders}
        seconds = take_turns(calls, rounds, warm_ups=0)
        for who, x_adv in found.items():
            won = goal.take(slice(len(x_adv))).is_met(np.argmax(model(x_adv), axis=1))
            l0, l2 = (np.mean(row_norms((x_adv - x[: len(x_adv)])[won], order)) for order in (0, 2))
            ratio = np.median(seconds[who] / seconds["ours"])
            click.echo(
                f"{name} {who}: {ratio:.2f} times our time, success {won.mean():.1%}, L0 {l0:.0f}, L2 {l2:.2f}"
            )

    anything, chosen, step = Goal(rows.y, classes), Goal(rows.y, classes, wanted), epsilon / 4
    art_pgd = evasion.ProjectedGradientDescent(
        art, np.inf, epsilon, step, max_iter=STEPS, num_random_init=1, batch_size=128, verbose=False
    )
    cleverhans = partial(
        projected_gradient_descent,
        model,
        tf.constant(x),
        epsilon,
        step,
        STEPS,
        np.inf,
        clip_min=0.0,
        clip_max=1.0,
        y=rows.y,
        rand_init=True,
        rand_minmax=epsilon,
    )
    pgd = {
        "ours, with half as many decaying steps": partial(
            ours, PGD(steps=STEPS // 2, step_size=1, decays=True), 128, anything
        ),
        "ours": partial(ours, PGD(steps=STEPS), 128, anything),
        "ART": partial(art_pgd.generate, x, rows.y),
        "CleverHans": lambda: cleverhans().numpy(),
    }
    race("pgd", anything, pgd, rounds=3)

    art_jsma = evasion.SaliencyMapMethod(art, theta=1.0, gamma=0.15, batch_size=32, verbose=False)
    jsma = {
        "ours": partial(ours, JSMA(), 32, chosen),
        "ART": partial(art_jsma.generate, x[:32], np.eye(classes)[wanted[:32]]),
    }
    race("jsma", chosen, jsma, rounds=1)

    art_cw = evasion.CarliniL2Method(
        art, binary_search_steps=5, max_iter=20, initial_const=1.0, batch_size=32, verbose=False
    )
    cw = {
        "ours": partial(ours, CarliniWagner(), 32, anything),
        "ART": partial(art_cw.generate, x[:32], np.eye(classes)[rows.y[:32]]),
    }
    race("cw", anything, cw, rounds=1)


if __name__ == "__main__":
    main()
