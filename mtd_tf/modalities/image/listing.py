"""Finds the image files in a folder or a zip file, and the classes and splits that their folders name."""

import zipfile
from pathlib import Path, PurePosixPath

import numpy as np

from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log

ImageFile = Path | zipfile.Path
Listing = dict[tuple[str, ...], ImageFile]
"""Each file under the parts of its name, from the top folder down."""

_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
_PARTS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def image_files(path: Path) -> Listing:
    """In order of their names, so that a zip file and its folder give the same rows."""
    if path.is_file() and path.suffix.lower() != ".zip":
        return {(path.name,): path}
    found = _in_zip(path) if path.is_file() else _in_folder(path)
    visible = sorted(name for name in found if not any(part.startswith((".", "__MACOSX")) for part in name))
    files = {name: found[name] for name in visible if PurePosixPath(name[-1]).suffix.lower() in _SUFFIXES}
    if not files:
        raise InputError(f"{path} holds no image files ({', '.join(sorted(_SUFFIXES))}).")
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


def label_by_folder(path: Path, files: Listing) -> tuple[Listing, np.ndarray, np.ndarray | None]:
    """The files that are in a class's folder, their labels, and their splits if the top folders name such."""
    tops = {name[0].lower() for name in files if len(name) > 1}
    is_split = tops <= set(_PARTS) and any(len(name) > 2 for name in files)
    depth = 1 if is_split else 0
    kept = {name: file for name, file in files.items() if len(name) > depth + 1}
    if not kept:
        raise InputError(f"{path} needs a folder of images for each class, such as {path / 'cat' / '1.png'}.")
    if len(kept) < len(files):
        log.warning("Left out %d images that are in no class's folder", len(files) - len(kept))
    labels = np.array([name[depth] for name in kept], object)
    return kept, labels, np.array([_PARTS[name[0].lower()] for name in kept]) if is_split else None
