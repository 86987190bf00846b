"""The keyed projection of "Adversarial Attacks Neutralization via Data Set Randomization"."""

import base64
import math
import secrets
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

ROUND_FIRST = (
    "Resizing and augmentation give floats. Do them before the model, on pixels from 0 to 255, and end with "
    'tf.saturate_cast(tf.round(images), "uint8").'
)


@keras.saving.register_keras_serializable(package="mtd_tf")
class KeyedXOR(keras.layers.Layer):
    """XORs every uint8 input with a secret key of the same shape.

    The layer never casts or broadcasts: another dtype or shape is an error. The key is a weight and is
    also in the layer's config, so that it survives saving, loading and `clone_model`. Whoever can read
    the model can therefore read the key.

    Args:
        key: Integers from 0 to 255, in the shape of one input. With `None`, a fresh key is drawn from the
            operating system's secure source when the layer is built; no seed affects it.

    Example:

    >>> pixels = keras.Input((28, 28, 1), dtype="uint8")
    >>> mtd_tf.KeyedXOR()(pixels).shape
    (None, 28, 28, 1)
    >>> mtd_tf.KeyedXOR(key=[255, 1])(np.uint8([[0, 3]])).numpy()
    array([[255,   2]], dtype=uint8)
    """

    def __init__(self, key: Any = None, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        self._given_key = None if key is None else _as_key(key)

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        shape = tuple(size for size in input_shape[1:] if size is not None)
        if not shape or len(shape) != len(input_shape) - 1:
            raise ValueError(
                f"`KeyedXOR` needs a batch of inputs of one fixed shape. Received: shape={tuple(input_shape)}"
            )
        key = fresh_key(shape) if self._given_key is None else self._given_key
        _check_shape(key.shape, input_shape)
        self.key = self.add_weight(
            name="key", shape=shape, dtype="uint8", trainable=False, initializer=lambda shape, dtype: key
        )

    def compute_output_spec(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        self._check(inputs)
        return keras.KerasTensor(inputs.shape, dtype="uint8")

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return input_shape

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        self._check(inputs)
        # A graph may know its shapes only when it runs, and XOR would broadcast a wrong one.
        inputs = tf.ensure_shape(inputs, (None, *self.key.shape))
        return tf.bitwise.bitwise_xor(inputs, tf.convert_to_tensor(self.key))

    def _check(self, inputs: Any) -> None:
        dtype = keras.backend.standardize_dtype(inputs.dtype)
        if dtype != "uint8":
            raise ValueError(
                "`KeyedXOR` takes uint8 inputs and does not cast, since a cast turns 300 into 44 and "
                f"0.5 into 0. Received: dtype={dtype}. "
                f'Start the model with keras.Input(shape, dtype="uint8"). {ROUND_FIRST}'
            )
        _check_shape(tuple(self.key.shape), tuple(inputs.shape))

    def get_config(self) -> dict[str, Any]:
        key = self.key.numpy() if self.built else self._given_key
        packed = None
        if key is not None:
            packed = {"shape": list(key.shape), "base64": base64.b64encode(key.tobytes()).decode()}
        return {**super().get_config(), "key": packed}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        key = config["key"]
        if key is not None:
            key = np.frombuffer(base64.b64decode(key["base64"]), np.uint8).reshape(key["shape"])
        return cls(**{**config, "key": key})


def fresh_key(shape: tuple[int, ...]) -> np.ndarray:
    return np.frombuffer(secrets.token_bytes(math.prod(shape)), np.uint8).reshape(shape)


def _as_key(key: Any) -> np.ndarray:
    """No message here shows the key's values."""
    key = np.asarray(key)
    if key.dtype.kind not in "iu":
        raise ValueError(f"`key` must hold integers from 0 to 255. Received: dtype={key.dtype}")
    if key.ndim == 0 or key.size == 0:
        raise ValueError(f"`key` must have the shape of one input. Received: shape={key.shape}")
    if key.min() < 0 or key.max() > 255:
        raise ValueError("`key` must hold integers from 0 to 255. Received values outside that range")
    return key.astype(np.uint8)


def _check_shape(key_shape: tuple[int, ...], input_shape: tuple[int | None, ...]) -> None:
    row = tuple(input_shape[1:])
    if len(row) != len(key_shape) or any(a not in (None, b) for a, b in zip(row, key_shape, strict=True)):
        raise ValueError(
            f"`KeyedXOR` does not broadcast: it expects a batch of inputs of its key's shape, {key_shape}. "
            f"Received: shape={tuple(input_shape)}"
        )
