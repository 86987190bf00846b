"""`mtd-tf poison`: trains copies of a run's members, called twins, on poisoned data, and measures the harm."""

import hashlib
import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import keras
import numpy as np

from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.poisoning import Collider, Poisons, flipped
from mtd_tf.attacks.settings import PoisoningSettings
from mtd_tf.attacks.target import Target
from mtd_tf.auditing.poisoning import certificate, poisoning_findings, sweep
from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.core.files import write_atomically
from mtd_tf.core.progress import bar, log
from mtd_tf.data.splits import Split, joined
from mtd_tf.defense.calibration import Threshold, shifted
from mtd_tf.modalities.loading import Dataset
from mtd_tf.reports.findings import Findings
from mtd_tf.runs.commands.arguments import is_run_folder
from mtd_tf.runs.commands.member_jobs import job_for
from mtd_tf.runs.commands.train import as_trained, train_run, training_config
from mtd_tf.runs.config.loading import Overrides, merged, nested
from mtd_tf.runs.config.sections import Config
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.runs.store.models import bare_pool, load_data, load_pool
from mtd_tf.training import model_files
from mtd_tf.training.member import MemberJob
from mtd_tf.training.model_files import import_modules
from mtd_tf.training.parallel import Workers, announce_device, train_all

_MOST_TEST_ROWS, _MOST_EVEN_ROWS = 10_000, 2000
_POISON_SHARE, _POISON_LIMITS = 0.02, (5, 50)
_BUDGET = 3


def poison(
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
) -> Findings:
    """Measures how a pool stands up to poisoned training data.

    For each attack in the config's `poisoning` section, a copy of every member is trained on poisoned data. The
    pool itself is trained first if need be, and is left as it is. The arguments are those of `train`, and
    `config` may also be a run folder.

    Returns:
        The `figures` of `poisoning.json`, and the path of the `page` beside it in the run folder.

    Example:

    >>> findings = mtd_tf.poison("saved_models/digits", overrides={"poisoning.attacks": ["flip"]}, jobs=1)
    >>> list(findings.figures["attacks"])
    ['flip']
    """
    import_modules(imports)
    workers = Workers(jobs, scheduler, imports)
    if is_run_folder(config, data, label, model, out):
        folder = RunFolder(config)
        announce_device(scheduler)
    else:
        # The attacks belong to this command, and must not stay in the run's config.
        others = merged({"pool": {"backbone": False}}, nested(overrides))
        overrides = {"poisoning": others.pop("poisoning", {})}
        loaded, in_memory = training_config(config, data, label=label, model=model, out=out, overrides=others)
        folder = train_run(loaded, out, workers, in_memory)
    with folder.locked():
        settings = folder.config(overrides)
        if (
            "collision" in settings.poisoning.attacks
            and settings.threat.physical
            and not settings.threat.epsilon
        ):
            raise InputError(
                "The attack collision changes pixels, and this run's threat has no pixel budget. Give one, as in "
                f"`mtd-tf poison {folder} --set threat.epsilon=8/255`, or choose --attack flip."
            )
        dataset, balanced = load_data(folder, settings), settings.audit.balanced
        whole = dataset.test
        test = whole.sample_evenly(_MOST_EVEN_ROWS) if balanced else whole.sample(_MOST_TEST_ROWS)
        twins = Twins(folder, settings, dataset, test, workers)
        unit, k = settings.data.partition, settings.pool.k
        attacks = dict.fromkeys(settings.poisoning.attacks)
        rule, threat = twins.target.rule, twins.target.threat
        counted = threat.attackers(test.y)
        if not counted.any():
            raise InputError("Every test input is benign, so no figure can be measured. Give more data.")
        result = {
            "name": settings.name,
            "n": settings.pool.n,
            "k": k,
            "runoff": rule.runoff,
            "threshold": settings.decision.false_alarms,
            "samples": int(counted.sum()),
            "exempt": None if threat.exempt is None else dataset.classes[threat.exempt],
            "balanced": balanced,
            "training_rows": len(dataset.train),
            "certificate": certificate(twins.logits, test.y, rule, unit, counted) if unit else None,
            "attacks": {name: _scored(twins, _trial(twins, name)) for name in attacks},
        }
        return poisoning_findings(result).saved(folder.path / "poisoning")


class Twins:
    """Trains twins of a run's members and scores `test` with them.

    Only their logits are kept, so that work resumes and no poisoned model can be shipped by mistake. Where the
    run has a threshold, the twins get theirs as training would fit it: on the poisoned validation data.
    """

    def __init__(
        self, folder: RunFolder, config: Config, dataset: Dataset, test: Split, workers: Workers
    ) -> None:
        self.folder, self.config, self.test = folder, config, test
        self._workers = workers
        if config.pool.backbone:
            raise InputError(
                "Members on a shared backbone are poisoned together, so they cannot be measured one by one. "
                "Train with --set pool.backbone=false."
            )
        # A twin is hardened against the threat that its member was, whatever the attacker is allowed now.
        self._as_trained = folder.config()
        self.dataset = as_trained(folder, self._as_trained, dataset)
        self._records = folder.manifest().pool.members
        self._false_alarms, self._benign = config.decision.false_alarms, dataset.modality.benign
        self.pool = bare_pool(folder, config) if self._false_alarms is None else load_pool(folder, config)
        self.target = Target.of(self.pool, dataset.threat(config.threat), test.x)
        self.logits = self.target.run_all(test.x)[1]
        self.clean = self.logits.argmax(axis=-1).T
        """Each member's label, (rows, members)."""

    def poisoned_logits(
        self, train: Split, validation: Split, *, slots: Sequence[int] | None = None, warm: bool = False
    ) -> np.ndarray:
        """Every member's logits, with those in `slots` trained on this data: from scratch, or if `warm` on their
        present features."""
        modality = self.dataset.modality if warm else self.dataset.modality.fitted_on(train.x, train.y)
        poisoned = replace(self.dataset, modality=modality, train=train, validation=validation)
        scored = self.test
        if self._false_alarms is not None:
            scored = joined([scored.loaded(), validation.take(validation.y == self._benign).loaded()])
        files: dict[int, Path] = {}
        missing: dict[int, MemberJob] = {}
        for slot in range(self.target.n) if slots is None else slots:
            job = self._job(poisoned, slot, warm)
            if job.train.fingerprint != self._job(self.dataset, slot, warm).train.fingerprint:
                files[slot] = self._file(job, slot, scored)
                missing |= {} if files[slot].exists() else {slot: job}
        for done in train_all([*missing.values()], self._workers):
            twin, content = model_files.from_bytes(done.content), io.BytesIO()
            np.save(content, Target.of(twin, self.target.threat, self.test.x).run_all(scored.x)[1][0])
            write_atomically(files[[*missing][done.index]], content.getvalue())
        logits = self.logits.copy() if self._false_alarms is None else self.target.run_all(scored.x)[1]
        for slot, file in files.items():
            logits[slot] = np.load(file)
        return self._at_threshold(logits)

    def _at_threshold(self, logits: np.ndarray) -> np.ndarray:
        """The logits of the test rows, at a threshold that is fitted on the benign rows that follow them."""
        if self._false_alarms is None or self._benign is None:
            return logits
        on_test, on_benign = np.split(logits, [len(self.test)], axis=1)
        offsets = Threshold(on_benign, self._benign, self.target.rule).offsets_within(self._false_alarms)
        return shifted(on_test, self._benign, offsets)

    def _job(self, dataset: Dataset, slot: int, warm: bool) -> MemberJob:
        assert self.config.seed is not None
        record = self._records[slot]
        job = job_for(self._as_trained, dataset, slot, record.serial, self.config.seed, self._workers.imports)
        job = replace(job, may_collapse=True)
        if not warm:
            return job
        settings = job.settings.with_values(ramp=0)
        network = (self.folder.path / record.file).read_bytes()
        return replace(job, settings=settings, warm=True, from_weights=False, network=network)

    def _file(self, job: MemberJob, slot: int, scored: Split) -> Path:
        digest = hashlib.sha256(f"{self._records[slot].sha256} {job.warm} logits".encode())
        for split in (job.train, job.validation, scored):
            digest.update(split.fingerprint)
        (self.folder.path / "poisoned").mkdir(mode=0o700, exist_ok=True)
        return self.folder.path / "poisoned" / f"{digest.hexdigest()[:24]}.npy"


@dataclass(frozen=True)
class Trial:
    logits: np.ndarray
    """Those of each member's twin, (members, test rows, classes)."""
    facts: dict[str, Any]
    targets: np.ndarray | None = None
    """The test rows that the attacker is after."""
    wanted: np.ndarray | None = None

    @property
    def labels(self) -> np.ndarray:
        """What each twin answers, (test rows, members)."""
        return self.logits.argmax(axis=-1).T


def flip_labels(twins: Twins, share: float, *, randomly: bool, slots: Sequence[int] | None = None) -> Trial:
    """The validation split comes from the same file, so it is flipped too."""
    dataset, rng = twins.dataset, np.random.default_rng(0)
    log.info("Training twins with %.3g%% of the labels flipped", 100 * share)
    train, validation = (
        flipped(rows, len(dataset.classes), share, rng, randomly=randomly)
        for rows in (dataset.train, dataset.validation)
    )
    facts = {"share": share, "poisoned_rows": int((train.y != dataset.train.y).sum())}
    return Trial(twins.poisoned_logits(train, validation, slots=slots), facts)


def collide(twins: Twins, settings: PoisoningSettings) -> Trial:
    """The attacker holds the weights, and the members retrain their last layer: the setting in which Shafahi et
    al. found the attack strongest."""
    dataset, rng = twins.dataset, np.random.default_rng(0)
    train = dataset.train
    limits = twins.config.threat
    usual = (
        dataset.threat(limits.with_values(**dict.fromkeys(limits.physical)))
        if limits.physical
        else twins.target.threat
    )
    budget = settings.budget or float(np.clip(usual.most_scale, 1, _BUDGET))
    threat = usual.scaled(budget)
    if threat is None:
        raise InputError(f"A poisoning.budget of {budget:g} allows no change. Raise it.")
    targets, wanted = _aims(twins, settings.targets, rng)
    each = settings.poisons or int(np.clip(_POISON_SHARE * len(train), *_POISON_LIMITS))
    log.info("Crafting %d poisons for each of %d targets", each, len(targets))
    collider = Collider(twins.pool.members, threat, twins.test.x)
    made: list[Poisons] = []
    with bar("Crafting") as show:
        for row, label in zip(targets, wanted, strict=True):
            aim = inputs.take(twins.test.x, slice(row, row + 1))
            made.append(collider.poisons(aim, train.take(train.y == label), each, settings.steps, rng))
            show(len(made) / len(targets))
    facts = {
        "targets": len(targets),
        "poisoned_rows": each * len(targets),
        "threat": threat.describe(),
        "distance_left": float(np.mean([poisons.distance_left for poisons in made])),
    }
    log.info("Retraining the last layers on the poisoned data")
    poisoned = joined([train, *(poisons.rows for poisons in made)])
    return Trial(twins.poisoned_logits(poisoned, dataset.validation, warm=True), facts, targets, wanted)


def _aims(twins: Twins, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Random counted rows that most members get right, and for each the likeliest wrong class that has rows."""
    test, pool = twins.test, twins.target
    is_right = (twins.clean == test.y[:, None]).mean(axis=1) > 0.5
    right = np.flatnonzero(is_right & pool.threat.attackers(test.y))
    if not len(right):
        raise InputError("The clean pool gets no test input right, so a collision has nothing to spoil.")
    targets = np.sort(rng.permutation(right)[:count])
    chosen = test.take(targets)
    logits = pool.run(chosen.x)[1]
    logits[..., np.bincount(twins.dataset.train.y, minlength=pool.classes) == 0] = -1e30
    return targets, Goal(chosen.y, pool.classes).rivals(logits)[0]


def _trial(twins: Twins, attack: str) -> Trial:
    settings = twins.config.poisoning
    if attack == "collision":
        return collide(twins, settings)
    return flip_labels(twins, settings.share, randomly=attack == "flip-random")


def _scored(twins: Twins, trial: Trial) -> dict[str, Any]:
    rule, y = twins.target.rule, twins.test.y
    counted = twins.target.threat.attackers(y)

    def swept(rows: np.ndarray, answers: np.ndarray, *, wanted: bool = False) -> list[Any]:
        return sweep(twins.logits[:, rows], trial.logits[:, rows], answers, rule, wanted=wanted)

    found = trial.facts | {"accuracy": swept(counted, y[counted])}
    if not counted.all():  # Poison that makes the pool flag everything would raise that accuracy.
        found["false_alarms"] = [
            {key: value if key == "poisoned" else 1 - value for key, value in point.items()}
            for point in swept(~counted, y[~counted])
        ]
    if trial.targets is not None and trial.wanted is not None:
        found["success"] = swept(trial.targets, trial.wanted, wanted=True)
        if twins.config.data.partition:
            found["target_radius"] = rule.radius(twins.logits[:, trial.targets], y[trial.targets]).tolist()
    return found
