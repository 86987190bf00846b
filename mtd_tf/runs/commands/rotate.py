"""`mtd-tf rotate`: replaces members and keys, and publishes the result if it is as good as the first pool."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from mtd_tf.attacks.base import EFFORTS, Batch
from mtd_tf.attacks.gradient.pgd import PGD
from mtd_tf.attacks.query.edits import EditSearch
from mtd_tf.auditing.attacking import open_board
from mtd_tf.auditing.doubts import ABOUT_USEFULNESS
from mtd_tf.auditing.engine import run_audit
from mtd_tf.auditing.report import Report
from mtd_tf.auditing.sections.callers import follow_caller
from mtd_tf.auditing.task import AuditTask
from mtd_tf.core.errors import InputError
from mtd_tf.core.files import json_text, write_atomically
from mtd_tf.core.progress import log
from mtd_tf.measuring.scoreboard import Scoreboard, new_scoreboard
from mtd_tf.modalities.loading import Dataset
from mtd_tf.modalities.model_files import load_model
from mtd_tf.runs.commands.evaluate import run_task
from mtd_tf.runs.commands.publish import publish_pool, retraining_advice, settled
from mtd_tf.runs.commands.train import keep_copy, make_members
from mtd_tf.runs.config.loading import Overrides
from mtd_tf.runs.config.resolving import may_know_test_rows, network_hashes
from mtd_tf.runs.config.sections import Config, network_files
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.runs.store.manifest import DATA_COPY, Baseline, Candidate, Manifest, Pool
from mtd_tf.runs.store.models import load_data, load_pool, reread, with_decision
from mtd_tf.runs.store.ownership import check_may_supersede, holds, last_base, may_supersede, prune
from mtd_tf.training.model_files import import_modules
from mtd_tf.training.parallel import Workers, announce_device

_HARMLESS_PASSED = "share of benign inputs with no alarm"
_DETECTED, _DETECTED_UNDER_ATTACK = "clean detection rate", "detection rate under attack"


@dataclass(frozen=True)
class Rotation:
    """What a rotation did. The figures are on validation data."""

    version: Path | None
    """`None` if the candidate was dropped."""
    faults: list[str]
    """Why it was."""
    replaced: int
    tolerance: float
    baseline: dict[str, float]
    candidate: dict[str, float]
    old_attacks: dict[str, float | None]
    rare_classes: list[str]
    """Those that the macro-recall leaves out, since they have too few inputs to judge by."""


def rotate(
    run: str | Path,
    *,
    leaked: bool = False,
    data: Any = None,
    reset_baseline: bool = False,
    force: bool = False,
    overrides: Overrides = (),
    jobs: int | None = None,
    scheduler: str | None = None,
    imports: Sequence[str] = (),
) -> Rotation:
    """Replaces the oldest members, audits the candidate, and publishes it where the last export went.

    Args:
        run: The run folder.
        leaked: Replace every member, and bar every earlier version from `rollback`.
        data: New labelled data, as a path or in memory. Every member is retrained on it.
        reset_baseline: Measure the baseline again, on the present pool.
        force: Publish a pool that is no better than the majority class, and supersede another model's version.
        overrides: Config values, such as `{"rotation.replace": 3}`. The other arguments are those of `train`.

    Returns:
        A `Rotation`. If the candidate failed its audit, `version` is `None` and `faults` says why.

    Example:

    >>> live = mtd_tf.publish("saved_models/digits")
    >>> mtd_tf.rotate("saved_models/digits", overrides={"rotation.replace": 1}, jobs=1).replaced
    1
    """
    import_modules(imports)
    folder = RunFolder.open(run)
    with folder.locked():
        manifest, config = settled(folder), folder.config(overrides)
        if leaked and not manifest.leaked:
            # Recorded first, so that the bar holds, and cron carries on, even if this command dies.
            barred = [version.with_values(state="barred") for version in manifest.versions]
            manifest = folder.commit(manifest, leaked=True, versions=barred, candidate=None)
        if config.data.partition:
            _refuse_partitioned(folder)
        bases = _bases(folder, config, force)
        folder.check_same(config.trained_with(), manifest.trained_with, "Train into a new folder for that.")
        if network_hashes(config) != manifest.networks:
            raise InputError(f"A .keras file that {run} was trained from has changed. Restore it.")
        load_pool(folder, config)
        announce_device(scheduler)
        try:
            dataset, candidate = _plan(folder, config, manifest, data)
            candidate = _train(folder, config, dataset, candidate, Workers(jobs, scheduler, imports))
        except InputError:
            # Resuming would meet the same bad data again, on every later rotation.
            begun = folder.manifest().candidate
            if begun and begun.pool.fingerprint != manifest.pool.fingerprint:
                folder.commit(folder.manifest(), candidate=None)
            raise
        result, new = _judge(folder, config, dataset, candidate, reset_baseline, force)
        if result.faults:
            folder.commit(folder.manifest(), candidate=None)
        else:
            model, real = new.subject.network, dataset.validation.sample(64).x
            for base in bases:
                is_forced = force and base == bases[-1]
                version = publish_pool(folder, config, candidate.pool, model, base, real, force=is_forced)
            result = replace(result, version=version)
        record = asdict(result) | {"version": result.version and str(result.version)}
        write_atomically(folder.path / "rotation.json", json_text(record))
        prune(folder, config.rotation.keep)
    return result


def _refuse_partitioned(folder: RunFolder) -> None:
    barred = ""
    if folder.manifest().leaked:
        # The seed makes the members, so no pool that is trained from this config may get the leaked one.
        folder.write_config(folder.config().with_values(seed=secrets.randbits(128)))
        barred = "The pool is now barred from export and rollback, but its versions are served until you replace them. "
    raise InputError(
        f"{barred}A rotation chooses a pool on shared validation data, which would void this pool's poisoning "
        f"certificate. {retraining_advice(folder)}"
    )


def _bases(folder: RunFolder, config: Config, force: bool) -> list[str]:
    """Every folder that still serves a leaked version of this run's, and then where the last export went."""
    last = last_base(folder, config, force=force)
    check_may_supersede(folder, last, force=force)
    newest = {version.base: version for version in folder.manifest().versions}
    leaked = [base for base, version in newest.items() if version.state == "barred" and base != last]
    replaceable = [base for base in leaked if may_supersede(folder, base)]
    for base in leaked:
        if base not in replaceable and holds(folder, newest[base]):
            log.warning(
                "%s still holds the leaked pool. Its live version is not this run's to replace.", base
            )
    return [*replaceable, last]


def _train(
    folder: RunFolder, config: Config, dataset: Dataset, candidate: Candidate, workers: Workers
) -> Candidate:
    manifest = folder.commit(folder.manifest(), candidate=candidate)
    made = {record.serial for record in candidate.pool.records if folder.is_intact(record)}
    missing = {slot: serial for slot, serial in candidate.serials.items() if serial not in made}
    seed = secrets.randbits(128)
    for record in make_members(folder, config, dataset, candidate.pool, missing, seed, workers):
        candidate = candidate.with_values(pool=candidate.pool.with_record(record))
        folder.commit(manifest, candidate=candidate)
    return candidate.with_values(pool=with_decision(folder, config, candidate.pool, dataset))


def _plan(folder: RunFolder, config: Config, manifest: Manifest, data: Any) -> tuple[Dataset, Candidate]:
    """The rotation that was under way, if it is for the same data, or else a new one."""
    live, earlier = manifest.pool, manifest.candidate
    if data is None:
        pool = earlier.pool if earlier else live
        dataset, source = load_data(folder, config, pool), pool.source
    else:
        is_path = isinstance(data, str | Path)
        dataset = reread(config, Path(data) if is_path else data, manifest.classes)
        source = str(Path(data).absolute()) if is_path else f"{DATA_COPY}{dataset.fingerprint[:12]}.npz"
        if not is_path:
            keep_copy(dataset, folder.path / source)
    if earlier and earlier.pool.fingerprint == dataset.fingerprint:
        log.info("Resuming the rotation that was under way")
        return dataset, earlier
    if dataset.fingerprint != live.fingerprint:
        # An old member may have been trained on the new validation and test rows, so none stays.
        outgoing = live.records
    else:
        oldest_first = sorted(live.members, key=lambda record: record.serial)
        leaked = [*oldest_first, *filter(None, [live.backbone])]
        outgoing = leaked if manifest.leaked else oldest_first[: config.rotation.replace]
    pools = [live, *(version.pool for version in manifest.versions)]
    first = 1 + max(record.serial for pool in pools for record in pool.records)
    serials = {record.slot: first + number for number, record in enumerate(outgoing)}
    pool = live.with_values(source=source, fingerprint=dataset.fingerprint)
    if config.pool.start == "weights" and dataset.fingerprint != live.fingerprint:
        network = load_model(Path(network_files(config)[0]))
        pool = pool.with_values(may_know_test_rows=may_know_test_rows(config, network, dataset))
    return dataset, Candidate(serials=serials, pool=pool)


def _judge(
    folder: RunFolder, config: Config, dataset: Dataset, candidate: Candidate, reset: bool, force: bool
) -> tuple[Rotation, AuditTask]:
    def task_of(pool: Pool, dataset: Dataset = dataset) -> AuditTask:
        task = run_task(folder, config, dataset, dataset.validation, pool)
        return replace(task, split="validation", train=None, figure_only=True)

    manifest = folder.manifest()
    log.info("Auditing the old pool and the candidate on validation data")
    old, new = task_of(manifest.pool), task_of(candidate.pool)
    old_report, new_report = run_audit(old), run_audit(new)
    relevant: dict[str, Any] = {"threat": True, "audit": {"effort", "samples", "balanced"}}
    conditions = {"k": config.pool.k, **config.model_dump(mode="json", include=relevant)}
    if config.decision.false_alarms:
        conditions["threshold"] = [config.audit.benign, config.decision.false_alarms]
    if new_report.exempt is not None:
        conditions["not counted"] = new_report.exempt
    # Where one class dominates, accuracy alone would pass a pool that always answers it.
    by_class = bool(config.training.balance or config.decision.false_alarms or new_report.exempt is not None)
    left_out = new_report.rare_classes if by_class else []
    if left_out:
        conditions["rare classes"] = left_out
        log.info("The macro-recall leaves out %s, with too few inputs to judge by", ", ".join(left_out))
    figures = partial(_gated_figures, by_class=by_class, left_out=left_out)
    standard = manifest.standard
    detector = {} if new_report.detection is None else {"benign": new_report.detection["benign"]}
    # A baseline without a detector's figures keeps those that it has, and gains these.
    kept = standard.figures if standard and standard.conditions == conditions and not reset else {}
    conditions |= detector
    if standard is None or standard.conditions != conditions or reset:
        log.info("The present pool sets the baseline for this and later rotations")
        measured, is_on_its_data = old_report, manifest.pool.fingerprint == dataset.fingerprint
        if not is_on_its_data:
            # Spoiled new data must not set its own standard, so the old is used while it still exists.
            with suppress(InputError):
                measured = run_audit(task_of(manifest.pool, load_data(folder, config)))
                is_on_its_data = True
        standard = Baseline(conditions=conditions, figures=figures(measured) | kept)
        if is_on_its_data:  # Otherwise the old pool may have been trained on these rows.
            folder.commit(manifest, standard=standard)
    tolerance = _tolerance(config, new_report.samples, new_report.sampled)
    reached = {name: figure for name, figure in figures(new_report).items() if name in standard.figures}
    allowed = dict.fromkeys(reached, tolerance)
    if detector:
        allowed |= _detector_tolerances(config, new_report, standard.figures)
    faults = [
        f"Its {name} is {reached[name]:.1%}, more than {100 * allowed[name]:.1f} points below the baseline's "
        f"{figure:.1%}."
        for name, figure in standard.figures.items()
        if name in reached and reached[name] < figure - allowed[name]
    ]
    replaced = sum(slot >= 0 for slot in candidate.serials)
    old_attacks = rotation_effect(old, old_report, new)
    faults += _doubts(new_report, force)
    return Rotation(None, faults, replaced, tolerance, standard.figures, reached, old_attacks, left_out), new


def _gated_figures(report: Report, *, by_class: bool, left_out: list[str]) -> dict[str, float]:
    """Higher is better in each. `left_out` is the candidate's, since the baseline may be measured on other data."""
    found = {"clean accuracy": report.clean_accuracy, "worst case": report.worst_case_accuracy}
    judged = [row for name, row in report.per_class.items() if name not in (*left_out, report.exempt)]
    if by_class and judged:
        found["worst-case macro-recall"] = fmean(row["worst_case_recall"] for row in judged)
    # Among many benign inputs, accuracy hardly shows a missed fraud. Detection alone would pass a pool that flags all.
    if (detection := report.detection) is not None:
        found[_DETECTED] = detection["clean_detection_rate"]
        found[_DETECTED_UNDER_ATTACK] = detection["detection_rate"]
    if report.false_alarm_rate is not None:
        found[_HARMLESS_PASSED] = 1 - report.false_alarm_rate
    return found


def _detector_tolerances(config: Config, report: Report, baseline: dict[str, float]) -> dict[str, float]:
    """Two points would let 1% of false alarms triple. So they may rise by six inputs, or by two standard errors."""
    assert report.detection is not None
    benign = report.detection["benign"]
    harmful = int((np.array(report.classes)[report.y] != benign).sum())
    per_class = report.whole_test_set["per_class"]
    rows = per_class[benign]["support"] if benign in per_class else 1
    alarms = rows * max(0.0, 1 - baseline.get(_HARMLESS_PASSED, 1))
    by_chance = min(
        max(6, 2 * (2 * alarms) ** 0.5) / rows, _tolerance(config, report.sampled, report.sampled)
    )
    allowed = dict.fromkeys((_DETECTED, _DETECTED_UNDER_ATTACK), _tolerance(config, harmful, report.sampled))
    stated = config.rotation.tolerance
    return allowed | {_HARMLESS_PASSED: by_chance if stated is None else stated}


def _tolerance(config: Config, counted: int, sampled: int) -> float:
    """Six inputs either way are chance. A few frauds among many rows must not open the gate wide."""
    if config.rotation.tolerance is not None:
        return config.rotation.tolerance
    return max(0.02, 6 / sampled, min(6 / counted, 0.1))


def _doubts(report: Report, force: bool) -> list[str]:
    """`force` lifts the bar of the majority class, and no doubt about the attacks."""
    doubts = zip(report.doubt_codes, report.doubts, strict=True)
    others = [sentence for code, sentence in doubts if code not in ABOUT_USEFULNESS]
    if report.is_useful or force:
        return others
    return [f"{report.headline} To publish it all the same, add --force.", *others]


def rotation_effect(old: AuditTask, old_report: Report, new: AuditTask) -> dict[str, float | None]:
    """The new pool's accuracy on inputs crafted against the old one, and the share of their effect that is lost.

    An audit stops at an input that just fools the pool, and such inputs transfer poorly. So an attack that goes
    on past that point also runs on the old pool, and for each input the worse of the two counts. A caller's
    inputs, which are made from the old pool's answers alone, are tried on a few rows too.
    """
    before, after = open_board(old), open_board(new)
    every_member = Scoreboard(before.target.voting(1), before.x, before.goal, before.rng)
    attack = PGD(steps=30, stop_early=False) if before.target.has_gradients else EditSearch()
    after.submit_all(every_member.run_on(attack, np.arange(len(before.goal))).x_adv)
    after.submit_all(old_report.attacked_form[1])
    effort = EFFORTS[old.settings.effort].for_inputs(before.x)
    rows = before.counted_rows(effort.side_rows)
    batch = Batch(before.x, before.goal, before.x).take(rows)
    course = follow_caller(before.target, batch, old.settings.queries or effort.queries, before.rng)
    rotated = new_scoreboard(after, rows)
    for examples in (course.best, course.last):
        rotated.submit_all(examples)
    was = old_report.clean_accuracy - old_report.worst_case_accuracy
    now = after.clean_accuracy - after.accuracy
    return {
        "old_pool_accuracy": old_report.worst_case_accuracy,
        "new_pool_accuracy": after.accuracy,
        "effect_lost": 1 - now / was if was > 0 else None,
        "caller_old_pool_accuracy": float(course.accuracy[-1].mean()),
        "caller_new_pool_accuracy": rotated.accuracy,
    }
