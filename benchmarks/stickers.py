"""Accuracy under a sticker, and CPU time, for our search, ART's AdversarialPatch and plain stickers at every place.

A small network is trained on CIFAR-10 first. ART makes one patch, untargeted, on the very images that it is scored
on, in one batch. Its patch is scored where ART puts it, and also, off the clock, as a full square at every place.
"""

import time
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any
from unittest import mock

import click
import keras
import numpy as np
import tensorflow as tf
from keras import layers

from benchmarks.shared import art_classifier
from mtd_tf.attacks.base import EFFORTS
from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.target import Target
from mtd_tf.data.settings import DataSettings
from mtd_tf.modalities.image import IMAGE
from mtd_tf.modalities.image.physical.sticker_search import StickerSearch
from mtd_tf.modalities.image.physical.stickers import span
from mtd_tf.modalities.image.physical.threat import PhysicalThreat
from mtd_tf.modalities.image.reading.named_sets import cifar10
from mtd_tf.modalities.image.threat import PixelThreat

SHAPE = (32, 32, 3)


def trained(x: np.ndarray, y: np.ndarray, epochs: int) -> keras.Model:
    keras.utils.set_random_seed(0)
    convolutions = [layers.Conv2D(width, 3, 2, "same", activation="relu") for width in (24, 48, 64)]
    network = keras.Sequential(
        [keras.Input(SHAPE), layers.Rescaling(2, -1), *convolutions, layers.Flatten(), layers.Dense(10)]
    )
    network.compile(keras.optimizers.Adam(2e-3), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    for _, start in product(range(epochs), range(0, len(x), 10_000)):
        network.fit(np.float32(x[start:][:10_000] / 255), y[start:][:10_000], 128, verbose=0)
    return network


_transform = tf.raw_ops.ImageProjectiveTransformV3


def without_reflections(**arguments: Any) -> tf.Tensor:
    """ART 1.20 shrinks its patch with the fill mode REFLECT, which tiles the whole image with copies of it."""
    return _transform(**arguments | {"fill_mode": "CONSTANT"})


@click.command(help=__doc__)
@click.option("--side", default=5, help="Of the sticker, in pixels.")
@click.option("--samples", default=100, help="Test images.")
@click.option("--epochs", default=4, help="Of the network's training.")
@click.option("--iterations", default=500, help="Of ART's attack. 500 is its default.")
def main(side: int, samples: int, epochs: int, iterations: int) -> None:
    from art.attacks.evasion import AdversarialPatch

    rows, rng = cifar10(DataSettings(source="cifar10"), IMAGE), np.random.default_rng(0)
    labels = np.unique(rows.labels, return_inverse=True)[1]
    train, test = (rng.permutation(np.flatnonzero(rows.part == part)) for part in ("train", "test"))
    network = trained(rows.x[train], labels[train], epochs)
    x, y = np.float32(rows.x[test[:samples]] / 255), labels[test[:samples]]
    logits = tf.function(network, input_signature=[tf.TensorSpec((None, *SHAPE))])

    def is_right(images: np.ndarray) -> np.ndarray:
        return logits(np.float32(images)).numpy().argmax(axis=1) == y

    def at_every_place(contents: Sequence[np.ndarray | float]) -> np.ndarray:
        holds = is_right(x)
        for content, (top, left) in product(contents, np.ndindex(33 - side, 33 - side)):
            images = x.copy()
            images[:, top : top + side, left : left + side] = content
            holds &= is_right(images)
        return holds

    def ours() -> np.ndarray:
        target = Target.of(network, PixelThreat(1.0, value_range=(0, 1), whole=False), x)
        search = StickerSearch(side, (0, 1), EFFORTS["standard"], SHAPE)
        attacked = search.run(target, x, Goal(y, 10), rng).on(x)
        assert PhysicalThreat(SHAPE, sticker=side, value_range=(0, 1)).allows(x, attacked).all()
        return is_right(attacked)

    patches = []

    @mock.patch.object(tf.raw_ops, "ImageProjectiveTransformV3", without_reflections)
    def art() -> np.ndarray:
        scale = side / SHAPE[0]
        attack = AdversarialPatch(
            art_classifier(logits, SHAPE, 10),
            rotation_max=0.0,
            scale_min=scale - 1e-6,
            scale_max=scale,
            learning_rate=5 / 255,  # Its default, which is for pixels up to 255.
            max_iter=iterations,
            batch_size=samples,
            patch_shape=(side, side, 3),
            targeted=False,
            verbose=False,
        )
        patches.append(attack.generate(x, np.eye(10)[y])[0])
        attacked = attack.apply_patch(x, scale)
        assert span(np.abs(attacked - x) > 1e-4).max() <= side + 1  # It lies between pixels.
        return is_right(x) & is_right(attacked)

    def timed(name: str, attack: Callable[[], np.ndarray]) -> float:
        started, holds = time.process_time(), attack()
        seconds = time.process_time() - started
        print(f"{name}: {holds.mean():.1%} left, {seconds:.1f} CPU seconds", flush=True)
        return seconds

    print(f"clean: {is_right(x).mean():.1%}")
    ratio = timed("ours", ours) / timed("ART", art)
    timed("ART's patch at every place", lambda: at_every_place(patches))
    timed("black and white at every place", lambda: at_every_place([0, 1]))
    print(f"ours takes {ratio:.2f} of ART's time")


if __name__ == "__main__":
    main()
