"""Members that share their first layers, which then run once for all of them."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import keras

from mtd_tf.core.errors import InputError, suggest
from mtd_tf.defense.member import Member


@keras.saving.register_keras_serializable(package="mtd_tf")
class BackboneMember(Member):
    """A member whose body is a stem, which others may share, and then a head that it does not share.

    Args:
        backbone: The encoder and the stem, from raw input to flat features.
        head: From those features to logits.
    """

    backbone: Member
    head: keras.Model

    def __init__(self, backbone: Member, head: keras.Model, name: str | None = None) -> None:
        encoded = keras.Input(backbone.body.input.shape[1:])
        super().__init__(
            backbone.encoder, keras.Model(encoded, head(backbone.body(encoded)), name="body"), name
        )
        self.backbone, self.head = backbone, head

    def get_config(self) -> dict[str, Any]:
        backbone, head = map(keras.saving.serialize_keras_object, (self.backbone, self.head))
        return {"name": self.name, "backbone": backbone, "head": head}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        backbone, head = (keras.saving.deserialize_keras_object(config[key]) for key in ("backbone", "head"))
        return cls(backbone, head, config["name"])


def shared_backbone(members: Sequence[keras.Model]) -> Member | None:
    """The one backbone of all these members, if they have one."""
    first = members[0].backbone if members and isinstance(members[0], BackboneMember) else None
    return first if all(getattr(member, "backbone", None) is first for member in members) else None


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
