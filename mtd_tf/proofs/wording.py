"""Why a network has no proof, in the user's terms."""

import re

import keras

from mtd_tf.threats.cover import NoProof


def why_not(obstacle: NoProof, network: keras.Model) -> str:
    """Names the layer that an operation without a bound belongs to."""
    if obstacle.op is None:
        return str(obstacle)
    # Keras casts a layer's input before it enters the layer's scope.
    op = obstacle.op
    is_autocast = op.type == "Cast" and op.outputs[0].dtype.is_floating and op.outputs[0].consumers()
    layer = network
    for scope in (is_autocast[0] if is_autocast else op).name.split("/")[:-1]:
        # Nested models may reuse a name, so the nearest layers go first.
        inside = [*layer._flatten_layers(include_self=False, recursive=False), *layer._flatten_layers()]
        # TensorFlow numbers a scope that it has seen before.
        names = scope, re.sub(r"_\d+$", "", scope)
        layer = next((found for name in names for found in inside if found.name == name), layer)
    return f"the layer {layer.name!r} ({type(layer).__name__}) {obstacle}"
