"""`mtd-tf run`: the main job."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras

from mtd_tf.auditing.result import Report
from mtd_tf.core.progress import shown
from mtd_tf.runs.commands.evaluate import evaluate
from mtd_tf.runs.commands.publish import publish
from mtd_tf.runs.commands.train import train
from mtd_tf.runs.config.loading import Overrides
from mtd_tf.subjects.catalog import open_subject
from mtd_tf.training.model_files import import_modules


@dataclass(frozen=True)
class Finished:
    folder: Path
    report: Report
    export: Path


@shown()
def run(
    config: Any = None,
    *,
    data: Any = None,
    label: str | None = None,
    model: str | Path | None = None,
    out: str | Path | None = None,
    force: bool = False,
    overrides: Overrides = (),
    jobs: int | None = None,
    scheduler: str | None = None,
    imports: Sequence[str] = (),
    baseline: Any = None,
    callbacks: Sequence[keras.callbacks.Callback] | None = None,
) -> Finished:
    """Trains, audits and exports a pool. The arguments are those of `train`, `force` is that of `publish`,
    and `baseline` that of `evaluate`.

    Returns:
        The run's `folder`, its `report`, and the folder of its `export`.

    Example:

    >>> finished = mtd_tf.run("config.yaml", out="saved_models/mine", jobs=1)
    >>> finished.export.name
    '1'
    """
    import_modules(imports)
    baseline = (
        None if baseline is None else open_subject(baseline)
    )  # A wrong path should not cost a training.
    source: dict[str, Any] = {"data": data, "label": label, "model": model, "out": out}
    folder = train(
        config,
        **source,
        overrides=overrides,
        jobs=jobs,
        scheduler=scheduler,
        imports=imports,
        callbacks=callbacks,
    )
    return Finished(folder, evaluate(folder, baseline=baseline), publish(folder, force=force))
