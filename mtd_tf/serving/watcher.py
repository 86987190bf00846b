"""Keeps the newest version of a folder loaded."""

import gc
from pathlib import Path

from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.serving.servable import Servable
from mtd_tf.serving.versions import newest_version


class Watcher:
    """`live` changes only once its successor can answer. A request keeps the version that it began with.

    No version but the newest is ever loaded: an older one may have leaked, or been rolled back.
    """

    def __init__(self, base: Path) -> None:
        self.base = base
        self.failed: int | None = None
        """The number of the newest version, if it could not be loaded."""
        if (newest := newest_version(base)) is None:
            raise InputError(f"{base} holds no numbered version. Make one with `mtd-tf export`.")
        self._path, self._tried = newest, _stamp(newest)
        self.live: Servable | None = _load(newest)

    def poll(self) -> None:
        newest = newest_version(self.base)
        try:
            self._take_up(newest)
        finally:
            # A leaked version is deleted. It must go even if nothing can take its place.
            if self.live and not self._path.is_dir() and newest_version(self.base) == newest != self._path:
                self.live = None
                log.warning("Version %s was deleted, and no other can be served.", self._path.name)

    def _take_up(self, newest: Path | None) -> None:
        if newest is None:
            self._tried, self.failed = set(), None
        elif (stamp := _stamp(newest)) != self._tried:
            self._tried = stamp
            try:
                self.live, self._path, self.failed = _load(newest), newest, None
                log.info("Serving version %s", newest.name)
            except InputError as error:
                self.failed = int(newest.name)
                log.warning("%s", error)
            gc.collect()  # A graph is full of cycles, and a quiet server would keep the old ones.


def _load(version: Path) -> Servable:
    try:
        return Servable(version)
    except Exception as error:  # TensorFlow raises errors of every kind for a damaged file.
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"{version} cannot be served. Export again, or delete it. The cause: {cause}"
        ) from None


def _stamp(version: Path) -> set[tuple[Path, int, int]]:
    """Changes when a slow copy goes on, when access is granted, and when the version is replaced."""
    return {
        (path, (facts := path.lstat()).st_size, facts.st_ctime_ns) for path in (version, *version.rglob("*"))
    }
