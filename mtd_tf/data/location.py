"""Where named data sets are looked for, and where downloads are kept."""

import os
from pathlib import Path

VARIABLE = "MTD_TF_DATA"


def local_copy(name: str) -> Path | None:
    """`$MTD_TF_DATA/name`, if it exists."""
    root = os.environ.get(VARIABLE)
    path = Path(root).expanduser() / name if root else None
    return path if path is not None and path.exists() else None


def cache_folder(name: str) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mtd-tf" / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder
