"""Everything that an audit is given."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import keras

from mtd_tf.auditing.report import UNDEFENDED, YOUR_MODEL
from mtd_tf.data.labels import class_number
from mtd_tf.data.splits import Split
from mtd_tf.measuring.settings import AuditSettings
from mtd_tf.modalities.base import Range
from mtd_tf.subjects.base import Scenario, Subject


@dataclass(frozen=True, kw_only=True)
class AuditTask(Scenario):
    """A scenario, how hard to audit it, and what to compare it with."""

    settings: AuditSettings
    name: str = "model"
    split: str = "test"
    split_method: str = "those that were given"
    """Completes "The test rows are ..."."""
    method: str | None = None
    """How the model was trained, if that is known."""
    undefended: keras.Model | None = None
    undefended_name: str = UNDEFENDED
    """Of its row. Under another name, the report draws no conclusion from it about the defense."""
    baselines: dict[str, tuple[Subject, Split]] = field(default_factory=dict)
    """Further rows of the comparison, by name, each with the test data in the form that it takes."""
    partition: str | None = None
    """"sample" or "source", only if each of those is known to have shaped one member alone."""
    is_test_known: bool = False
    """Whether members started from a network that may have been trained on `test`."""
    figure_only: bool = False
    """Leave out the comparisons and the attacks beyond the budget."""
    served: dict[str, Any] = field(default_factory=dict)
    """A run's settings for its threshold, flag and outputs, by dotted key, where any is set."""
    histories: dict[str, list[dict[str, float]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.settings.sticker_class is not None:  # A typo should fail before the attacks.
            class_number(self.settings.sticker_class, self.classes)

    @classmethod
    def of(cls, scenario: Scenario, settings: AuditSettings, **known: Any) -> Self:
        """The task for a scenario. `known` holds any other fields."""
        if scenario.modality.benign is not None and settings.benign is None:
            settings = settings.with_values(benign=scenario.classes[scenario.modality.benign])
        return cls(**{"name": scenario.subject.name, **vars(scenario), **known}, settings=settings)

    def beside(self, baseline: Subject | None, like: Any = None, pixel_range: Range | None = None) -> Self:
        """The task with a row for the model that the user runs today. The arguments are those of `Subject.beside`."""
        if baseline is None:
            return self
        return replace(self, baselines={YOUR_MODEL: (baseline, baseline.beside(self, like, pixel_range))})

    def sample(self, split: Split) -> Split:
        """The rows of `split` that an audit attacks: always the same ones."""
        return (split.sample_evenly if self.settings.balanced else split.sample)(self.settings.samples)
