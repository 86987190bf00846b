"""Trains one member from a job that can be sent to another process or machine."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import keras
import numpy as np

from mtd_tf.core.errors import InputError
from mtd_tf.core.inputs import Inputs
from mtd_tf.core.progress import Show, log
from mtd_tf.core.seeding import fresh_copy, reseed_dropout, seeded_layers
from mtd_tf.data.splits import Split
from mtd_tf.defense.keyed_xor import KeyedXOR, fresh_key
from mtd_tf.defense.masks import behind_masks, without_masks
from mtd_tf.defense.member import BackboneMember, Member, as_member, cut_after
from mtd_tf.threats.base import Threat
from mtd_tf.threats.settings import ThreatSettings
from mtd_tf.training import model_files
from mtd_tf.training.feature_split import Share
from mtd_tf.training.fitting import History, TrainingFailed, TrainingTask, fit
from mtd_tf.training.intervals import start_sparse
from mtd_tf.training.pretrained import fit_new_head, ready_to_tune
from mtd_tf.training.settings import TrainingSettings

if TYPE_CHECKING:
    from mtd_tf.modalities.modality import Modality

_TRIES = 3


@dataclass(frozen=True)
class MemberPlan:
    """What a new member is built from.

    `threat` is the one that it will be hardened against, if any. `run_threat` is given for plain training too.
    """

    name: str
    architecture: str
    classes: int
    x: Inputs
    y: np.ndarray
    keyed: bool = False
    shared: bool = False
    threat: Threat | None = None
    run_threat: Threat | None = None
    clean_weight: float = 1.0
    """The share of its loss that will be taken on clean inputs."""


@dataclass(frozen=True)
class MemberJob:
    """Everything that one member's training needs."""

    name: str
    architecture: str
    modality: "Modality"
    classes: int
    train: Split = field(repr=False)
    validation: Split = field(repr=False)
    threat: ThreatSettings | Threat
    settings: TrainingSettings
    seed: tuple[int, ...] = field(repr=False)
    keyed: bool = False
    shared_encoder: bool = False
    network: bytes | None = field(default=None, repr=False)
    """A user's network as a `.keras` file, in place of a named architecture."""
    imports: tuple[str, ...] = ()
    warm: bool = False
    """Go on from `network`'s weights and keys, and in a member that we built, train only the last layer."""
    from_weights: bool = False
    """Fine-tune all of `network`."""
    backbone: str | None = None
    """The last layer of `network` that stays as it is. The member is then a `BackboneMember`."""
    may_collapse: bool = False
    """Keep a member that gives a constant answer: to measure poisoning, never to ship."""
    callbacks: tuple[keras.callbacks.Callback, ...] = ()
    share: Share | None = field(default=None, repr=False)
    """In a split pool: the only columns or pixels that it may read."""
    masks: tuple[int, int] | None = None
    """For a member that votes from behind masks: the sticker's side, and the most masks."""


def train_member(job: MemberJob, on_progress: Show = lambda done: None) -> tuple[keras.Model, History]:
    """Trains a member. One that collapses or diverges is tried again more gently, and in the end refused."""
    if job.share is not None and job.network is None:
        return _on_feature_share(job, job.share, on_progress)
    model_files.import_modules(filter(None, [*job.imports, job.modality.layers]))
    threat = job.threat
    if isinstance(threat, ThreatSettings):
        threat = job.modality.threat(threat, job.train.x)
    if (fitted := job.modality.builder.fit_without_gradients(job, threat)) is not None:
        return fitted
    augment, weights = job.modality.builder.augment_labelled, job.modality.builder.class_weights()
    task = TrainingTask(job.train, job.validation, threat, augment, job.may_collapse, job.callbacks, weights)
    settings = job.settings
    for attempt in range(_TRIES):
        rng = np.random.default_rng([*job.seed, attempt])
        with seeded_layers(rng):
            member = _untrained(job, threat)
        if settings.method == "interval" and not (job.warm or job.from_weights or job.backbone):
            start_sparse(member, rng)
        if job.from_weights:
            fit_new_head(member, job.train, settings.batch_size, rng)
        if job.masks:
            member = behind_masks(member, *job.masks)
        try:
            return member, fit(member, task, settings, rng, on_progress)
        except TrainingFailed as failure:
            cause = f"{job.name} {failure}"
        log.warning("%s (try %d of %d)", cause, attempt + 1, _TRIES)
        gentler = {"learning_rate": settings.learning_rate / 3, "ramp": 0.5}
        # Where little is robust, the commonest class wins unless both lean against it.
        if settings.clean_weight:
            gentler |= {key: (1 + getattr(settings, key)) / 2 for key in ("clean_weight", "balance")}
        settings = settings.model_copy(update=gentler)
    is_plain = settings.method == "plain"
    advice = "train for longer" if is_plain else "lower threat.epsilon, or raise training.effort"
    raise InputError(
        f"{cause}, in each of {_TRIES} tries, so it was not kept. Check the labels, or {advice}."
    )


def _on_feature_share(job: MemberJob, share: Share, on_progress: Show) -> tuple[keras.Model, History]:
    """Some features may tell nothing, so a constant answer is no failure."""
    builder = job.modality.builder
    train, validation = (
        Split(builder.narrowed(split.x, share.features), split.y) for split in (job.train, job.validation)
    )
    settings = job.settings.with_values(effort=job.settings.effort * len(train) / len(share.rows))
    narrow = replace(job, train=train.take(share.rows), validation=validation, settings=settings, share=None)
    # The pool's threat may name columns that this member lacks, and plain training needs none.
    narrow = replace(narrow, threat=ThreatSettings(epsilon=1.0), may_collapse=True)
    member, history = train_member(narrow, on_progress)
    return builder.widened(member, job.train.x, share.features), history


def check_cut(job: MemberJob, layer: str) -> None:
    """Refuses a model that cannot be cut after `layer`, so that a wrong name costs no training."""
    if (member := as_member(_untrained(job, None))) is None:
        raise InputError(
            f"pool.backbone: {job.architecture} works on the bytes themselves, so it cannot be cut."
        )
    cut_after(member, layer)


def _on_backbone(trained: Member, layer: str, name: str) -> BackboneMember:
    member = cut_after(trained, layer)
    member.name = name
    for shared in member.backbone._flatten_layers():
        shared.trainable = False
    reseed_dropout(member.head)
    return member


def _untrained(job: MemberJob, threat: Threat | None) -> keras.Model:
    if job.network is None:
        x, y, against = job.train.x, job.train.y, None if job.settings.method == "plain" else threat
        about = job.name, job.architecture, job.classes
        plan = MemberPlan(*about, x, y, job.keyed, job.shared_encoder, against, threat)
        clean_weight = 1.0 if against is None else job.settings.clean_weight
        return job.modality.builder.member(replace(plan, clean_weight=clean_weight))
    member = without_masks(model_files.from_bytes(job.network))
    if job.backbone is not None:
        return _on_backbone(member, job.backbone, job.name)
    if job.from_weights:
        ready_to_tune(member, job.settings.batch_size)
        member.name = job.name
        return member
    if job.warm:
        # A linear member has one layer of weights, in its encoder.
        if (parts := as_member(member)) and hasattr(parts.body.layers[-1], "kernel"):
            for layer in (parts.encoder, *parts.body.layers[:-1]):
                layer.trainable = False
        return member
    # Only keys and what trains are reset, so a vocabulary, a fitted scaler or a frozen backbone stays.
    fresh = fresh_copy(member)
    for weight, new in zip(member.trainable_weights, fresh.trainable_weights, strict=True):
        weight.assign(new)
    if not member.trainable_weights:
        raise InputError(
            f"{job.architecture} has no trainable weights, so it cannot be trained from scratch."
        )
    for layer in member._flatten_layers():
        if isinstance(layer, KeyedXOR):
            layer.key.assign(fresh_key(tuple(layer.key.shape)))
    reseed_dropout(member)
    member.name = job.name
    return member
