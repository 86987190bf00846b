"""`mtd-tf predict`: labels new data with a run's pool."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mtd_tf.core import inputs
from mtd_tf.defense.certificates import certified_radius
from mtd_tf.defense.classifiers import as_tensors
from mtd_tf.modalities.loading import read_rows
from mtd_tf.runs.folder import RunFolder
from mtd_tf.runs.loading import Overrides
from mtd_tf.runs.models import load_pool
from mtd_tf.runs.resolving import modality_of
from mtd_tf.training.model_files import import_modules


def predict(
    run: str | Path, data: Any, *, overrides: Overrides = (), imports: Sequence[str] = ()
) -> pd.DataFrame:
    """Classifies inputs with a run's pool.

    Args:
        run: The run folder.
        data: A path, or inputs in memory. The other arguments are those of `train`.

    Returns:
        A DataFrame with a row per input, in order: its `label`, and for a partitioned pool its certified `radius`.

    Example:

    >>> mtd_tf.predict("saved_models/digits", x_test[:3])["label"].size
    3
    """
    import_modules(imports)
    folder = RunFolder.open(run)
    config = folder.config(overrides)
    source = Path(data) if isinstance(data, str) else data
    _, rows = read_rows(source, config.data, lambda name: modality_of(config), labelled=False)
    model, classes = load_pool(folder, config), folder.manifest().classes
    answers, radii = [], []
    for batch in inputs.batches(inputs.count(rows.x), inputs.batch_size(rows.x, 4096)):
        x = as_tensors(inputs.take(rows.x, batch))
        answers.append(np.argmax(model(x), axis=1))
        if config.data.partition:
            radii.append(certified_radius(model.member_labels(x), answers[-1]))
    table = pd.DataFrame() if rows.ids is None else rows.ids.reset_index(drop=True)
    table = table.assign(label=[classes[answer] for answer in np.concatenate(answers)])
    return table.assign(radius=np.concatenate(radii)) if radii else table
