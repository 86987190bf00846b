"""Removing old versions, and the members that nothing refers to any more."""

from __future__ import annotations

import time

from mtd_tf.progress import log
from mtd_tf.runs.folder import RunFolder
from mtd_tf.serving.versions import remove_version

_SECONDS_TO_SWITCH = 5


def prune(folder: RunFolder, keep: int) -> None:
    """Touches only versions that this run published, and only where its last export went."""
    manifest = folder.manifest()
    here = [version for version in manifest.versions if version.base == manifest.versions[-1].base]
    barred = [version for version in here[:-1] if version.state == "barred"]
    if barred:
        time.sleep(_SECONDS_TO_SWITCH)  # A server may be in the middle of loading one.
    old = [*here[:-keep], *barred]
    for version in old:
        remove_version(folder.path / version.base, version.number)
    manifest = folder.commit(
        manifest, versions=[version for version in manifest.versions if version not in old]
    )
    for base in {version.base for version in manifest.versions if version.state == "barred"}:
        log.warning(
            "%s still holds a leaked version. Export there again, or stop serving it.", folder.path / base
        )
    pools = [manifest.pool, *(entry.pool for entry in (*manifest.versions, manifest.candidate) if entry)]
    wanted = {folder.path / file for pool in pools for file in (pool.source, *(r.file for r in pool.records))}
    for path in {
        *folder.path.glob("members/[0-9][0-9][0-9]*_*.keras"),
        *folder.path.glob("data-*.npz"),
    } - wanted:
        path.unlink()
