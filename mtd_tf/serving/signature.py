"""One way to call an export, and the checks that its graph makes on a request."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from mtd_tf.core.inputs import Inputs
from mtd_tf.data.settings import MAX_FILE_PIXELS

MAX_REQUEST_PIXELS = 100_000_000
_PNG, _JPEG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"\xff\xd8\xff"
_PNG_HEADER_BYTES = 26


@dataclass(frozen=True)
class Signature:
    """One way to call an export."""

    specs: dict[str, tf.TensorSpec]
    """The request's inputs, by name."""
    prepare: Callable[[dict[str, tf.Tensor]], Any]
    """In the graph: checks a request, and gives the members' raw input."""
    request: Callable[[Inputs], dict[str, np.ndarray]]
    """From raw inputs to a request."""
    arrange: Callable[[dict[str, tf.Tensor], tf.Tensor], tf.Tensor] | None = None
    """Where a row of a request holds several inputs: from the request and an output for each input, to that output
    in the request's layout. Such a request cannot be made from inputs, so `request` gives a specimen."""
    crops: bool = False
    """Whether the members get only a part of what `request` was made from."""


def demand(condition: tf.Tensor, message: str, value: Any) -> Any:
    """In a graph: gives `value`, but fails the request with `message` unless `condition` holds throughout."""
    with tf.control_dependencies([tf.debugging.Assert(tf.reduce_all(condition), [message])]):
        return tf.nest.map_structure(tf.identity, value)


def demand_shape(x: tf.Tensor, shape: tuple[int, ...], name: str) -> tf.Tensor:
    """In a graph: refuses a request unless each row has `shape`. TF Serving does not check this itself."""
    # Hides the declared shape from the graph optimiser, which would fold the check away.
    unknown = tf.raw_ops.PlaceholderWithDefault(input=x, shape=None)
    found = tf.concat([tf.shape(unknown)[1:], tf.fill([len(shape) + 1], -1)], 0)[: len(shape) + 1]
    message = f"`{name}` must have the shape {['rows', *shape]}.".replace("'", "")
    fits = tf.reduce_all(found == [*shape, -1]) & (tf.rank(unknown) > 0)
    return tf.ensure_shape(demand(fits, message, unknown), (None, *shape))


def file_pixels(files: tf.Tensor) -> tf.Tensor:
    """How many pixels each file's header declares, up to the limit for one file. One of another kind has 0."""

    def pixels(file: tf.Tensor) -> tf.Tensor:
        is_png, is_jpeg = file_kinds(file)
        sizes = [(is_png, lambda: png_size(file)), (is_jpeg, lambda: tf.image.extract_jpeg_shape(file)[:2])]
        return tf.minimum(pixel_count(tf.case(sizes, lambda: tf.constant([0, 0]))), MAX_FILE_PIXELS)

    return tf.map_fn(pixels, files, fn_output_signature=tf.TensorSpec((), tf.float64))


def file_kinds(file: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Whether it is a PNG, and whether it is a JPEG."""
    is_png = (tf.strings.substr(file, 0, len(_PNG)) == _PNG) & (tf.strings.length(file) >= _PNG_HEADER_BYTES)
    return is_png, tf.strings.substr(file, 0, len(_JPEG)) == _JPEG


def png_size(file: tf.Tensor) -> tf.Tensor:
    return tf.io.decode_raw(tf.strings.substr(file, 16, 8), tf.int32, little_endian=False)


def pixel_count(size: tf.Tensor) -> tf.Tensor:
    return tf.reduce_prod(tf.abs(tf.cast(size, tf.float64)))
