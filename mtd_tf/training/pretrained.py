"""Starting from a network that is already trained."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.core import inputs
from mtd_tf.core.seeding import reseed_dropout
from mtd_tf.data.splits import Split
from mtd_tf.defense.member import inlined
from mtd_tf.training.settings import TrainingSettings

_IMAGENET_CLASSES, _FEWEST_FEATURES = 1000, 32
_STATISTICS_MOMENTUM, _FEWEST_FOR_STATISTICS = 0.9, 16
_NEW_HEAD, _ROWS_FOR_THE_HEAD, _HEAD_SCALE = "own_logits", 2000, 8.0
_KERNEL_SIZES, _STEP_SHARE = (0.01, 0.3), 0.04
_PLAIN_TUNING = 0.2
_STARTS_CONSTANT = {"bias", "beta", "gamma", "moving_mean", "moving_variance"}


def is_trained(network: keras.Model) -> bool:
    """Whether some bias or normalisation has left the constant that it starts from."""
    return any(np.ptp(weight.numpy()) > 0 for weight in network.weights if weight.name in _STARTS_CONSTANT)


def classifier_of(network: keras.Model) -> keras.Layer | None:
    """The layer that gives the network's classes, or `None` if it gives features."""
    last = next((layer for layer in reversed(network.layers) if layer.weights), None)
    if isinstance(last, keras.Model):
        return classifier_of(last)
    width = network.outputs[0].shape[-1]
    # MobileNet ends in a convolution.
    is_convolved = isinstance(last, keras.layers.Conv2D) and width == _IMAGENET_CLASSES
    is_dense = isinstance(last, keras.layers.Dense) or is_convolved
    return last if last is not None and is_dense and last.kernel.shape[-1] == width else None


def is_for_another_task(network: keras.Model, classes: int) -> bool:
    """Whether it gives features, or ImageNet's classes, and not the `classes` of the data."""
    if not getattr(network, "outputs", None):
        return False
    shape = network.outputs[0].shape
    if len(shape) == 2 and max(2, shape[1]) == classes:
        return False
    if len(shape) > 2 or shape[1] == _IMAGENET_CLASSES:
        return True
    return shape[1] >= _FEWEST_FEATURES and classifier_of(network) is None


def with_new_head(network: keras.Model, classes: int) -> keras.Model:
    """The network's features under a new last layer, which starts from zero so as not to disturb them."""
    x = keras.Input(network.inputs[0].shape[1:], dtype=network.inputs[0].dtype)
    features, outputs = inlined(network, x)
    if (old := classifier_of(network)) is not None and len(features.shape) == 2:
        operation, node, _ = outputs[old.name]._keras_history
        features = operation._inbound_nodes[node].input_tensors[0]
    if len(features.shape) == 4:
        features = keras.layers.GlobalAveragePooling2D(name="pooled_features")(features)
    features = keras.layers.Flatten(name="flat_features")(features)
    head = keras.layers.Dense(classes, kernel_initializer="zeros", name=_NEW_HEAD)
    return keras.Model(x, head(features), name=network.name)


def tuning_recipe(network: keras.Model, *, hardens: bool) -> dict[str, Any]:
    """Values of the `training` section for fine-tuning `network`.

    The learning rate is in proportion to the kernels, which are ten times larger in one ResNet-18 than in another.
    Hardening has to move them much further than a new task does. Muon and a slow ramp let it keep the features.
    """
    sizes = [np.sqrt(np.mean(np.square(weight))) for weight in network.weights if weight.name == "kernel"]
    size = np.clip(np.median(sizes) if sizes else 0, *_KERNEL_SIZES)
    rate = float(f"{size * _STEP_SHARE * (1 if hardens else _PLAIN_TUNING):.2g}")
    return {"learning_rate": rate, "optimizer": "muon", "ramp": 0.5} if hardens else {"learning_rate": rate}


def for_plain_tuning(settings: TrainingSettings) -> TrainingSettings:
    """The undefended model's settings, from those of the members: smaller steps, and no costly Muon."""
    optimizer = "adamw" if settings.optimizer == "muon" else settings.optimizer
    return settings.with_values(optimizer=optimizer, learning_rate=settings.learning_rate * _PLAIN_TUNING)


def ready_to_tune(network: keras.Model, batch_size: int) -> None:
    """Every layer learns, since hardening the last alone holds nothing.

    Attacks and serving use batch normalisation's running statistics, so those must follow the new data within a
    short training. A small batch's statistics are too noisy, and then the stored ones stay.
    """
    for layer in network._flatten_layers():
        layer.trainable = True
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = min(layer.momentum, _STATISTICS_MOMENTUM)
            layer.trainable = batch_size >= _FEWEST_FOR_STATISTICS
    reseed_dropout(network)


def fit_new_head(member: keras.Model, train: Split, batch_size: int, rng: np.random.Generator) -> None:
    """Fits a last layer that `with_new_head` added, if there is one, to the features as they are.

    A head that knows nothing would bend them out of shape: Kumar et al., "Fine-Tuning can Distort Pretrained
    Features and Underperform Out-of-Distribution". Batch normalisation learns the data's statistics on the way.
    """
    from sklearn.linear_model import RidgeCV

    head = next((layer for layer in member._flatten_layers() if layer.name == _NEW_HEAD), None)
    if head is None or np.any(head.kernel.numpy()):
        return
    x = keras.Input(member.inputs[0].shape[1:], dtype=member.inputs[0].dtype)
    stem = keras.Model(x, inlined(member, x)[1]["flat_features"])
    features_of = tf.function(lambda x: stem(x, training=True), reduce_retracing=True, autograph=False)
    rows = rng.permutation(len(train))[:_ROWS_FOR_THE_HEAD]
    batches = np.array_split(rows, max(1, len(rows) // batch_size))
    features = np.concatenate([features_of(inputs.loaded(train.take(batch).x)) for batch in batches])
    targets = np.eye(head.units)[train.y[rows]]
    penalties = np.logspace(-3, 2, 11) * len(rows) * (features.var(axis=0).mean() or 1)
    ridge = RidgeCV(penalties).fit(features, targets)
    head.set_weights([_HEAD_SCALE * ridge.coef_.T, _HEAD_SCALE * ridge.intercept_])
