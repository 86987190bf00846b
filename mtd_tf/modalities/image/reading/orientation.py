"""Turns an image upright in a graph. It looks for the orientation where Pillow does: EXIF, then XMP."""

from collections.abc import Callable

import PIL
import tensorflow as tf

from mtd_tf.serving.signature import demand

PILLOW_VERSION = tuple(int(part) for part in PIL.__version__.split(".")[:2])
_ORIENTATION_TAG = 0x0112
_SHORT, _LONG, _SIGNED_SHORT, _SIGNED_LONG = 3, 4, 8, 9
_JPEG_APP1, _JPEG_SCAN = 0xE1, 0xDA
_EXIF, _XMP = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0"
# The keywords of PNG text chunks. ImageMagick writes EXIF as hexadecimal text.
_PNG_HEX_EXIF, _PNG_XMP = b"Raw profile type exif\0", b"XML:com.adobe.xmp\0"
# Limits on the work that one request can cause. zlib unpacks to a thousand times the size at most.
_MAX_JPEG_SEGMENTS, _MAX_PNG_CHUNKS, _MAX_PACKED_BYTES, _MAX_TEXT_BYTES = 2_000, 50_000, 1 << 17, 1 << 20


def upright(image: tf.Tensor, file: tf.Tensor, is_png: tf.Tensor) -> tf.Tensor:
    """Turns and mirrors `image`, of shape (height, width, channels), as its PNG or JPEG `file` says."""

    def turned() -> tf.Tensor:
        exif, xmp = tf.cond(is_png, lambda: _png_metadata(file), lambda: _jpeg_metadata(file))
        orientation = _exif_orientation(exif, otherwise=_xmp_orientation(xmp))
        is_sideways = _among(orientation, 5, 6, 7, 8)
        swapped = tf.cond(is_sideways, lambda: tf.transpose(image, (1, 0, 2)), lambda: image)
        mirrored = tf.stack([_among(orientation, 3, 4, 7, 8), _among(orientation, 2, 3, 6, 7)])
        return tf.reverse(swapped, tf.where(mirrored)[:, 0])

    # One scan spares most files the walk through their parts. In RE2, \C is any byte.
    markers = r"\C*(Exif\x00|eXIf|exif\x00|adobe\.com/xap|\.xmp\x00)\C*"
    has_metadata = tf.strings.regex_full_match(file, markers)
    return tf.ensure_shape(tf.cond(has_metadata, turned, lambda: image), (None, None, None))


def _among(value: tf.Tensor, *options: int | bytes) -> tf.Tensor:
    return tf.reduce_any(tf.equal(value, tf.constant(options, value.dtype)))


def _cut(data: tf.Tensor, start: tf.Tensor | int, length: tf.Tensor | int = -1) -> tf.Tensor:
    """Like a slice, it gives nothing past the end, where `substr` would fail."""
    start = tf.minimum(tf.cast(start, tf.int64), tf.cast(tf.strings.length(data), tf.int64))
    return tf.strings.substr(data, start, tf.cast(length, tf.int64))


def _starts(data: tf.Tensor, prefix: bytes) -> tf.Tensor:
    return tf.strings.substr(data, 0, len(prefix)) == prefix


def _bytes(data: tf.Tensor, start: tf.Tensor | int, length: int) -> tf.Tensor:
    """`length` bytes as integers, with zeros past the end."""
    return tf.cast(tf.io.decode_raw(_cut(data, start, length), tf.uint8, fixed_length=length), tf.int64)


def _number(octets: tf.Tensor, little_endian: tf.Tensor | bool = False) -> tf.Tensor:
    """The unsigned integer that the last axis spells."""
    places = [256**place for place in range(octets.shape[-1])]
    # Grappler logs an error for a tensor that is sliced backward.
    rising, falling = tf.constant(places, tf.int64), tf.constant(places[::-1], tf.int64)
    return tf.reduce_sum(octets * tf.where(little_endian, rising, falling), axis=-1)


def _walk(file: tf.Tensor, step: Callable[..., tuple], start: int, most: int, kinds: int) -> list[tf.Tensor]:
    """Steps through a file's parts to its end, and gives the `kinds` strings that `step` gathers."""
    end = tf.cast(tf.strings.length(file), tf.int64)
    place, *found = tf.while_loop(
        lambda place, *_: place < end,
        lambda place, *found: step(end, place, *found),
        (tf.constant(start, tf.int64), *[tf.constant(b"")] * kinds),
        maximum_iterations=most,
    )
    return demand(place >= end, f"An image file may have at most {most:,} parts.", found)


def _jpeg_metadata(file: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    def step(end: tf.Tensor, place: tf.Tensor, exif: tf.Tensor, xmp: tf.Tensor) -> tuple:
        head = _bytes(file, place, 4)
        marker, length = head[1], tf.maximum(_number(head[2:]), 2)
        # Padding and markers with no content are passed a byte at a time.
        is_segment = (head[0] == 0xFF) & (marker >= 0xC0) & ~_among(marker, *range(0xD0, 0xDA), 0xFF)
        content = _cut(file, place + 4, tf.where(is_segment & (marker == _JPEG_APP1), length - 2, 0))
        # The first EXIF segment holds the orientation. Any others hold the rest of a large preview.
        exif = tf.where(_starts(content, _EXIF) & (exif == b""), content, exif)
        if PILLOW_VERSION >= (11, 2):  # Earlier ones do not look at a JPEG's XMP.
            xmp = tf.where(_starts(content, _XMP), content, xmp)
        after = tf.where(marker == _JPEG_SCAN, end, place + 2 + length)
        return tf.where(is_segment, after, place + 1), exif, xmp

    exif, xmp = _walk(file, step, 2, _MAX_JPEG_SEGMENTS, kinds=2)
    return exif, xmp


def _png_metadata(file: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    def step(end: tf.Tensor, place: tf.Tensor, *found: tf.Tensor) -> tuple:
        length, kind = _number(_bytes(file, place, 4)), _cut(file, place + 4, 4)

        def gathered() -> tuple:
            exif, hex_exif, xmp = found
            chunk = _cut(file, place + 4, length + 4)
            content = _cut(chunk, 4)
            exif = tf.where(_starts(chunk, b"tEXtexif\0"), _cut(content, len(b"exif\0")), exif)
            return (
                tf.where(kind == b"eXIf", content, exif),
                tf.where(_starts(content, _PNG_HEX_EXIF), chunk, hex_exif),
                tf.where(_starts(content, _PNG_XMP), chunk, xmp),
            )

        # Metadata may follow the pixels, but not an animation's first frame.
        after = tf.where(_among(kind, b"IEND", b"fdAT"), end, place + 12 + length)
        return after, *tf.cond(_among(kind, b"eXIf", b"tEXt", b"zTXt", b"iTXt"), gathered, lambda: found)

    exif, hex_exif, xmp = _walk(file, step, 8, _MAX_PNG_CHUNKS, kinds=3)
    is_hex = (exif == b"") & (hex_exif != b"")
    exif = tf.cond(is_hex, lambda: _from_hex(_png_text(hex_exif, _PNG_HEX_EXIF)), lambda: exif)
    return exif, _png_text(xmp, _PNG_XMP)


def _png_text(chunk: tf.Tensor, keyword: bytes) -> tf.Tensor:
    """The text of a tEXt, zTXt or iTXt chunk, given from its type on."""
    rest = _cut(chunk, 4 + len(keyword))
    is_ztxt, is_itxt = _starts(chunk, b"zTXt"), _starts(chunk, b"iTXt")
    # iTXt has two bytes on its compression, then a language and a translated keyword.
    international = tf.strings.regex_replace(rest, r"^\C\C\C*?\x00\C*?\x00", "", replace_global=False)
    text = tf.where(is_itxt, international, tf.where(is_ztxt, _cut(rest, 1), rest))
    is_packed = is_ztxt | (is_itxt & ~_starts(rest, b"\0"))
    too_large = "An image's metadata is too large. Save it without."
    text = demand(~is_packed | (tf.strings.length(text) <= _MAX_PACKED_BYTES), too_large, text)
    text = tf.cond(is_packed, lambda: tf.io.decode_compressed(text, "ZLIB"), lambda: text)
    return demand(~is_packed | (tf.strings.length(text) <= _MAX_TEXT_BYTES), too_large, text)


def _from_hex(profile: tf.Tensor) -> tf.Tensor:
    """The bytes of an ImageMagick profile: three lines of heading, then hexadecimal digits."""
    digits = tf.strings.regex_replace(_cut(profile, 0, _MAX_TEXT_BYTES), r"^(.*\n){3}|\s", "")
    codes = tf.cast(tf.io.decode_raw(digits, tf.uint8), tf.int32)
    nibbles = (codes % 16 + 9 * (codes // 64)) % 16
    octets = tf.linalg.matvec(tf.reshape(nibbles, (-1, 2)), [16, 1])
    return tf.strings.reduce_join(tf.gather([bytes([value]) for value in range(256)], octets))


def _exif_orientation(exif: tf.Tensor, otherwise: tf.Tensor) -> tf.Tensor:
    """The orientation in the first directory of EXIF data, which is laid out as a TIFF file."""
    tiff = tf.strings.regex_replace(exif, r"^(Exif\x00\x00)+", "", replace_global=False)
    little = _starts(tiff, b"II")
    directory = _number(_bytes(tiff, 4, 4), little)
    count = _number(_bytes(tiff, directory, 2), little)
    is_tiff = _among(_cut(tiff, 0, 4), b"II*\0", b"MM\0*", b"II\0*", b"MM*\0") & (_cut(tiff, 7) != b"")
    count = tf.where(is_tiff, count, 0)
    # After EXIF data with a broken header, Pillow looks no further.
    otherwise = tf.where(is_tiff | (tiff == b""), otherwise, 1)
    table = tf.cast(tf.io.decode_raw(_cut(tiff, directory + 2, 12 * count), tf.uint8), tf.int64)
    entries = tf.reshape(table[: tf.size(table) // 12 * 12], (-1, 12))
    tags, kinds = _number(entries[:, :2], little), _number(entries[:, 2:4], little)
    is_short = (kinds == _SHORT) | (kinds == _SIGNED_SHORT)
    is_long = (kinds == _LONG) | (kinds == _SIGNED_LONG)
    is_usual = (is_short | is_long) & (_number(entries[:, 4:8], little) == 1)
    values = tf.where(is_short, _number(entries[:, 8:10], little), _number(entries[:, 8:], little))
    is_orientation = tags == _ORIENTATION_TAG
    values = demand(is_usual | ~is_orientation, "An image's EXIF orientation is not a whole number.", values)
    return tf.concat([[otherwise], tf.gather(values, tf.where(is_orientation)[:, 0])], 0)[-1]


def _xmp_orientation(xmp: tf.Tensor) -> tf.Tensor:
    """The first orientation in XMP data, or a negative number if it has none."""
    digit = tf.strings.regex_replace(xmp, r'^(?:\C*?tiff:Orientation(?:="|>)([0-9]))?\C*', r"\1", False)
    return _bytes(digit, 0, 1)[0] - ord("0")
