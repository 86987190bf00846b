"""`mtd-tf poison`: measures what poisoned training data does to a pool."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mtd_tf.auditing.poisoning import poisoning_findings, sweep
from mtd_tf.auditing.sections.certificate import certificate
from mtd_tf.core.errors import InputError
from mtd_tf.reports.findings import Findings
from mtd_tf.runs.commands.arguments import is_run_folder
from mtd_tf.runs.commands.train import train_run
from mtd_tf.runs.commands.twins import Trial, Twins, collide, flip_labels
from mtd_tf.runs.config.loading import Overrides, merged, nested
from mtd_tf.runs.config.resolving import config_for
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.runs.store.models import load_data
from mtd_tf.training.model_files import import_modules
from mtd_tf.training.parallel import Workers

_MOST_TEST_ROWS, _MOST_EVEN_ROWS = 10_000, 2000


def poison(
    config: Any = None,
    *,
    data: Any = None,
    label: str | None = None,
    model: str | Path | None = None,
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
    else:
        # The attacks belong to this command, and must not stay in the run's config.
        others = merged({"pool": {"backbone": False}}, nested(overrides))
        overrides = {"poisoning": others.pop("poisoning", {})}
        loaded, in_memory = config_for(config, data, label=label, model=model, overrides=others)
        folder = train_run(loaded, out, workers, in_memory)
    with folder.locked():
        settings = folder.config(overrides)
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
            "without_threshold": settings.decision.false_alarms is not None,
            "samples": int(counted.sum()),
            "exempt": None if threat.exempt is None else dataset.classes[threat.exempt],
            "balanced": balanced,
            "training_rows": len(dataset.train),
            "certificate": certificate(twins.logits, test.y, rule, unit, counted) if unit else None,
            "attacks": {name: _scored(twins, _trial(twins, name)) for name in attacks},
        }
        return poisoning_findings(result).saved(folder.path / "poisoning")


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
