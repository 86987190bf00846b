"""Decodes a PNG or JPEG file in a graph, to exactly the pixels that the file reader gives."""

import tensorflow as tf

from mtd_tf.modalities.base import demand
from mtd_tf.modalities.image.orientation import upright
from mtd_tf.modalities.image.resizing import resized
from mtd_tf.modalities.image.settings import MAX_FILE_PIXELS, ImageSettings

_PNG, _JPEG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"\xff\xd8\xff"
_PNG_HEADER_BYTES = 26
# A PNG header's colour types.
_GREY, _PALETTE = 0, 3
# Pillow's weights of red, green and blue in grey, out of 65,536.
_LUMA = (19595, 38470, 7471)


def decoded(file: tf.Tensor, shape: tuple[int, ...], settings: ImageSettings) -> tf.Tensor:
    """A file's pixels: upright, on white and resized. Fails on a file that it cannot read exactly.

    Args:
        file: The bytes of a PNG or JPEG file, as a scalar string.
        shape: The height, width and channels wanted. Channels are 1 or 3.
        settings: How to crop and resize.

    Example:
        pixels = decoded(tf.io.read_file("three.png"), (28, 28, 1), ImageSettings())
    """
    is_png = (tf.strings.substr(file, 0, len(_PNG)) == _PNG) & (tf.strings.length(file) >= _PNG_HEADER_BYTES)
    is_jpeg = tf.strings.substr(file, 0, len(_JPEG)) == _JPEG
    file = demand(is_png | is_jpeg, "`inputs` must hold PNG or JPEG files.", file)
    image = tf.cond(is_png, lambda: png_pixels(file), lambda: _jpeg_pixels(file))
    if shape[-1] == 1:
        image = tf.cond(tf.shape(image)[2] == 1, lambda: image, lambda: _grey(image))
    return tf.broadcast_to(
        resized(upright(image, file, is_png), shape[:2], settings.crop, settings.interpolation), shape
    )


def _within_limit(file: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """`size` comes from the header, so a huge image is refused before it is unpacked."""
    pixels = tf.reduce_prod(tf.abs(tf.cast(size, tf.float64)))
    return demand(pixels <= MAX_FILE_PIXELS, f"An image may have at most {MAX_FILE_PIXELS:,} pixels.", file)


def _jpeg_pixels(file: tf.Tensor) -> tf.Tensor:
    shape = tf.image.extract_jpeg_shape(file)
    # TensorFlow rounds CMYK to RGB in another way than Pillow, and does not give the inks themselves.
    file = demand(shape[2] <= 3, "A CMYK JPEG is not accepted. Save it as RGB.", file)
    return tf.io.decode_jpeg(_within_limit(file, shape[:2]), dct_method="INTEGER_ACCURATE")


def png_pixels(file: tf.Tensor) -> tf.Tensor:
    """A PNG file as uint8 with 1 or 3 channels, on white where it is transparent."""
    size = tf.io.decode_raw(tf.strings.substr(file, 16, 8), tf.int32, little_endian=False)
    file = _within_limit(file, size)
    depth, colour_type = tf.unstack(tf.io.decode_raw(tf.strings.substr(file, 24, 2), tf.uint8), 2)

    # Below 8 bits, the alpha that TensorFlow adds to an opaque file is 1, 3 or 15 in place of 255.
    def palette() -> tf.Tensor:
        image = tf.io.decode_png(file)
        return tf.cond(tf.shape(image)[2] == 4, lambda: _on_white(image), lambda: image)

    def grey() -> tf.Tensor:
        def deep() -> tf.Tensor:
            levels = tf.cast(tf.io.decode_png(file, 4, tf.uint16)[..., ::3], tf.int32)
            return tf.cast((levels + 128) // 257, tf.uint8)

        image = tf.cond(depth == 16, deep, lambda: tf.io.decode_png(file, 4)[..., ::3])
        return tf.where(image[..., 1:] == 0, tf.constant(255, tf.uint8), image[..., :1])

    def colour() -> tf.Tensor:
        return _on_white(tf.io.decode_png(file, 4))

    return tf.cond(colour_type == _GREY, grey, lambda: tf.cond(colour_type == _PALETTE, palette, colour))


def _on_white(rgba: tf.Tensor) -> tf.Tensor:
    rgb, alpha = rgba[..., :3], rgba[..., 3:]

    def blended() -> tf.Tensor:
        ink = (255 - tf.cast(rgb, tf.int32)) * tf.cast(alpha, tf.int32)
        return tf.cast(255 - (ink + 127) // 255, tf.uint8)

    return tf.cond(tf.reduce_all(alpha == 255), lambda: rgb, blended)


def _grey(rgb: tf.Tensor) -> tf.Tensor:
    red, green, blue = (tf.cast(rgb[..., c : c + 1], tf.int32) * weight for c, weight in enumerate(_LUMA))
    return tf.cast((red + green + blue + 32768) // 65536, tf.uint8)
