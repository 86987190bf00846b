"""The commands that serve a fresh export and send it a first request."""

from __future__ import annotations

import json
import re
import shlex
from pathlib import Path

import numpy as np

from mtd_tf.files import write_atomically

REQUEST_FILE = "request.json"


def write_request(base: Path, request: dict[str, np.ndarray]) -> None:
    """One row in the body that TF Serving's REST API takes. A file, because an image is too long to print."""
    row = {name: values[:1].tolist()[0] for name, values in request.items()}
    instance = row["inputs"] if list(row) == ["inputs"] else row
    write_atomically(base / REQUEST_FILE, json.dumps({"instances": [instance]}))


def instructions(version: Path, name: str) -> str:
    base, name = version.parent.absolute(), re.sub(r"[^A-Za-z0-9_.-]+", "_", name)
    serve = ["docker", "run", "--rm", "-p", "127.0.0.1:8501:8501", "-v", f"{base}:/models/{name}:ro"]
    ask = ["curl", "-d", f"@{base / REQUEST_FILE}", f"http://localhost:8501/v1/models/{name}:predict"]
    return "\n".join(
        [
            f"Exported {version}. It holds the weights and keys, so keep it private.",
            f"  Serve it: {shlex.join([*serve, '-e', f'MODEL_NAME={name}', 'tensorflow/serving'])}",
            f"  Ask it:   {shlex.join(ask)}",
        ]
    )
