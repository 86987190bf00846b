"""The errors that users are meant to read, such as that of a wrong Keras. This module imports no Keras."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

# Control characters other than tab and newline, the marks that reorder text, and undecodable bytes of file names.
_ACTS_ON_TERMINAL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
FROM_KERAS_2 = (
    "Export the model under Keras 2 with tf.saved_model.save(model, 'exported'), and audit "
    "keras.layers.TFSMLayer('exported', call_endpoint='serving_default') with mtd_tf.audit. To train from it, "
    "build the same layers in Keras 3, copy the weights with set_weights, and save that as a .keras file."
)


def printable(text: str) -> str:
    r"""`text`, with whatever a terminal would obey spelled out, as in `\x1b`."""
    return _ACTS_ON_TERMINAL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


class InputError(ValueError):
    """Raised for an argument, config or file that cannot be used. The message names the cause and the remedy."""

    def __str__(self) -> str:
        return printable(super().__str__())


class Refused(InputError):
    """The input was understood, but the pool is not good enough to go live."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that points from a mistyped word to the nearest choice, or lists the choices."""
    choices = list(choices)
    if nearest := get_close_matches(word, choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(choices[:30])}{', ...' if len(choices) > 30 else ''}."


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
