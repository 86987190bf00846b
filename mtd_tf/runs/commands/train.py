"""`mtd-tf train`: fills a run folder with members, and resumes where it stopped."""

import secrets
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import keras
import numpy as np

from mtd_tf.core.errors import InputError
from mtd_tf.core.files import write_atomically
from mtd_tf.core.progress import duration, each_message_once, log, shown
from mtd_tf.core.threads import stop_if_interrupted
from mtd_tf.data.arrays import packed, write_npz
from mtd_tf.defense.calibration import check_enough
from mtd_tf.defense.classifiers import input_spec, network_of
from mtd_tf.modalities.loading import Dataset
from mtd_tf.runs.commands import member_jobs
from mtd_tf.runs.config.loading import Overrides, load_config, merged, nested, read_yaml, validated
from mtd_tf.runs.config.resolving import (
    announce,
    config_for,
    network_hashes,
    refuse_inferred,
    resolve,
    states_any,
)
from mtd_tf.runs.config.sections import Config, is_model_file, modality_of
from mtd_tf.runs.store.folder import DEFAULT_PARENT, NETWORK_COPY, RunFolder
from mtd_tf.runs.store.manifest import BACKBONE, UNDEFENDED, Manifest, MemberRecord, Pool
from mtd_tf.runs.store.models import keep_network, with_decision
from mtd_tf.threats.settings import NO_STORED_TRANSFORMS
from mtd_tf.training.callbacks import checked, jobs_for
from mtd_tf.training.member import MemberJob, check_cut
from mtd_tf.training.model_files import holds_hardened, import_modules
from mtd_tf.training.parallel import Workers, announce_device, train_all

_NEW_FOLDER = "Nothing was changed. Choose a new folder with --out, or delete this one."


def train(
    config: Any = None,
    *,
    data: Any = None,
    label: str | None = None,
    model: str | Path | keras.Model | None = None,
    out: str | Path | None = None,
    overrides: Overrides = (),
    jobs: int | None = None,
    scheduler: str | None = None,
    imports: Sequence[str] = (),
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    transforms: None = None,
) -> Path:
    """Trains a pool. If its run folder exists, only the missing members are trained.

    Args:
        config: A preset's name, a YAML file, a mapping or a `Config`.
        data: In place of the config's data: a path, `(x, y)`, a DataFrame or a `tf.data.Dataset`. Data from
            memory is copied into the run folder, where later commands find it.
        label: The column that holds the class.
        model: The network to build the pool from: a `.keras` file, a Keras model or a `Hardened`. A model in memory
            is left as it is, and copied into the run folder.
        out: The run folder. `None`: `saved_models/<name>`.
        overrides: Single config values, such as `{"pool.k": 3}`.
        jobs: How many members train at once. `None`: one per core.
        scheduler: The address of a Dask scheduler to train on.
        imports: Trusted modules that define custom layers.
        callbacks: Keras callbacks, which see each member in turn, with a tenth of its training as an epoch.
            `TensorBoard` and `CSVLogger` write a log per member. With one of your own, members train in this process.
        transforms: Refused, since a run folder cannot hold functions. Give them to `Hardened`, and call its `fit`.

    Returns:
        The run folder.

    Example:

    >>> mtd_tf.train("config.yaml", out="saved_models/mine", jobs=1).name
    'mine'
    """
    refuse_transforms(transforms)
    import_modules(imports)
    loaded, in_memory = training_config(config, data, label=label, model=model, out=out, overrides=overrides)
    return train_run(loaded, out, Workers(jobs, scheduler, imports), in_memory, callbacks).path


def refuse_transforms(transforms: Any) -> None:
    if transforms:
        raise InputError(NO_STORED_TRANSFORMS)


def training_config(
    config: Any, data: Any, *, label: str | None, model: Any, out: str | Path | None, overrides: Overrides
) -> tuple[Config, Any]:
    """As `config_for`. A `model` in memory is copied into the run folder, and the config names that file."""
    read = partial(config_for, config, data, label=label)
    if model is None or isinstance(model, str | Path):
        return read(model=model, overrides=overrides)
    stated, _ = read(model=NETWORK_COPY, overrides=overrides)
    folder = RunFolder(out or DEFAULT_PARENT / stated.name)
    overrides = merged({"threat": _threat_of(model, stated)}, nested(overrides))
    loaded = read(model=folder.network_copy, overrides=overrides)
    keep_network(folder, model)
    return loaded


def _threat_of(model: Any, config: Config) -> dict[str, Any]:
    """The threat of a `Hardened`, unless the config has a budget. A run reads flat rows as a table, in another unit."""
    stated, network = config.threat.model_fields_set, network_of(model)
    spec = None if network is model else input_spec(network)
    if spec is None or spec.shape.rank < 3 or {"epsilon", "norm"} & stated:
        return {}
    return {key: value for key, value in model.get_config()["threat"].items() if key not in stated}


@shown()
@each_message_once()
def train_run(
    config: Config,
    out: str | Path | None,
    workers: Workers,
    in_memory: Any = None,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
) -> RunFolder:
    """Does the work of `train`. The folder that it returns still holds the data and the members, for a next step."""
    callbacks = checked(callbacks)
    workers = replace(workers, jobs=jobs_for(callbacks, workers.jobs, workers.scheduler))
    import_modules(workers.imports)
    folder = RunFolder(out or DEFAULT_PARENT / config.name)
    loaded = validated(Config, folder.with_earlier_settings(config.model_dump(exclude_unset=True)))
    resumes = folder.exists() and bool(folder.manifest().pool.records)
    if resumes and loaded.threat.epsilon is None:
        loaded = _with_stored_budget(loaded, folder)
    if resumes and not (loaded.pool.architectures or loaded.pool.members):
        loaded = _with_stored_choice(loaded, folder)
    resolved, dataset = resolve(loaded, in_memory, folder.manifest().classes if resumes else ())
    if resolved.data.partition:
        refuse_inferred(loaded, resolved)
    if resumes:
        _refuse_changes(folder, resolved, dataset)
    announce(resolved, as_trained(folder, resolved, dataset) if resumes else dataset)
    announce_device(workers.scheduler)
    check_enough(dataset.validation.y, dataset.modality.benign, **resolved.decision.model_dump())
    folder.claim()
    with folder.locked():
        resolved, manifest = _start_or_resume(folder, resolved, dataset, from_memory=in_memory is not None)
        serials = _missing_serials(folder, resolved, manifest.pool)
        if serials:
            member_jobs.check_networks(resolved, dataset)
            folder.retire_report()
        assert resolved.seed is not None
        # The run's seed made only its first pool, and may have leaked since.
        is_first_pool = all(serial == slot for slot, serial in serials.items())
        seed = resolved.seed if is_first_pool else secrets.randbits(128)
        made = make_members(folder, resolved, dataset, manifest.pool, serials, seed, workers, callbacks)
        for record in made:
            manifest = folder.commit(manifest, pool=manifest.pool.with_record(record))
        folder.commit(manifest, pool=with_decision(folder, resolved, manifest.pool, dataset))
    if in_memory is None:  # Otherwise the run's copy counts, as it will for every later command.
        folder.datasets[dataset.fingerprint] = dataset
    return folder


def _with_stored_budget(config: Config, folder: RunFolder) -> Config:
    """A run keeps its budget, where a new one would get another default."""
    stored = read_yaml(folder.path / "config.yaml").get("threat") or {}
    if stored.get("norm") != config.threat.norm:
        return config
    return load_config(config, overrides={"threat.epsilon": stored.get("epsilon")})


def _with_stored_choice(config: Config, folder: RunFolder) -> Config:
    """A run keeps what its trial chose, where a new trial might choose otherwise."""
    stored = folder.config()
    keys = modality_of(stored).builder.trial_keys
    if states_any(config, keys) or any(map(is_model_file, stored.pool.architectures or [])):
        return config
    return load_config(config, overrides={key: attrgetter(key)(stored) for key in keys})


def _missing_serials(folder: RunFolder, config: Config, pool: Pool) -> dict[int, int]:
    """The serial for each slot whose model is missing or damaged. A new backbone needs new members too."""
    slots = [*range(config.pool.n)]
    if member_jobs.needs_undefended(config):
        slots.append(UNDEFENDED)
    if config.pool.backbone:
        slots.append(BACKBONE)
    serials = {slot: slot for slot in slots} | {record.slot: record.serial for record in pool.records}
    intact = {record.slot for record in pool.records if folder.is_intact(record)}
    if BACKBONE in slots and BACKBONE not in intact:
        intact &= {UNDEFENDED}
    if intact:
        log.info("Resuming: %d of %d models are already trained", len(intact), len(slots))
    return {slot: serial for slot, serial in serials.items() if slot not in intact}


def make_members(
    folder: RunFolder,
    config: Config,
    dataset: Dataset,
    pool: Pool,
    serials: dict[int, int],
    seed: int,
    workers: Workers,
    callbacks: tuple[keras.callbacks.Callback, ...] = (),
) -> Iterator[MemberRecord]:
    """Makes and stores a member for each slot in `serials`, yielding each record as it is ready."""

    def store(slot: int, content: bytes, **facts: Any) -> MemberRecord:
        architecture = member_jobs.architecture_at(config, slot)
        name = member_jobs.member_name(slot, serials[slot], architecture)
        short = member_jobs.short_name(architecture)
        return folder.store(name, content, serial=serials[slot], slot=slot, architecture=short, **facts)

    def job_at(slot: int, backbone: bytes | None) -> MemberJob:
        job = member_jobs.job_for(config, dataset, slot, serials[slot], seed, workers.imports, backbone)
        # A member that gets only some of the rows or features builds its threat from those.
        is_whole = job.train is dataset.train and job.share is None
        threat = dataset.threat(config.threat) if is_whole else job.threat
        return replace(job, threat=threat, callbacks=callbacks)

    if warning := _check_benign(folder, config, dataset):
        log.warning("%s", warning)
    dataset, slots = as_trained(folder, config, dataset), []
    for slot in serials:
        if member_jobs.is_ready(config, slot, serials[slot]):
            file = member_jobs.architecture_at(config, slot)
            make = member_jobs.adapted if slot == UNDEFENDED else member_jobs.ready_member
            content = make(file, config, dataset)
            came_hardened = slot == UNDEFENDED and is_model_file(file) and holds_hardened(Path(file))
            yield store(slot, content, came_hardened=came_hardened)
        else:
            slots.append(slot)
    backbone = pool.backbone
    heads = [slot for slot in slots if slot >= 0 and config.pool.backbone]
    # The slowest job goes first, so that the others run beside it.
    for stage in (sorted(set(slots) - set(heads), key=lambda slot: (slot == UNDEFENDED, slot)), heads):
        shared = (folder.path / backbone.file).read_bytes() if backbone and stage is heads else None
        jobs = [job_at(slot, shared) for slot in stage]
        if BACKBONE in stage:
            check_cut(jobs[stage.index(BACKBONE)], str(config.pool.backbone))
        for done in train_all(jobs, workers):
            seconds = round(done.seconds, 1)
            record = store(stage[done.index], done.content, history=done.history, seconds=seconds)
            backbone = record if record.slot == BACKBONE else backbone
            yield record
            stop_if_interrupted()
            _announce_trained(jobs[done.index].name, record, config)


def _announce_trained(name: str, record: MemberRecord, config: Config) -> None:
    last = record.history[-1]
    robust = last.get("validation_robust_accuracy")
    how = "by intervals" if config.training.method == "interval" else "under a short attack"
    how = "behind the hardest of a few pairs of masks" if config.pool.split == "masks" else how
    attacked = "" if robust is None else f", {robust:.1%} {how}"
    split = "training" if config.data.partition and record.slot != UNDEFENDED else "validation"
    accuracy = f"{split} accuracy {last['validation_accuracy']:.1%}{attacked}"
    log.info("Trained %s in %s: %s", name, duration(record.seconds), accuracy)


def as_trained(folder: RunFolder, config: Config, dataset: Dataset) -> Dataset:
    """`dataset` with the benign class that the members were hardened for. It is `dataset` itself unless the
    config names another class, and the members would then have been trained against another threat."""
    first = dataset.modality.with_benign(folder.trained_benign(folder.manifest()), dataset.classes)
    hardens = config.training.method != "plain" and len(config.pool.members) < config.pool.n
    if not hardens or first.benign == dataset.modality.benign:
        return dataset
    then, now = (each.threat(config.threat, dataset.train.x).exempt for each in (first, dataset.modality))
    return dataset if then == now else replace(dataset, modality=first)


def _check_benign(folder: RunFolder, config: Config, dataset: Dataset) -> str | None:
    """Refuses a benign class that the members were not hardened for. For an exported threshold's, gives a warning."""
    if as_trained(folder, config, dataset) is dataset:
        return None
    manifest = folder.manifest()
    then, now = (
        "no benign class" if name is None else f"the benign class {name!r}"
        for name in (folder.trained_benign(manifest), config.audit.benign)
    )
    change = (
        f"{folder.path} was hardened with {then}, and is not hardened for the threat that goes with {now}."
    )
    # An export with a threshold writes its class into the run's config, and that config must still resume.
    exported = [version.served.get("audit.benign") for version in manifest.versions]
    if config.audit.benign is not None and config.audit.benign in exported:
        return f"{change} To harden it for that, train into a new folder with --out."
    export = shlex.join(["mtd-tf", "export", str(folder.path), "--benign", config.audit.benign or "CLASS"])
    raise InputError(
        f"{change} {_NEW_FOLDER} To keep these members, set audit.benign as it was. To give them a threshold "
        f"all the same: {export} --false-alarms SHARE"
    )


def _refuse_changes(folder: RunFolder, config: Config, dataset: Dataset) -> None:
    """Refuses whatever would have given other members than those that the run has."""
    manifest = folder.manifest()
    folder.check_same(config.trained_with(), manifest.trained_with, _NEW_FOLDER)
    for what, is_same in (
        ("on other data", dataset.fingerprint == manifest.pool.fingerprint),
        ("with another seed", config.seed in (None, folder.config().seed)),
        ("from another version of your .keras file", network_hashes(config) == manifest.networks),
    ):
        if not is_same:
            raise InputError(f"{folder.path} was trained {what}. {_NEW_FOLDER}")
    _check_benign(folder, config, dataset)


def _start_or_resume(
    folder: RunFolder, config: Config, dataset: Dataset, *, from_memory: bool
) -> tuple[Config, Manifest]:
    source = config.data.source
    if from_memory or Path(source) == folder.path.absolute() / "data.npz":
        source = "data.npz"
        config = config.with_values(data=config.data.with_values(source=source))
    manifest = folder.manifest() if folder.exists() else None
    is_taken = manifest is not None and manifest.pool.source != source and (folder.path / source).exists()
    if from_memory and is_taken:
        raise InputError(f"{folder.path / source} is in the way of the run's copy of its data. Move it.")
    # A run that never finished a model holds nothing to protect: its settings may be what stopped it.
    if manifest is not None and manifest.pool.records:
        _refuse_changes(folder, config, dataset)  # Again, now that the folder is locked.
        stored = folder.config()
        seed = stored.seed
        now, before = ((one.pool.k, one.threat, one.audit.benign, one.served()) for one in (config, stored))
        if now != before:
            folder.retire_report()
        manifest = manifest.with_values(pool=manifest.pool.with_values(source=source))
    else:
        seed = secrets.randbits(128) if config.seed is None else config.seed
        pool = Pool(source=source, fingerprint=dataset.fingerprint, may_know_test_rows=dataset.is_test_known)
        settings, networks = config.trained_with(), network_hashes(config)
        manifest = Manifest(classes=dataset.classes, trained_with=settings, networks=networks, pool=pool)
    config = config.with_values(seed=seed)
    folder.write_config(config)
    if from_memory:
        keep_copy(dataset, folder.path / source, config.data.partition_column)
    return config, folder.commit(manifest)


def keep_copy(dataset: Dataset, path: Path, source_column: str | None = None) -> None:
    """Writes data from memory, with its splits, to a `.npz` file."""
    arrays: dict[str, Any] = {}
    for name, split in (("train", dataset.train), ("val", dataset.validation), ("test", dataset.test)):
        arrays |= {f"x_{name}": packed(split.x), f"y_{name}": np.array(dataset.classes)[split.y]}
        if split.sources is not None:
            arrays[f"{source_column}_{name}"] = packed(split.sources)
    write_atomically(path, partial(write_npz, arrays=arrays))
