"""Finds the image files in a folder or a zip file, and the classes and splits that their folders name."""

import zipfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.data.folders import split_named, unreadable_files
from mtd_tf.data.labels import label_key

ImageFile = Path | zipfile.Path
Listing = dict[tuple[str, ...], ImageFile]
"""Each file under the parts of its name, from the top folder down."""

_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}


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
        log.warning(
            "Left out %d images that are in no class's folder, such as %s", len(files) - len(kept), stray
        )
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
