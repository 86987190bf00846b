"""Reading and writing `.keras` files, without running code from them."""

import io
import json
import re
import warnings
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import IO, Any

import keras
import numpy as np
from keras.src.saving import saving_lib  # Its public twin takes only paths, and a kill would leave the file.

from mtd_tf.core.errors import FROM_KERAS_2, InputError
from mtd_tf.core.saved_models import refuse_impure
from mtd_tf.defense import voting  # It also registers the pool and its members.
from mtd_tf.defense.classifiers import is_pool, network_of
from mtd_tf.defense.member import as_member

_CHECKED = "mtd_tf>CheckedSavedModel"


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


def read_model(file: IO[bytes], name: str) -> keras.Model:
    """Loads an open `.keras` file in safe mode. `name` is what errors call it."""
    return _migrated(network_of(_read_as_saved(file, name)))


def holds_hardened(path: Path) -> bool:
    """Whether a `.keras` file holds a `Hardened` that trains against an attacker."""
    with path.open("rb") as file:
        model = _read_as_saved(file, str(path))
    return network_of(model) is not model and model.get_config()["method"] != "plain"


def _read_as_saved(file: IO[bytes], name: str) -> keras.Model:
    try:
        with warnings.catch_warnings(action="ignore"):
            checked, known = _with_checked_layers(file, name), {_CHECKED: _CheckedSavedModel}
            return saving_lib.load_model(checked, known, compile=False, safe_mode=True)
    except InputError:
        raise
    except Exception as error:
        # Keras's own message quotes the model's config, keys included, so it is never passed on.
        cause = f"it was saved by Keras 2. {FROM_KERAS_2}" if _is_from_keras_2(file) else _cause(error)
        raise InputError(f"Cannot load {name}: {cause}") from None


def _migrated(model: keras.Model) -> keras.Model:
    """The model with each member that version 0.1 stored as a `Member`."""
    if not is_pool(model):
        return as_member(model) or model
    return voting.rebuilt(model, [as_member(member) or member for member in model.members], model.decision)


def _is_from_keras_2(file: IO[bytes]) -> bool:
    with suppress(KeyError, ValueError, zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        return json.loads(archive.read("metadata.json"))["keras_version"].startswith("2.")
    return False


class _CheckedSavedModel:
    """Loads a `TFSMLayer`, which safe mode refuses, once its SavedModel has passed inspection."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> keras.Layer:
        refuse_impure(Path(config["filepath"]))
        return keras.layers.TFSMLayer(**config)


def _with_checked_layers(file: IO[bytes], name: str) -> IO[bytes]:
    """`file`, or a copy in which each `TFSMLayer` is a `_CheckedSavedModel`."""
    layers = []

    def checked(entry: dict[str, Any]) -> dict[str, Any]:
        if not any(entry.get(key) in ("TFSMLayer", _CHECKED) for key in ("class_name", "registered_name")):
            return entry
        saved = Path(entry["config"]["filepath"]).absolute()
        if not (saved / "saved_model.pb").is_file():
            raise InputError(f"{name} has a TFSMLayer that needs the SavedModel {saved}, which is not there.")
        refuse_impure(saved)
        layers.append(saved)
        return entry | {"registered_name": _CHECKED, "config": entry["config"] | {"filepath": str(saved)}}

    with zipfile.ZipFile(file) as archive:
        config = json.loads(archive.read("config.json"), object_hook=checked)
        if layers:
            file = io.BytesIO()
            with zipfile.ZipFile(file, "w") as copy:
                for part in archive.namelist():
                    copy.writestr(part, json.dumps(config) if part == "config.json" else archive.read(part))
    return file


def _cause(error: Exception) -> str:
    if unknown := re.search(r"Could not locate (?:class|function) '([\w.>]+)'", str(error)):
        return f"it uses the custom object {unknown[1]!r}. If you trust its module, add --import MODULE."
    if "safe_mode" in str(error):
        return "it holds a Lambda layer, which would run code from the file. Replace that with a layer class."
    return f"the file is damaged, or is from another version of Keras ({type(error).__name__})."


def to_bytes(model: keras.Model) -> bytes:
    file = io.BytesIO()
    saving_lib.save_model(model, file)
    return file.getvalue()


def from_bytes(content: bytes) -> keras.Model:
    return read_model(io.BytesIO(content), "a network of this run")


def network_file(model: Any) -> bytes:
    """A user's network in memory as a `.keras` file, which is checked to load as every later command loads it."""
    if not isinstance(model, keras.Model):
        raise InputError(f"`model` must be a Keras model or a .keras file. Received: {type(model).__name__}")
    if is_pool(model):
        raise InputError(
            "`model` is a whole pool. Give one of its `members`, or train it with its own `fit`."
        )
    if not network_of(model).built:
        raise InputError("`model` has no weights yet. Start it with a keras.Input, or call it on a batch.")
    content = to_bytes(model)
    read_model(io.BytesIO(content), "a saved copy of `model`")
    return content


def is_same_network(first: bytes, second: bytes) -> bool:
    """Whether two files hold the same layers and weights. Their dates and the layers' names may differ."""

    def layers(model: keras.Model) -> list[Any]:
        leaves = (layer for layer in model._flatten_layers() if not isinstance(layer, keras.Model))
        configs = ({**layer.get_config(), "name": type(layer).__name__} for layer in leaves)
        return [json.dumps(config, default=lambda part: type(part).__name__) for config in configs]

    one, other = from_bytes(first), from_bytes(second)
    weights = one.get_weights(), other.get_weights()
    return layers(one) == layers(other) and all(map(np.array_equal, *weights))
