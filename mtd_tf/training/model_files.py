"""Reading and writing `.keras` files, without running code from them."""

from __future__ import annotations

import re
import tempfile
import warnings
import zipfile
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path

import keras

from mtd_tf.errors import InputError


def import_modules(modules: Iterable[str]) -> None:
    """Imports modules that the user trusts, so that their custom layers are known."""
    for name in modules:
        try:
            module = import_module(name)
        except ModuleNotFoundError as error:
            raise InputError(f"Cannot import {name!r}: {error}. Give a module's name, without .py.") from None
        for label, value in vars(module).items():
            if isinstance(value, type) and issubclass(value, keras.Layer) and value.__module__ == name:
                keras.saving.get_custom_objects().setdefault(label, value)


def load_model(path: Path) -> keras.Model:
    if not path.is_file():
        raise InputError(f"There is no model file {path}.")
    # Keras would open any other name as HDF5, whose loader can run code.
    if path.suffix != ".keras" or not zipfile.is_zipfile(path):
        raise InputError(f"{path} is not a .keras file. Save the model with model.save('model.keras').")
    try:
        with warnings.catch_warnings(action="ignore"):
            return keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:
        # Keras's own message quotes the model's config, keys included, so it is never passed on.
        raise InputError(f"Cannot load {path}: {_cause(error)}") from None


def _cause(error: Exception) -> str:
    if unknown := re.search(r"Could not locate (?:class|function) '([\w.>]+)'", str(error)):
        return f"it uses the custom object {unknown[1]!r}. If you trust its module, add --import MODULE."
    if "safe_mode" in str(error):
        return "it holds a Lambda layer, which would run code from the file. Replace that with a layer class."
    return f"the file is damaged, or is from another version of Keras ({type(error).__name__})."


def to_bytes(model: keras.Model) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.keras"
        model.save(path)
        return path.read_bytes()


def from_bytes(content: bytes) -> keras.Model:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.keras"
        path.write_bytes(content)
        return load_model(path)
