"""Saving and loading members that share layers. Left to itself, Keras writes a file that it cannot read."""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any

import keras
from keras.src.saving.serialization_lib import get_shared_object


def serialized(members: Sequence[keras.Model]) -> list[dict[str, Any]]:
    # Keras marks a layer as shared when it meets it again, which is too late for a `Sequential` that held it first.
    for layer, uses in Counter(layer for member in members for layer in member._flatten_layers()).items():
        if uses > 1:
            keras.saving.serialize_keras_object(layer)
    return [*map(keras.saving.serialize_keras_object, members)]


def deserialized(config: dict[str, Any]) -> keras.Model:
    """One member. Its config counts each layer's calls from 0, but earlier members may have called that layer."""
    config = copy.deepcopy(config)
    is_hardened = config.get("registered_name") == "mtd_tf>Hardened"
    graph = (config["config"]["network"] if is_hardened else config)["config"]
    if "output_layers" in graph:
        shared = {
            entry["name"]: get_shared_object(entry.get("shared_object_id")) for entry in graph["layers"]
        }
        calls = {name: len(layer._inbound_nodes) for name, layer in shared.items() if layer is not None}
        _count_on([graph["output_layers"], *(entry["inbound_nodes"] for entry in graph["layers"])], calls)
    return keras.saving.deserialize_keras_object(config)


def _count_on(part: Any, calls: dict[str, int]) -> None:
    """Adds the earlier calls to each reference to a tensor, which reads [layer, call, output]."""
    match part:
        case [str(name), int(), int()] if name in calls:
            part[1] += calls[name]
        case list() | dict():
            for item in part.values() if isinstance(part, dict) else part:
                _count_on(item, calls)
