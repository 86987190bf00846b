"""Which Keras this toolkit works with, and what to do with any other. This module imports no Keras."""

from typing import Any

FROM_KERAS_2 = (
    "Export the model under Keras 2 with tf.saved_model.save(model, 'exported'), and audit "
    "keras.layers.TFSMLayer('exported', call_endpoint='serving_default') with mtd_tf.audit. To train from it, "
    "build the same layers in Keras 3, copy the weights with set_weights, and save that as a .keras file."
)


def unusable_backend(name: str) -> str | None:
    """Why a Keras backend will not do, if it will not."""
    if name == "tensorflow":
        return None
    return (
        f"mtd-tf needs Keras on TensorFlow, and the backend is {name!r}. Set KERAS_BACKEND=tensorflow before "
        "Keras is imported. A .keras file of built-in layers loads on any backend."
    )


def unusable_keras(keras: Any) -> str | None:
    """Why the imported `keras` module will not do, if it will not."""
    if keras.__version__.startswith("2."):
        return (
            f"mtd-tf needs Keras 3, and this is Keras {keras.__version__}. Run: pip install --upgrade keras"
        )
    return unusable_backend(keras.backend.backend())
