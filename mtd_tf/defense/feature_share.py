"""A member that reads only some pixels, so that a change to the others cannot reach it."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.defense.member import as_member


@keras.saving.register_keras_serializable(package="mtd_tf")
class KeepPixels(keras.layers.Layer):
    """Gives some pixels of each image, as an image of one column.

    Args:
        places: Their numbers, counted row by row.
    """

    def __init__(self, places: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.places = np.array(places, np.int32)

    def call(self, images: tf.Tensor) -> tf.Tensor:
        _, height, width, channels = images.shape
        return tf.gather(tf.reshape(images, (-1, height * width, 1, channels)), self.places, axis=1)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "places": self.places.tolist()}


def features_read(member: keras.Model) -> np.ndarray | None:
    """The pixels that a member's answer depends on, or `None` if that may be any. It goes by the member's layers,
    since a proof rests on it."""
    if (parts := as_member(member)) is None or len(parts.body.layers) < 2:
        return None
    source, first = parts.body.layers[:2]
    is_alone = isinstance(first, KeepPixels) and len(source._outbound_nodes) == 1
    keeps_places = all(getattr(layer, "is_per_value", False) for layer in parts.encoder.layers[1:])
    return first.places if is_alone and keeps_places else None
