"""Training passes in bfloat16, on a CPU where that is quicker. Weights, validation and stored members stay float32."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import keras
import tensorflow as tf
from keras import layers
from tensorflow.python.util._pywrap_util_port import IsMklEnabled

_QUICK = (layers.Conv2D, layers.Dense, layers.Add, layers.Rescaling, layers.AveragePooling2D, layers.Flatten)


def _has_quick_bfloat16() -> bool:
    """Without these instructions, or without oneDNN, it is emulated and far slower."""
    about = Path("/proc/cpuinfo")
    is_native = about.is_file() and "avx512_bf16" in about.read_text()
    return is_native and IsMklEnabled() and not tf.config.get_visible_devices("GPU")


@contextmanager
def quick_precision(network: keras.Model) -> Iterator[None]:
    """Passes that are traced in this context use bfloat16, if the CPU and each of the network's layers suit that."""
    own = [layer for layer in network.layers if not isinstance(layer, layers.InputLayer)]
    suits = all(type(layer) in _QUICK and layer.dtype_policy.name == "float32" for layer in own)
    lowered = own if suits and _has_quick_bfloat16() else []
    for layer in lowered:
        layer.dtype_policy = "mixed_bfloat16"
    try:
        yield
    finally:
        for layer in lowered:
            layer.dtype_policy = "float32"
