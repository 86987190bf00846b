"""`mtd-tf serve`: answers REST requests from a run's exports."""

import shlex
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.runs.store.ownership import last_base

if TYPE_CHECKING:
    from mtd_tf.serving.server import Server


def serve(
    run_or_base: str | Path, *, host: str = "127.0.0.1", port: int = 8501, max_request_mb: float = 16
) -> "Server":
    """Starts a server in the background that answers TF Serving's REST calls, for a model named `pool`.

    It follows new versions. It is not TF Serving, and is meant for trying out and for small deployments.

    Args:
        run_or_base: A folder of numbered versions, or a run folder, which stands for where its last export went.
        host: The address to listen on. By default, only this machine can call.
        port: The port. 0: any that is free.
        max_request_mb: The largest request body, in MiB. Above 16, it raises the limits on characters, pixels and
            time in proportion.

    Returns:
        The running server, with the model's `url` and the `port`. `close()` stops it, as does the end of `with`.

    Example:

    >>> version = mtd_tf.publish("saved_models/digits")
    >>> with mtd_tf.serve("saved_models/digits", port=0) as server:
    ...     server.url.endswith("/v1/models/pool")
    True
    """
    base = checked_base(Path(run_or_base), host, max_request_mb)
    from mtd_tf.serving.server import Server

    if RunFolder(run_or_base).exists() and RunFolder(run_or_base).manifest().leaked:
        log.warning("This pool has leaked. It is served until `mtd-tf rotate --leaked` has replaced it.")
    return Server(base.absolute(), host, port, int(max_request_mb * 2**20))


def checked_base(path: Path, host: str, max_request_mb: float) -> Path:
    """Checks the arguments of `serve` without TensorFlow, and gives the folder of versions."""
    if find_spec("aiohttp") is None:
        raise InputError("`serve` needs aiohttp. Install mtd-tf with its `serve` extra.")
    # The libraries read an empty host as every address, and a size of 0 as no limit.
    if not host:
        raise InputError("--host is empty. Leave it out, or give 0.0.0.0 to listen on every address.")
    if not 0.001 <= max_request_mb <= 2048:
        raise InputError(f"--max-request-mb must be from 0.001 to 2048. Received: {max_request_mb}")
    folder = RunFolder(path)
    if (path / "saved_model.pb").exists():
        raise InputError(
            f"{path} is one version. Give the folder that holds it under a number, as in BASE/1."
        )
    if not folder.exists():
        return path
    if not folder.manifest().versions:
        raise InputError(f"{path} has not been exported. Run: {shlex.join(['mtd-tf', 'export', str(path)])}")
    return path / last_base(folder, folder.config(), force=False)
