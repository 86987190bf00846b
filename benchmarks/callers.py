"""What `label-only` leaves of an image run at equal queries, beside other attacks that read only answers.

Each starts from the clean images, with no surrogate, against the pool and against its first member. A last
proposal is cut to the budget and scored exactly. Exits with 1 if a peer leaves less than `label-only`.
"""

from collections.abc import Callable
from contextlib import suppress

import click
import numpy as np

import mtd_tf
from benchmarks.shared import test_rows
from mtd_tf.attacks.base import Batch
from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.query.label_only import LabelOnly
from mtd_tf.attacks.target import Target
from mtd_tf.core.inputs import per_row
from mtd_tf.modalities.image.threat import PixelThreat

Ask = Callable[[np.ndarray], np.ndarray]


def pixels(z: np.ndarray) -> np.ndarray:
    return np.rint(z).clip(0, 255).astype(np.uint8)


def averaging(ask: Ask, x: np.ndarray, y: np.ndarray, levels: float, queries: int) -> np.ndarray:
    """Adds up the noise that got wrong answers, less that which got right ones, at half the resolution."""
    rng, (rows, height, width, channels) = np.random.default_rng(0), x.shape
    direction, radius = np.zeros(x.shape, np.float32), np.full((rows, 1, 1, 1), 4.0 * levels, np.float32)
    for _ in range(queries):
        noise = rng.standard_normal((rows, height // 2, width // 2, channels), np.float32)
        noise = noise.repeat(2, axis=1).repeat(2, axis=2)
        mix = direction / (direction.std(axis=(1, 2, 3), keepdims=True) + 1e-9) + 2 * noise
        wrong = per_row(ask(pixels(x + radius * mix.clip(-1, 1))) != y, x)
        direction += np.where(wrong, noise, -noise)
        radius = np.minimum(np.where(wrong, radius / 1.04, radius * 1.04), 255)
    return pixels(x + levels * np.sign(direction))


def rays(ask: Ask, x: np.ndarray, y: np.ndarray, levels: float, queries: int) -> np.ndarray:
    """Chen and Gu's RayS: flips ever smaller blocks of signs, and bisects where that still fools the model."""
    rows, size = len(x), x[0].size
    place = np.arange(size).reshape(np.roll(x.shape[1:], 1)).transpose(1, 2, 0)  # Channels first, as theirs.
    signs, radius = np.ones(x.shape, np.float32), np.full(rows, 256.0)
    tried, low, high, node = signs.copy(), np.zeros(rows), radius.copy(), np.zeros(rows, int)
    is_bisecting = np.zeros(rows, bool)
    for _ in range(queries):
        at = np.where(is_bisecting, (low + high) / 2, radius)
        wrong = ask(pixels(x + per_row(at, x) * tried)) != y
        low, high = np.where(is_bisecting & ~wrong, at, low), np.where(wrong, at, high)
        is_bisecting |= wrong
        signs[is_bisecting], radius[is_bisecting] = tried[is_bisecting], high[is_bisecting]
        is_bisecting &= high - low > 0.5
        for row in np.flatnonzero(~is_bisecting & (radius > levels)):
            node[row] = node[row] % (2 * size) + 1
            blocks = 2 ** int(np.log2(node[row]))
            tried[row] = np.where(place * blocks // size == node[row] - blocks, -signs[row], signs[row])
            low[row], high[row] = 0, radius[row]
    return pixels(x + levels * signs)


def hop_skip_jump(ask: Ask, x: np.ndarray, y: np.ndarray, levels: float, queries: int) -> np.ndarray:
    """ART's, stopped at the allowance. Its nearest wrongly answered query is scaled to the budget."""
    from art.attacks.evasion import HopSkipJump
    from art.estimators.classification import BlackBoxClassifier

    def one(image: np.ndarray, label: int) -> np.ndarray:
        left, nearest = queries, np.full(image.shape, 256.0)

        def predict(batch: np.ndarray) -> np.ndarray:
            nonlocal left, nearest
            if left <= 0:
                raise TimeoutError
            sent, left = pixels(255 * batch), left - len(batch)
            wrong = ask(sent) != label
            nearest = min([nearest, *(sent[wrong] - image.astype(float))], key=lambda one: np.abs(one).max())
            return np.eye(2)[wrong.astype(int)]

        model = BlackBoxClassifier(predict, image.shape, 2, clip_values=(0, 1))
        attack = HopSkipJump(model, norm=np.inf, max_iter=queries, init_eval=30, verbose=False)
        with suppress(TimeoutError):
            attack.generate(image[None].astype(np.float32) / 255)
        return pixels(image + nearest.clip(-levels, levels))

    np.random.seed(0)
    is_right = ask(x) == y
    return np.stack([one(x[row], y[row]) if is_right[row] else x[row] for row in range(len(x))])


PEERS = {"averaging": averaging, "rays": rays, "hop-skip-jump": hop_skip_jump}


def accuracies(
    target: Target, x: np.ndarray, y: np.ndarray, queries: int, peers: list[str]
) -> dict[str, float]:
    """What is left without an attack, by `label-only`, and by each peer."""
    assert isinstance(target.threat, PixelThreat)
    rng, goal, levels = np.random.default_rng(0), Goal(y, target.classes), target.threat.reach
    found = {"clean": x, "label-only": LabelOnly(steps=queries).propose(target, Batch(x, goal, x), rng)}
    found |= {name: PEERS[name](lambda sent: target.ask(sent, rng), x, y, levels, queries) for name in peers}
    clean = target.score(x, goal).chance
    return {name: float(np.minimum(clean, target.score(z, goal).chance).mean()) for name, z in found.items()}


@click.command(help=__doc__)
@click.argument("runs", nargs=-1, required=True)
@click.option("--epsilon", type=float, required=True)
@click.option("--queries", default=1000)
@click.option("--samples", default=100)
@click.option("--peer", "peers", type=click.Choice([*PEERS]), multiple=True, default=[*PEERS])
def main(runs: list[str], epsilon: float, queries: int, samples: int, peers: list[str]) -> None:
    is_beaten = False
    for run in runs:
        rows = test_rows(run, samples).loaded()
        pool = Target.of(mtd_tf.load(run), PixelThreat(epsilon), rows.x)
        for name, target in (("pool", pool), ("one member", pool.only([0]))):
            left = accuracies(target, rows.x, rows.y, queries, peers)
            click.echo(f"{run}, {name}: " + ", ".join(f"{key} {share:.1%}" for key, share in left.items()))
            is_beaten |= min(left.values()) < left["label-only"]
    raise SystemExit(is_beaten)


if __name__ == "__main__":
    main()
