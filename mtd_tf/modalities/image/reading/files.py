"""Reads one image file with Pillow. `decoding.py` gives the same pixels in an export."""

import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from zipfile import BadZipFile

import numpy as np
import tensorflow as tf
from PIL import ExifTags, Image, TiffImagePlugin
from PIL.ImageFile import ImageFile as PillowFile

from mtd_tf.core.errors import InputError
from mtd_tf.data.settings import MAX_FILE_PIXELS
from mtd_tf.modalities.image.reading.decoding import png_pixels
from mtd_tf.modalities.image.reading.listing import ImageFile, bytes_in
from mtd_tf.modalities.image.reading.resizing import BY_TENSORFLOW, centre_box, resized_by_tensorflow
from mtd_tf.modalities.image.settings import ImageSettings

Size = tuple[int, int]
"""Height and width."""

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# In PNGs of these layouts, Pillow misses the one colour that is marked transparent.
_MISSED_TRANSPARENCY = ("L;2", "L;4", "I;16B", "RGB;16B")
# Floats and 32-bit integers have no set value for white. These are read as 8 and 16 bits only if the
# brightest pixel lies in this range, where it cannot be meant for a smaller scale.
_BRIGHTEST = {"F": (32, 255), "I": (256, 65535)}
_DAMAGE = (
    OSError,
    SyntaxError,
    ValueError,
    EOFError,
    struct.error,
    zlib.error,
    BadZipFile,
    tf.errors.InvalidArgumentError,
)


@dataclass(frozen=True)
class Picture:
    """What one file holds."""

    pixels: np.ndarray
    """Upright, on white and resized, with 1 or 3 channels."""
    file_size: Size
    """Its upright size before resizing."""
    has_colour: bool
    """Whether any pixel was not grey. It is looked for only if no number of channels was asked for."""
    has_more_frames: bool


def read_picture(file: ImageFile, settings: ImageSettings) -> Picture:
    """The first frame of `file` at the size of `settings`. It is made grey for 1 channel, and a grey file stays so."""
    channels = settings.channels
    with _opened(file) as opened:
        image = _flattened(opened, file)
        if (turn := _TURNS.get(opened.getexif().get(ExifTags.Base.Orientation, 1))) is not None:
            image = image.transpose(turn)
        mode = "L" if channels == 1 or Image.getmodebase(image.mode) == "L" else "RGB"
        image = image if image.mode == mode else image.convert(mode)
        pixels = _fitted(image, settings)
        may_have_colour = not channels and mode == "RGB"
        has_colour = may_have_colour and (_has_colour(pixels) or _has_colour(np.asarray(image)))
        # The further frames of a camera's JPEG are previews and depth maps.
        has_more_frames = opened.format != "MPO" and getattr(opened, "is_animated", False)
        return Picture(pixels, (image.height, image.width), has_colour, has_more_frames)


def _fitted(image: Image.Image, settings: ImageSettings) -> np.ndarray:
    assert settings.size is not None
    if settings.crop:
        top, left, height, width = centre_box(image.height, image.width, settings.size, settings.crop)
        image = image.crop((left, top, left + width, top + height))
    if settings.interpolation in BY_TENSORFLOW:
        return resized_by_tensorflow(
            np.atleast_3d(np.asarray(image)), settings.size, settings.interpolation
        ).numpy()
    method = Image.Resampling[settings.interpolation.upper()]
    return np.atleast_3d(np.asarray(image.resize(settings.size[::-1], method)))


def upright_size(file: ImageFile, *, header_only: bool = False) -> Size:
    """The size of `file` once it is turned as its EXIF data says.

    `header_only` spares unpacking a PNG, whose EXIF data may come last.
    """
    with _opened(file) as image:
        exif = Image.Image.getexif(image) if header_only else image.getexif()
        width, height = image.size
        if isinstance(image, TiffImagePlugin.TiffImageFile):  # Some versions of Pillow have turned its size.
            width, height = exif[ExifTags.Base.ImageWidth], exif[ExifTags.Base.ImageLength]
        return (width, height) if exif.get(ExifTags.Base.Orientation) in (5, 6, 7, 8) else (height, width)


@contextmanager
def _opened(file: ImageFile) -> Iterator[PillowFile]:
    try:
        with file.open("rb") as content, Image.open(content) as image:
            if image.width * image.height > MAX_FILE_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"{file} has more than {MAX_FILE_PIXELS:,} pixels. Scale it down.") from None
    except PermissionError:
        raise InputError(f"{file} may not be read by this user. Change its permissions.") from None
    except _DAMAGE:
        fault = "is damaged or is not an image" if bytes_in(file) else "is empty"
        raise InputError(f"{file} {fault}. Replace or remove it.") from None


def _flattened(image: PillowFile, file: ImageFile) -> Image.Image:
    """Eight bits deep, on white where it is transparent."""
    layout = image.tile[0][3] if image.format == "PNG" and image.tile else None
    image.load()
    if layout in _MISSED_TRANSPARENCY and "transparency" in image.info:
        pixels = png_pixels(tf.constant(file.read_bytes())).numpy()
        return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        _check_scale(image, file)
    if image.mode.startswith("I"):
        return _eight_bits(image)
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow leaves a deep grey TIFF's values as stored, though it may have 12 bits or white at zero."""
    tags = image.tag_v2 if isinstance(image, TiffImagePlugin.TiffImageFile) else {}
    top = 4095 if tags.get(ExifTags.Base.BitsPerSample) == (12,) else 65535
    levels = np.rint(np.asarray(image).clip(0, top) / (top / 255)).astype(np.uint8)
    return Image.fromarray(255 - levels if tags.get(ExifTags.Base.PhotometricInterpretation) == 0 else levels)


def _check_scale(image: Image.Image, file: ImageFile) -> None:
    values, (dimmest, white) = np.asarray(image), _BRIGHTEST[image.mode]
    low, high = values.min(), values.max()
    if not (low >= 0 and (high == 0 or dimmest <= high <= white)):
        kind = "floats" if image.mode == "F" else "signed or 32-bit integers"
        raise InputError(
            f"{file} holds {kind} from {low:g} to {high:g}, and does not say which value is white. "
            "Save it with 8 or 16 unsigned bits, or give the pixels in a .npz file."
        )


def _has_colour(rgb: np.ndarray) -> bool:
    return bool((rgb[..., 0] != rgb[..., 1]).any() or (rgb[..., 0] != rgb[..., 2]).any())
