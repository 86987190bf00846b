"""Proved accuracy on ordinary MNIST networks, trained plainly: an audit's against textbook CROWN's.

It reads the IDX files under $MTD_TF_DATA/mnist. Times are CPU-seconds for an input, and an audit's includes its attack.
"""

import gzip
import os
import time
from pathlib import Path

import click
import keras
import numpy as np
from keras import layers

import mtd_tf
from tests.proofs.textbook import TextbookCrown


def strided() -> list[keras.Layer]:
    first, second = (layers.Conv2D(filters, 4, 2, "same") for filters in (16, 32))
    return [first, layers.ReLU(), second, layers.ReLU(), layers.Flatten(), layers.Dense(100), layers.ReLU()]


def pooled(filters: int) -> list[keras.Layer]:
    """With 32 filters, the convnet of the Keras documentation."""
    stages = [
        (layers.Conv2D(count, 3), layers.ReLU(), layers.MaxPooling2D()) for count in (filters, 2 * filters)
    ]
    return [*stages[0], *stages[1], layers.Flatten(), layers.Dropout(0.5)]


def mlp() -> list[keras.Layer]:
    return [layers.Flatten(), *(layer for _ in range(4) for layer in (layers.Dense(100), layers.ReLU()))]


NETWORKS = {"strided": strided, "pooled": lambda: pooled(8), "keras": lambda: pooled(32), "mlp": mlp}
TOO_LARGE_FOR_DENSE_MATRICES = {"keras"}


def mnist(part: str) -> tuple[np.ndarray, np.ndarray]:
    folder = Path(os.environ["MTD_TF_DATA"], "mnist")
    images, labels = (
        np.frombuffer(gzip.decompress((folder / f"{part}-{kind}-ubyte.gz").read_bytes()), np.uint8)
        for kind in ("images-idx3", "labels-idx1")
    )
    return np.float32(images[16:].reshape(-1, 28, 28, 1) / 255), labels[8:].astype(int)


def trained(name: str, rows: int) -> keras.Sequential:
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((28, 28, 1)), *NETWORKS[name](), layers.Dense(10)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(*(part[:rows] for part in mnist("train")), batch_size=32, verbose=0)
    return model


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(NETWORKS)))
@click.option(
    "--levels",
    multiple=True,
    type=int,
    help="Budgets in 255ths. By default 2, and one that is hard to prove.",
)
@click.option("--samples", default=100)
@click.option("--training-rows", default=20_000)
def main(names: tuple[str, ...], levels: tuple[int, ...], samples: int, training_rows: int) -> None:
    x, y = (part[:samples] for part in mnist("t10k"))
    for name in names or NETWORKS:
        model = trained(name, training_rows)
        oracle = None if name in TOO_LARGE_FOR_DENSE_MATRICES else TextbookCrown(model)
        for level in levels or (2, 6 if name == "mlp" else 12):
            started, epsilon = time.process_time(), level / 255
            report = mtd_tf.audit(model, x, y, epsilon=epsilon, attacks=["pgd"])
            line = (
                f"{name} at {level}/255: {report.clean_accuracy:.0%} clean, {report.worst_case_accuracy:.0%} under "
                f"PGD, {report.proved_accuracy:.0%} proved in {(time.process_time() - started) / samples:.2f} s"
            )
            if oracle:
                started, edges = time.process_time(), np.clip([x - epsilon, x + epsilon], 0, 1)
                proved = np.mean([(leads > 0).sum() == 9 for leads in map(oracle.leads, x, y, *edges)])
                line += f"; textbook CROWN {proved:.0%} in {(time.process_time() - started) / samples:.2f} s"
            click.echo(line)


if __name__ == "__main__":
    main()
