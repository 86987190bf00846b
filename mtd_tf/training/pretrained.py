"""Starting from a network that is already trained."""

import keras
import numpy as np

from mtd_tf.core.seeding import reseed_dropout
from mtd_tf.defense.backbone import inlined

_IMAGENET_CLASSES, _FEWEST_FEATURES = 1000, 32
_STATISTICS_MOMENTUM, _FEWEST_FOR_STATISTICS = 0.9, 16
_STARTS_CONSTANT = {"bias", "beta", "gamma", "moving_mean", "moving_variance"}


def is_trained(network: keras.Model) -> bool:
    """Whether some bias or normalisation has left the constant that it starts from."""
    return any(np.ptp(weight.numpy()) > 0 for weight in network.weights if weight.name in _STARTS_CONSTANT)


def _classifier_of(network: keras.Model) -> keras.Layer | None:
    """The layer that gives the network's classes, or `None` if it gives features."""
    last = next((layer for layer in reversed(network.layers) if layer.weights), None)
    if isinstance(last, keras.Model):
        return _classifier_of(last)
    width = network.outputs[0].shape[-1]
    # MobileNet ends in a convolution.
    is_dense = isinstance(last, keras.layers.Dense) or (
        isinstance(last, keras.layers.Conv2D) and width == _IMAGENET_CLASSES
    )
    return last if last is not None and is_dense and last.kernel.shape[-1] == width else None


def is_for_another_task(network: keras.Model, classes: int) -> bool:
    """Whether it gives features, or ImageNet's classes, where the data has `classes` of its own."""
    if not getattr(network, "outputs", None):
        return False
    shape = network.outputs[0].shape
    if len(shape) == 2 and max(2, shape[1]) == classes:
        return False
    return (
        len(shape) > 2
        or shape[1] == _IMAGENET_CLASSES
        or (shape[1] >= _FEWEST_FEATURES and _classifier_of(network) is None)
    )


def with_new_head(network: keras.Model, classes: int) -> keras.Model:
    """The network's features under a new last layer, which starts from zero so as not to disturb them."""
    x = keras.Input(network.inputs[0].shape[1:], dtype=network.inputs[0].dtype)
    features, outputs = inlined(network, x)
    if (old := _classifier_of(network)) is not None and len(features.shape) == 2:
        operation, node, _ = outputs[old.name]._keras_history
        features = operation._inbound_nodes[node].input_tensors[0]
    if len(features.shape) == 4:
        features = keras.layers.GlobalAveragePooling2D(name="pooled_features")(features)
    features = keras.layers.Flatten(name="flat_features")(features)
    head = keras.layers.Dense(classes, kernel_initializer="zeros", name="own_logits")
    return keras.Model(x, head(features), name=network.name)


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
