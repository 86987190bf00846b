"""Loads a run's members and data, and fits its threshold, flag and calibration on the validation data."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras

from mtd_tf.core.errors import InputError
from mtd_tf.core.files import write_atomically
from mtd_tf.core.progress import log
from mtd_tf.data.labels import class_number
from mtd_tf.defense.calibration import Decision
from mtd_tf.defense.member import BackboneMember, cut_after
from mtd_tf.defense.voting import RandomSubsetVotingModel
from mtd_tf.modalities.catalog import named_modality
from mtd_tf.modalities.loading import Dataset, make_dataset, read_for_splitting
from mtd_tf.modalities.model_files import load_model
from mtd_tf.runs.config.sections import Config, modality_of
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.runs.store.manifest import MemberRecord, Pool
from mtd_tf.training.model_files import is_same_network, network_file

_MOST_LOGITS = 20_000_000


def load(run: str | Path, *, k: int | None = None) -> RandomSubsetVotingModel:
    """Loads a run's pool as a `RandomSubsetVotingModel`, with its threshold, flag and calibration.

    Args:
        run: The run folder.
        k: How many members vote. `None`: as in the run's config. Another k refits those on the validation data.

    Example:

    >>> mtd_tf.load("saved_models/digits", k=1).k
    1
    """
    folder = RunFolder.open(run)
    config = folder.config({} if k is None else {"pool.k": k})
    return load_pool(folder, config, scored=folder.manifest().pool.decision is not None)


def load_pool(
    folder: RunFolder, config: Config, pool: Pool | None = None, *, scored: bool = False
) -> RandomSubsetVotingModel:
    """The pool as `config` has it answer. Unless its decision is stored, that is fitted if needed or `scored`."""
    manifest = folder.manifest()
    pool = pool or manifest.pool
    model = bare_pool(folder, config, pool)
    if is_current(pool, config, manifest.classes):
        return model.with_decision(pool.decision)
    if scored and pool.decision is None:
        log.info("This run has no stored calibration. To store one, run: %s", resume_command(folder))
    if not (scored or config.served()):
        return model
    try:
        dataset = load_data(folder, config, pool)
    except InputError as error:  # A pool that needs a fit only for its scores still gives labels.
        if config.served():
            raise InputError(
                f"A new threshold, flag or score is fitted on the run's validation data. {error}"
            ) from None
        log.warning("There are no scores, since they are calibrated on the run's validation data. %s", error)
        return model
    return fitted(model, config, dataset)


def with_decision(folder: RunFolder, config: Config, pool: Pool, dataset: Dataset) -> Pool:
    """`pool`, with the decision that `config` asks for."""
    if is_current(pool, config, dataset.classes):
        return pool
    return pool.with_decision(fitted(bare_pool(folder, config, pool), config, dataset).decision)


def bare_pool(folder: RunFolder, config: Config, pool: Pool | None = None) -> RandomSubsetVotingModel:
    """The members as they were trained, with no threshold."""
    manifest = folder.manifest()
    records = (pool or manifest.pool).members
    if len(records) < config.pool.n:
        raise InputError(
            f"{folder.path} has {len(records)} of its {config.pool.n} members. "
            f"To finish it, run: {resume_command(folder)}"
        )
    members = [load_member(folder, record) for record in records]
    if (whole := (pool or manifest.pool).backbone) is not None:
        backbone = load_member(folder, whole, up_to=str(config.pool.backbone))
        names = [Path(record.file).stem for record in records]
        members = [BackboneMember(backbone, *pair) for pair in zip(members, names, strict=True)]
    modality = modality_of(config)
    return RandomSubsetVotingModel(
        members,
        config.pool.k,
        runoff=config.pool.runoff,
        class_names=manifest.classes,
        threat=config.threat.model_dump(mode="json"),
        modality={
            "name": modality.name,
            "settings": modality.settings.model_dump(mode="json"),
            "benign": config.audit.benign,
        },
    )


def load_member(folder: RunFolder, record: MemberRecord, up_to: str | None = None) -> keras.Model:
    """Loads a stored model, once for each `folder`. Of a backbone it keeps the layers `up_to` that name."""
    path, key = folder.path / record.file, (record.file, record.sha256)
    if key not in folder.models:
        if not folder.is_intact(record):
            raise InputError(
                f"{path} is missing or damaged. To train it again, run: {resume_command(folder)}"
            )
        model = load_model(path)
        folder.models[key] = model if up_to is None else cut_after(model, up_to).backbone
    return folder.models[key]


def keep_network(folder: RunFolder, model: Any) -> None:
    """Copies a network from memory into the run folder. A run that has members keeps the copy that they came from."""
    content, path = network_file(model), folder.network_copy
    folder.claim()
    with folder.locked():
        manifest = folder.manifest() if folder.exists() else None
        is_ours = manifest is None or str(path) in manifest.networks
        if manifest is not None and manifest.pool.records:
            if not (is_ours and path.is_file() and is_same_network(content, path.read_bytes())):
                raise InputError(
                    f"{folder.path} was trained from another network, or from other weights. Nothing was changed. "
                    f"Choose a new folder with --out, or go on with this one: {resume_command(folder)}"
                )
        elif path.exists() and not is_ours:
            raise InputError(f"{path} is in the way of the run's copy of your network. Move it.")
        else:
            folder.hide_from_git()
            write_atomically(path, content)


def resume_command(folder: RunFolder) -> str:
    source = folder.manifest().pool.source
    data = [] if source == folder.config().data.source else ["--data", str(folder.path / source)]
    return shlex.join(["mtd-tf", "train", str(folder.path / "config.yaml"), *data, "--out", str(folder.path)])


def load_data(folder: RunFolder, config: Config, pool: Pool | None = None) -> Dataset:
    """Reads the data that a pool was trained on, once for each `folder`. Refuses data that has changed since."""
    manifest = folder.manifest()
    pool = pool or manifest.pool
    if (kept := folder.datasets.get(pool.fingerprint)) is not None:
        modality = kept.modality.with_benign(config.audit.benign, kept.classes)
        return kept if modality.benign == kept.modality.benign else replace(kept, modality=modality)
    source = pool.source if named_modality(pool.source) else folder.path / pool.source
    dataset = reread(config, source, manifest.classes)
    if dataset.fingerprint != pool.fingerprint:
        raise InputError(
            f"{source} has changed since {folder.path} was trained, so its test rows may have been trained on. "
            "Restore it, or give other data with --data."
        )
    folder.datasets[pool.fingerprint] = dataset
    return dataset


def reread(config: Config, source: Any, classes: Sequence[str]) -> Dataset:
    """Reads data in the form and with the classes of a resolved config."""
    stored = replace(modality_of(config), classes=classes)
    modality, rows = read_for_splitting(source, config.data, lambda name: stored)
    return make_dataset(modality.with_benign(config.audit.benign, classes), rows, config.data, classes)


def is_current(pool: Pool, config: Config, classes: list[str]) -> bool:
    """Whether the pool's stored decision is the one that `config` asks for."""
    if pool.decision is None:
        return False
    stored, asked = Decision(**pool.decision), config.decision
    benign = None if asked.false_alarms is None else class_number(config.audit.benign or "", classes)
    fitted_for = stored.k, stored.false_alarms, stored.review, stored.readings[0].benign
    return fitted_for == (config.pool.k, asked.false_alarms, asked.review, benign)


def fitted(model: RandomSubsetVotingModel, config: Config, dataset: Dataset) -> RandomSubsetVotingModel:
    rows = dataset.validation.sample(_MOST_LOGITS // (len(model.members) * len(dataset.classes)))
    return model.calibrated(rows.x, rows.y, benign=dataset.modality.benign, **config.decision.model_dump())
