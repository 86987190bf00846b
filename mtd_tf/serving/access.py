"""Letting whoever could read one version read the next."""

import os
import shutil
from pathlib import Path

from mtd_tf.core.errors import InputError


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
