"""A kind of data, as one record. This module imports no TensorFlow, so a config can be checked without it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from mtd_tf.core.errors import InputError
from mtd_tf.core.section import Section
from mtd_tf.threats.settings import DEFAULT_EDITS, ThreatSettings

if TYPE_CHECKING:
    from mtd_tf.measuring.section import ModalityAudit
    from mtd_tf.modalities.base import Adapter, MemberBuilder, Parts, Reader, Serving
    from mtd_tf.threats.base import Threat


@dataclass(frozen=True, kw_only=True)
class Modality:
    """A kind of data: its section of the config, and the parts that read, train, attack and serve it."""

    name: str
    """The value of `data.modality`, and the name of its section."""
    settings: Any
    """A `Section`. The registered modality holds the defaults."""
    architectures: Sequence[str]
    """The names that `pool.architectures` may hold."""
    parts: Parts | str | None
    """The parts, or `"module:name"` to import them on first use. `None` where models are only audited."""
    threat_keys: Sequence[str] = ("norm", "range")
    """Which keys of the `threat` section its threat uses, besides `epsilon`."""
    default_threats: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """For each norm, the values of the `threat` section that a new run and the audit of a user's model both take."""
    pool_keys: Sequence[str] = ()
    """Which of `pool.keyed`, `.backbone` and `.split` it allows. With `start`, a user's network is fine-tuned."""
    has_tokens: bool = False
    """Whether a user's model may take this kind of data as token ids."""
    named_sets: Mapping[str, str] = field(default_factory=dict)
    """Each data set's loader as `"module:function"`. A name that ends in a colon is a prefix."""
    attacks: Sequence[str] = ()
    """The attacks that are for this kind of data alone, each as `"module:class"`."""
    audit: str = "mtd_tf.measuring.section:ModalityAudit"
    """The `ModalityAudit` that declares its report sections and shows its examples, as `"module:class"`."""
    layers: str | None = None
    """The module that registers its saved Keras layers."""
    recognises: Callable[[Any], bool] | None = None
    """Whether a `Path` or inputs in memory are of this kind. It is asked before the built-in guesses."""
    fitted: Any = field(default=None, repr=False)
    benign: int | None = None
    """The number of the class that raises no alarm, if one is named."""
    classes: Sequence[str] = ()
    """The names of the classes, once they are known."""

    def with_settings(self, settings: Section) -> Modality:
        return replace(self, settings=settings)

    def with_benign(self, name: str | None, classes: Sequence[str]) -> Modality:
        from mtd_tf.data.labels import class_number

        return replace(self, benign=None if name is None else class_number(name, classes), classes=classes)

    def fitted_on(self, x: Any, y: Any) -> Modality:
        """This modality with what its parts need of the labelled training data."""
        return replace(self, fitted=self._parts.fit(x, y))

    @property
    def _parts(self) -> Parts:
        assert self.parts is not None
        return resolve_name(self.parts) if isinstance(self.parts, str) else self.parts

    @property
    def reader(self) -> Reader:
        return self._parts.reader(self.settings, self.fitted, self.benign, self.classes)

    @property
    def builder(self) -> MemberBuilder:
        return self._parts.builder(self.settings, self.fitted, self.benign, self.classes)

    @property
    def serving(self) -> Serving:
        return self._parts.serving(self.settings, self.fitted, self.benign)

    @property
    def adapter(self) -> Adapter:
        return self._parts.adapter(self.settings, self.fitted, self.benign)

    @property
    def auditing(self) -> ModalityAudit:
        return resolve_name(self.audit)()

    def threat(self, settings: ThreatSettings, x: Any, model: Any = None) -> Threat:
        """See `ThreatBuilder.build`."""
        return self._parts.threat(self.settings, self.fitted, self.benign).build(settings, x, model)

    def check_threat(self, threat: ThreatSettings) -> None:
        """Refuses a setting that would be ignored, since the user would believe that it holds."""
        for key in threat.physical:
            if key not in self.threat_keys:
                raise InputError(f"threat.{key} is for a model of one image, and this is {self.name} data.")
        if threat.epsilon == 0 and "edits" not in self.threat_keys and not threat.physical:
            raise InputError(f"threat.epsilon must be greater than 0 for {self.name} data.")
        ignored = threat.model_dump(exclude_defaults=True).keys() - set(self.threat_keys)
        for key in ("columns", "one_hot", "relations", "max_columns"):
            if key in ignored and getattr(threat, key) != "all":
                raise InputError(f"threat.{key} is for tables, and this is {self.name} data.")
        if ignored & {"norm", "range"}:
            raise InputError(
                f"threat.range is for images and signals, and threat.norm for those and tables. "
                f"This is {self.name} data."
            )

    def check_new_threat(self, threat: ThreatSettings) -> None:
        """As `check_threat`, and also for the keys that a stored run may hold for any kind of data."""
        self.check_threat(threat)
        has_edits = "edits" in self.threat_keys
        if not has_edits and {*threat.edits} not in DEFAULT_EDITS:
            raise InputError(f"threat.edits is for text, and this is {self.name} data.")
        benign_attacks = not (has_edits and "append" in threat.edits)
        if "benign_attacks" not in self.threat_keys and threat.benign_attacks not in (None, benign_attacks):
            raise InputError(
                f"threat.benign_attacks is for tables, and this is {self.name} data. Every input is attacked, "
                "except for benign texts where threat.edits has `append`."
            )
