"""Reading a SavedModel's files without loading it."""

from __future__ import annotations

import json
from pathlib import Path

from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from mtd_tf.errors import InputError

CLASSES_FILE = "assets.extra/classes.json"


def version_numbers(base: Path) -> list[int]:
    folders = (entry for entry in base.iterdir() if entry.is_dir()) if base.is_dir() else ()
    return sorted(int(entry.name) for entry in folders if entry.name.isascii() and entry.name.isdigit())


def saved_model_in(path: Path) -> Path | None:
    """`path` if it is a SavedModel, or else the newest version under it."""
    newest = [path / str(number) for number in version_numbers(path)[-1:]]
    return next((folder for folder in (path, *newest) if (folder / "saved_model.pb").is_file()), None)


def ops_in(path: Path) -> set[str]:
    """Every kind of operation in the graph. A function that must be compiled shows as "XlaMustCompile"."""
    try:
        saved = SavedModel.FromString((path / "saved_model.pb").read_bytes())
    except DecodeError:
        raise InputError(f"{path / 'saved_model.pb'} is damaged. Export the model again.") from None
    used = set()
    for graph in (meta.graph_def for meta in saved.meta_graphs):
        functions = graph.library.function
        used |= {node.op for nodes in (graph.node, *(f.node_def for f in functions)) for node in nodes}
        used |= {
            "XlaMustCompile" for f in functions if "_XlaMustCompile" in f.attr and f.attr["_XlaMustCompile"].b
        }
    return used


def stored_class_names(path: Path) -> list[str] | None:
    file = path / CLASSES_FILE
    return json.loads(file.read_bytes()) if file.is_file() else None
