"""From a config to the orders for its members."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from mtd_tf.datasets.splits import Dataset
from mtd_tf.defense.classifiers import declared_classes
from mtd_tf.errors import InputError
from mtd_tf.runs.config import Config, is_model_file
from mtd_tf.training import model_files
from mtd_tf.training.member import Order

BASELINE = -1
"""The slot and serial of the undefended model."""


def architecture_at(config: Config, slot: int) -> str:
    """A ready member's file, or what to train. The undefended model has the first architecture."""
    ready, architectures = config.pool.members, config.pool.architectures or []
    if slot == BASELINE:
        return config.pool.baseline or architectures[0]
    return ready[slot] if slot < len(ready) else architectures[(slot - len(ready)) % len(architectures)]


def is_ready(config: Config, slot: int) -> bool:
    return config.pool.baseline is not None if slot == BASELINE else slot < len(config.pool.members)


def needs_baseline(config: Config) -> bool:
    """Whether the first member cannot stand for the undefended model."""
    trains = len(config.pool.members) < config.pool.n
    return config.pool.baseline is not None or (
        trains and (config.pool.keyed or config.training.method != "plain")
    )


def short_name(architecture: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "_", Path(architecture).stem)[:40]


def member_name(serial: int, architecture: str) -> str:
    return "undefended" if serial == BASELINE else f"{serial:03d}_{short_name(architecture)}"


def adapted(file: str, config: Config, dataset: Dataset) -> bytes:
    """A user's network behind the run's raw input, as a `.keras` file."""
    model = model_files.load_model(Path(file))
    classes = declared_classes(model)
    if classes not in (None, len(dataset.classes)):
        raise InputError(f"{file} gives {classes} classes, and the data has {len(dataset.classes)}.")
    return model_files.to_bytes(
        dataset.modality.adapt(model, dataset.train.x, dataset.train.y, config.threat.range)
    )


def order_for(
    config: Config, dataset: Dataset, *, slot: int, serial: int, seed: int, imports: Sequence[str]
) -> Order:
    architecture, is_member = architecture_at(config, slot), slot != BASELINE
    return Order(
        name=member_name(serial, architecture),
        architecture=architecture,
        modality=dataset.modality,
        classes=len(dataset.classes),
        train=dataset.train,
        validation=dataset.validation,
        threat=config.threat,
        settings=config.training if is_member else config.training.model_copy(update={"method": "plain"}),
        seed=(seed, serial - BASELINE),
        slot=max(slot, 0),
        keyed=config.pool.keyed and is_member,
        shared_encoder=config.pool.shared_encoder,
        network=adapted(architecture, config, dataset) if is_model_file(architecture) else None,
        imports=tuple(imports),
    )
