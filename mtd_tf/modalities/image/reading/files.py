"""Image files: finding them in a folder or a zip file, with their classes and splits, and reading one with Pillow.

`decoding.py` gives the same pixels in an export.
"""

import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
import tensorflow as tf
from PIL import ExifTags, Image, TiffImagePlugin
from PIL.ImageFile import ImageFile as PillowFile

from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.data.folders import split_named, unreadable_files
from mtd_tf.data.labels import label_key
from mtd_tf.data.settings import MAX_FILE_PIXELS
from mtd_tf.modalities.image.reading import decoding
from mtd_tf.modalities.image.settings import ImageSettings

ImageFile = Path | zipfile.Path
Listing = dict[tuple[str, ...], ImageFile]
"""Each file under the parts of its name, from the top folder down."""

_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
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
_FROM_PILLOW = (OSError, SyntaxError, ValueError, EOFError, struct.error)
_DAMAGE = (*_FROM_PILLOW, zlib.error, zipfile.BadZipFile, tf.errors.InvalidArgumentError)


def image_files(path: Path) -> Listing:
    """In order of their names, so that a zip file and its folder give the same rows."""
    if path.is_file() and path.suffix.lower() != ".zip":
        return {(path.name,): path}
    found = _in_zip(path) if path.is_file() else _in_folder(path)
    visible = sorted(name for name in found if not any(part.startswith((".", "__MACOSX")) for part in name))
    files = {name: found[name] for name in visible if PurePosixPath(name[-1]).suffix.lower() in _SUFFIXES}
    if not files:
        wanted = f"images ({', '.join(sorted(_SUFFIXES))})"
        raise InputError(unreadable_files(path, (name[-1] for name in visible), wanted))
    if strays := [name for name in visible if name not in files]:
        log.warning("Left out %d files that are not images, such as %s", len(strays), found[strays[0]])
    # A folder that was zipped whole is the only one inside.
    while path.is_file() and len({name[0] for name in files}) == 1 and max(map(len, files)) > 2:
        files = {name[1:]: file for name, file in files.items()}
    return files


def _in_folder(path: Path) -> Listing:
    # Two levels are spelled out because `rglob` does not enter linked folders, and class folders often are.
    found = {file for pattern in ("**/*", "*/**/*", "*/*/**/*") for file in path.glob(pattern)}
    return {file.relative_to(path).parts: file for file in found if file.is_file()}


def _in_zip(path: Path) -> Listing:
    try:
        archive = zipfile.Path(path).root
    except zipfile.BadZipFile:
        raise InputError(f"{path} is damaged, or is not a zip file.") from None
    entries = [entry for entry in archive.infolist() if not entry.is_dir()]
    if any(entry.flag_bits & 1 for entry in entries):
        raise InputError(f"{path} is encrypted. Unpack it, and give the folder.")
    # Some Windows programs write backslashes.
    names = (PurePosixPath(entry.filename.replace("\\", "/")).parts for entry in entries)
    return {name: zipfile.Path(archive, entry.filename) for name, entry in zip(names, entries, strict=True)}


def bytes_in(file: ImageFile) -> int:
    return file.stat().st_size if isinstance(file, Path) else file.root.getinfo(file.at).file_size


def label_by_folder(
    path: Path, files: Listing, classes: Sequence[str] = ()
) -> tuple[Listing, np.ndarray, np.ndarray | None]:
    """The files that are in a class's folder, their labels, and their splits if the top folders name such."""
    known = set(map(label_key, classes))
    tops, inner = ({label_key(name[at]) for name in files if len(name) > at + 1} for at in (0, 1))
    are_classes = tops <= known and not (inner and inner <= known)
    parts = {} if are_classes else _split_folders(path, files)
    depths = {top: 1 if label_key(top) in known else _class_depth(top, files) for top in parts}
    kept = {name: file for name, file in files.items() if len(name) > depths.get(name[0], bool(parts)) + 1}
    if not kept:
        example = path.joinpath(*[top for top in parts if parts[top] == "train"][:1], "cat", "1.png")
        raise InputError(f"{path} needs a folder of images for each class, such as {example}.")
    if len(kept) < len(files):
        stray = next(file for name, file in files.items() if name not in kept)
        strays = len(files) - len(kept)
        log.warning("Left out %d images that are in no class's folder, such as %s", strays, stray)
    labels = np.array([name[depths.get(name[0], 0)] for name in kept], object)
    return kept, labels, np.array([parts[name[0]] for name in kept]) if parts else None


def _split_folders(path: Path, files: Listing) -> dict[str, str]:
    """The split that each top folder holds. It is empty if they are classes, such as `train` beside `bus`."""
    tops, nested = ({name[0] for name in files if len(name) > depth} for depth in (1, 2))
    parts = {top: part for top in sorted(tops) if (part := split_named(top))}
    if len(tops) == 1:
        return parts if nested else {}
    kinds, others = set(parts.values()), sorted(nested - set(parts))
    if len(others) > len(parts):
        return {}
    if len(kinds) < 2 or not (nested & set(parts) or ("train" in kinds and len(parts) == len(tops))):
        return {}
    if others:
        raise InputError(
            f"{path} has the splits {', '.join(parts)}, and beside them {others[0]!r}, which names none. "
            "Move it out, or into one of them."
        )
    return parts


def _class_depth(top: str, files: Listing) -> int:
    """Where the class is in the names under a split's folder. Unpacking often doubles that, as in `train/train/`."""
    inner = {name[1] for name in files if name[0] == top and len(name) > 2}
    return 2 if inner == {top} else 1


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
        top, left, height, width = decoding.centre_box(
            image.height, image.width, settings.size, settings.crop
        )
        image = image.crop((left, top, left + width, top + height))
    if settings.interpolation in decoding.BY_TENSORFLOW:
        pixels = np.atleast_3d(np.asarray(image))
        return decoding.resized_by_tensorflow(pixels, settings.size, settings.interpolation).numpy()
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
        pixels = decoding.png_pixels(tf.constant(file.read_bytes())).numpy()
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
