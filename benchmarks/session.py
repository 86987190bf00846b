"""One version's Python interface, for `compare`. It takes calls as lines of JSON, and answers each with its seconds.

It uses only documented names, so that it runs on any commit.
"""

import json
import sys
import time
import traceback
from contextlib import redirect_stdout

import numpy as np
import tensorflow as tf

import mtd_tf

_BATCH = 256


def ask_export(version: str, arrays: str) -> float:
    """Seconds to answer every row, without loading the export or making the requests."""
    model, columns = tf.saved_model.load(version), dict(np.load(arrays))
    signature = model.signatures["serving_default"]
    request = {}
    for name, spec in signature.structured_input_signature[1].items():
        column = columns[name if len(columns) > 1 else "inputs"]
        values = column.astype(spec.dtype.as_numpy_dtype)
        request[name] = np.resize(values, (len(column), *spec.shape[1:]))
    starts = range(0, len(column), _BATCH)
    batches = [
        {name: tf.constant(x[start : start + _BATCH]) for name, x in request.items()} for start in starts
    ]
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
