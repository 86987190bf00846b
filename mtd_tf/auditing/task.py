"""Everything that an audit is given, and the one function that puts it together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import keras

from mtd_tf.auditing.black_box import BlackBox
from mtd_tf.auditing.settings import AuditSettings
from mtd_tf.data.splits import Split
from mtd_tf.defense.classifiers import is_pool
from mtd_tf.modalities.modality import Modality
from mtd_tf.threats.base import Threat
from mtd_tf.threats.settings import ThreatSettings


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
    split_method: str = "those that were given"
    """Completes "The test rows are ..."."""
    train: Split | None = None
    """For surrogates."""
    method: str | None = None
    """How the model was trained, if that is known."""
    undefended: keras.Model | None = None
    baselines: dict[str, Any] = field(default_factory=dict)
    """Further rows of the comparison, by name: Keras models that take the same inputs, or black boxes from
    `user_models.queried.beside`."""
    partition: str | None = None
    """"sample" or "source", only if each of those is known to have shaped one member alone."""
    is_test_known: bool = False
    """Whether members started from a network that may have been trained on `test`."""
    figure_only: bool = False
    """Leave out the comparisons and the attacks beyond the budget."""
    served: dict[str, Any] = field(default_factory=dict)
    """A run's settings for its threshold, flag and outputs, by dotted key, where any is set."""
    histories: dict[str, list[dict[str, float]]] = field(default_factory=dict)
    own_form: Callable[[Any], Any] | None = None
    """Where the user's inputs were joined or renamed: gives audited inputs back in the user's form."""

    def sample(self, split: Split) -> Split:
        """The rows of `split` that an audit attacks: always the same ones."""
        return (split.sample_evenly if self.settings.balanced else split.sample)(self.settings.samples)


def build_task(
    model: Any,
    modality: Modality,
    threat: Threat | ThreatSettings,
    classes: Sequence[str],
    test: Split,
    settings: AuditSettings,
    train: Split | None = None,
    *,
    is_own_training_data: bool = False,
) -> AuditTask:
    """The task for a run's pool or a user's model, on inputs in the form that it takes.

    Args:
        is_own_training_data: Whether the model is known to be trained on `train`, which then defines the
            threat alone. Otherwise the threat also covers what the members know, such as their categories.
    """
    known, network = train or test, model.stand_in() if isinstance(model, BlackBox) else model
    if settings.benign is None and is_pool(model) and (model.modality or {}).get("benign") in classes:
        settings = settings.model_copy(update={"benign": model.modality["benign"]})
    modality = modality.fitted_on(known.x, known.y).with_benign(settings.benign, classes)
    if settings.benign is None and is_pool(model):  # Its threshold names the class, and so shapes the threat.
        modality = replace(modality, benign=model.readings[0].benign)
    if isinstance(threat, ThreatSettings):
        threat = modality.threat(threat, known.x, None if is_own_training_data else network)
    return AuditTask(model, modality, threat, classes, test, settings, name=network.name, train=train)
