"""One validated config describes a whole experiment. This module imports no TensorFlow."""

from functools import cache
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, create_model, model_validator

from mtd_tf.attacks.settings import PoisoningSettings
from mtd_tf.core.errors import suggest
from mtd_tf.core.section import Section
from mtd_tf.data.settings import DataSettings
from mtd_tf.measuring.settings import AuditSettings
from mtd_tf.modalities.catalog import MODALITIES, named_modality
from mtd_tf.modalities.image.settings import ImageSettings
from mtd_tf.modalities.modality import Modality
from mtd_tf.modalities.signal.settings import SignalSettings
from mtd_tf.modalities.table.settings import TableSettings
from mtd_tf.modalities.text.settings import TextSettings
from mtd_tf.threats.settings import ThreatSettings
from mtd_tf.training.settings import TrainingSettings

MAX_MEMBERS = 100
_SPLIT_MEMBERS = 7


def is_model_file(architecture: str) -> bool:
    return architecture.endswith(".keras")


class PoolSettings(Section):
    """The members, and how many of them vote."""

    n: int = Field(default=5, ge=1, le=MAX_MEMBERS)
    """Members in all, ready ones included."""
    k: int = Field(default=3, ge=1)
    """Members drawn for each input. It can change without retraining."""
    architectures: list[str] | None = Field(default=None, min_length=1)
    """Built-in names, or .keras files to train from. They are used in turn until there are n members."""
    members: list[str] = []
    """.keras files, or model files of XGBoost or LightGBM, that join the pool as they are."""
    baseline: str | None = None
    """A .keras file to show as the undefended model. Unset: one is trained."""
    start: Literal["weights", "fresh"] | None = None
    """Where members from a .keras file start. Unset: from its weights, if it is a trained network for images."""
    backbone: str | Literal[False] | None = None
    """For images: the last layer that all members share. Unset: most of `residual`, and otherwise none. false: none."""
    split: Literal["features", "masks"] | None = None
    """For a proof. `features`: members have their own columns or pixels. `masks`: one votes from behind masks."""
    masks: int = Field(default=20, ge=4, le=100)
    """With `split: masks`: the most masks. Each costs a pass for every answer, and more of them hide less."""
    runoff: bool = False
    """Vote twice, the second time between the two leading classes. A split or partitioned pool then proves more."""
    keyed: bool = False
    """Put each member behind its own secret XOR key. For images."""
    shared_encoder: bool = False
    """Give all members one frozen encoder, so that the paper's attacks on features can be scored."""

    @model_validator(mode="before")
    @classmethod
    def _fit_ready_members(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(given.get("members"), list) and given["members"]:
            given = given if given.get("architectures") else {"n": len(given["members"]), **given}
        if isinstance(given, dict) and given.get("split") == "masks":
            given = {"n": 1, **given}
        elif isinstance(given, dict) and given.get("split"):
            given = {"n": _SPLIT_MEMBERS, "k": given.get("n", _SPLIT_MEMBERS), **given}
        if isinstance(given, dict) and isinstance(given.get("n"), int) and 0 < given["n"] < 3:
            given = {"k": given["n"], **given}
        return given

    @model_validator(mode="after")
    def _adds_up(self) -> Self:
        if self.k > self.n:
            raise ValueError(f"k is {self.k}, but there are only n = {self.n} members to draw from")
        if len(self.members) > self.n:
            raise ValueError(f"there are {len(self.members)} ready members, but n is {self.n}")
        if self.keyed and any(map(is_model_file, self.architectures or [])):
            raise ValueError("keyed works with the built-in architectures only")
        if self.runoff and self.k < self.n:
            raise ValueError(f"a run-off needs all members to vote, so k must be {self.n}, or runoff false")
        is_mixed = self.members or len(set(self.architectures or [])) > 1
        if self.backbone and (self.keyed or self.split or is_mixed):
            raise ValueError(
                "backbone needs one architecture for all members, without keyed, split or members"
            )
        has_files = self.members or any(map(is_model_file, self.architectures or []))
        if self.split == "masks" and (self.keyed or self.shared_encoder or self.runoff):
            raise ValueError("split: masks works without keyed, shared_encoder or runoff")
        if self.split == "features" and (self.keyed or self.shared_encoder or has_files):
            raise ValueError("split takes the built-in architectures only, without keyed or shared_encoder")
        return self


class DecisionSettings(Section):
    """The threshold and the review flag. They are fitted on validation data, and can change without retraining."""

    false_alarms: float | None = Field(default=None, gt=0, lt=1)
    """The share of audit.benign's inputs that may raise an alarm, such as 0.01. Unset: no threshold."""
    review: float | None = Field(default=None, gt=0, lt=1)
    """The share of clean inputs that may be flagged unsure, such as 0.02. Unset: where the voters disagree."""


class ExportSettings(Section):
    """Where SavedModels go, and what they give."""

    to: str | None = None
    """The folder that TF Serving watches. Unset: serving/ in the run folder."""
    outputs: list[Literal["unsure", "scores"]] = []
    """unsure or scores, besides label and class_id. They help an attacker who can query."""


class RotationSettings(Section):
    """How `mtd-tf rotate` replaces members."""

    replace: int = Field(default=2, ge=1)
    """How many of the oldest members each rotation replaces."""
    tolerance: float | None = Field(default=None, ge=0, le=1)
    """How far a candidate may fall below the first pool. Unset: 0.02, or 6 inputs if that is more."""
    keep: int = Field(default=3, ge=2)
    """How many published versions stay on disk."""


@cache
def _model_of(**kinds: type[Section]) -> type[Section]:
    """Making a model is slow, since pydantic searches every loaded module for its source."""
    fields: Any = {name: (kind, ...) for name, kind in kinds.items()}
    return create_model("Sections", __base__=Section, **fields)


class Config(Section):
    """An experiment. Unset values are worked out from the data when it is read."""

    # The extra keys are the sections of modalities that are not listed here.
    model_config = ConfigDict(extra="allow")

    name: str = Field(default="run", pattern=r"^\w[\w.\- ]*$", max_length=100)
    """The run folder is saved_models/<name>, unless --out is given."""
    seed: int | None = Field(default=None, ge=0, repr=False)
    """Unset: random. Whoever knows the seed can train the same pool, so keep it secret."""
    data: DataSettings = DataSettings()
    image: ImageSettings = ImageSettings()
    signal: SignalSettings = SignalSettings()
    table: TableSettings = TableSettings()
    text: TextSettings = TextSettings()
    threat: ThreatSettings = ThreatSettings()
    pool: PoolSettings = PoolSettings()
    training: TrainingSettings = TrainingSettings()
    decision: DecisionSettings = DecisionSettings()
    audit: AuditSettings = AuditSettings()
    poisoning: PoisoningSettings = PoisoningSettings()
    export: ExportSettings = ExportSettings()
    rotation: RotationSettings = RotationSettings()

    @model_validator(mode="before")
    @classmethod
    def _check_other_sections(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        others = {key: value for key, value in given.items() if key not in cls.model_fields}
        kinds: dict[str, Any] = {key: type(MODALITIES[key].settings) for key in others if key in MODALITIES}
        return given | dict(_model_of(**kinds).model_validate(others))

    def configured(self, name: str) -> Modality:
        """The modality of that name, with this config's section for it."""
        modality = MODALITIES.named(name)
        return modality.with_settings(getattr(self, name, modality.settings))

    @property
    def modality(self) -> str | None:
        return self.data.modality or named_modality(self.data.source)

    @property
    def unused_sections(self) -> set[str]:
        return {name for name in MODALITIES if self.modality not in (None, name)}

    @model_validator(mode="after")
    def _suits_modality(self) -> Self:
        if self.modality is not None and self.modality not in MODALITIES:
            hint = suggest(self.modality, MODALITIES)
            raise ValueError(f"data.modality: unknown name {self.modality!r}. {hint}")
        names = MODALITIES if self.modality is None else [self.modality]
        known = [architecture for name in names for architecture in MODALITIES[name].architectures]
        for name in self.pool.architectures or []:
            if name not in known and not is_model_file(name):
                raise ValueError(f"pool.architectures: unknown name {name!r}. {suggest(name, known)}")
        files = [*self.pool.members, *filter(is_model_file, self.pool.architectures or [])]
        if self.data.partition and (files or self.pool.shared_encoder):
            raise ValueError(
                "data.partition needs members that share nothing fitted. So it takes the built-in "
                "architectures only, with no .keras file and no pool.shared_encoder"
            )
        if self.modality is None:
            return self
        allowed = MODALITIES[self.modality].pool_keys
        if self.pool.keyed and ("keyed" not in allowed or self.pool.shared_encoder or self.image.dead_zone):
            raise ValueError(
                "pool.keyed works on images only, without pool.shared_encoder or image.dead_zone"
            )
        if self.pool.backbone and ("backbone" not in allowed or self.data.partition):
            raise ValueError("pool.backbone is for images, without data.partition")
        if self.pool.split and ("split" not in allowed or self.data.partition):
            raise ValueError("pool.split is for images and tables, without data.partition")
        if self.pool.split and "method" in self.training.model_fields_set and self.training.method != "plain":
            raise ValueError("pool.split needs training.method: plain, since its defense is the vote")
        MODALITIES[self.modality].check_threat(self.threat)
        return self

    @model_validator(mode="after")
    def _can_have_threshold(self) -> Self:
        if self.decision.false_alarms is not None and self.audit.benign is None:
            raise ValueError("decision.false_alarms needs the class that raises no alarm: add --benign CLASS")
        if self.pool.runoff and (self.decision.false_alarms or self.decision.review):
            raise ValueError("pool.runoff takes no decision.false_alarms or decision.review")
        if self.decision.false_alarms is not None and self.data.partition:
            raise ValueError(
                "decision.false_alarms would fit every member's threshold on shared validation data, which voids "
                "the poisoning certificate of data.partition. Put a threshold on predict's score instead"
            )
        return self

    @model_validator(mode="after")
    def _can_have_masks(self) -> Self:
        if self.pool.split != "masks":
            return self
        if not self.threat.sticker or self.modality not in (None, "image"):
            raise ValueError("pool.split: masks is for images, and needs threat.sticker to size its masks")
        if self.decision.false_alarms is not None:
            raise ValueError(
                "pool.split: masks takes no decision.false_alarms, which would overrule the proved vote"
            )
        return self

    @model_validator(mode="after")
    def _keeps_beats_apart(self) -> Self:
        if self.data.partition == "sample" and self.signal.context:
            raise ValueError(
                "data.partition: one poisoned beat would be the context of others, in every partition. Partition by "
                "source, with data.partition_column: patient, or set signal.context to false"
            )
        return self

    def served(self) -> dict[str, Any]:
        """The settings besides k that decide what a caller gets, by dotted key. Unset ones are left out."""
        values = {
            "audit.benign": self.decision.false_alarms and self.audit.benign,
            "decision.false_alarms": self.decision.false_alarms,
            "decision.review": self.decision.review,
            "pool.runoff": self.pool.runoff,
            "export.outputs": sorted(set(self.export.outputs)),
        }
        return {key: value for key, value in values.items() if value}

    def trained_with(self) -> dict[str, Any]:
        """The settings that shaped the members. All others may change in an existing run."""
        sections = ("name", "seed", "decision", "audit", "poisoning", "export", "rotation")
        free: dict[str, Any] = dict.fromkeys([*sections, *self.unused_sections], True)
        free |= {"data": {"source", "test"}, "pool": {"runoff"} if self.data.partition else {"k", "runoff"}}
        if self.training.method == "plain":
            free["threat"] = {"epsilon", "norm", "columns", "edits"}
        values = self.model_dump(mode="json", exclude=free)
        values["pool"]["backbone"] = self.pool.backbone or None
        if self.pool.split == "masks":
            values["threat"]["sticker"] = self.threat.sticker
        else:
            del values["pool"]["masks"]
        return values


def modality_of(config: Config) -> Modality:
    """The modality of a resolved config, with its section."""
    assert config.modality is not None
    return config.configured(config.modality)


def network_files(config: Config) -> list[str]:
    """The user's `.keras` files that the config names."""
    pool = config.pool
    files = [*pool.members, *filter(is_model_file, pool.architectures or []), *filter(None, [pool.baseline])]
    return list(dict.fromkeys(files))
