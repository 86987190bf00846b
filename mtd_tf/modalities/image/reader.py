"""Reads image files: one, a folder of them, or a folder per class."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageOps

from mtd_tf.errors import InputError
from mtd_tf.modalities.base import Rows
from mtd_tf.modalities.image.settings import MAX_FILE_PIXELS, ImageSettings
from mtd_tf.progress import log

_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
_PARTS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_DEFAULT_SIDE = 64
_EXIF_ORIENTATION = 0x0112


def read_images(path: Path, settings: ImageSettings, *, labelled: bool) -> Rows:
    files = _image_files(path)
    labels = part = None
    if labelled:
        files, labels, part = _label_by_folder(path, files)
    settings = _with_format(settings, files)
    x = np.stack([_pixels(file, settings) for file in files])
    names = [file.relative_to(path).as_posix() if path.is_dir() else file.name for file in files]
    return Rows(x, settings, labels, part=part, ids=pd.DataFrame({"file": names}))


def file_sizes(path: Path) -> Counter[tuple[int, int]]:
    """How many image files under `path` have each (height, width), once turned as their EXIF data says."""
    sizes: Counter[tuple[int, int]] = Counter()
    for file in _image_files(path):
        with _opened(file) as image:
            is_turned = image.getexif().get(_EXIF_ORIENTATION, 1) > 4
            sizes[image.size if is_turned else image.size[::-1]] += 1
    return sizes


def _image_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    # Two levels are spelled out because `rglob` does not enter linked folders, and class folders often are.
    found = {file for pattern in ("**/*", "*/**/*", "*/*/**/*") for file in path.glob(pattern)}
    visible = sorted(
        file
        for file in found
        if file.is_file()
        and not any(name.startswith((".", "__MACOSX")) for name in file.relative_to(path).parts)
    )
    files = [file for file in visible if file.suffix.lower() in _SUFFIXES]
    if not files:
        raise InputError(f"{path} holds no image files ({', '.join(sorted(_SUFFIXES))}).")
    if strays := [file for file in visible if file.suffix.lower() not in _SUFFIXES]:
        log.warning("Left out %d files that are not images, such as %s", len(strays), strays[0])
    return files


def _label_by_folder(path: Path, files: list[Path]) -> tuple[list[Path], np.ndarray, np.ndarray | None]:
    folders = {file: file.relative_to(path).parts[:-1] for file in files}
    tops = {names[0].lower() for names in folders.values() if names}
    is_split = tops <= set(_PARTS) and any(len(names) > 1 for names in folders.values())
    depth = 1 if is_split else 0
    kept = [file for file in files if len(folders[file]) > depth]
    if not kept:
        raise InputError(f"{path} needs a folder of images for each class, such as {path / 'cat' / '1.png'}.")
    if len(kept) < len(files):
        log.warning("Left out %d images that are in no class's folder", len(files) - len(kept))
    labels = np.array([folders[file][depth] for file in kept], object)
    return kept, labels, np.array([_PARTS[folders[file][0].lower()] for file in kept]) if is_split else None


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(file) as image:
            if image.width * image.height > MAX_FILE_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise InputError(f"{file} has more than {MAX_FILE_PIXELS:,} pixels. Scale it down.") from None
    except (OSError, SyntaxError):
        raise InputError(f"{file} is damaged or is not an image. Replace or remove it.") from None


def _with_format(settings: ImageSettings, files: list[Path]) -> ImageSettings:
    if settings.channels not in (None, 1, 3):
        raise InputError(
            f"Image files give 1 or 3 channels, and {settings.channels} are needed. Use a .npz file."
        )
    if settings.size and settings.channels:
        return settings
    sizes: Counter[tuple[int, int]] = Counter()
    has_colour = False
    for file in files:
        with _opened(file) as image:
            is_turned = image.getexif().get(_EXIF_ORIENTATION, 1) > 4
            sizes[image.size if is_turned else image.size[::-1]] += 1
            if not has_colour and Image.getmodebase(image.mode) != "L":
                has_colour = bool(np.ptp(np.asarray(_flattened(image).convert("RGB")), axis=-1).any())
    height, width = sizes.most_common(1)[0][0]
    scale = min(1, _DEFAULT_SIDE / max(height, width))
    size = settings.size or (max(1, round(height * scale)), max(1, round(width * scale)))
    return settings.model_copy(
        update={"size": size, "channels": settings.channels or (3 if has_colour else 1)}
    )


def _flattened(image: Image.Image) -> Image.Image:
    """Eight bits deep, on white where it is transparent."""
    if image.mode.startswith("I"):
        return Image.fromarray(np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _pixels(file: Path, settings: ImageSettings) -> np.ndarray:
    assert settings.size is not None
    with _opened(file) as opened:
        image = _flattened(ImageOps.exif_transpose(opened)).convert("L" if settings.channels == 1 else "RGB")
        pixels = np.asarray(image.resize(settings.size[::-1], Image.Resampling.BILINEAR))
    return pixels.reshape(*settings.size, -1)
