"""`mtd-tf evaluate`: audits a run folder, a model's file or a URL."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mtd_tf.attacks.base import Attack
from mtd_tf.attacks.catalog import attack_named
from mtd_tf.auditing.engine import run_audit
from mtd_tf.auditing.report import UNDEFENDED, YOUR_HARDENED, YOUR_MODEL, Report, is_partial
from mtd_tf.auditing.task import AuditTask
from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.core.files import read_json, write_atomically
from mtd_tf.core.progress import each_message_once, log
from mtd_tf.data.arrays import packed
from mtd_tf.data.delimited import name_key
from mtd_tf.data.labels import as_text, class_ids
from mtd_tf.data.split_columns import group_names
from mtd_tf.data.splits import Split, split_in_words
from mtd_tf.measuring.settings import EFFORTS
from mtd_tf.modalities.image import IMAGE
from mtd_tf.modalities.loading import Dataset, read_rows, with_class_ids
from mtd_tf.modalities.multi_input.matrix import as_records
from mtd_tf.runs.commands.arguments import checked_audit
from mtd_tf.runs.commands.model_data import labelled_data, source_of
from mtd_tf.runs.config.loading import Overrides, nested, read_threat
from mtd_tf.runs.config.sections import Config, modality_of
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.runs.store.manifest import Pool
from mtd_tf.runs.store.models import load_data, load_member, load_pool
from mtd_tf.subjects.base import Scenario, Subject
from mtd_tf.subjects.catalog import open_subject
from mtd_tf.subjects.intake import read_scenario
from mtd_tf.subjects.network import Network
from mtd_tf.subjects.settings import is_url
from mtd_tf.training.model_files import import_modules
from mtd_tf.training.parallel import announce_device


@each_message_once()
def evaluate(
    subject: str | Path | RunFolder,
    *,
    data: Any = None,
    label: str | None = None,
    split: str = "test",
    threat: str | Path | None = None,
    overrides: Overrides = (),
    attacks: Sequence[Attack | str] = (),
    aim: str | None = None,
    targeted: bool = False,
    target_class: str | None = None,
    out: str | Path | None = None,
    save_examples: str | Path | None = None,
    imports: Sequence[str] = (),
    output: str | int | None = None,
    baseline: Any = None,
    limits: Mapping[str, float] | None = None,
    threshold: float | None = None,
) -> Report:
    """Audits a run folder, a model's file or a URL, and writes `report.json` and `report.html`.

    Args:
        subject: What to audit. A file is a `.keras` file, a SavedModel, or XGBoost's or LightGBM's own.
            A URL names a model of TF Serving's REST API, as in `http://host:8501/v1/models/m`.
        data: Labelled data to attack, as a path or in memory. For a run, the default is its test split.
        label: The column of `data` that holds the class.
        split: `"validation"` audits a run on that split, for choosing settings without touching the test data.
        threat: A YAML file with the keys of the `threat` section, in place of the run's threat.
        overrides: Config values, such as `{"threat.epsilon": 0.2, "audit.effort": "thorough", "pool.k": 5}`.
        attacks: Run only these. `aim`, `targeted` and `target_class` (a name) apply to those given by name.
        out: Where the report goes. By default a full audit of a run's threat and test data becomes its
            report, unless that one is stronger; any other goes to a new folder under the run's `audits/`.
            The result's `folder` says where.
        save_examples: A `.npz` file for the inputs, their labels and the worst change found for each.
        imports: Trusted modules that define custom layers.
        output: For a model file: the name or place of the output that holds the class scores.
        baseline: The model that you run today, to show beside this one on the same inputs and threat: a model's
            file, a URL, or any model that `audit` takes.
        limits: For a URL: `max_queries` (100,000 inputs), `rate` (20 requests a second), `timeout` (30 seconds)
            and `retries` (3).
        threshold: For a file of boosted trees: as in `audit`. The override `decision.false_alarms` sets it instead,
            on the validation rows of `data` if it has any, and otherwise on its test rows.

    Returns:
        A `Report`.

    Example:

    >>> report = mtd_tf.evaluate("saved_models/digits", overrides={"threat.epsilon": 0.2}, out="wider")
    >>> report.epsilon, report.folder.name
    (0.2, 'wider')
    """
    import_modules(imports)
    request = checked_audit(
        subject,
        data=data,
        label=label,
        threat=threat,
        overrides=overrides,
        attacks=attacks,
        aim=aim,
        targeted=targeted,
        target_class=target_class,
        out=out,
        save_examples=save_examples,
        output=output,
        baseline=baseline,
        limits=limits,
        threshold=threshold,
    )
    for name in attacks:
        if isinstance(name, str):
            attack_named(name, aim=aim)
    folder, config, destination = request.folder, request.config, request.destination
    stays_in_run = folder is not None and out is None
    # A report in the run folder must describe the pool that is there when it is written.
    with folder.locked() if folder is not None and stays_in_run else nullcontext():
        current = None if baseline is None else open_subject(baseline, request.limits)
        if folder is not None:
            # An export may have changed the run's config before the lock was taken.
            config = folder.config(overrides, None if threat is None else read_threat(Path(threat)))
            task = _task_of_run(folder, config, data, label, split)
        else:
            model = open_subject(subject, request.limits)
            scenario = _scenario_of_model(model, data, config, output, current, threshold)
            task = AuditTask.of(scenario, config.audit, name=model.name if is_url(subject) else request.name)
        if (nested(overrides).get("threat") or {}).get("epsilon") is not None:
            task.threat.check_uses_epsilon()
        task = task.beside(current, None, config.threat.range)
        wanted = None if target_class is None else int(class_ids(as_text([target_class]), task.classes)[0])
        options: dict[str, Any] = {"aim": aim, "targeted": targeted, "target_class": wanted}
        chosen = [attack_named(name, **options) if isinstance(name, str) else name for name in attacks]
        # A place that cannot be written to should fail now, and not after the audit.
        for place in (destination, Path(save_examples or destination / "x").parent):
            place.mkdir(parents=True, exist_ok=True)
        if not isinstance(subject, RunFolder):  # A command that hands its folder on has said it.
            announce_device()
        log.info("Auditing %s", task.name)
        report = run_audit(task, chosen)
        if folder is not None and stays_in_run:
            is_standard = data is None and split == "test" and not attacks
            destination = _folder_in_run(folder, config, report, is_standard=is_standard)
        report.save(destination)
    if save_examples is not None:
        _write_examples(report, Path(save_examples), is_joined=task.subject.layout is not None)
    return replace(report, folder=destination)


def _write_examples(report: Report, path: Path, *, is_joined: bool) -> None:
    """Several inputs that were attacked as one matrix are saved in the user's form."""
    x, x_adv = map(as_records, (report.x, report.examples)) if is_joined else report.attacked_form
    arrays: Any = {"x": packed(x), "y": report.y, "x_adv": packed(x_adv), "chance": report.chances}
    write_atomically(path, lambda file: np.savez_compressed(file, **arrays))


def _test_part(part: np.ndarray | None, rows: int) -> np.ndarray:
    """The source's test split if it has one, and otherwise all of it."""
    return part == "test" if part is not None and (part == "test").any() else np.ones(rows, bool)


def _groups_kept_from_test(dataset: Dataset) -> set[str]:
    """Those that were trained or validated on, unless the run's test rows share them, as one patient's do."""
    train, validation, test = (
        set() if split.groups is None else set(split.groups) - {""}
        for split in (dataset.train, dataset.validation, dataset.test)
    )
    return set() if train & test else train | validation


def run_task(
    folder: RunFolder, config: Config, dataset: Dataset | None, test: Split, pool: Pool | None = None
) -> AuditTask:
    """The audit of a run's pool on `test`. `dataset` is what it was trained on, if that is at hand."""
    manifest = folder.manifest()
    pool = pool or manifest.pool
    model = load_pool(folder, config, pool)
    subject, classes = Network(model), manifest.classes
    if dataset is None:
        modality, benign = modality_of(config), config.audit.benign
        scenario = Scenario.under(config.threat, subject, modality, classes, test, None, benign)
    else:
        threat = dataset.threat(config.threat).as_stored_in(model)
        scenario = Scenario(subject, dataset.modality, threat, classes, test, dataset.train)
    is_trained = any(record.history for record in pool.members)
    undefended = model.members[0] if is_trained and config.training.method == "plain" else None
    histories = {member.name: kept.history for member, kept in zip(model.members, pool.members, strict=True)}
    return AuditTask.of(
        scenario,
        config.audit,
        name=config.name,
        method=config.training.method if is_trained else None,
        undefended=undefended if pool.undefended is None else load_member(folder, pool.undefended),
        undefended_name=YOUR_HARDENED if pool.undefended and pool.undefended.came_hardened else UNDEFENDED,
        partition=config.data.partition,
        histories=histories,
        served=config.served(),
    )


def _task_of_run(folder: RunFolder, config: Config, data: Any, label: str | None, split: str) -> AuditTask:
    if data is None:
        dataset = load_data(folder, config)
        task = run_task(folder, config, dataset, getattr(dataset, split))
        method = split_in_words(config.data) if split == "test" else "held out of training"
        is_known = folder.manifest().pool.may_know_test_rows
        return replace(task, split=split, split_method=method, is_test_known=is_known)
    settings = config.data.with_values(label=label or config.data.label)
    classes = folder.manifest().classes
    _, rows = read_rows(source_of(data), settings, lambda name: replace(modality_of(config), classes=classes))
    rows, y = with_class_ids(rows, classes)
    columns = {} if rows.details is None else {name_key(name): rows.details[name] for name in rows.details}
    owners = columns.get(name_key(config.data.group)) if config.data.group else None
    patients = None if rows.origins is None else rows.groups
    groups = patients if owners is None else group_names(owners)
    test = Split(rows.x, y, groups=groups, origins=rows.origins, unrounded=rows.unrounded)
    test = test.take(_test_part(rows.part, len(y)))
    try:
        dataset = load_data(folder, config)
    except InputError as error:
        log.warning("Going on without the training data. %s", error)
        return run_task(folder, config, None, test)
    # Each member's checkpoint was chosen on the validation rows, so they flatter it too.
    seen = np.isin(test.hashes, np.concatenate([dataset.train.hashes, dataset.validation.hashes]))
    by_group = ""
    if test.groups is not None and (known := _groups_kept_from_test(dataset)):
        seen |= np.array([name in known for name in test.groups])
        by_group = f", or on their {config.data.group or 'patient'!r}"
    if seen.all():
        raise InputError(
            f"The pool was trained or validated on every one of these inputs{by_group}, so they would flatter it. "
            "Give others."
        )
    if seen.any():
        log.warning("Left out %d inputs that the pool was trained or validated on%s", seen.sum(), by_group)
    return run_task(folder, config, dataset, test.take(~seen))


def _scenario_of_model(
    model: Subject,
    data: Any,
    config: Config,
    output: str | int | None,
    baseline: Subject | None,
    threshold: float | None,
) -> Scenario:
    if has_threshold := bool(threshold or config.decision.false_alarms):
        model.check_takes_threshold()
    x, labels, part, modality = labelled_data(model, data, config)
    has_label = as_text(labels) != ""
    if not has_label.all():
        log.warning("Left out %d rows that have no label", (~has_label).sum())

    def pick(rows: np.ndarray) -> Any:
        rows = rows & has_label
        taken = [inputs.take(one, rows) for one in x] if isinstance(x, list) else inputs.take(x, rows)
        return (taken, labels[rows]) if rows.any() else None

    is_test = _test_part(part, len(labels))
    test, train = pick(is_test), pick(~is_test)
    is_preprocessed = config.image.standardisation is not None and modality in (None, IMAGE.name)
    scenario = read_scenario(
        model,
        test,
        config.threat,
        config.audit.samples,
        benign=config.audit.benign,
        train=train,
        modality=IMAGE.name if is_preprocessed else modality,
        output=output,
        image=config.image if is_preprocessed else None,
        others=[baseline],
    )
    if has_threshold:
        validation = None
        if part is not None and scenario.train is not None:
            validation = scenario.train.take((part == "validation")[~is_test & has_label]) or None
        model.set_threshold(scenario, threshold, config.decision.false_alarms, validation)
    return scenario


def _folder_in_run(run: RunFolder, config: Config, report: Report, *, is_standard: bool) -> Path:
    """The run itself if `report` should become the run's report, and otherwise a new folder inside it.

    Args:
        is_standard: Whether every attack ran, on the run's test split.
    """
    stored = run.config()
    asked, usual = ((each.threat, each.pool.k, each.served()) for each in (config, stored))
    is_usual = is_standard and asked == usual
    if config.audit.benign != stored.audit.benign:  # The benign class can decide which inputs attack.
        is_usual &= stored.audit.benign is None and report.exempt is None
    if is_usual and not _is_stronger(read_json(run.path / "report.json") or {}, report):
        return run.path
    places = (run.path / "audits" / str(number) for number in itertools.count(1))
    place = next(place for place in places if not place.exists())
    log.info("This is not the run's own full audit, or is weaker than the one it has. It goes to %s", place)
    return place


def _is_stronger(stored: dict[str, Any], report: Report) -> bool:
    """Whether a stored audit of the same pool and threat has more effort, samples or sections than `report`."""
    if is_partial(stored) or stored.get("served", {}) != report.served:
        return False
    if any(stored.get(key) != getattr(report, key) for key in ("threat", "k", "split")):
        return False
    compared = {row["name"] for row in stored.get("comparisons", [])}
    return (
        stored.get("effort") in EFFORTS[EFFORTS.index(report.effort) + 1 :]
        or YOUR_MODEL in compared - {row.name for row in report.comparisons}
        or stored.get("sampled", stored.get("samples", 0)) > report.sampled
        or _caller_queries(stored) > _caller_queries(report.sections)
        or any(stored.get(key) and not getattr(report, key) for key in ("by_k", "detection"))
    )


def _caller_queries(figures: dict[str, Any]) -> int:
    return figures["callers"]["queries"][-1] if "callers" in figures else 0
