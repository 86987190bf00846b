"""Decodes, crops and resizes a PNG or JPEG file in a graph, to exactly the pixels that the file reader gives."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from mtd_tf.data.settings import MAX_FILE_PIXELS
from mtd_tf.modalities.arrays import in_bands
from mtd_tf.modalities.image.reading.orientation import PILLOW_VERSION, upright
from mtd_tf.modalities.image.settings import ImageSettings
from mtd_tf.serving.signature import demand, file_kinds, pixel_count, png_size

_PIXELS_AT_ONCE = 1 << 20
# A progressive JPEG has about ten scans. Each passes over the whole image, and can be as short as 20 bytes.
_MAX_JPEG_SCANS, _SCAN_START = 100, b"\xff\xda\0"
# libpng unpacks and keeps every compressed text, each of up to 8 MB from 8 kB.
_MAX_PACKED_TEXTS, _PACKED_TEXT_START = 16, r"zTXt|iTXt\C{1,79}?\x00\x01"
# A PNG header's colour types.
_GREY, _PALETTE = 0, 3
# Pillow's weights of red, green and blue in grey, out of 65,536.
_LUMA = (19595, 38470, 7471)
# Pillow rounds each weight to this fraction, and each pass to whole levels.
_UNIT = 1 << 22
_PIXELS_IN_A_BAND = 1 << 18
BY_TENSORFLOW = {"keras": "bilinear", "nearest": "nearest"}


def decoded(file: tf.Tensor, shape: tuple[int, ...], settings: ImageSettings) -> tf.Tensor:
    """A file's pixels: upright, on white and resized. Fails on a file that it cannot read exactly.

    Args:
        file: The bytes of a PNG or JPEG file, as a scalar string.
        shape: The height, width and channels wanted. Channels are 1 or 3.
        settings: How to crop and resize.

    Example:
        pixels = decoded(tf.io.read_file("three.png"), (28, 28, 1), ImageSettings())
    """
    is_png, is_jpeg = file_kinds(file)
    file = demand(is_png | is_jpeg, "`inputs` must hold PNG or JPEG files.", file)
    image = tf.cond(is_png, lambda: png_pixels(_with_few_texts(file)), lambda: _jpeg_pixels(file))
    if shape[-1] == 1:
        image = tf.cond(tf.shape(image)[2] == 1, lambda: image, lambda: _by_pixel(_grey, image))
    image = resized(upright(image, file, is_png), shape[:2], settings.crop, settings.interpolation)
    return tf.broadcast_to(image, shape)


def _within_limit(file: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """`size` comes from the header, so a huge image is refused before it is unpacked."""
    pixels = pixel_count(size)
    return demand(pixels <= MAX_FILE_PIXELS, f"An image may have at most {MAX_FILE_PIXELS:,} pixels.", file)


def _with_few_texts(png: tf.Tensor) -> tf.Tensor:
    marked = tf.strings.regex_replace(png, _PACKED_TEXT_START, r"\0+")
    count = tf.strings.length(marked) - tf.strings.length(png)
    message = f"A PNG may have at most {_MAX_PACKED_TEXTS} compressed texts. Save it without metadata."
    return demand(count <= _MAX_PACKED_TEXTS, message, png)


def _jpeg_pixels(file: tf.Tensor) -> tf.Tensor:
    shape = tf.image.extract_jpeg_shape(file)
    # TensorFlow rounds CMYK to RGB in another way than Pillow, and does not give the inks themselves.
    file = demand(shape[2] <= 3, "A CMYK JPEG is not accepted. Save it as RGB.", file)
    scans = tf.size(tf.strings.split(file, _SCAN_START, maxsplit=_MAX_JPEG_SCANS + 1)) - 1
    file = demand(scans <= _MAX_JPEG_SCANS, f"A JPEG may have at most {_MAX_JPEG_SCANS} scans.", file)
    return tf.io.decode_jpeg(_within_limit(file, shape[:2]), dct_method="INTEGER_ACCURATE")


def png_pixels(file: tf.Tensor) -> tf.Tensor:
    """A PNG file as uint8 with 1 or 3 channels, on white where it is transparent."""
    file = _within_limit(file, png_size(file))
    depth, colour_type = tf.unstack(tf.io.decode_raw(tf.strings.substr(file, 24, 2), tf.uint8), 2)

    # Below 8 bits, the alpha that TensorFlow adds to an opaque file is 1, 3 or 15 in place of 255.
    def palette() -> tf.Tensor:
        image = tf.io.decode_png(file)
        return tf.cond(tf.shape(image)[2] == 4, lambda: _on_white(image), lambda: image)

    def grey() -> tf.Tensor:
        def to_bytes(deep: tf.Tensor) -> tf.Tensor:
            return tf.cast((tf.cast(deep[..., ::3], tf.int32) + 128) // 257, tf.uint8)

        image = tf.cond(
            depth == 16,
            lambda: _by_pixel(to_bytes, tf.io.decode_png(file, 4, tf.uint16)),
            lambda: tf.io.decode_png(file, 4)[..., ::3],
        )
        return tf.where(image[..., 1:] == 0, tf.constant(255, tf.uint8), image[..., :1])

    def colour() -> tf.Tensor:
        return _on_white(tf.io.decode_png(file, 4))

    return tf.cond(colour_type == _GREY, grey, lambda: tf.cond(colour_type == _PALETTE, palette, colour))


def _by_pixel(function: Callable[[tf.Tensor], tf.Tensor], image: tf.Tensor) -> tf.Tensor:
    """In bands, so that a large photograph is never held as 32-bit numbers."""
    lines = tf.maximum(_PIXELS_AT_ONCE // tf.shape(image)[1], 1)
    return in_bands(function, image, lines, tf.TensorSpec((None, None, None), tf.uint8))


def _on_white(rgba: tf.Tensor) -> tf.Tensor:
    def blended(band: tf.Tensor) -> tf.Tensor:
        ink = (255 - tf.cast(band[..., :3], tf.int32)) * tf.cast(band[..., 3:], tf.int32)
        return tf.cast(255 - (ink + 127) // 255, tf.uint8)

    is_opaque = tf.reduce_all(rgba[..., 3] == 255)
    return tf.cond(is_opaque, lambda: rgba[..., :3], lambda: _by_pixel(blended, rgba))


def _grey(rgb: tf.Tensor) -> tf.Tensor:
    red, green, blue = (tf.cast(rgb[..., c : c + 1], tf.int32) * weight for c, weight in enumerate(_LUMA))
    return tf.cast((red + green + blue + 32768) // 65536, tf.uint8)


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
        halfway = _resized_along(image, first, size[first], is_cubic)
        return _resized_along(halfway, second, size[second], is_cubic)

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
    def band_by_band() -> tf.Tensor:
        taps, lines = _taps(old, length, is_cubic), tf.maximum(_PIXELS_IN_A_BAND // old, 1)
        count = (breadth + lines - 1) // lines

        def step(number: tf.Tensor, done: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
            span = slice(number * lines, (number + 1) * lines)
            band = _transposed(image[span]) if axis else image[:, span]
            return number + 1, done.write(number, _transposed(_blend(band, *taps)))

        bands = tf.TensorArray(tf.uint8, count, infer_shape=False, element_shape=(None, None, None))
        _, bands = tf.while_loop(lambda number, _: number < count, step, (0, bands), parallel_iterations=4)
        return bands.concat() if axis else _transposed(bands.concat())

    return tf.cond(old == length, lambda: image, band_by_band)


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
    rounded = tf.cast(0.5 * tf.sign(weights) + weights * _UNIT, tf.int32)
    return tf.minimum(tf.cast(sources, tf.int32), old - 1), rounded


def _blend(image: tf.Tensor, sources: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Weighted sums along the first axis."""
    lines = tf.cast(tf.gather(tf.reshape(image, (tf.shape(image)[0], -1)), sources), tf.int32)
    sums = tf.matmul(weights[:, None], lines)
    levels = tf.cast(tf.clip_by_value((sums + _UNIT // 2) // _UNIT, 0, 255), tf.uint8)
    return tf.reshape(levels, (-1, tf.shape(image)[1], tf.shape(image)[2]))
