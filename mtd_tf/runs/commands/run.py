"""`mtd-tf run`: the main job."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras

from mtd_tf.auditing.report import Report
from mtd_tf.core.progress import each_message_once, shown
from mtd_tf.runs.commands.arguments import checked_limits
from mtd_tf.runs.commands.evaluate import evaluate
from mtd_tf.runs.commands.publish import publish
from mtd_tf.runs.commands.train import refuse_transforms, train_run, training_config
from mtd_tf.runs.config.loading import Overrides
from mtd_tf.subjects.catalog import open_subject
from mtd_tf.training.model_files import import_modules
from mtd_tf.training.parallel import Workers
from mtd_tf.training.workers import stop_forked_workers


@dataclass(frozen=True)
class Finished:
    folder: Path
    report: Report
    export: Path


@shown()
@each_message_once()
def run(
    config: Any = None,
    *,
    data: Any = None,
    label: str | None = None,
    model: str | Path | keras.Model | None = None,
    out: str | Path | None = None,
    force: bool = False,
    overrides: Overrides = (),
    jobs: int | None = None,
    scheduler: str | None = None,
    imports: Sequence[str] = (),
    baseline: Any = None,
    limits: Mapping[str, float] | None = None,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
    on_report: Callable[[Report], None] | None = None,
    transforms: None = None,
) -> Finished:
    """Trains, audits and exports a pool. The arguments are those of `train`, `force` is that of `publish`,
    and `baseline` and `limits` are those of `evaluate`.

    Args:
        on_report: Gets the report before the export, which may be refused.

    Returns:
        The run's `folder`, its `report`, and the folder of its `export`.

    Example:

    >>> finished = mtd_tf.run("config.yaml", out="saved_models/mine", jobs=1)
    >>> finished.export.name
    '1'
    """
    refuse_transforms(transforms)
    import_modules(imports)
    loaded, in_memory = training_config(config, data, label=label, model=model, out=out, overrides=overrides)
    if baseline is not None:  # A wrong path should not cost a training.
        baseline = open_subject(baseline, checked_limits(limits))
    folder = train_run(loaded, out, Workers(jobs, scheduler, imports), in_memory, callbacks)
    stop_forked_workers()
    report = evaluate(folder, baseline=baseline)
    if on_report is not None:
        on_report(report)
    return Finished(folder.path, report, publish(folder, force=force))
