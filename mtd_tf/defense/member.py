"""A member of a pool and its parts. It may read only some pixels, or share its first layers with the others."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.core.errors import InputError, suggest
from mtd_tf.defense.classifiers import conform, input_spec
from mtd_tf.defense.keyed_xor import KeyedXOR


@keras.saving.register_keras_serializable(package="mtd_tf")
class Member(keras.Model):
    """A classifier in two parts, so that attacks and hardening can work behind a discrete encoding.

    Args:
        encoder: From raw input to floats. It need not be differentiable.
        body: From those floats to logits. It is differentiable.
    """

    _PARTS = ("encoder", "body")
    encoder: keras.Model
    body: keras.Model

    def __init__(self, encoder: keras.Model, body: keras.Model, name: str | None = None) -> None:
        def placeholder(spec: tf.TensorSpec, name: str) -> keras.KerasTensor:
            return keras.Input(spec.shape[1:], dtype=spec.dtype.name, name=name)

        if isinstance(spec := input_spec(encoder), dict):
            raw = {column: placeholder(part, encoder.input[column].name) for column, part in spec.items()}
        else:
            raw = placeholder(spec, "inputs")
        super().__init__(inputs=raw, outputs=body(encoder(raw)), name=name)
        self.encoder, self.body = encoder, body

    def get_config(self) -> dict[str, Any]:
        parts = {key: keras.saving.serialize_keras_object(getattr(self, key)) for key in self._PARTS}
        return {"name": self.name, **parts}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        first, second = (keras.saving.deserialize_keras_object(config[key]) for key in cls._PARTS)
        return cls(first, second, config["name"])


def build_member(encoder: keras.Model, architecture: Callable[[Any], Any], classes: int, name: str) -> Member:
    features = keras.Input(encoder.output.shape[1:])
    logits = keras.layers.Dense(classes, name="logits")(architecture(features))
    return Member(encoder, keras.Model(features, logits, name="body"), name)


def as_member(model: keras.Model) -> Member | None:
    """`model` with its parts, or `None` for a user's own network.

    Version 0.1 stored a member as a plain functional model. It comes back as a `Member` of the same layers.
    """
    if isinstance(model, Member):
        return model
    parts = [layer for layer in model.layers if not isinstance(layer, keras.layers.InputLayer)]
    is_named = [part.name for part in parts if isinstance(part, keras.Function)] == ["encoder", "body"]
    is_stored_member = is_named and len(parts) == 2 and _is_ours(*parts)
    return Member(parts[0], parts[1], model.name) if is_stored_member else None


def _is_ours(encoder: keras.Model, body: keras.Model) -> bool:
    """Names prove nothing. Each stored encoder has one of our private layers, or is that of plain signals."""
    kinds = [type(layer) for layer in encoder.layers]
    if kinds[1:] == [keras.layers.Rescaling, keras.layers.Reshape]:
        return body.layers[-1].name == "logits"
    return any(kind.__module__.startswith("mtd_tf.") and kind is not KeyedXOR for kind in kinds)


@keras.saving.register_keras_serializable(package="mtd_tf")
class KeepPixels(keras.layers.Layer):
    """Gives some pixels of each image, as an image of one column.

    Args:
        places: Their numbers, counted row by row.
    """

    def __init__(self, places: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.places = np.array(places, np.int32)

    def call(self, images: tf.Tensor) -> tf.Tensor:
        _, height, width, channels = images.shape
        return tf.gather(tf.reshape(images, (-1, height * width, 1, channels)), self.places, axis=1)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "places": self.places.tolist()}


def features_read(member: keras.Model) -> np.ndarray | None:
    """The pixels that a member's answer depends on, or `None` if that may be any. It goes by the member's layers,
    since a proof rests on it."""
    if (parts := as_member(member)) is None or len(parts.body.layers) < 2:
        return None
    source, first = parts.body.layers[:2]
    is_alone = isinstance(first, KeepPixels) and len(source._outbound_nodes) == 1
    keeps_places = all(getattr(layer, "is_per_value", False) for layer in parts.encoder.layers[1:])
    return first.places if is_alone and keeps_places else None


@keras.saving.register_keras_serializable(package="mtd_tf")
class BackboneMember(Member):
    """A member whose body is a stem, which others may share, and then a head that it does not share.

    Args:
        backbone: The encoder and the stem, from raw input to flat features.
        head: From those features to logits.
    """

    _PARTS = ("backbone", "head")
    backbone: Member
    head: keras.Model

    def __init__(self, backbone: Member, head: keras.Model, name: str | None = None) -> None:
        encoded = keras.Input(backbone.body.input.shape[1:])
        body = keras.Model(encoded, head(backbone.body(encoded)), name="body")
        super().__init__(backbone.encoder, body, name)
        self.backbone, self.head = backbone, head


def shared_backbone(members: Sequence[keras.Model]) -> Member | None:
    """The one backbone of all these members, if they have one."""
    first = members[0].backbone if members and isinstance(members[0], BackboneMember) else None
    return first if all(getattr(member, "backbone", None) is first for member in members) else None


def encoded_together(
    members: Sequence[keras.Model], inputs: Any
) -> list[tuple[keras.Model, tf.Tensor]] | None:
    """In a graph: each member's body and its input, if all encoders are one layer that declares equal `shared_work`."""
    parts = [part for part in map(as_member, members) if part is not None and len(part.encoder.layers) == 2]
    encoders = [part.encoder.layers[1] for part in parts]
    work = {getattr(encoder, "shared_work", None) for encoder in encoders}
    if len(parts) != len(members) or len(work) > 1 or None in work:
        return None
    raw = conform(inputs, input_spec(parts[0]))
    encoded = tf.split(encoders[0].call_together(encoders, raw), len(parts), axis=-1)
    return [(part.body, own) for part, own in zip(parts, encoded, strict=True)]


def cut_after(member: Member, layer: str) -> BackboneMember:
    """The same layers and weights, with those up to `layer` as the backbone. It may lie in a nested model."""
    encoded = keras.Input(member.body.input.shape[1:])
    logits, outputs = inlined(member.body, encoded)
    if layer not in outputs:
        raise InputError(f"pool.backbone: the network has no layer {layer!r}. {suggest(layer, [*outputs])}")
    features = outputs[layer]
    try:
        stem = keras.Model(encoded, keras.layers.Flatten(name="shared_features")(features), name="stem")
        rest = keras.Model(features, logits, name="own_layers")
        flat = keras.Input(stem.output.shape[1:])
        head = keras.Model(flat, rest(keras.layers.Reshape(features.shape[1:])(flat)), name="head")
        head(keras.ops.zeros((1, *flat.shape[1:])))
    except (ValueError, KeyError):
        raise InputError(
            f"pool.backbone: later layers read more than the output of {layer!r}, as a skip connection does. "
            "Name the last layer of a block."
        ) from None
    if not head.weights:
        raise InputError(f"pool.backbone: no weights come after {layer!r}, so all members would be the same.")
    return BackboneMember(Member(member.encoder, stem, "backbone"), head, member.name)


def inlined(network: keras.Model, x: keras.KerasTensor) -> tuple[Any, dict[str, Any]]:
    """Calls `network` layer by layer, also inside nested models. Gives its output, and that of each layer by name.

    Of layers that share a name across nested models, the later ones are renamed.
    """
    outputs: dict[str, Any] = {}
    named: dict[str, Any] = {}

    def call(operation: Any, *arguments: Any, **options: Any) -> Any:
        graph = operation._functional if isinstance(operation, keras.Sequential) else operation
        if isinstance(graph, keras.Function):
            result = graph._run_through_graph(arguments[0], operation_fn=lambda inner: partial(call, inner))
            result = result[0] if isinstance(result, list) and len(result) == 1 else result
        else:
            result = operation(*arguments, **options)
            while named.setdefault(operation.name, operation) is not operation:
                operation.name += "_again"
        outputs[operation.name] = result
        return result

    return call(network, x), outputs
