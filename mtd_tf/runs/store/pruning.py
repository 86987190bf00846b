"""Removing old versions, and the members that nothing refers to any more."""

import time

from mtd_tf.core.progress import log
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.runs.store.ownership import holds, is_own, path_of
from mtd_tf.serving.versions import remove_version

_SECONDS_TO_SWITCH = 5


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
        if is_own(folder, version):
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
