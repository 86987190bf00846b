"""Moving-target defense for Keras classifiers.

The public names are listed in `__init__.pyi`. They load on first use, so `mtd-tf --help` needs no TensorFlow.
"""

from importlib import import_module
from typing import Any

import lazy_loader
import wrapt

from mtd_tf.core.backend import unusable_keras

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# Modules that define saved layers. They must not import other modules of ours that import Keras,
# apart from those in `defense`: they load in the middle of whichever import brings Keras in.
_LAYER_MODULES = (
    "defense.keyed_xor",
    "defense.voting",
    "modalities.image.layers",
    "modalities.table.layers",
    "modalities.signal.layers",
    "modalities.text.layers",
)


def _register_layers(keras: Any) -> None:
    # Importing Keras must not fail on our account; `mtd_tf.defense` explains when it is used.
    if unusable_keras(keras):
        return
    for module in _LAYER_MODULES:
        import_module(f"mtd_tf.{module}")


# After `import mtd_tf`, `keras.models.load_model` knows our layers, whichever was imported first.
wrapt.register_post_import_hook(_register_layers, "keras")
