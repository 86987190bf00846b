"""Moving-target defense for Keras classifiers.

The public names are listed in `__init__.pyi`. They load on first use, so `mtd-tf --help` needs no TensorFlow.
"""

from importlib import import_module
from typing import Any

import lazy_loader
import wrapt

from mtd_tf.core.errors import unusable_keras

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def _register_layers(keras: Any) -> None:
    # Importing Keras must not fail on our account; `mtd_tf.defense` explains when it is used.
    if unusable_keras(keras):
        return
    from mtd_tf.modalities.catalog import BUILT_IN

    # These load in the middle of whichever import brings Keras in, so they must not import other modules of
    # ours that import Keras, apart from those in `defense`.
    for module in ("keyed_xor", "masks", "member", "voting"):
        import_module(f"mtd_tf.defense.{module}")
    import_module("mtd_tf.hardening.model")
    for module in filter(None, (modality.layers for modality in BUILT_IN)):
        import_module(module)


# After `import mtd_tf`, `keras.models.load_model` knows our layers, whichever was imported first.
wrapt.register_post_import_hook(_register_layers, "keras")
