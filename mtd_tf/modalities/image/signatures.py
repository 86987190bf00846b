"""An image export's three ways in: integers, bytes, and PNG or JPEG files."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from mtd_tf.modalities.base import Signature, demand, demand_shape
from mtd_tf.modalities.image.settings import MAX_FILE_PIXELS

_PNG, _JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff"


def image_signatures(spec: tf.TensorSpec) -> dict[str, Signature]:
    shape = tuple(spec.shape[1:])

    def from_integers(request: dict[str, tf.Tensor]) -> tf.Tensor:
        x = demand_shape(request["inputs"], shape, "inputs")
        return tf.cast(demand((x >= 0) & (x <= 255), "`inputs` must be pixels from 0 to 255.", x), tf.uint8)

    def from_files(request: dict[str, tf.Tensor]) -> tf.Tensor:
        files = demand_shape(request["inputs"], (), "inputs")
        return tf.map_fn(
            lambda file: _decoded(file, shape),
            files,
            fn_output_signature=tf.TensorSpec(shape, tf.uint8),
            parallel_iterations=1,  # One large image in memory at a time.
        )

    def as_files(x: np.ndarray) -> dict[str, np.ndarray]:
        return {"inputs": np.array([tf.io.encode_png(image).numpy() for image in x], object)}

    # int32 is the default because TF Serving's JSON parser would wrap 300 to 44 in a uint8.
    signatures = {
        "serving_default": Signature(
            {"inputs": tf.TensorSpec(spec.shape, tf.int32)},
            from_integers,
            lambda x: {"inputs": x.astype(np.int32)},
        ),
        "uint8": Signature(
            {"inputs": spec},
            lambda request: demand_shape(request["inputs"], shape, "inputs"),
            lambda x: {"inputs": x},
        ),
    }
    if len(shape) == 3 and shape[-1] in (1, 3):
        signatures["encoded"] = Signature({"inputs": tf.TensorSpec([None], tf.string)}, from_files, as_files)
    return signatures


def _decoded(file: tf.Tensor, shape: tuple[int, ...]) -> tf.Tensor:
    """The pixels that the file reader would give, apart from EXIF rotation, which TensorFlow cannot read."""
    is_png = (tf.strings.substr(file, 0, len(_PNG)) == _PNG) & (tf.strings.length(file) >= 24)
    is_jpeg = tf.strings.substr(file, 0, len(_JPEG)) == _JPEG
    file = demand(is_png | is_jpeg, "`inputs` must hold PNG or JPEG files.", file)
    # The size comes from the header, before anything is unpacked.
    size = tf.cond(
        is_png,
        lambda: tf.io.decode_raw(tf.strings.substr(file, 16, 8), tf.int32, little_endian=False),
        lambda: tf.image.extract_jpeg_shape(file)[:2],
    )
    pixels = tf.reduce_prod(tf.abs(tf.cast(size, tf.float64)))
    file = demand(pixels <= MAX_FILE_PIXELS, f"An image may have at most {MAX_FILE_PIXELS:,} pixels.", file)

    def png() -> tf.Tensor:
        rgba = tf.cast(tf.io.decode_png(file, channels=4), tf.float32)
        return tf.round(255 + (rgba[..., :3] - 255) * (rgba[..., 3:] / 255))

    image = tf.cond(
        is_png, png, lambda: tf.cast(tf.io.decode_jpeg(file, 3, dct_method="INTEGER_ACCURATE"), tf.float32)
    )
    if shape[-1] == 1:
        image = tf.round(tf.reduce_sum(image * [0.299, 0.587, 0.114], axis=-1, keepdims=True))
    image = tf.image.resize(image, shape[:2], antialias=True)
    return tf.cast(tf.clip_by_value(tf.round(image), 0, 255), tf.uint8)
