"""Moving-target defense for Keras classifiers.

The names below load on first use, so that `mtd-tf --help` and config errors need no TensorFlow.
"""

from importlib import import_module
from typing import Any

import wrapt

from mtd_tf.core.backend import unusable_keras

_HOMES = {
    "InputError": "core.errors",
    "KeyedXOR": "defense.keyed_xor",
    "RandomSubsetVotingModel": "defense.voting",
    "chance_right": "defense.odds",
    "certified_radius": "defense.certificates",
    "attack": "runs.audit",
    "audit": "runs.audit",
    "export": "serving.export",
    "load_config": "runs.loading",
    "init": "runs.resolving",
    "train": "runs.train",
    "evaluate": "runs.evaluate",
    "publish": "runs.publish",
    "predict": "runs.predict",
    "run": "runs.job",
    "poison": "runs.poison",
    "reproduce": "papers.reproduce",
    "rotate": "runs.rotate",
    "rollback": "runs.rollback",
    "load": "runs.models",
}
__all__ = list(_HOMES)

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


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mtd_tf' has no attribute {name!r}")
    return getattr(import_module(f"mtd_tf.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


def _register_layers(keras: Any) -> None:
    # Importing Keras must not fail on our account; `mtd_tf.defense` explains when it is used.
    if unusable_keras(keras):
        return
    for module in _LAYER_MODULES:
        import_module(f"mtd_tf.{module}")


# After `import mtd_tf`, `keras.models.load_model` knows our layers, whichever was imported first.
wrapt.register_post_import_hook(_register_layers, "keras")
