"""The search over turns and shifts against a grid that is ten times as fine along each axis."""

from itertools import product

import click
import keras
import numpy as np

from mtd_tf.attacks.base import EFFORTS
from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.target import Target
from mtd_tf.modalities.image.physical.threat import PhysicalThreat
from mtd_tf.modalities.image.physical.view_search import turns_and_shifts, worst_views
from mtd_tf.modalities.image.physical.views import Views
from mtd_tf.runs.config.loading import load_config
from mtd_tf.runs.config.resolving import resolve


@click.command(help=__doc__)
@click.option("--rotation", default=30.0)
@click.option("--shift", default=3.0)
@click.option("--samples", default=200)
@click.option("--points", default=0, help="Try only so many random points of the fine grid on each image.")
def main(rotation: float, shift: float, samples: int, points: int) -> None:
    data, rng = resolve(load_config("mnist"))[1], np.random.default_rng(0)
    threat, test = PhysicalThreat((28, 28, 1), Views(rotation, shift)), data.test.sample(samples)
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input(threat.shape, dtype="uint8"),
            layers.Rescaling(1 / 255),
            layers.Conv2D(16, 6, 3, activation="relu"),
            layers.Flatten(),
            layers.Dense(96, activation="relu"),
            layers.Dense(10),
        ]
    )
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    for _ in range(4):  # On random views, or nothing would be left to search for.
        seen = threat.viewed(np.asarray(data.train.x), threat.views.random(len(data.train), rng))
        model.fit(seen, data.train.y, 128, verbose=0)
    x, goal, queries = np.asarray(test.x), Goal(test.y, 10), EFFORTS["standard"].queries
    target = Target.of(model, threat, x)
    found = worst_views(target, threat, x, goal, queries, rng)[0]
    holds = target.score(threat.viewed(x, found), goal).chance
    axes = [np.linspace(axis[0], axis[-1], 10 * len(axis) - 9) for axis in turns_and_shifts(threat, queries)]
    grid = np.pad(rng.permutation(np.array([*product(*axes)], np.float32)), [(0, 0), (0, 4)])[
        : points or None
    ]
    click.echo(f"Clean {target.score(x, goal).chance.mean():.1%}, after the search {holds.mean():.1%}")
    # Counting the images that the search broke as broken can only flatter the grid.
    for row in np.flatnonzero(holds):
        for part in np.array_split(grid, -(-len(grid) // 2048)):
            if (target.labels(threat.viewed(x[[row] * len(part)], part)) != goal.y[row]).any():
                holds[row] = 0
                break
    click.echo(f"After {len(grid):,} points of a grid of {[*map(len, axes)]} too: {holds.mean():.1%}")


if __name__ == "__main__":
    main()
