"""An image export's three ways in: integers, bytes, and PNG or JPEG files."""

from functools import partial

import numpy as np
import tensorflow as tf

from mtd_tf.modalities.image.decoding import decoded
from mtd_tf.modalities.image.settings import ImageSettings
from mtd_tf.serving.signature import MAX_REQUEST_PIXELS, Signature, demand, demand_shape, file_pixels

_FEWEST_FILES = 128
"""A request may always hold so many files of the members' own size."""


def image_signatures(spec: tf.TensorSpec, settings: ImageSettings) -> dict[str, Signature]:
    shape = tuple(spec.shape[1:])

    def from_bytes(request: dict[str, tf.Tensor]) -> tf.Tensor:
        return demand_shape(request["inputs"], shape, "inputs")

    def from_integers(request: dict[str, tf.Tensor]) -> tf.Tensor:
        x = from_bytes(request)
        return tf.cast(demand((x >= 0) & (x <= 255), "`inputs` must be pixels from 0 to 255.", x), tf.uint8)

    def from_files(request: dict[str, tf.Tensor]) -> tf.Tensor:
        files = demand_shape(request["inputs"], (), "inputs")
        # A small file grows to the members' size.
        area, most = shape[0] * shape[1], max(MAX_REQUEST_PIXELS, _FEWEST_FILES * shape[0] * shape[1])
        total = tf.reduce_sum(tf.maximum(file_pixels(files), area))
        files = demand(total <= most, f"A request may hold at most {most:,} pixels. Send fewer files.", files)
        decode, image = partial(decoded, shape=shape, settings=settings), tf.TensorSpec(shape, tf.uint8)
        # One large image in memory at a time.
        return tf.map_fn(decode, files, fn_output_signature=image, parallel_iterations=1)

    def as_files(x: np.ndarray) -> dict[str, np.ndarray]:
        return {"inputs": np.array([tf.io.encode_png(image).numpy() for image in x], object)}

    # int32 is the default because TF Serving's JSON parser would wrap 300 to 44 in a uint8.
    integers = {"inputs": tf.TensorSpec(spec.shape, tf.int32)}
    signatures = {
        "serving_default": Signature(integers, from_integers, lambda x: {"inputs": x.astype(np.int32)}),
        "uint8": Signature({"inputs": spec}, from_bytes, lambda x: {"inputs": x}),
    }
    if len(shape) == 3 and shape[-1] in (1, 3):
        files = {"inputs": tf.TensorSpec([None], tf.string)}
        signatures["encoded"] = Signature(files, from_files, as_files, crops=settings.crop is not None)
    return signatures
