"""A detector in two parts: a hardened one that holds under attack, and a free one that can only add alarms."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from mtd_tf.defense.member import Member
from mtd_tf.modalities.base import Architecture

_HARDENED = "hardened_logits"


@keras.saving.register_keras_serializable(package="mtd_tf")
class EitherAlarm(layers.Layer):
    """From the two logits of one detector and then those of another, to logits that raise an alarm if either does.

    The odds of an alarm are the sum of the two detectors' odds, so they are never below those of either.

    Args:
        benign: The class that raises no alarm, 0 or 1.
    """

    def __init__(self, benign: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.benign = benign

    def call(self, logits: tf.Tensor) -> tf.Tensor:
        first, second = (logits[:, at + 1 - self.benign] - logits[:, at + self.benign] for at in (0, 2))
        alarm = first + tf.nn.softplus(second - first)
        return alarm[:, None] * np.array([0.5, -0.5] if self.benign else [-0.5, 0.5], np.float32)

    def compute_output_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], 2)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "benign": self.benign}


def two_part_detector(
    encoder: keras.Model, hardened: Architecture, typical: np.ndarray, benign: int, name: str
) -> Member:
    """A member for two classes, of which `benign` does not attack. `typical` holds encoded training rows.

    Most harmful rows are not disguised, and columns that an attacker could move give them away. The free part
    reads those. Hardening never attacks it, so it has no attack to mislead, and no reason to give them up.
    """
    features = keras.Input(encoder.output.shape[1:])
    holding = layers.Dense(2, name=_HARDENED)(hardened(features))
    scales = 0.5 / (typical.std(axis=0) + 1e-3)
    x = layers.Rescaling(scales.tolist(), (-scales * typical.mean(axis=0)).tolist())(features)
    # Softsign tames a skewed column, and unlike tanh leaves an audit some gradient far out.
    x = layers.Rescaling(3.0)(layers.Activation("softsign")(x))
    for width in (96, 64):
        x = layers.Dropout(0.1)(layers.Dense(width, activation="relu")(x))
    logits = EitherAlarm(benign, name="logits")(layers.Concatenate()([holding, layers.Dense(2)(x)]))
    return Member(encoder, keras.Model(features, logits, name="body"), name)


def hardened_part(member: keras.Model) -> Member | None:
    """The part of a two-part detector that is hardened, with the same weights. `None` for any other member."""
    if not isinstance(member, Member) or not isinstance(member.body.layers[-1], EitherAlarm):
        return None
    body = keras.Model(member.body.input, member.body.get_layer(_HARDENED).output, name="body")
    return Member(member.encoder, body, member.name)
