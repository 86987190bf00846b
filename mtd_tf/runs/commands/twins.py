"""Copies of a run's members, called twins, that are trained on poisoned data."""

import hashlib
import io
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mtd_tf.attacks.target import Target
from mtd_tf.core.errors import InputError
from mtd_tf.core.files import write_atomically
from mtd_tf.data.splits import Split
from mtd_tf.modalities.loading import Dataset
from mtd_tf.runs.commands.member_jobs import job_for
from mtd_tf.runs.commands.train import as_trained
from mtd_tf.runs.config.sections import Config
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.runs.store.models import bare_pool
from mtd_tf.training import model_files
from mtd_tf.training.member import MemberJob
from mtd_tf.training.parallel import Workers, train_all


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
        self.target = Target.of(self.pool, dataset.modality.threat(config.threat, dataset.train.x), test.x)
        self.logits = self.target.run_all(test.x)[1]
        self.clean = self.logits.argmax(axis=-1).T
        """Each member's own label, (rows, members)."""

    def poisoned_logits(
        self, train: Split, validation: Split, *, slots: Sequence[int] | None = None, warm: bool = False
    ) -> np.ndarray:
        """Every member's logits, with those in `slots` trained on this data: afresh, or if `warm` on their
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
