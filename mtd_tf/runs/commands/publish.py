"""`mtd-tf export` and `mtd-tf rollback`: publish a run's pool, and keep the record of its versions."""

import hashlib
import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.core import inputs
from mtd_tf.core.confusion import beats_majority, confusion, rare_classes
from mtd_tf.core.errors import InputError, Refused
from mtd_tf.core.inputs import Inputs
from mtd_tf.core.progress import log
from mtd_tf.core.saved_models import CLASSES_FILE
from mtd_tf.defense.classifiers import as_tensors, input_spec
from mtd_tf.defense.voting import RandomSubsetVotingModel
from mtd_tf.modalities.guessing import for_model
from mtd_tf.modalities.image import IMAGE
from mtd_tf.modalities.image.settings import ImageSettings
from mtd_tf.runs.config.loading import Overrides
from mtd_tf.runs.config.sections import Config, modality_of
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.runs.store.manifest import Manifest, Pool, Version
from mtd_tf.runs.store.models import load_data, load_pool
from mtd_tf.runs.store.ownership import DEFAULT_BASE, check_may_supersede, holds, last_base, mark_for
from mtd_tf.serving.export import as_pool, publish_model
from mtd_tf.serving.instructions import VERSION_REQUEST, offer_request, request_text
from mtd_tf.serving.versions import MARK_FILE, newest_version
from mtd_tf.training.model_files import import_modules


def export(
    model: keras.Model,
    base: str | Path,
    class_names: Sequence[str] | None = None,
    *,
    pixel_range: tuple[float, float] | None = None,
    outputs: Sequence[str] = (),
    validation: Any = None,
    force: bool = False,
) -> Path:
    """Writes `base/<next number>/`, a SavedModel for TF Serving.

    The new version is checked against `model` before it appears, and it appears whole. Whoever could read the
    version before can read it; a first version is private to its owner.

    Args:
        model: A voting model, or one Keras classifier.
        base: The folder that TF Serving watches.
        class_names: The labels to serve. `None`: the model's own names, or else the class numbers.
        pixel_range: For members that take images as floats: the export refuses values outside it.
        outputs: `"unsure"` or `"scores"`, besides the label. They help an attacker. Scores need a `calibrated` pool.
        validation: Clean inputs that no member was trained on, as the model takes them. They calibrate the
            `ProbeDetector`. Without them, the version cannot be watched.
        force: Supersede a version that a run or another program published.

    Returns:
        The new version's folder.

    Example:

    >>> mtd_tf.export(mtd_tf.load("saved_models/digits"), "models/digits").name
    '1'
    """
    if pixel_range is None:
        modality = for_model(as_pool(model))
    else:
        modality = IMAGE.with_settings(ImageSettings(range=pixel_range))

    def check_base(number: int) -> None:
        live = newest_version(Path(base))
        if live and not force and ((live / MARK_FILE).exists() or not (live / CLASSES_FILE).exists()):
            raise InputError(
                f"{live} was published by a run or another program. A new version would take its place, so "
                "nothing was published. Choose another folder, or give force=True to replace it."
            )

    if validation is not None:
        validation = tf.nest.map_structure(np.asarray, as_pool(model).as_inputs(validation))
        if inputs.count(validation) < 20:
            raise InputError(f"`validation` needs at least 20 inputs. Received: {inputs.count(validation)}")
    return publish_model(
        model,
        Path(base),
        class_names,
        modality=modality,
        outputs=outputs,
        validation=validation,
        announce=check_base,
    )


def publish(
    run: str | Path | RunFolder,
    *,
    to: str | Path | None = None,
    force: bool = False,
    overrides: Overrides = (),
    imports: Sequence[str] = (),
) -> Path:
    """Exports a run's pool as the next version of a SavedModel, for TF Serving.

    Args:
        run: The run folder.
        to: The folder that TF Serving watches. `None`: `serving` in the run folder.
        force: Export a pool that is no better than the majority class, and supersede another model under `to`.
        overrides: Config values, such as `{"decision.false_alarms": 0.01}`. The run keeps the k, threshold, flag
            and outputs that it exports.
        imports: Trusted modules that define custom layers.

    Returns:
        The new version's folder.

    Example:

    >>> mtd_tf.publish("saved_models/digits", to="models/digits").name
    '1'
    """
    import_modules(imports)
    folder = RunFolder.open(run)
    with folder.locked():
        manifest, config = settled(folder), folder.config(overrides)
        if manifest.leaked:
            replace = shlex.join(["mtd-tf", "rotate", str(run), "--leaked"])
            advice = retraining_advice(folder) if config.data.partition else f"Replace it: {replace}"
            raise InputError(f"This pool has leaked, so it is not exported. {advice}")
        chosen = to or config.export.to
        base = DEFAULT_BASE if chosen is None else str(Path(chosen).resolve())
        if chosen is not None and Path(base).resolve() == (folder.path / DEFAULT_BASE).resolve():
            base = DEFAULT_BASE
        check_may_supersede(folder, base, force=force)
        model = load_pool(folder, config, scored=manifest.pool.decision is not None)
        check_beats_majority(folder, config, model, force=force)
        return publish_pool(folder, config, manifest.pool, model, base, force=force)


def retraining_advice(folder: RunFolder) -> str:
    """How to replace a pool that cannot be rotated."""
    manifest, new = folder.manifest(), f"{folder.path.absolute()}-new"
    bases = dict.fromkeys(str(folder.path / version.base) for version in manifest.versions)
    commands = [
        ["train", str(folder.path / "config.yaml"), "--set", "seed=null", "--out", new],
        *(["export", new, "--to", base, "--force"] for base in bases),
    ]
    lines = (f"  {shlex.join(['mtd-tf', *command])}" for command in commands)
    return "\n".join(["Train a new pool from a new seed, and export it where this one went:", *lines])


def publish_pool(
    folder: RunFolder,
    config: Config,
    pool: Pool,
    model: RandomSubsetVotingModel,
    base: str,
    real_inputs: Inputs = None,
    *,
    force: bool = False,
) -> Path:
    """Publishes `model` and makes `pool` the run's live pool. The rename of the export decides both."""
    modality, spec = modality_of(config), input_spec(model)
    used = max((version.number for version in folder.manifest().versions if version.base == base), default=0)
    signature = modality.serving.signatures(spec)["serving_default"]
    train, validation = _known_inputs(folder, config, pool)
    request = request_text(signature.request(modality.serving.example_input(spec, train)))

    def announce(number: int) -> None:
        check_may_supersede(folder, base, force=force)  # Again, now that no other command can publish here.
        offer_request(folder.path / base, request)
        decided = pool.with_decision(model.decision)
        version = Version(base=base, number=number, k=model.k, pool=decided, served=config.served())
        folder.commit(folder.manifest(), publishing=version)

    version = publish_model(
        model,
        folder.path / base,
        modality=modality,
        outputs=config.export.outputs,
        real_inputs=real_inputs,
        validation=validation,
        extra_files={MARK_FILE: json.dumps(mark_for(folder, pool)), VERSION_REQUEST: request},
        announce=announce,
        after=used,
    )
    settled(folder)
    return version


def _known_inputs(folder: RunFolder, config: Config, pool: Pool) -> tuple[Inputs, Inputs]:
    """The training and the validation inputs, each `None` if there are none."""
    try:
        data = load_data(folder, config, pool)
    except InputError as error:
        log.warning("This version cannot be watched for probing, which needs the validation data. %s", error)
        return None, None
    return data.train.x, data.validation.x if len(data.validation) else None


def settled(folder: RunFolder) -> Manifest:
    """The manifest, after recording or forgetting an export that was under way. Call it under the lock."""
    manifest = folder.manifest()
    version = manifest.publishing
    if version is None:
        return manifest
    if not holds(folder, version):
        return folder.commit(manifest, publishing=None)
    changes: dict[str, Any] = {"publishing": None, "versions": [*manifest.versions, version]}
    before, served, report = folder.config(), folder.config(version.overrides), folder.report()
    audited = (report["k"], report.get("served", {})) if report else (before.pool.k, before.served())
    is_other_pool = version.pool.members != manifest.pool.members
    if is_other_pool or (report and audited != (version.k, version.served)):
        folder.retire_report(_report_subject(manifest.pool, before, *audited))
    # What `load`, `predict` and `evaluate` use must be what is served.
    if served != before:
        folder.write_config(served)
    if is_other_pool:
        changes |= {"pool": version.pool, "candidate": None, "leaked": False}
    else:
        changes["pool"] = manifest.pool.with_decision(version.pool.decision)
    manifest = folder.commit(manifest, **changes)
    folder.restore_report(_report_subject(version.pool, served, version.k, version.served))
    if report and not folder.report():
        if audited[0] != version.k:
            log.warning("The run's report was for k = %d. Audit it again at k = %d.", audited[0], version.k)
        elif audited[1] != version.served:
            log.warning("The run's report was for another threshold, flag or outputs. Audit it again.")
    return manifest


def _report_subject(pool: Pool, config: Config, k: int, served: dict[str, Any]) -> str:
    """A hash of all that a run's report describes."""
    members, threat = [record.sha256 for record in pool.records], config.threat.model_dump(mode="json")
    facts = [members, pool.fingerprint, threat, config.audit.benign, k, served]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def check_beats_majority(
    folder: RunFolder, config: Config, model: RandomSubsetVotingModel, *, force: bool
) -> None:
    """Measures the pool on the run's clean test split. Where that data is gone, the run's report decides."""
    try:
        test = load_data(folder, config).test
    except InputError as error:
        if force:
            return
        is_useful = _as_reported(folder, error)
    else:
        names = folder.manifest().classes
        classes = len(names)
        matrix = np.zeros((classes, classes))
        for rows in inputs.batches(len(test), inputs.batch_size(test.x, 4096)):
            labels = model.member_labels(as_tensors(inputs.take(test.x, rows)))
            matrix += confusion(model.rule.odds(labels, classes), test.y[rows])
        is_useful = beats_majority(matrix)
        if rare := ", ".join(names[label] for label in rare_classes(np.bincount(test.y))):
            log.info(
                "The check of the macro-recall leaves out %s, with too few test inputs to judge by", rare
            )
    if is_useful:
        return
    fault = "On its test data this pool is not measurably better than always answering the commonest class"
    if not force:
        raise Refused(
            f"{fault}, so it was not exported. Check the labels, give it more data, or lower threat.epsilon. "
            "To export it all the same, add --force."
        )
    log.warning("%s.", fault)


def _as_reported(folder: RunFolder, missing: InputError) -> bool:
    report = folder.report()
    if report is None:
        raise InputError(
            "Before an export, the pool is checked against always answering the commonest class. That needs "
            f"its data or a report, or --force to go without. {missing}"
        )
    if "beats_majority" in report:
        return bool(report["beats_majority"])
    return beats_majority(np.array(report["metrics"]["clean"]["confusion"]))


def rollback(run: str | Path, *, force: bool = False, imports: Sequence[str] = ()) -> Path:
    """Publishes the pool that was live before, under a higher number, since TF Serving serves the highest.

    The run goes back to that pool too, with its k, threshold, flag, outputs and report. A second rollback goes
    back further, and never to a leaked version.

    Args:
        run: The run folder.
        force: Supersede a version that another run or program has published since.
        imports: Trusted modules that define custom layers.

    Returns:
        The new version's folder.

    Example:

    >>> versions = [mtd_tf.publish("saved_models/digits", overrides={"pool.k": k}) for k in (1, 2)]
    >>> mtd_tf.rollback("saved_models/digits").name
    '3'
    """
    import_modules(imports)
    folder = RunFolder.open(run)
    with folder.locked():
        manifest = settled(folder)
        if not manifest.versions:
            raise InputError(f"{run} has not been exported, so there is nothing to roll back.")
        live = manifest.versions[-1]
        served = live.pool.members, live.overrides
        same = [v for v in manifest.versions if (v.pool.members, v.overrides) == served]
        earlier = [v for v in manifest.versions if v not in same and v.state == "published"]
        if not earlier:
            raise InputError(
                f"{run} has no earlier pool to go back to. Leaked, withdrawn and pruned ones do not count."
            )
        config = folder.config(earlier[-1].overrides)
        base = last_base(folder, config, force=force)
        check_may_supersede(folder, base, force=force)
        model = load_pool(folder, config, earlier[-1].pool)
        versions = [v.with_values(state="withdrawn") if v in same else v for v in manifest.versions]
        folder.commit(manifest, versions=versions)
        return publish_pool(folder, config, earlier[-1].pool, model, base, force=force)
