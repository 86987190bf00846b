"""Runs a SavedModel through TensorFlow's C++ loader, the one inside TF Serving, with XLA off as it is there.

Run as a script, it answers jobs from standard input and never imports TensorFlow.
"""

import ctypes as c
import importlib.util
import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np

DTYPES = {"float32": 1, "int32": 3, "uint8": 4, "object": 7, "int64": 9}
STRING_BYTES = 24


def tensor_names(path, signature="serving_default"):
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    saved = SavedModel.FromString((Path(path) / "saved_model.pb").read_bytes())
    definition = saved.meta_graphs[0].signature_def[signature]
    return [
        {key: info.name for key, info in side.items()} for side in (definition.inputs, definition.outputs)
    ]


@cache
def _loader(one_dnn):
    """One process for each setting of oneDNN, which TensorFlow reads once. It ends when its input does."""
    return subprocess.Popen([sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def answers_from_cpp(path, request, signature="serving_default", *, calls=1, threads=1):
    """The outputs of all calls joined, or `error`; and `memory`, the resident size after each call."""
    loader = _loader(os.environ.get("TF_ENABLE_ONEDNN_OPTS"))
    pickle.dump((str(path), *tensor_names(path, signature), request, calls, threads), loader.stdin)
    loader.stdin.flush()
    if not (answer := loader.stdout.readline()):
        _loader.cache_clear()
        raise RuntimeError(f"The loader ended with status {loader.wait()}")
    return json.loads(answer)


class Output(c.Structure):
    _fields_ = (("operation", c.c_void_p), ("index", c.c_int))


class Session:
    def __init__(self, path):
        package = Path(importlib.util.find_spec("tensorflow").origin).parent
        self.library = c.CDLL(str(package / "libtensorflow_cc.so.2"), c.RTLD_GLOBAL)
        self.library._ZN10tensorflow21DisableXlaCompilationEv()
        self.graph, status = self.call("NewGraph"), self.call("NewStatus")
        tags = (c.c_char_p * 1)(b"serve")
        options = self.call("NewSessionOptions")
        self.session = self.call(
            "LoadSessionFromSavedModel", options, None, path.encode(), tags, 1, self.graph, None, status
        )
        self.check(status)

    def call(self, name, *arguments):
        function = getattr(self.library, f"TF_{name}")
        function.restype = c.c_void_p
        return c.c_void_p(function(*arguments))

    def check(self, status):
        message = c.string_at(self.call("Message", status)).decode(errors="replace")
        self.call("DeleteStatus", status)
        if message:
            raise RuntimeError(message)

    def endpoints(self, names):
        parts = [name.rsplit(":", 1) for name in names]
        found = [
            Output(self.call("GraphOperationByName", self.graph, op.encode()), int(i)) for op, i in parts
        ]
        return (Output * len(found))(*found)

    def tensor(self, array):
        size = c.c_size_t(array.size * STRING_BYTES if array.dtype == object else array.nbytes)
        dimensions = (c.c_int64 * array.ndim)(*array.shape)
        tensor = self.call("AllocateTensor", DTYPES[array.dtype.name], dimensions, array.ndim, size)
        data = self.call("TensorData", tensor)
        if array.dtype != object:
            c.memmove(data, array.tobytes(), array.nbytes)
            return tensor
        for place, text in enumerate(array.ravel()):
            cell, content = (
                c.c_void_p(data.value + place * STRING_BYTES),
                text.encode() if isinstance(text, str) else text,
            )
            self.call("StringInit", cell)
            self.call("StringCopy", cell, content, c.c_size_t(len(content)))
        return tensor

    def values(self, tensor, is_text):
        data, rows = self.call("TensorData", tensor).value, self.call("TensorElementCount", tensor).value or 0
        if not is_text:
            return np.frombuffer(c.string_at(data, 8 * rows), np.int64).tolist()
        cells = [c.c_void_p(data + row * STRING_BYTES) for row in range(rows)]
        return [
            c.string_at(self.call("StringGetDataPointer", s), self.call("StringGetSize", s).value).decode()
            for s in cells
        ]

    def run(self, request, inputs, outputs):
        feeds = (c.c_void_p * len(request))(*map(self.tensor, request.values()))
        results, status = (c.c_void_p * len(outputs))(), self.call("NewStatus")
        sources, sinks = self.endpoints(map(inputs.get, request)), self.endpoints(outputs.values())
        self.call(
            "SessionRun",
            self.session,
            None,
            sources,
            feeds,
            len(feeds),
            sinks,
            results,
            len(results),
            None,
            0,
            None,
            status,
        )
        self.check(status)
        answer = {
            key: self.values(c.c_void_p(t), key == "label") for key, t in zip(outputs, results, strict=True)
        }
        for tensor in (*feeds, *results):
            self.call("DeleteTensor", c.c_void_p(tensor))
        return answer


def answer_job(session, inputs, outputs, request, calls, threads):
    def call(_):
        return session.run(request, inputs, outputs) | {
            "memory": [4096 * int(Path("/proc/self/statm").read_text().split()[1])]
        }

    try:
        with ThreadPoolExecutor(threads) as pool:
            answers = list(pool.map(call, range(calls)))
        result = {key: [value for answer in answers for value in answer[key]] for key in answers[0]}
    except RuntimeError as error:
        result = {"error": str(error)}
    assert "tensorflow" not in sys.modules
    return result


def main():
    session_of = cache(Session)
    while sys.stdin.buffer.peek(1):
        path, *job = pickle.load(sys.stdin.buffer)
        print(json.dumps(answer_job(session_of(path), *job)), flush=True)


if __name__ == "__main__":
    main()
