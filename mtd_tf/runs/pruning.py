"""Removing old versions, and the members that nothing refers to any more."""

from __future__ import annotations

import time

from mtd_tf.runs.folder import RunFolder
from mtd_tf.serving.versions import remove_version

_SECONDS_TO_SWITCH = 5


def prune(folder: RunFolder, keep: int) -> None:
    """Touches only versions that this run published, and never the newest in a folder."""
    manifest = folder.manifest()
    newest = {version.base: version for version in manifest.versions}
    here = [version for version in manifest.versions if version.base == manifest.versions[-1].base]
    barred = [v for v in manifest.versions if v.state == "barred" and v is not newest[v.base]]
    if barred:
        time.sleep(_SECONDS_TO_SWITCH)  # A server may be in the middle of loading one.
    old = [*here[:-keep], *barred]
    for version in old:
        remove_version(folder.path / version.base, version.number)
    manifest = folder.commit(
        manifest, versions=[version for version in manifest.versions if version not in old]
    )
    pools = [manifest.pool, *(entry.pool for entry in (*manifest.versions, manifest.candidate) if entry)]
    files = (file for pool in pools for file in (pool.source, *(record.file for record in pool.records)))
    wanted = {(folder.path / file).resolve() for file in files}
    for path in [*folder.path.glob("members/[0-9][0-9][0-9]*_*.keras"), *folder.path.glob("data-*.npz")]:
        if path.resolve() not in wanted:
            path.unlink()
