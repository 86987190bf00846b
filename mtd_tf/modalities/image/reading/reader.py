"""Reads image files, a bounded number at a time: one, a folder or zip file of them, or a folder per class."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import pandas as pd

from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.core.stored_rows import gathered, mapped
from mtd_tf.data.rows import Rows
from mtd_tf.modalities.image.reading.files import (
    ImageFile,
    Listing,
    Size,
    bytes_in,
    image_files,
    label_by_folder,
    read_picture,
    upright_size,
)
from mtd_tf.modalities.image.settings import ImageSettings

Found = TypeVar("Found")

_DEFAULT_SIDE = 64
# Training may leave out this share of the files, or one file, as unreadable.
_MAX_UNREADABLE_SHARE = 0.01
# Smaller files spend their time in Python, where threads only wait for each other.
_BYTES_WORTH_THREADS = 16_000
_MAX_THREADS = 4
_PIXELS_AT_ONCE, _MOST_FILES_AT_ONCE = 4_000_000, 4096


@dataclass
class _Pass:
    """One reading of some files at the size of `settings`, and what it saw."""

    files: Listing
    settings: ImageSettings
    kept: list[bool] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    animated: list[ImageFile] = field(default_factory=list)
    sizes: Counter[Size] = field(default_factory=Counter)
    has_colour: bool = False

    def chunks(self) -> Iterator[np.ndarray]:
        """The readable files' pixels. Unless the channels are set, they are three."""
        settings, files = self.settings, [*self.files.values()]
        assert settings.size is not None
        at_once = int(np.clip(_PIXELS_AT_ONCE // math.prod(settings.size), _MAX_THREADS, _MOST_FILES_AT_ONCE))
        for batch in inputs.batches(len(files), at_once):
            pictures, faults = _read_each(partial(read_picture, settings=settings), files[batch])
            self.kept += [place in pictures for place in range(batch.stop - batch.start)]
            self.faults += faults
            self.animated += [files[batch][at] for at, picture in pictures.items() if picture.has_more_frames]
            self.sizes.update(picture.file_size for picture in pictures.values())
            self.has_colour |= any(picture.has_colour for picture in pictures.values())
            x = np.empty((len(pictures), *settings.size, settings.channels or 3), np.uint8)
            for row, picture in zip(x, pictures.values(), strict=True):
                row[:] = picture.pixels
            yield x

    def note_frames(self) -> None:
        if files := self.animated:
            log.warning("Read only the first frame or page of %d files, such as %s", len(files), files[0])


def read_images(path: Path, settings: ImageSettings, *, labelled: bool, classes: Sequence[str] = ()) -> Rows:
    """Reads an image file, or every image in a folder or zip file, at one size. Many images are kept on disk.

    Args:
        path: A file or a folder.
        settings: Its `size` and `channels` are found from the files where they are unset.
        labelled: Whether folders name the classes. If so, a few unreadable files are left out and counted.
            If not, every file gets a row, and an unreadable one is an error.
        classes: Those of a trained run. Folders with these names are classes, even if they sound like splits.

    Example:
        rows = read_images(Path("pets"), ImageSettings(size=(32, 32)), labelled=True)
    """
    _check_channels(settings)
    files, labels, part = image_files(path), None, None
    if labelled:
        files, labels, part = label_by_folder(path, files, classes)

    def read_at(size: Size) -> tuple[_Pass, np.ndarray]:
        seen = _Pass(files, settings.model_copy(update={"size": size}))
        return seen, gathered(seen.chunks())

    seen, x = read_at(settings.size or _likely_size([*files.values()]))
    # A sample's headers can mislead: a file may prove damaged, or give its rotation after its pixels.
    if (size := settings.size or _default_size(seen.sizes.elements())) != seen.settings.size:
        seen, x = read_at(size)
    kept = np.array(seen.kept)
    if faults := seen.faults:
        _check_few(faults, kept, labels)
        log.warning(
            "Left out %d of %d images that cannot be read. %s", len(faults), len(files), _some(faults)
        )
    seen.note_frames()
    if not settings.channels and not seen.has_colour:
        x = mapped(lambda chunk: chunk[..., :1].copy(), x)
    labels, part = (None if values is None else values[kept] for values in (labels, part))
    settings = settings.model_copy(update={"size": size, "channels": x.shape[-1]})
    return Rows(x, settings, labels, part=part, ids=_names(files)[kept].reset_index(drop=True))


def image_chunks(path: Path, settings: ImageSettings) -> Iterator[Rows]:
    """The rows of `read_images` without labels, a bounded number at a time. Size and channels must be set."""
    _check_channels(settings)
    seen = _Pass(image_files(path), settings)
    names = _names(seen.files)
    for x in seen.chunks():
        # After a fault, the rest is read only so that the error can count them all.
        if not seen.faults:
            done = len(seen.kept)
            yield Rows(x, settings, ids=names[done - len(x) : done].reset_index(drop=True))
    if seen.faults:
        _check_few(seen.faults, np.array(seen.kept), None)
    seen.note_frames()


def _names(files: Listing) -> pd.DataFrame:
    return pd.DataFrame({"file": [*map("/".join, files)]})


def _check_channels(settings: ImageSettings) -> None:
    if settings.channels not in (None, 1, 3):
        raise InputError(
            f"Image files give 1 or 3 channels, and {settings.channels} are needed. Use a .npz file."
        )


def file_sizes(path: Path) -> Counter[Size]:
    """How many readable images under `path` have each (height, width), once turned as their EXIF data says."""
    sizes, faults = _read_each(upright_size, [*image_files(path).values()])
    if not sizes:
        raise InputError(_some(faults))
    return Counter(sizes.values())


def _likely_size(files: list[ImageFile]) -> Size:
    some = files[:: 1 + len(files) // 1000]
    return _default_size(_read_each(partial(upright_size, header_only=True), some)[0].values())


def _default_size(sizes: Iterable[Size]) -> Size:
    height, width = next(iter(Counter(sizes).most_common(1)), ((1, 1), 0))[0]
    scale = min(1, _DEFAULT_SIDE / max(height, width))
    return max(1, round(height * scale)), max(1, round(width * scale))


def _read_each(
    read: Callable[[ImageFile], Found], files: list[ImageFile]
) -> tuple[dict[int, Found], list[str]]:
    """What `read` finds in each readable file, by its place, and what is wrong with each of the others."""

    def attempt(file: ImageFile) -> Found | InputError:
        try:
            return read(file)
        except InputError as error:
            return InputError(str(error))  # Without the traceback, which holds the file's pixels.

    if np.mean([*map(bytes_in, files[:: 1 + len(files) // 100])]) < _BYTES_WORTH_THREADS:
        results = list(map(attempt, files))
    else:
        with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as threads:
            results = list(threads.map(attempt, files))
    found = {place: result for place, result in enumerate(results) if not isinstance(result, InputError)}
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
