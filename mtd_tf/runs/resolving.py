"""Reads a config's data, and fills in everything that depends on it."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mtd_tf.datasets.labels import classes_for_outputs
from mtd_tf.datasets.loading import make_dataset, read_rows
from mtd_tf.datasets.settings import named_modality
from mtd_tf.datasets.splits import Dataset
from mtd_tf.defense.classifiers import declared_classes
from mtd_tf.modalities import registry
from mtd_tf.modalities.base import Modality
from mtd_tf.progress import log
from mtd_tf.runs.config import Config, is_model_file
from mtd_tf.runs.config_text import commented
from mtd_tf.runs.loading import Overrides, load_config, merged, validated
from mtd_tf.training.model_files import load_model

_ROWS_TO_SEE = 150_000


def network_files(config: Config) -> list[str]:
    """The user's own `.keras` files that the config names."""
    pool = config.pool
    files = [*pool.members, *filter(is_model_file, pool.architectures or []), *filter(None, [pool.baseline])]
    return list(dict.fromkeys(files))


def network_hashes(config: Config) -> dict[str, str]:
    return {file: hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in network_files(config)}


def modality_of(config: Config) -> Modality:
    assert config.modality is not None
    return registry.modality(config.modality, getattr(config, config.modality))


def reread(config: Config, source: Any, classes: Sequence[str]) -> Dataset:
    """Data in the form and with the classes of a resolved config."""
    return make_dataset(
        *read_rows(source, config.data, lambda name: modality_of(config)), config.data, classes
    )


def resolve(config: Config, in_memory: Any = None) -> tuple[Config, Dataset]:
    """The config with nothing left to infer, and its data."""
    network = next((load_model(Path(file)) for file in network_files(config)), None)

    def modality_for(name: str) -> Modality:
        modality = registry.modality(name, getattr(config, name))
        return modality if network is None else registry.modality(name, modality.settings_for(network))

    source = config.data.source if in_memory is None else in_memory
    modality, rows = read_rows(source, config.data, modality_for)
    assert rows.labels is not None
    outputs = None if network is None else declared_classes(network)
    dataset = make_dataset(
        modality, rows, config.data, classes_for_outputs(rows.labels, outputs) if outputs else None
    )

    counts = np.bincount(dataset.train.y)
    general = {
        "epochs": int(np.clip(math.ceil(_ROWS_TO_SEE / len(dataset.train)), 3, 100)),
        "balance": 0.5 if counts.max() > 4 * counts[counts > 0].min() else 0.0,
    }
    defaults = merged({"training": general}, modality.defaults(dataset.train.x, dataset.train.y))
    given = config.model_dump(exclude_unset=True, exclude_none=True)
    found = {"data": {"modality": modality.name, "label": dataset.label_column}}
    values = merged(merged(defaults, given), found) | {modality.name: modality.settings.model_dump()}
    values = merged(values, {"pool": {"n": config.pool.n, "k": config.pool.k}})
    return validated(Config, values), dataset


def announce(config: Config, dataset: Dataset) -> None:
    """Says what was read and inferred. Building the threat here also checks it before any training."""
    threat = dataset.modality.threat(config.threat, dataset.train.x)
    source = config.data.source if named_modality(config.data.source) else Path(config.data.source).name
    classes = ", ".join(dataset.classes[:12]) + (", ..." if len(dataset.classes) > 12 else "")
    column = f" in column {dataset.label_column!r}" if dataset.label_column else ""
    method = {"plain": "trained plainly", "pgd": "hardened by PGD training", "trades": "hardened by TRADES"}
    sizes = (f"{len(split):,}" for split in (dataset.train, dataset.validation, dataset.test))
    pool = config.pool
    log.info("Data     %s: %s", source, dataset.modality.summary())
    log.info("Classes  %d%s: %s", len(dataset.classes), column, classes)
    log.info("Split    %s train, %s validation, %s test", *sizes)
    log.info("Threat   the attacker may %s", threat.describe())
    log.info(
        "Pool     %d of %d%s members vote, %s",
        pool.k,
        pool.n,
        " keyed" * pool.keyed,
        method[config.training.method],
    )


def init(
    config: Any = None, *, data: str | Path | None = None, label: str | None = None, overrides: Overrides = ()
) -> str:
    """A commented config to start from. With `data`, it holds what was inferred from that data."""
    loaded = load_config(config, data=data, label=label, overrides=overrides)
    if data is not None:
        loaded, dataset = resolve(loaded)
        announce(loaded, dataset)
    return commented(loaded)
