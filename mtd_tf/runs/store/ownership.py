"""Which versions a run has published, and so may supersede or delete.

A copy of a run has the same manifest as the original, so the record alone proves nothing. Each version also carries
a mark that names the run folder by its path and by its inode, which a rename keeps and a copy does not.
"""

import time
from pathlib import Path
from typing import Any

from mtd_tf.core.errors import InputError
from mtd_tf.core.files import read_json
from mtd_tf.core.progress import log
from mtd_tf.core.saved_models import stored_class_names
from mtd_tf.runs.config.sections import Config
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.runs.store.manifest import Pool, Version
from mtd_tf.serving.versions import MARK_FILE, newest_version, remove_version

DEFAULT_BASE = "serving"
_SECONDS_TO_SWITCH = 5


def mark_for(folder: RunFolder, pool: Pool) -> dict[str, Any]:
    return {"run": str(folder.path.resolve()), "inode": folder.path.stat().st_ino, "members": _hashes(pool)}


def path_of(folder: RunFolder, version: Version) -> Path:
    return folder.path / version.base / str(version.number)


def holds(folder: RunFolder, version: Version) -> bool:
    """Whether the pool on record is what lies under that number, whichever copy of the run put it there."""
    path = path_of(folder, version)
    if (mark := read_json(path / MARK_FILE)) is not None:
        return mark.get("members") == _hashes(version.pool)
    return stored_class_names(path) == folder.manifest().classes


def has_published(folder: RunFolder, version: Version) -> bool:
    """Whether this very folder published it, and not a copy or the original."""
    path = path_of(folder, version)
    if not holds(folder, version):
        return False
    if path.resolve().is_relative_to(folder.path.resolve()):
        return True
    if (mark := read_json(path / MARK_FILE)) is not None:
        return any(mark.get(key) == mark_for(folder, version.pool)[key] for key in ("run", "inode"))
    # Versions from before the mark: only in the original are the members' files older than their export.
    files = [folder.path / record.file for record in version.pool.members]
    exported = (path / "saved_model.pb").stat().st_mtime_ns
    return any(file.is_file() and file.stat().st_ctime_ns <= exported for file in files)


def belongs_to_original(folder: RunFolder, version: Version) -> bool:
    """Whether `folder` is a copy, and the run that published `version` is still in its place."""
    path = path_of(folder, version)
    mark = (read_json(path / MARK_FILE) if holds(folder, version) else None) or {}
    publisher = RunFolder(mark.get("run", folder.path))
    return bool(mark) and publisher.exists() and not has_published(folder, version)


def last_base(folder: RunFolder, config: Config, *, force: bool) -> str:
    """Where the last export went. A copy of a run exports into itself, until it is exported elsewhere."""
    versions = folder.manifest().versions
    if not versions:
        return config.export.to or DEFAULT_BASE
    if not force and belongs_to_original(folder, versions[-1]):
        log.warning("Another run publishes to %s, so this one uses its own serving/.", versions[-1].base)
        return DEFAULT_BASE
    return versions[-1].base


def may_supersede(folder: RunFolder, base: str) -> bool:
    """Whether `base` is empty, or serves a version that this run published."""
    live = newest_version(folder.path / base)
    return live is None or any(
        path_of(folder, version).resolve() == live.resolve() and has_published(folder, version)
        for version in folder.manifest().versions
    )


def check_may_supersede(folder: RunFolder, base: str, *, force: bool) -> None:
    if not force and not may_supersede(folder, base):
        raise InputError(
            f"{newest_version(folder.path / base)} was published by another run or program, or by the run that "
            "this one was copied from. A new version would take its place, so nothing was published. "
            "Export --to another folder, or add --force to replace it."
        )


def _hashes(pool: Pool) -> list[str]:
    return [record.sha256 for record in pool.members]


def prune(folder: RunFolder, keep: int) -> None:
    """Touches only what this run made, and never the newest version in a folder."""
    manifest = folder.manifest()
    newest = {version.base: version for version in manifest.versions}
    here = [version for version in manifest.versions if version.base == manifest.versions[-1].base]
    barred = [v for v in manifest.versions if v.state == "barred" and v is not newest[v.base]]
    if barred:
        time.sleep(_SECONDS_TO_SWITCH)  # A server may be in the middle of loading one.
    old = [*here[:-keep], *barred]
    for version in old:
        if has_published(folder, version):
            remove_version(folder.path / version.base, version.number)
        elif holds(folder, version):
            log.warning("%s was left: another copy of this run published it.", path_of(folder, version))
    kept = [version for version in manifest.versions if version not in old]
    manifest = folder.commit(manifest, versions=kept)
    # A copy of data may since have been named by its full path.
    sources = {(folder.path / pool.source).resolve() for pool in manifest.pools}
    in_use = [file for file in manifest.unused if (folder.path / file).resolve() in sources]
    for path in (folder.path / file for file in manifest.unused if file not in in_use):
        if path.resolve().is_relative_to(folder.path.resolve()):
            path.unlink(missing_ok=True)
    if manifest.unused != in_use:
        folder.commit(manifest, unused=in_use)
