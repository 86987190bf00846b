"""Adding and removing versions in a folder that TF Serving is polling."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from mtd_tf.files import PARTIAL, sync
from mtd_tf.serving.inspection import version_numbers


@contextmanager
def _scratch(base: Path) -> Iterator[Path]:
    """A private folder under a name that TF Serving ignores. Those of killed commands are cleared first."""
    base.mkdir(parents=True, exist_ok=True)
    with FileLock(base / ".lock"):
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

    The number is above `after` too, so that one which was deleted by hand is not used again.
    """
    with _scratch(base) as folder:
        write(folder)
        for path in [*folder.rglob("*"), folder]:
            sync(path)
        number = max([after, *version_numbers(base)]) + 1
        announce(number)
        folder.rename(base / str(number))
        sync(base)
    return base / str(number)


def remove_version(base: Path, number: int) -> None:
    """Renames first, so that no reader finds half a version."""
    if (base / str(number)).exists():
        with _scratch(base) as folder:
            (base / str(number)).rename(folder / "old")
