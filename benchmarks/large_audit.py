"""Our audit against ART's APGD, on an ImageNet network at its full size.

The labels are the network's answers, so any folder of photographs will do. APGD gets 100 steps and one start, on
a graph that is traced before its clock starts. Our time includes tracing, proofs and the self-checks.
"""

import resource
import time
from pathlib import Path

import click
import numpy as np
import tensorflow as tf
from art.attacks.evasion import AutoProjectedGradientDescent

import mtd_tf
from benchmarks.shared import art_classifier, on_unit_floats
from mtd_tf.modalities.image.adapter import preprocessed
from mtd_tf.modalities.image.reading.reader import image_chunks
from mtd_tf.modalities.image.settings import ImageSettings
from mtd_tf.modalities.model_files import load_model


@click.command(help=__doc__)
@click.argument("model", type=Path)
@click.argument("photographs", type=Path)
@click.option("--levels", default=2, help="The budget, out of 255.")
@click.option("--rows", default=16)
def main(model: Path, photographs: Path, levels: int, rows: int) -> None:
    network = load_model(model)
    shape, classes = network.input.shape[1:], network.output.shape[1]
    settings = ImageSettings(size=shape[:2], channels=3, preprocess="imagenet")
    x = next(image_chunks(photographs, settings)).x[:rows]
    logits = tf.function(
        on_unit_floats(preprocessed(network, settings, shape)), [tf.TensorSpec((None, *shape))]
    )
    art, floats = (
        art_classifier(lambda x: logits(tf.cast(x, tf.float32)), shape, classes),
        np.float32(x / 255),
    )
    y = art.predict(floats).argmax(axis=1)

    started = time.perf_counter()
    report = mtd_tf.audit(network, x, y, epsilon=levels / 255, preprocess="imagenet")
    ours, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    click.echo(f"The audit leaves {report.worst_case_accuracy:.1%}, in {ours:.0f} s and {peak / 1e6:.1f} GB")

    truth, epsilon = np.eye(classes, dtype=np.float32)[y], levels / 255
    art.loss_gradient(floats[:1], truth[:1])
    apgd = AutoProjectedGradientDescent(
        art, eps=epsilon, eps_step=2 * epsilon, nb_random_init=1, loss_type="cross_entropy", verbose=False
    )
    started = time.perf_counter()
    found = apgd.generate(floats, truth)
    theirs, left = time.perf_counter() - started, (art.predict(found).argmax(axis=1) == y).mean()
    click.echo(f"ART leaves {left:.1%}, in {theirs:.0f} s: {theirs / ours:.1f} times as long")


if __name__ == "__main__":
    main()
