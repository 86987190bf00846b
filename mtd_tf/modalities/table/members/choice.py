"""Chooses between trees and networks for a table, by a short trial of each."""

from dataclasses import replace

import numpy as np
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from mtd_tf.core.progress import log
from mtd_tf.data.splits import Split, joined
from mtd_tf.defense.classifiers import as_tensors
from mtd_tf.modalities.table.members.architectures import NETWORK_POOL, for_pool
from mtd_tf.modalities.table.settings import TREES
from mtd_tf.training.member import MemberJob, train_member
from mtd_tf.training.settings import TrainingSettings

_MOST_ROWS, _MOST_CELLS = 10_000, 500_000
_FEWEST_JUDGED, _UPDATES = 100, 200
_LEAST_LEAD = 0.005
_LEAST_ERRORS = 2.0
"""How many standard errors a network's lead must be."""
_FOR_ANY_MEMBER = {"method", "effort", "clean_weight", "balance"}
"""The `training` settings that are not for networks alone."""


def allows_trees(job: MemberJob) -> bool:
    """Not if the config has settings that only networks use. Under L2, trees are no match for `anchored`."""
    stated, method = job.settings.model_fields_set, job.settings.method
    return stated <= _FOR_ANY_MEMBER and method in ("plain", "pgd") and job.threat.norm != "l2"


def chosen_architectures(job: MemberJob) -> list[str]:
    """Trees, unless a network is clearly better. They train in seconds, and their worst case can be proved.

    A validation split alone is often too small to tell, so a quarter of the training rows are judged with it.
    """
    rows = job.train.sample(min(_MOST_ROWS, max(1000, _MOST_CELLS // len(job.train.x))))
    is_judged = np.random.default_rng(0).permutation(len(rows)) % 4 == 0
    judged = joined([rows.take(is_judged), job.validation.sample(_MOST_ROWS // 4)])
    job = replace(job, train=rows.take(~is_judged), validation=job.validation.sample(1000), may_collapse=True)
    if len(judged) < _FEWEST_JUDGED or len(np.unique(judged.y)) < 2:
        log.info("Members  %s (pool.architectures). There are too few rows to try networks as well", TREES)
        return [TREES]
    auc, errors = _trial(replace(job, architecture=TREES), TrainingSettings(), judged)
    found, chosen = f"trees {auc:.3f}", [TREES]
    if auc < 1 - _LEAST_LEAD:
        settings = TrainingSettings.model_validate(for_pool(NETWORK_POOL, len(rows)) | {"epochs": 1})
        settings = settings.with_values(effort=min(100, _UPDATES * settings.batch_size / len(job.train)))
        its_auc, its_errors = _trial(replace(job, architecture=NETWORK_POOL[0]), settings, judged)
        gains = errors - its_errors
        if its_auc > auc + _LEAST_LEAD and gains.mean() > _LEAST_ERRORS * gains.std() / len(gains) ** 0.5:
            chosen = [*NETWORK_POOL]
        found += f", a network {its_auc:.3f}"
        if its_auc > auc and chosen == [TREES]:
            found += ", which is no clear lead"
    said = ", ".join(chosen), f"{len(judged):,}", found
    log.info("Members  %s (pool.architectures). AUC of a short trial, on %s held-out rows: %s", *said)
    return chosen


def _trial(job: MemberJob, settings: TrainingSettings, judged: Split) -> tuple[float, np.ndarray]:
    """The mean AUC of the classes, and each row's squared error."""
    member = train_member(replace(job, settings=settings.with_values(method="plain")))[0]
    chances, truth = softmax(member(as_tensors(judged.x)), axis=1), np.eye(job.classes)[judged.y]
    present = np.unique(judged.y)
    return float(roc_auc_score(truth[:, present], chances[:, present])), ((chances - truth) ** 2).sum(axis=1)
