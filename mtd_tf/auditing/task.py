"""Everything that an audit is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras

from mtd_tf.auditing.settings import AuditSettings
from mtd_tf.data.splits import Split
from mtd_tf.modalities.base import Modality
from mtd_tf.threats.base import Threat


@dataclass(frozen=True)
class AuditTask:
    model: Any
    """A Keras classifier, a voting model, or a `BlackBox`."""
    modality: Modality
    threat: Threat
    classes: Sequence[str]
    test: Split
    """All the held-out data. `settings.samples` of it are attacked."""
    settings: AuditSettings
    name: str = "model"
    split: str = "test"
    train: Split | None = None
    """For surrogates."""
    method: str | None = None
    """How the model was trained, if that is known."""
    undefended: keras.Model | None = None
    partition: str | None = None
    """"sample" or "source", only if each of those is known to have shaped one member alone."""
    figure_only: bool = False
    """Leave out the comparisons and the attacks beyond the budget."""
    histories: dict[str, list[dict[str, float]]] = field(default_factory=dict)
    own_form: Callable[[Any], Any] | None = None
    """Where the user's inputs were joined or renamed: gives audited inputs back in the user's form."""
