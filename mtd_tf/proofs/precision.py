"""Bounds allow for the rounding of float32, and TensorFlow can be set to compute with fewer digits."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from mtd_tf.threats.cover import NoProof

_MATH_MODES = ("TF_SET_ONEDNN_FPMATH_MODE", "ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE")


@contextmanager
def without_tf32() -> Iterator[None]:
    """By default, a recent GPU multiplies float32 numbers with 10 of their 23 bits."""
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)


def refuse_lowered_precision() -> None:
    """Raises `NoProof` if the user has asked TensorFlow to run float32 graphs in 16 bits."""
    options = tf.config.optimizer.get_experimental_options()
    lowering = [name for name, is_on in options.items() if is_on and name.startswith("auto_mixed_precision")]
    lowering += [name for name in _MATH_MODES if os.environ.get(name, "").upper() not in ("", "STRICT")]
    if lowering:
        raise NoProof(f"{lowering[0]} lowers the precision of float32, which bounds do not allow for")
