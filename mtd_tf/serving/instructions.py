"""The commands that serve a fresh export and send it a first request."""

import json
import shlex
from pathlib import Path
from typing import Any

import numpy as np

from mtd_tf.core.files import write_atomically

MODEL_NAME = "pool"
REQUEST_FILE = "request.json"
VERSION_REQUEST = f"assets.extra/{REQUEST_FILE}"
IMAGE = "tensorflow/serving:2.20.0"
# The gRPC port has no authentication and accepts config reloads, so gRPC gets a socket inside the container.
NO_GRPC_PORT = ("--port=0", "--grpc_socket_path=/tmp/grpc.sock")
_LARGEST_EXACT = 2**24
"""Beyond it, float32 skips whole numbers."""


def request_text(request: dict[str, np.ndarray]) -> str:
    """One row in the body that TF Serving's REST API takes. It goes in a file: an image is too long to print."""
    row = {name: _first(values) for name, values in request.items()}
    instance = row["inputs"] if list(row) == ["inputs"] else row
    return json.dumps({"instances": [instance]})


def _first(values: np.ndarray) -> Any:
    """A column's number is written as a person would: 3 and 0.1, not 3.0 and 0.10000000149."""
    if values.ndim > 1 or values.dtype.kind != "f":
        return values[:1].tolist()[0]
    number = float(str(values[0]))
    return int(number) if number.is_integer() and abs(number) <= _LARGEST_EXACT else number


def offer_request(base: Path, text: str) -> None:
    """Puts the request beside the versions too, unless a file that came with none of them has its name."""
    shared = base / REQUEST_FILE
    if not shared.exists() or any(map(_is_offered, base.iterdir())):
        write_atomically(shared, text)


def _is_offered(version: Path) -> bool:
    stored, shared = version / VERSION_REQUEST, version.parent / REQUEST_FILE
    return stored.is_file() and shared.is_file() and stored.read_bytes() == shared.read_bytes()


def first_request(version: Path, url: str) -> str:
    """A command that calls the model at `url`. Without a stored request, it asks what the model takes."""
    request = (
        version.parent / REQUEST_FILE if _is_offered(version) else version / VERSION_REQUEST
    ).absolute()
    return shlex.join(
        ["curl", "-d", f"@{request}", f"{url}:predict"] if request.is_file() else ["curl", f"{url}/metadata"]
    )


def instructions(version: Path) -> str:
    base = version.parent.absolute()
    docker = ["docker", "run", "--rm", "-p", "127.0.0.1:8501:8501", "-v", f"{base}:/models/{MODEL_NAME}:ro"]
    docker += ["-e", f"MODEL_NAME={MODEL_NAME}", IMAGE, *NO_GRPC_PORT]
    return (
        f"Exported {version}. It holds the weights and any keys, so keep it private.\n"
        f"  Serve it: {shlex.join(['mtd-tf', 'serve', str(base)])}\n"
        f"  Ask it:   {first_request(version, f'http://localhost:8501/v1/models/{MODEL_NAME}')}\n"
        f"  Or serve it with TF Serving: {shlex.join(docker)}"
    )
