"""What the benchmarks have in common."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import mtd_tf
from mtd_tf.data.splits import Split
from mtd_tf.defense.member import as_member
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.runs.store.models import load_data


def test_rows(run: str, size: int) -> Split:
    folder = RunFolder.open(run)
    return load_data(folder, folder.config()).test.sample(size)


def take_turns(
    contenders: Mapping[str, Callable[[], Any]], rounds: int, warm_ups: int = 1
) -> dict[str, np.ndarray]:
    """Seconds per call. Contenders alternate, so that a slow spell hits all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(warm_ups + rounds):
        for name, call in contenders.items():
            started = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - started)
    return {name: np.array(times[warm_ups:]) for name, times in seconds.items()}


def on_unit_floats(member: keras.Model) -> Callable[[tf.Tensor], tf.Tensor]:
    """An image member as peers need it: floats from 0 to 1, with XOR passed straight through (BPDA)."""
    parts = as_member(member)
    assert parts is not None

    def logits(x: tf.Tensor) -> tf.Tensor:
        x = 255 * tf.cast(x, tf.float32)
        for layer in parts.encoder.layers[1:]:
            if isinstance(layer, mtd_tf.KeyedXOR):
                x += tf.stop_gradient(tf.cast(layer(tf.cast(tf.round(x), tf.uint8)), tf.float32) - x)
            else:
                x = layer(x)
        return parts.body(x)

    return logits


def art_classifier(logits: Callable[[tf.Tensor], tf.Tensor], shape: tuple[int, ...], classes: int) -> Any:
    from art.estimators.classification import TensorFlowV2Classifier

    loss = keras.losses.CategoricalCrossentropy(from_logits=True)
    return TensorFlowV2Classifier(
        lambda x, training=False: logits(x), classes, shape, loss, clip_values=(0, 1)
    )
