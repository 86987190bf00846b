"""A physical threat in the form that hardening takes."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

from mtd_tf.modalities.image.physical.stickers import paste_in_graph
from mtd_tf.threats.scenes import Scenes

if TYPE_CHECKING:
    from mtd_tf.modalities.image.physical.threat import PhysicalThreat


def scenes_of(threat: "PhysicalThreat") -> Scenes:
    return Scenes(
        shape=threat.shape,
        value_range=threat.value_range,
        random_view=partial(_random_view, threat) if threat.views.kinds else None,
        sticker=threat.sticker,
        under_sticker=partial(_under_sticker, threat.sticker),
        pixels=threat.pixels,
    )


def _random_view(threat: "PhysicalThreat", images: tf.Tensor, share: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """The worst views mostly lie near the limits, so the draws crowd there."""
    views, (black, white) = threat.views, threat.value_range
    angles = tf.random.stateless_uniform((tf.shape(images)[0], len(views.columns)), seed, 0, np.pi)
    parameters = share * (views.low + (views.high - views.low) * (1 + tf.cos(angles)) / 2)
    parameters = tf.where(views.is_whole, tf.minimum(parameters, views.high), parameters)
    return black + (white - black) * views((images - black) / (white - black), parameters)


def _under_sticker(side: int, images: tf.Tensor, corners: tf.Tensor) -> tf.Tensor:
    return paste_in_graph(tf.zeros_like(images), tf.ones_like(images[:, :side, :side]), corners) > 0
