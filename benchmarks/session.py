"""One version's Python interface, for `compare`. It takes calls as lines of JSON, and answers each with its seconds.

It uses only documented names, so that it runs on any commit.
"""

import json
import sys
import time
import traceback
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import tensorflow as tf

import mtd_tf

_BATCH = 256


def _ask_with_strips(signature: Any, windows: np.ndarray) -> float:
    batches = []
    for part in np.array_split(windows.astype(np.float32), -(-len(windows) // _BATCH)):
        beats = np.arange(len(part), dtype=np.int32) * part.shape[1] + part.shape[1] // 2
        batches.append({"signal": tf.constant(part.reshape(1, -1, 1)), "beats": tf.constant(beats[None])})
    return _seconds(signature, batches)


def ask_export(version: str, arrays: str) -> float:
    """Seconds to answer every row, without loading the export or making the requests."""
    model, columns = tf.saved_model.load(version), dict(np.load(arrays))
    signature = model.signatures["serving_default"]
    request = {}
    if "beats" in signature.structured_input_signature[1]:  # The windows, end to end, make one strip a batch.
        return _ask_with_strips(signature, columns["inputs"])
    for name, spec in signature.structured_input_signature[1].items():
        column = columns[name if len(columns) > 1 else "inputs"]
        values = column.astype(spec.dtype.as_numpy_dtype)
        request[name] = np.resize(values, (len(column), *spec.shape[1:]))
    starts = range(0, len(column), _BATCH)
    batches = [
        {name: tf.constant(x[start : start + _BATCH]) for name, x in request.items()} for start in starts
    ]
    return _seconds(signature, batches)


def _seconds(signature: Any, batches: list[dict[str, tf.Tensor]]) -> float:
    signature(**batches[0])
    started = time.perf_counter()
    for batch in batches:
        signature(**batch)
    return time.perf_counter() - started


def seconds_of(name: str, arguments: list[str], keywords: dict[str, object]) -> float:
    if name == "ask_export":
        return ask_export(*arguments)
    function, started = getattr(mtd_tf, name), time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - started


if __name__ == "__main__":
    for line in sys.stdin:
        try:
            with redirect_stdout(sys.stderr):
                answer: float | str = seconds_of(*json.loads(line))
        except Exception:
            answer = traceback.format_exc().splitlines()[-1]
        sys.stdout.write(json.dumps(answer) + "\n")
        sys.stdout.flush()
