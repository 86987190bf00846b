"""Every kind of model that can be audited. Another package adds one with the entry point `mtd_tf.subjects`."""

from pathlib import Path
from typing import Any

from mtd_tf.core.errors import FROM_KERAS_2, InputError
from mtd_tf.core.registry import Registry
from mtd_tf.subjects.base import Subject
from mtd_tf.subjects.boosters import HOW_TO_SAVE, Booster, library_of_file
from mtd_tf.subjects.endpoint import Endpoint
from mtd_tf.subjects.estimator import Estimator
from mtd_tf.subjects.function import Function
from mtd_tf.subjects.network import Network
from mtd_tf.subjects.saved_model import SavedModel
from mtd_tf.subjects.settings import EndpointLimits, is_url

# The last is asked first, so the most general come first, and another package's before all of ours.
SUBJECTS = Registry[type[Subject]](
    "kind of model", "mtd_tf.subjects", Function, Estimator, Network, Booster, SavedModel, Endpoint
)
_PICKLES = (".pkl", ".pickle", ".joblib", ".sav")
_PICKLE_STARTS = {b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"}


def register_subject(kind: type[Subject]) -> type[Subject]:
    """Adds a kind of model for this process. A package does the same with the entry point `mtd_tf.subjects`.

    Args:
        kind: A subclass of `mtd_tf.subjects.base.Subject`, usually of `Function`. It has a `name`, and its `open`
            gives `None` for any other kind of model.

    Example:

    >>> from mtd_tf.subjects.function import Function
    >>> @mtd_tf.register_subject
    ... class Limit(Function):
    ...     name = "limit"
    ...
    ...     @classmethod
    ...     def open(cls, given, limits):
    ...         return cls(lambda x: x["amount"] > given) if isinstance(given, float) else None
    """
    return SUBJECTS.register(kind)


def open_subject(given: Any, limits: EndpointLimits | None = None) -> Subject:
    """The subject for a model in memory, a model's file or folder, or a URL."""
    if isinstance(given, Subject):
        return given
    modules = (kind.__module__ for kind in type(given).__mro__)
    if any(module.startswith(("tf_keras.", "tensorflow.python.keras.")) for module in modules):
        raise InputError(f"`model` is a Keras 2 model, and mtd-tf needs Keras 3. {FROM_KERAS_2}")
    if isinstance(given, str | Path) and not is_url(given) and _is_pickle(Path(given)):
        raise InputError(
            f"{given} looks like a pickle, and loading one can run code. If you trust it, load it in Python. "
            f"{HOW_TO_SAVE} Give any other estimator to mtd_tf.audit, or as `baseline` to mtd_tf.evaluate."
        )
    for kind in reversed([*SUBJECTS.values()]):
        if (subject := kind.open(given, limits or EndpointLimits())) is not None:
            return subject
    raise InputError(
        "A model must be a Keras model, a fitted scikit-learn classifier, a Booster, or a function from inputs to "
        f"labels or scores, such as `lambda x: model.predict(x)`. Received: {type(given).__name__}"
    )


def _is_pickle(path: Path) -> bool:
    """A compressed one shows only by its name."""
    if path.is_file():
        with path.open("rb") as file:
            if file.read(2) in _PICKLE_STARTS:
                return True
    return any(suffix.lower() in _PICKLES for suffix in path.suffixes[-2:]) and not (
        library_of_file(path) or path.suffix == ".keras" or path.is_dir()
    )
