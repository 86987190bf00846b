"""Atomic file writes: a file is whole or absent, whenever the process dies."""

import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

if sys.platform == "win32":
    raise ImportError(
        "mtd-tf needs the file locks of Linux or macOS. On Windows, install and run it in WSL 2."
    )

import fcntl

Content = bytes | str | Callable[[IO[bytes]], None]
"""What a file holds, or a function that writes it."""

PARTIAL = ".partial-mtd-tf-"
"""Starts the name of whatever is still being written. Leftovers are deleted by it, so it must be ours alone."""


def sync(path: Path) -> None:
    """Flushes a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """Makes `folder` if need be, and waits until no other process holds it. It leaves no file there."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def staged(path: Path, content: Content) -> Iterator[Callable[[], None]]:
    """Writes `content` beside `path`, and yields the function that puts it in place."""
    descriptor, name = tempfile.mkstemp(prefix=PARTIAL, dir=path.parent)
    partial = Path(name)

    def commit() -> None:
        partial.replace(path)
        sync(path.parent)

    try:
        with os.fdopen(descriptor, "wb") as file:
            if callable(content):
                content(file)
            else:
                file.write(content.encode() if isinstance(content, str) else content)
        sync(partial)
        yield commit
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: Content) -> None:
    """Replaces `path` in one step with a file that only its owner can read."""
    with staged(path, content) as commit:
        commit()


def json_text(value: Any) -> str:
    """JSON that every parser takes: NaN and the infinities become null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda name: None), indent=1)


def read_json(path: Path) -> dict[str, Any] | None:
    """The object in a JSON file: `None` if there is no file, and empty if it is damaged."""
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return None
    except (ValueError, TypeError):
        return {}
