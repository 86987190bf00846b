"""Why a network has no proof, in the user's terms."""

import re

import keras

from mtd_tf.threats.cover import NoProof


def why_not(obstacle: NoProof, network: keras.Model) -> str:
    """Names the layer that an operation without a bound belongs to."""
    if obstacle.op is None:
        return str(obstacle)
    layers = {layer.name: layer for layer in network._flatten_layers()}
    # Keras casts a layer's input before it enters the layer's scope.
    op = obstacle.op
    is_autocast = op.type == "Cast" and op.outputs[0].dtype.is_floating and op.outputs[0].consumers()
    scopes = reversed((is_autocast[0] if is_autocast else op).name.split("/")[:-1])
    # TensorFlow numbers a scope that it has seen before.
    names = (
        name for scope in scopes for name in (re.sub(r"(_\d+)$", "", scope), re.sub(r"(_\d+){2}$", "", scope))
    )
    layer = next((layers[name] for name in names if name in layers), network)
    return f"the layer {layer.name!r} ({type(layer).__name__}) {obstacle}"
