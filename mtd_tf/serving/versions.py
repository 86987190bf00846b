"""Adding and removing versions in a folder that TF Serving is polling, with the same access for each."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from mtd_tf.core.errors import InputError
from mtd_tf.core.files import PARTIAL, locked_folder, sync
from mtd_tf.core.saved_models import version_numbers
from mtd_tf.core.threads import interruptible, stop_if_interrupted

MARK_FILE = "assets.extra/published_by.json"
"""In a version that a run published: which run, and which members."""


def newest_version(base: Path) -> Path | None:
    """The version that TF Serving serves."""
    if not (numbers := version_numbers(base)):
        return None
    return next((entry for entry in base.iterdir() if _is_numbered(entry, numbers[-1])), None)


def _is_numbered(entry: Path, number: int) -> bool:
    """Other tools pad their numbers, as in 00000123."""
    return entry.is_dir() and entry.name.isdecimal() and int(entry.name) == number


@contextmanager
def _scratch(base: Path) -> Iterator[Path]:
    """A private folder under a name that TF Serving ignores. Those of killed commands are cleared first."""
    with locked_folder(base):
        for leftover in base.glob(f"{PARTIAL}*"):
            shutil.rmtree(leftover)
        folder = Path(tempfile.mkdtemp(prefix=PARTIAL, dir=base))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def add_version(
    base: Path, write: Callable[[Path], None], announce: Callable[[int], None], after: int
) -> Path:
    """Has `write` fill a folder, calls `announce` with the number it will get, and publishes it by rename.

    The number is above `after` too, so that one which was deleted by hand is not used again. Whoever could
    read the version before can read this one; a first version is private.
    """
    with interruptible(), _scratch(base) as scratch:
        folder = scratch / "new"
        folder.mkdir(mode=0o700)
        write(folder)
        number = max([after, *version_numbers(base)]) + 1
        if previous := newest_version(base):
            copy_access(previous, folder)
        for path in [*folder.rglob("*"), folder]:
            sync(path)
        announce(number)
        stop_if_interrupted()
        folder.rename(base / str(number))
        sync(base)
    return base / str(number)


def remove_version(base: Path, number: int) -> None:
    """Renames first, so that no reader finds half a version."""
    if (base / str(number)).exists():
        with _scratch(base) as folder:
            (base / str(number)).rename(folder / "old")


def copy_access(previous: Path, new: Path) -> None:
    """Gives everything in `new` the owner, group, mode and access list of its counterpart in `previous`."""
    for path in [*new.rglob("*"), new]:
        like = previous / path.relative_to(new)
        if not like.exists():
            like = previous if path.is_dir() else previous / "saved_model.pb"
        if not like.exists():
            continue
        wanted, made = like.stat(), path.stat()
        try:
            if (wanted.st_uid, wanted.st_gid) != (made.st_uid, made.st_gid):
                os.chown(path, wanted.st_uid, wanted.st_gid)
        except PermissionError:
            raise InputError(
                f"You may not give a new version the owner and group of {previous}, so its server might go on "
                "serving that one. Nothing was published. Own that version yourself, and let the server read "
                "it through a group that you are in."
            ) from None
        shutil.copystat(like, path)  # Access lists are extended attributes, which this copies.
        os.utime(path, ns=(made.st_atime_ns, made.st_mtime_ns))
