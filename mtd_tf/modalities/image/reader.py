"""Reads image files: one, a folder of them, or a folder per class."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import pandas as pd

from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.data.rows import Rows
from mtd_tf.modalities.image.files import Picture, Size, read_picture, upright_size
from mtd_tf.modalities.image.settings import ImageSettings

Found = TypeVar("Found")

_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
_PARTS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_DEFAULT_SIDE = 64
# Training may leave out this share of the files, or one file, as unreadable.
_MAX_UNREADABLE_SHARE = 0.01
# Smaller files spend their time in Python, where threads only wait for each other.
_BYTES_WORTH_THREADS = 16_000
_MAX_THREADS = 4
_PIXELS_AT_ONCE, _MOST_FILES_AT_ONCE = 8_000_000, 4096


def read_images(path: Path, settings: ImageSettings, *, labelled: bool) -> Rows:
    """Reads an image file, or every image under a folder, at one size.

    Args:
        path: A file or a folder.
        settings: Its `size` and `channels` are found from the files where they are unset.
        labelled: Whether folders name the classes. If so, a few unreadable files are left out and counted.
            If not, every file gets a row, and an unreadable one is an error.

    Example:
        rows = read_images(Path("pets"), ImageSettings(size=(32, 32)), labelled=True)
    """
    _check_channels(settings)
    files = _image_files(path)
    labels = part = None
    if labelled:
        files, labels, part = _label_by_folder(path, files)
    pictures, faults = _pictures(files, settings)
    kept = np.array([file in pictures for file in files])
    if faults:
        _check_few(faults, kept, labels)
        log.warning(
            "Left out %d of %d images that cannot be read. %s", len(faults), len(files), _some(faults)
        )
    _note_frames(_animated(pictures))
    labels, part = (None if values is None else values[kept] for values in (labels, part))
    return replace(_as_rows(path, pictures, settings), labels=labels, part=part)


def image_chunks(path: Path, settings: ImageSettings) -> Iterator[Rows]:
    """The rows of `read_images` without labels, a bounded number at a time. Size and channels must be set."""
    assert settings.size and settings.channels
    _check_channels(settings)
    files, faults, animated = _image_files(path), [], []
    at_once = int(np.clip(_PIXELS_AT_ONCE // math.prod(settings.size), _MAX_THREADS, _MOST_FILES_AT_ONCE))
    for batch in inputs.batches(len(files), at_once):
        pictures, unreadable = _pictures(files[batch], settings)
        faults += unreadable
        animated += _animated(pictures)
        # After a fault, the rest is read only so that the error can count them all.
        if not faults:
            yield _as_rows(path, pictures, settings)
    if faults:
        _check_few(faults, np.zeros(len(files), bool), None)
    _note_frames(animated)


def _check_channels(settings: ImageSettings) -> None:
    if settings.channels not in (None, 1, 3):
        raise InputError(
            f"Image files give 1 or 3 channels, and {settings.channels} are needed. Use a .npz file."
        )


def _animated(pictures: dict[Path, Picture]) -> list[Path]:
    return [file for file, picture in pictures.items() if picture.has_more_frames]


def _note_frames(animated: list[Path]) -> None:
    if animated:
        log.warning("Read only the first frame or page of %d files, such as %s", len(animated), animated[0])


def _as_rows(path: Path, pictures: dict[Path, Picture], settings: ImageSettings) -> Rows:
    channels = settings.channels or (3 if any(picture.has_colour for picture in pictures.values()) else 1)
    size = next(iter(pictures.values())).pixels.shape[:2]
    x = np.empty((len(pictures), *size, channels), np.uint8)
    for row, picture in zip(x, pictures.values(), strict=True):
        row[:] = picture.pixels[..., :channels]
    top = path if path.is_dir() else path.parent
    names = [file.relative_to(top).as_posix() for file in pictures]
    settings = settings.model_copy(update={"size": size, "channels": channels})
    return Rows(x, settings, ids=pd.DataFrame({"file": names}))


def file_sizes(path: Path) -> Counter[Size]:
    """How many readable images under `path` have each (height, width), once turned as their EXIF data says."""
    sizes, faults = _read_each(upright_size, _image_files(path))
    if not sizes:
        raise InputError(_some(faults))
    return Counter(sizes.values())


def _pictures(files: list[Path], settings: ImageSettings) -> tuple[dict[Path, Picture], list[str]]:
    def read_at(size: Size) -> tuple[dict[Path, Picture], list[str]]:
        return _read_each(partial(read_picture, size=size, channels=settings.channels), files)

    if settings.size:
        return read_at(settings.size)
    expected = _default_size(_read_each(partial(upright_size, header_only=True), files)[0].values())
    pictures, faults = read_at(expected)
    # Headers can mislead: a file may prove damaged, or give its rotation after its pixels.
    size = _default_size(picture.file_size for picture in pictures.values())
    return (pictures, faults) if size == expected else read_at(size)


def _default_size(sizes: Iterable[Size]) -> Size:
    height, width = next(iter(Counter(sizes).most_common(1)), ((1, 1), 0))[0]
    scale = min(1, _DEFAULT_SIDE / max(height, width))
    return max(1, round(height * scale)), max(1, round(width * scale))


def _read_each(read: Callable[[Path], Found], files: list[Path]) -> tuple[dict[Path, Found], list[str]]:
    """What `read` finds in each readable file, in order, and what is wrong with each of the others."""

    def attempt(file: Path) -> Found | InputError:
        try:
            return read(file)
        except InputError as error:
            return InputError(str(error))  # Without the traceback, which holds the file's pixels.

    if np.mean([file.stat().st_size for file in files[:: 1 + len(files) // 100]]) < _BYTES_WORTH_THREADS:
        results = list(map(attempt, files))
    else:
        with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as threads:
            results = list(threads.map(attempt, files))
    pairs = zip(files, results, strict=True)
    found = {file: result for file, result in pairs if not isinstance(result, InputError)}
    return found, [str(result) for result in results if isinstance(result, InputError)]


def _check_few(faults: list[str], kept: np.ndarray, labels: np.ndarray | None) -> None:
    """Refuses to leave files out where that would lose a prediction, a class or much of the data."""
    if len(kept) == 1:
        raise InputError(faults[0])
    if labels is None or len(faults) > max(1, _MAX_UNREADABLE_SHARE * len(kept)):
        raise InputError(f"{len(faults)} of {len(kept)} images cannot be read. {_some(faults)}")
    if lost := sorted(set(labels) - set(labels[kept])):
        raise InputError(f"No image of the class {lost[0]!r} can be read. {_some(faults)}")


def _some(faults: list[str], most: int = 5) -> str:
    return " ".join(faults[:most]) + (f" And {len(faults) - most} more." if len(faults) > most else "")


def _image_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    # Two levels are spelled out because `rglob` does not enter linked folders, and class folders often are.
    found = {file for pattern in ("**/*", "*/**/*", "*/*/**/*") for file in path.glob(pattern)}
    below = {file: file.relative_to(path).parts for file in found if file.is_file()}
    visible = sorted(f for f in below if not any(name.startswith((".", "__MACOSX")) for name in below[f]))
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
