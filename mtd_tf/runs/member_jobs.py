"""From a config to the training jobs for its members."""

import re
from collections.abc import Sequence
from pathlib import Path

from mtd_tf.core.errors import InputError
from mtd_tf.data.partitions import partition
from mtd_tf.defense.classifiers import declared_classes, is_pool
from mtd_tf.modalities.loading import Dataset
from mtd_tf.runs.config import Config, is_model_file
from mtd_tf.runs.manifest import UNDEFENDED
from mtd_tf.training import model_files
from mtd_tf.training.member import MemberJob


def architecture_at(config: Config, slot: int) -> str:
    """A ready member's file, or what to train. The undefended model has the first architecture."""
    ready, architectures = config.pool.members, config.pool.architectures or []
    if slot == UNDEFENDED:
        return config.pool.baseline or architectures[0]
    return ready[slot] if slot < len(ready) else architectures[(slot - len(ready)) % len(architectures)]


def is_ready(config: Config, slot: int, serial: int) -> bool:
    """Whether a model is taken as it is. A ready member's successors are trained afresh from its network."""
    if slot == UNDEFENDED:
        return config.pool.baseline is not None
    return slot < len(config.pool.members) and serial == slot


def needs_undefended(config: Config) -> bool:
    """Whether the first member cannot stand for the undefended model."""
    trains = len(config.pool.members) < config.pool.n
    is_defended = config.pool.keyed or config.training.method != "plain" or bool(config.data.partition)
    return config.pool.baseline is not None or (trains and is_defended)


def short_name(architecture: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "_", Path(architecture).stem)[:40]


def member_name(slot: int, serial: int, architecture: str) -> str:
    kind = "undefended" if slot == UNDEFENDED else short_name(architecture)
    return kind if serial == UNDEFENDED else f"{serial:03d}_{kind}"


def adapted(file: str, config: Config, dataset: Dataset) -> bytes:
    """A user's network behind the run's raw input, as a `.keras` file."""
    model = model_files.load_model(Path(file))
    if is_pool(model):
        raise InputError(f"{file} is a whole pool. Save each of its `members` to a file, and name those.")
    classes = declared_classes(model)
    if classes not in (None, len(dataset.classes)):
        raise InputError(f"{file} gives {classes} classes, and the data has {len(dataset.classes)}.")
    member = dataset.modality.adapter.as_member(model, dataset.train.x, dataset.train.y, config.threat.range)
    return model_files.to_bytes(member)


def job_for(
    config: Config, dataset: Dataset, slot: int, serial: int, seed: int, imports: Sequence[str]
) -> MemberJob:
    architecture, is_member = architecture_at(config, slot), slot != UNDEFENDED
    modality, train, validation = dataset.modality, dataset.train, dataset.validation
    settings = config.training if is_member else config.training.model_copy(update={"method": "plain"})
    if config.data.partition and is_member:
        # Its checkpoint, vocabulary and word swaps come from its own rows too.
        train = validation = partition(train, config.data, config.pool.n, slot)
        modality = modality.fitted_on(train.x, train.y)
    elif config.data.partition:
        # The epochs were chosen for a partition, and would take n times as long on all the data.
        settings = settings.model_copy(update={"effort": settings.effort * min(1, 4 / config.pool.n)})
    return MemberJob(
        name=member_name(slot, serial, architecture),
        architecture=architecture,
        modality=modality,
        classes=len(dataset.classes),
        train=train,
        validation=validation,
        threat=config.threat,
        settings=settings,
        seed=(seed, serial - UNDEFENDED),
        keyed=config.pool.keyed and is_member,
        shared_encoder=config.pool.shared_encoder,
        network=adapted(architecture, config, dataset) if is_model_file(architecture) else None,
        imports=tuple(imports),
    )
