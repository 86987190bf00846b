"""CPU time to harden the MNIST convnet of the Keras documentation to one audited accuracy, for us and for two peers.

All start from the same weights, with Adam and batches of 128. Each is audited on validation images after every epoch,
off the clock, until it reaches the target. The peers train against PGD of `--steps` steps that span 2.5 budgets.
"""

import time
from collections.abc import Callable

import click
import keras
import numpy as np
import tensorflow as tf
from cleverhans.tf2.attacks.projected_gradient_descent import projected_gradient_descent
from keras import layers

import mtd_tf
from mtd_tf.data.settings import DataSettings
from mtd_tf.modalities.image import IMAGE
from mtd_tf.modalities.image.reading.named_sets import from_tfds

EPSILON, BATCH = 0.3, 128
Finished = Callable[[], bool]


def convnet() -> keras.Model:
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(32, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(64, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dropout(0.5),
            layers.Dense(10, activation="softmax"),
        ]
    )


def ours(
    network: keras.Model, x: np.ndarray, y: np.ndarray, epochs: int, steps: int, finished: Finished
) -> None:
    hardened = mtd_tf.Hardened(network, epsilon=EPSILON)
    hardened.compile("adam", "categorical_crossentropy")
    stop = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: setattr(hardened, "stop_training", finished())
    )
    hardened.fit(x, y, BATCH, epochs, verbose=0, callbacks=[stop])


def update_of(network: keras.Model) -> Callable[[tf.Tensor, tf.Tensor], None]:
    network.compile("adam", "categorical_crossentropy")
    return tf.function(lambda x, y: network.train_step((x, y)), reduce_retracing=True)


def cleverhans(
    network: keras.Model, x: np.ndarray, y: np.ndarray, epochs: int, steps: int, finished: Finished
) -> None:
    update = update_of(network)

    @tf.function(reduce_retracing=True)
    def step(x: tf.Tensor, y: tf.Tensor) -> None:
        def logits(z: tf.Tensor) -> tf.Tensor:
            return network(z, training=False)._keras_logits

        options = {
            "clip_min": 0.0,
            "clip_max": 1.0,
            "y": tf.argmax(y, 1),
            "rand_init": True,
            "rand_minmax": EPSILON,
        }
        update(
            projected_gradient_descent(logits, x, EPSILON, 2.5 * EPSILON / steps, steps, np.inf, **options), y
        )

    for _ in range(epochs):
        order = np.random.permutation(len(x))
        for start in range(0, len(x), BATCH):
            step(x[order[start : start + BATCH]], y[order[start : start + BATCH]])
        if finished():
            return


def art(
    network: keras.Model, x: np.ndarray, y: np.ndarray, epochs: int, steps: int, finished: Finished
) -> None:
    from art.defences.trainer import AdversarialTrainerMadryPGD
    from art.estimators.classification import TensorFlowV2Classifier

    update = update_of(network)
    classifier = TensorFlowV2Classifier(
        tf.function(network, reduce_retracing=True),
        10,
        (28, 28, 1),
        keras.losses.CategoricalCrossentropy(),
        train_step=lambda _, x, y: update(x, y),
        clip_values=(0, 1),
    )
    trainer = AdversarialTrainerMadryPGD(classifier, 1, BATCH, EPSILON, 2.5 * EPSILON / steps, steps)
    trainer.attack.set_params(batch_size=BATCH, verbose=False)
    for _ in range(epochs):
        trainer.fit(x, y)
        if finished():
            return


@click.command(help=__doc__)
@click.option("--rows", default=6400, help="Training images.")
@click.option("--epochs", default=15, help="At most.")
@click.option("--target", default=0.5, help="The audited accuracy to reach.")
@click.option("--steps", default=7, help="Of the peers' attack. 7 is ART's default.")
@click.option("--samples", default=300, help="Validation images.")
def main(rows: int, epochs: int, target: float, steps: int, samples: int) -> None:
    digits = from_tfds(DataSettings(source="mnist"), IMAGE)
    x, y = (
        np.float32(digits.x[digits.part == "train"] / 255),
        digits.labels[digits.part == "train"].astype(int),
    )

    def audited(network: keras.Model) -> float:
        # One attack is cheaper, and shows most epochs to be short of the target.
        validation = network, x[-samples:], y[-samples:]
        if (most := 1 - mtd_tf.attack(*validation, "pgd", epsilon=EPSILON).success.mean()) < target:
            return most
        return mtd_tf.audit(*validation, epsilon=EPSILON, effort="quick").worst_case_accuracy

    def race(train: Callable[..., None]) -> None:
        network, seconds, accuracies, started = convnet(), [], [], time.process_time()

        def finished() -> bool:
            nonlocal started
            seconds.append(time.process_time() - started)
            accuracies.append(audited(network))
            started = time.process_time()
            return accuracies[-1] >= target

        train(network, x[:rows], np.eye(10, dtype=np.float32)[y[:rows]], epochs, steps, finished)
        curve = " ".join(f"{accuracy:.0%}" for accuracy in accuracies)
        print(f"{train.__name__}: {sum(seconds):.0f} CPU seconds, {len(seconds)} epochs: {curve}", flush=True)

    for train in (ours, cleverhans, art):
        race(train)


if __name__ == "__main__":
    main()
