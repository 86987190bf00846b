"""Poisons a run's training data, and trains copies of its members, called twins, on it."""

import hashlib
import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.poisoning import Collider, Poisons, flipped
from mtd_tf.attacks.settings import PoisoningSettings
from mtd_tf.attacks.target import Target
from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.core.files import write_atomically
from mtd_tf.core.progress import bar, log
from mtd_tf.data.splits import Split, joined
from mtd_tf.modalities.image.threat import PixelThreat
from mtd_tf.modalities.loading import Dataset
from mtd_tf.runs.commands.member_jobs import job_for
from mtd_tf.runs.commands.train import as_trained
from mtd_tf.runs.config.sections import Config
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.runs.store.models import bare_pool
from mtd_tf.training import model_files
from mtd_tf.training.member import MemberJob
from mtd_tf.training.parallel import Workers, train_all

_POISON_SHARE, _POISON_LIMITS = 0.02, (5, 50)
_BUDGET = 3
# Beyond this an image may no longer look like its label.
_MOST_PIXEL_CHANGE = 0.3


class Twins:
    """Trains twins of a run's members and scores `test` with them.

    Only their logits are kept, so that work resumes and no poisoned model can be shipped by mistake.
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
        self.pool = bare_pool(folder, config)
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
        files: dict[int, Path] = {}
        missing: dict[int, MemberJob] = {}
        for slot in range(self.target.n) if slots is None else slots:
            job = self._job(poisoned, slot, warm)
            if job.train.fingerprint != self._job(self.dataset, slot, warm).train.fingerprint:
                files[slot] = self._file(job, slot)
                missing |= {} if files[slot].exists() else {slot: job}
        for done in train_all([*missing.values()], self._workers):
            twin, content = model_files.from_bytes(done.content), io.BytesIO()
            np.save(content, Target.of(twin, self.target.threat, self.test.x).run_all(self.test.x)[1][0])
            write_atomically(files[[*missing][done.index]], content.getvalue())
        logits = self.logits.copy()
        for slot, file in files.items():
            logits[slot] = np.load(file)
        return logits

    def _job(self, dataset: Dataset, slot: int, warm: bool) -> MemberJob:
        assert self.config.seed is not None
        record = self._records[slot]
        job = job_for(self._as_trained, dataset, slot, record.serial, self.config.seed, self._workers.imports)
        job = replace(job, may_collapse=True)
        if not warm:
            return job
        settings = job.settings.model_copy(update={"ramp": 0})
        network = (self.folder.path / record.file).read_bytes()
        return replace(job, settings=settings, warm=True, from_weights=False, network=network)

    def _file(self, job: MemberJob, slot: int) -> Path:
        digest = hashlib.sha256(f"{self._records[slot].sha256} {job.warm} logits".encode())
        for split in (job.train, job.validation, self.test):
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
    usual, budget = twins.target.threat, settings.budget or _BUDGET
    if settings.budget is None and isinstance(usual, PixelThreat) and usual.geometry.per_value:
        budget = float(np.clip(_MOST_PIXEL_CHANGE / usual.epsilon, 1, _BUDGET))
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
