"""The interface of whatever is audited, and the data and threat that it is audited under."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from mtd_tf.attacks.target import Target
from mtd_tf.core.errors import InputError
from mtd_tf.core.inputs import Inputs
from mtd_tf.data.splits import Split
from mtd_tf.defense.classifiers import is_pool
from mtd_tf.modalities.base import Range
from mtd_tf.modalities.image.settings import ImageSettings
from mtd_tf.modalities.modality import Modality
from mtd_tf.modalities.multi_input.layout import Layout
from mtd_tf.subjects.settings import EndpointLimits
from mtd_tf.threats.base import Threat
from mtd_tf.threats.settings import ThreatSettings


class Subject(ABC):
    """A model under audit. `subjects.intake` calls its methods once each, in the order below.

    Attacks see its inputs in one form: an array, or a dict of columns. The subject converts to and from the user's.
    """

    name: str
    """On the class: the name of this kind of model. On an instance: what reports call the model."""
    has_weights: ClassVar[bool]
    """Whether an audit can see inside it. Otherwise it can only be queried."""
    class_names: list[str] | None = None
    """The names that the model itself gives its classes, in the order of its outputs."""
    network: Any = None
    """A Keras model with the subject's raw inputs, from which a modality reads their form. `None` until known."""
    layout: Layout | None = None
    """Where several inputs, or token ids, are attacked as one matrix."""
    doubts: Sequence[str] = ()
    """Why its audit cannot be exact, whatever is found."""
    takes_any_value: ClassVar[bool] = False
    """Whether a model without weights may be asked about inputs that the threat does not allow."""
    knows_columns: ClassVar[bool] = False
    """Whether it has `column_types` and `from_sheet`."""
    operating_point: dict[str, Any] | None = None
    """What a report says of the threshold, once `set_threshold` has set one."""
    to_user: Callable[[Inputs], Any] = staticmethod(lambda x: x)
    """Gives attacked inputs back in the user's form."""

    @classmethod
    def open(cls, given: Any, limits: EndpointLimits) -> Subject | None:
        """The subject for an object, a path or a URL; or `None` if that is not of this kind."""
        return None

    def check_takes_threshold(self) -> None:
        """Refuses, before any data is read, a model that has no `set_threshold`."""
        raise InputError(
            f"{self.name} takes no threshold. One can be set for boosted trees, for an estimator, and, by its false "
            "alarms, for a run folder only. For any other model, audit a function that applies it."
        )

    def column_types(self, header: Sequence[str]) -> dict[str, str]:
        """The columns of a file that the model reads, each as `"number"` or `"category"`."""
        raise NotImplementedError

    def from_sheet(self, x: Any) -> Any:
        """The columns of `column_types`, which were read from text, with their values as the model knows them."""
        return x

    def preprocess(self, settings: ImageSettings, shape: tuple[int, ...]) -> bool:
        """Puts declared preprocessing in front of the model, so that it takes bytes. Says whether it could."""
        return False

    @abstractmethod
    def inspect(
        self, x: Any, labels: np.ndarray, numbers: list[str], names: list[str], output: str | int | None
    ) -> list[str]:
        """Settles what the model takes and gives, from the user's inputs and labels. Returns the classes.

        Args:
            numbers: The columns that stay numbers, even if the model reads them as codes.
            names: The names of the classes, if they are known.
        """

    def from_user(self, x: Any) -> Any:
        """The user's inputs in the container that `network` takes."""
        return x

    @abstractmethod
    def vocabulary_sizes(self, parts: Sequence[np.ndarray]) -> list[int]:
        """For each input, how many ids the model knows; 0 for one that it is not seen to look up."""

    @abstractmethod
    def join(self, layout: Layout) -> None:
        """From now on, takes its inputs as one matrix."""

    def accept(
        self, test: Split, modality: Modality, classes: Sequence[str], samples: int
    ) -> tuple[Split, Sequence[str]]:
        """The test data as this model is to be sent it, and the classes with any further ones that it answers."""
        return test, classes

    def set_threshold(
        self,
        scenario: Scenario,
        threshold: float | None,
        false_alarms: float | None,
        validation: Split | None,
    ) -> None:
        """Makes it answer at a stated `threshold`, or at the one that gives `false_alarms` on `validation`, or else
        on the test rows. It is called only if one of the two is given."""
        raise NotImplementedError

    @abstractmethod
    def target(self, threat: Threat, x: Inputs, classes: int) -> Target:
        """The model as attacks see it, around the clean inputs `x`."""

    @abstractmethod
    def beside(self, scenario: Scenario, like: Any = None, pixel_range: Range | None = None) -> Split:
        """In place of the steps above: becomes a baseline in another subject's scenario. Returns its test data.

        Args:
            like: The inputs as the user gave them, if that is known.
            pixel_range: The values that the model takes for black and white, if they were stated.
        """

    def _check_classes(self, classes: Sequence[str], *, in_order: bool) -> None:
        arranged, names = list if in_order else sorted, self.class_names
        if names and names != ["False", "True"] and arranged(names) != arranged(classes):
            raise InputError(f"{self.name} has the classes {names[:20]}, and the data {list(classes)[:20]}.")


@dataclass(frozen=True)
class Scenario:
    """A subject, the data that it is attacked on, and what the attacker may do."""

    subject: Subject
    modality: Modality
    threat: Threat
    classes: Sequence[str]
    test: Split
    """All the held-out data."""
    train: Split | None = None
    """For surrogates."""

    @classmethod
    def under(
        cls,
        threat: Threat | ThreatSettings,
        subject: Subject,
        modality: Modality,
        classes: Sequence[str],
        test: Split,
        train: Split | None,
        benign: str | None,
    ) -> Self:
        """Builds the threat, for inputs in the form that the subject takes.

        Args:
            benign: The class that raises no alarm. By default, the one that a pool was trained or calibrated for.
        """
        known, network = train or test, subject.network
        if benign is None and is_pool(network) and (network.modality or {}).get("benign") in classes:
            benign = network.modality["benign"]
        modality = modality.fitted_on(known.x, known.y).with_benign(benign, classes)
        if benign is None and is_pool(network):  # Its threshold names the class, and so shapes the threat.
            modality = replace(modality, benign=network.readings[0].benign)
        if isinstance(threat, ThreatSettings):
            threat = modality.threat(threat, known.x, network)
            threat = threat if known is train else threat.without_training_data(network)
        return cls(subject, modality, threat, classes, test, train)
