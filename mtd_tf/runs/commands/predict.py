"""`mtd-tf predict`: labels new data with a run's pool."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs
from mtd_tf.core.progress import log
from mtd_tf.defense.classifiers import as_tensors
from mtd_tf.modalities.loading import read_in_chunks
from mtd_tf.runs.config.loading import Overrides
from mtd_tf.runs.config.sections import modality_of
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.runs.store.models import load_pool
from mtd_tf.training.model_files import import_modules

TOO_LONG = "(too long)"


def predict(
    run: str | Path, data: Any, *, overrides: Overrides = (), imports: Sequence[str] = ()
) -> pd.DataFrame:
    """Classifies inputs with a run's pool.

    Args:
        run: The run folder.
        data: A path, or inputs in memory. The other arguments are those of `train`.

    Returns:
        A DataFrame with a row per input, in order: its `label`, for a split pool its certified `radius`,
        its `score` and the flag `unsure`. The score is the calibrated chance that the input is not benign, or
        where no class is, that the label is right. A text over the length limit is not read: its label is
        `(too long)`, it is `unsure`, and its score is the worst.

    Example:

    >>> mtd_tf.predict("saved_models/digits", x_test[:3])["label"].size
    3
    """
    return pd.concat(predict_in_chunks(run, data, overrides=overrides, imports=imports), ignore_index=True)


def predict_in_chunks(
    run: str | Path, data: Any, *, overrides: Overrides = (), imports: Sequence[str] = ()
) -> Iterator[pd.DataFrame]:
    """The rows of `predict`, a chunk at a time. A fault in a late row is raised after earlier chunks were given."""
    import_modules(imports)
    folder = RunFolder.open(run)
    config = folder.config(overrides)
    modality = modality_of(config)
    chunks = read_in_chunks(Path(data) if isinstance(data, str) else data, config.data, modality)
    first = next(chunks)  # Most faults show here, before the wait for the members.
    model, classes = load_pool(folder, config, scored=True), folder.manifest().classes
    benign = modality.with_benign(config.audit.benign, classes).benign

    def columns(x: Inputs) -> pd.DataFrame:
        x = as_tensors(x)
        answers, scores, unsure = map(np.asarray, model.decide(x))
        found = pd.DataFrame({"label": np.array(classes, object)[answers]})
        if config.data.partition or config.pool.split == "features":
            radius = model.rule.radius if config.data.partition else model.rule.radius_of_every_draw
            found["radius"] = radius(model.member_logits(x), answers)
        if config.pool.split == "features":
            found["radius"] = modality.builder.feature_radius(model.members, found["radius"].to_numpy())
        if benign is None:
            return found.assign(score=scores[np.arange(len(answers)), answers], unsure=unsure)
        return found.assign(score=np.minimum(1, np.delete(scores, benign, axis=1).sum(axis=1)), unsure=unsure)

    for rows in chain([first], chunks):
        batches = inputs.batches_of(rows.x, 4096)
        table = pd.concat([columns(inputs.take(rows.x, batch)) for batch in batches], ignore_index=True)
        if rows.too_long is not None and rows.too_long.any():
            log.warning("Texts too long to read, and labelled %s: %d", TOO_LONG, rows.too_long.sum())
            # A caller who goes by the score alone must not take these for harmless.
            marks = {"label": TOO_LONG, "radius": -1, "score": float(benign is not None), "unsure": True}
            for name in table.columns:
                table.loc[rows.too_long, name] = marks[name]
        yield table if rows.ids is None else rows.ids.reset_index(drop=True).assign(**table)
