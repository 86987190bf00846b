"""Cropping and resizing in a graph: as Pillow does it, to the last bit, or as Keras's loaders do."""

from typing import Any

import PIL
import tensorflow as tf

PILLOW_VERSION = tuple(int(part) for part in PIL.__version__.split(".")[:2])
# Pillow rounds each weight to this fraction, and each pass to whole levels.
_UNIT = 1 << 22
_PIXELS_AT_ONCE = 1 << 18
BY_TENSORFLOW = {"keras": "bilinear", "nearest": "nearest"}


def centre_box(height: Any, width: Any, size: tuple[int, ...], share: float) -> tuple[Any, Any, Any, Any]:
    """The top, left, height and width of `share` of the largest centre that has the proportions of `size`.

    It is in whole numbers, so that Python's and a graph's int64 give the same.
    """
    least, most = (tf.minimum, tf.maximum) if tf.is_tensor(height) else (min, max)
    scale, unit = least(height * size[1], width * size[0]) * round(share * 1000), 1000
    kept = [most((2 * scale + unit * side) // (2 * unit * side), 1) for side in (size[1], size[0])]
    return (height - kept[0]) // 2, (width - kept[1]) // 2, kept[0], kept[1]


def resized_by_tensorflow(image: Any, size: tuple[int, ...], interpolation: str) -> tf.Tensor:
    smaller = tf.image.resize(image, size, BY_TENSORFLOW[interpolation])
    return tf.saturate_cast(tf.round(tf.cast(smaller, tf.float32)), tf.uint8)


def resized(image: tf.Tensor, size: tuple[int, ...], crop: float | None, interpolation: str) -> tf.Tensor:
    """A uint8 image of shape (height, width, channels) at the height and width of `size`."""
    if crop:
        old = tf.shape(image, tf.int64)
        top, left, height, width = centre_box(old[0], old[1], size, crop)
        image = image[top : top + height, left : left + width]
    if interpolation in BY_TENSORFLOW:
        return resized_by_tensorflow(tf.ensure_shape(image, [None] * 3), size, interpolation)
    is_cubic = interpolation == "bicubic"

    def in_order(first: int, second: int) -> tf.Tensor:
        return _resized_along(
            _resized_along(image, first, size[first], is_cubic), second, size[second], is_cubic
        )

    return tf.cond(_is_height_first(tf.shape(image), size), lambda: in_order(0, 1), lambda: in_order(1, 0))


def _is_height_first(old: tf.Tensor, new: tuple[int, ...]) -> tf.Tensor:
    """The order of the passes changes the rounding, so it follows the Pillow that reads files here."""
    lost_height, lost_width = old[0] - new[0], old[1] - new[1]
    if PILLOW_VERSION >= (13, 0):
        return (lost_height > 0) & (lost_height > 2 * lost_width)
    return (lost_height > 0) & (old[0] > 100 * old[1]) & (PILLOW_VERSION >= (12, 2))


def _resized_along(image: tf.Tensor, axis: int, length: int, is_cubic: bool) -> tf.Tensor:
    old, breadth = tf.shape(image)[axis], tf.shape(image)[1 - axis]

    # In bands, so that a large photograph is never held as 32-bit numbers.
    def in_bands() -> tf.Tensor:
        taps, lines = _taps(old, length, is_cubic), tf.maximum(_PIXELS_AT_ONCE // old, 1)
        count = (breadth + lines - 1) // lines

        def step(number: tf.Tensor, done: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
            span = slice(number * lines, (number + 1) * lines)
            band = _transposed(image[span]) if axis else image[:, span]
            return number + 1, done.write(number, _transposed(_blend(band, *taps)))

        bands = tf.TensorArray(tf.uint8, count, infer_shape=False, element_shape=(None, None, None))
        _, bands = tf.while_loop(lambda number, _: number < count, step, (0, bands), parallel_iterations=4)
        return bands.concat() if axis else _transposed(bands.concat())

    return tf.cond(old == length, lambda: image, in_bands)


def _transposed(image: tf.Tensor) -> tf.Tensor:
    return tf.transpose(image, (1, 0, 2))


def _taps(old: tf.Tensor, new: int, is_cubic: bool) -> tuple[tf.Tensor, tf.Tensor]:
    """For each of `new` pixels, which of the `old` it is made from, and their weights."""
    length = tf.cast(old, tf.float64)
    scale = length / new
    stretch = tf.maximum(scale, 1)
    reach = stretch * (1 + is_cubic)
    centres = (tf.range(new, dtype=tf.float64)[:, None] + 0.5) * scale
    sources = tf.maximum(tf.floor(centres - reach + 0.5), 0) + tf.range(tf.math.ceil(2 * reach) + 1)
    far = tf.abs((sources - centres + 0.5) * (1 / stretch))
    weights = tf.maximum(1 - far, 0)
    if is_cubic:  # Keys's kernel, with a = -0.5.
        outer = tf.cast(far < 2, tf.float64) * (((far - 5) * far + 8) * far - 4) * -0.5
        weights = tf.where(far < 1, (1.5 * far - 2.5) * far * far + 1, outer)
    weights *= tf.cast(sources < length, tf.float64)
    weights /= tf.reduce_sum(weights, axis=1, keepdims=True)
    return tf.minimum(tf.cast(sources, tf.int32), old - 1), tf.cast(
        0.5 * tf.sign(weights) + weights * _UNIT, tf.int32
    )


def _blend(image: tf.Tensor, sources: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Weighted sums along the first axis."""
    lines = tf.cast(tf.gather(tf.reshape(image, (tf.shape(image)[0], -1)), sources), tf.int32)
    sums = tf.matmul(weights[:, None], lines)
    levels = tf.cast(tf.clip_by_value((sums + _UNIT // 2) // _UNIT, 0, 255), tf.uint8)
    return tf.reshape(levels, (-1, tf.shape(image)[1], tf.shape(image)[2]))
