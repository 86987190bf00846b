"""`mtd-tf serve`: answers REST requests from a run's exports."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.runs.store.ownership import check_may_supersede, last_base
from mtd_tf.training.workers import die_with, start_tensorflow

if TYPE_CHECKING:
    from mtd_tf.serving.server import Server
    from mtd_tf.serving.upstream import Upstream

Action = Literal["log", "refuse", "rotate"]


def serve(
    run_or_base: str | Path,
    *,
    host: str = "127.0.0.1",
    port: int = 8501,
    max_request_mb: float = 16,
    on_probing: Action = "log",
    caller_header: str | None = None,
    upstream: str | None = None,
    imports: Sequence[str] = (),
) -> "Server":
    """Starts a server in the background that answers TF Serving's REST calls, for a model named `pool`.

    It follows new versions, watches for probing, and has `/healthz` and `/monitoring/prometheus/metrics`. It is
    not TF Serving, and is meant for trying out and for small deployments.

    Args:
        run_or_base: A folder of numbered versions, or a run folder, which stands for where its last export went.
        host: The address to listen on. By default, only this machine can call.
        port: The port. 0: any that is free.
        max_request_mb: The largest request body, in MiB. Above 16, it raises the limits on characters, pixels and
            time in proportion.
        on_probing: `"log"` a caller that probes the model, also `"refuse"` it with status 429, or also `"rotate"`
            the pool, which needs a run folder.
        caller_header: The header in which your proxy names the caller. `None`: a caller is an address.
        upstream: The URL of a TF Serving on the same versions. It then gives the answers.
        imports: Trusted modules that define custom layers, for a rotation.

    Returns:
        The running server, with the model's `url` and the `port`. `close()` stops it, as does the end of `with`.

    Example:

    >>> version = mtd_tf.publish("saved_models/digits")
    >>> with mtd_tf.serve("saved_models/digits", port=0) as server:
    ...     server.url.endswith("/v1/models/pool")
    True
    """
    run = Path(run_or_base)
    base, target = checked_arguments(run, host, max_request_mb, on_probing, caller_header, upstream)
    from mtd_tf.serving.server import Server

    if RunFolder(run).exists() and RunFolder(run).manifest().leaked:
        log.warning("This pool has leaked. It is served until `mtd-tf rotate --leaked` has replaced it.")
    return Server(
        base.absolute(),
        host,
        port,
        int(max_request_mb * 2**20),
        on_probing=on_probing,
        caller_header=caller_header,
        upstream=target,
        rotation_command=_rotation_command(run, imports) if on_probing == "rotate" else None,
    )


def checked_arguments(
    path: Path,
    host: str,
    max_request_mb: float,
    on_probing: str,
    caller_header: str | None,
    upstream: str | None,
) -> tuple[Path, "Upstream | None"]:
    """Checks the arguments of `serve` without TensorFlow. Gives the folder of versions, and the upstream server."""
    if missing := [name for name in ("aiohttp", "prometheus_client") if find_spec(name) is None]:
        raise InputError(f"`serve` needs {' and '.join(missing)}. Install mtd-tf with its `serve` extra.")
    from mtd_tf.serving.upstream import Upstream

    if on_probing not in get_args(Action):
        raise InputError(f"--on-probing must be log, refuse or rotate. Received: {on_probing!r}")
    if caller_header is not None and not re.fullmatch(r"[\w.-]+", caller_header, re.ASCII):
        raise InputError("--caller-header must be the name of a header alone, such as X-Forwarded-For.")
    # The libraries read an empty host as every address, and a size of 0 as no limit.
    if not host:
        raise InputError("--host is empty. Leave it out, or give 0.0.0.0 to listen on every address.")
    if not 0.001 <= max_request_mb <= 2048:
        raise InputError(f"--max-request-mb must be from 0.001 to 2048. Received: {max_request_mb}")
    base = _versions_folder(path)
    if on_probing == "rotate":
        _check_rotatable(RunFolder(path))
    return base, None if upstream is None else Upstream(upstream)


def _versions_folder(path: Path) -> Path:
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


def _check_rotatable(folder: RunFolder) -> None:
    if not folder.exists():
        cause = "it is not a run folder"
    elif folder.config().data.partition:
        cause = "a rotation would void a partitioned pool's certificate"
    elif not os.access(folder, os.W_OK):
        cause = "you may not write to it"
    else:
        check_may_supersede(folder, last_base(folder, folder.config(), force=False), force=False)
        return
    raise InputError(f"{folder} cannot be rotated: {cause}. Serve it with --on-probing refuse.")


def _rotation_command(run: Path, imports: Sequence[str]) -> list[str]:
    """First loads what a rotation needs, so that a fault shows now and not during an attack."""
    from mtd_tf.runs.config.resolving import network_hashes
    from mtd_tf.runs.store.models import bare_pool, load_data
    from mtd_tf.training.model_files import import_modules

    folder = RunFolder(run)
    try:
        import_modules(imports)
        if network_hashes(folder.config()) != folder.manifest().networks:
            raise InputError("A .keras file that it was trained from has changed. Restore it.")
        load_data(folder, folder.config())
        bare_pool(folder, folder.config())
    except (InputError, OSError) as error:
        raise InputError(f"{run} cannot be rotated, as --on-probing rotate needs. {error}") from None
    code = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import rotate_for; rotate_for(*sys.argv[1:])"
    return [sys.executable, "-c", code, str(os.getpid()), str(run.absolute()), *imports]


def rotate_for(server: str, run: str, *imports: str) -> None:
    """The whole work of a process that rotates `run` for the server with that process id."""
    os.nice(19)
    die_with(int(server))
    start_tensorflow()
    from mtd_tf.runs.commands.rotate import rotate

    is_published = False
    try:
        done = rotate(run, jobs=1, imports=imports)
    except Exception as error:
        outcome = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    else:
        outcome = " ".join(["The candidate was dropped, and the live version stays.", *done.faults])
        if done.version:
            is_published, outcome = (
                True,
                f"Version {done.version.name} replaces {done.replaced} of the members.",
            )
    sys.stdout.write(f"\n{' '.join(outcome.split())}\n")
    sys.exit(not is_published)
