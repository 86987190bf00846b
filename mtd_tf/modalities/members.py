"""A member: an encoder from raw input to floats, then a differentiable body that gives logits."""

import keras
import tensorflow as tf

from mtd_tf.defense.classifiers import input_spec
from mtd_tf.modalities.base import Architecture


def build_member(encoder: keras.Model, architecture: Architecture, classes: int, name: str) -> keras.Model:
    features = keras.Input(encoder.output.shape[1:])
    logits = keras.layers.Dense(classes, name="logits")(architecture(features))
    return join_member(encoder, keras.Model(features, logits, name="body"), name)


def join_member(encoder: keras.Model, body: keras.Model, name: str) -> keras.Model:
    def placeholder(spec: tf.TensorSpec, name: str) -> keras.KerasTensor:
        return keras.Input(spec.shape[1:], dtype=spec.dtype.name, name=name)

    spec = input_spec(encoder)
    if isinstance(spec, dict):
        raw = {column: placeholder(part, encoder.input[column].name) for column, part in spec.items()}
    else:
        raw = placeholder(spec, "inputs")
    return keras.Model(raw, body(encoder(raw)), name=name)


def split_member(member: keras.Model) -> tuple[keras.Model, keras.Model] | None:
    """The encoder and body of a member that we built. A user's own model has none."""
    parts = [layer for layer in member.layers if not isinstance(layer, keras.layers.InputLayer)]
    return (parts[0], parts[1]) if [part.name for part in parts] == ["encoder", "body"] else None
