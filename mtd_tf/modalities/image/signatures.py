"""An image export's three ways in: integers, bytes, and PNG or JPEG files."""

import numpy as np
import tensorflow as tf

from mtd_tf.modalities.base import Signature, demand, demand_shape
from mtd_tf.modalities.image.decoding import decoded


def image_signatures(spec: tf.TensorSpec) -> dict[str, Signature]:
    shape = tuple(spec.shape[1:])

    def from_integers(request: dict[str, tf.Tensor]) -> tf.Tensor:
        x = demand_shape(request["inputs"], shape, "inputs")
        return tf.cast(demand((x >= 0) & (x <= 255), "`inputs` must be pixels from 0 to 255.", x), tf.uint8)

    def from_files(request: dict[str, tf.Tensor]) -> tf.Tensor:
        files = demand_shape(request["inputs"], (), "inputs")
        return tf.map_fn(
            lambda file: decoded(file, shape),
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
