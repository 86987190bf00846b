"""From any source to checked rows, and from those to a split data set."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from mtd_tf import inputs
from mtd_tf.datasets.arrays import Arrays, from_memory, read_npz
from mtd_tf.datasets.labels import MISSING, as_text, class_ids, find_classes
from mtd_tf.datasets.partitions import split_by_hash
from mtd_tf.datasets.settings import NAMED, DataSettings, named_modality
from mtd_tf.datasets.splits import Dataset, split_rows
from mtd_tf.errors import InputError
from mtd_tf.modalities import registry
from mtd_tf.modalities.base import Modality, Rows
from mtd_tf.progress import log


def as_arrays(source: Any, label: str | None, *, labelled: bool) -> Arrays | None:
    """The source's arrays, or `None` for a named set or a file that only a modality's reader understands."""
    if not isinstance(source, str | Path):
        return from_memory(source, label, labelled=labelled)
    if isinstance(source, str) and named_modality(source):
        return None
    path = Path(source)
    if not path.exists():
        raise InputError(f"There is no file or folder {path}. The named data sets are: {', '.join(NAMED)}.")
    return read_npz(path, labelled=labelled) if path.suffix.lower() in (".npz", ".npy") else None


def read_rows(
    source: Any, settings: DataSettings, modality_for: Callable[[str], Modality], *, labelled: bool = True
) -> tuple[Modality, Rows]:
    """Reads a named set, a path or data in memory. The modality comes back with its settings filled in."""
    arrays = as_arrays(source, settings.label, labelled=labelled)
    if arrays is not None:
        modality = modality_for(settings.modality or registry.name_for_data(arrays.x))
        rows = replace(
            modality.adopt(arrays.x),
            labels=arrays.y,
            part=arrays.part,
            label_column=settings.label,
            details=arrays.details,
        )
    elif isinstance(source, str) and (name := named_modality(source)):
        if settings.modality not in (None, name):
            raise InputError(f"{source} holds {name} data, and {settings.modality} data is needed.")
        modality = modality_for(name)
        loader = source if source in NAMED and source != "mnist" else "tfds_images"
        named = settings.model_copy(update={"source": source})
        rows = import_module(f"mtd_tf.datasets.{loader}").load(named, modality)
    else:
        modality = modality_for(settings.modality or registry.name_for_path(Path(source), settings.label))
        rows = modality.read(Path(source), labelled=labelled, label=settings.label)
    if labelled:
        rows = replace(rows, labels=as_text(rows.labels))
    return registry.modality(modality.name, rows.settings), rows


def with_class_ids(rows: Rows, classes: Sequence[str]) -> tuple[Rows, np.ndarray]:
    """The rows that have a label, and their class numbers."""
    assert rows.labels is not None
    y = class_ids(rows.labels, classes)
    kept = y != MISSING
    if kept.all():
        return rows, y
    if not kept.any():
        raise InputError("No row has a label.")
    log.warning("Left out %d rows that have no label", (~kept).sum())
    part, groups, details = (
        None if values is None or not len(values) else values[kept]
        for values in (rows.part, rows.groups, rows.details)
    )
    x, labels = inputs.take(rows.x, kept), rows.labels[kept]
    return replace(rows, x=x, labels=labels, part=part, groups=groups, details=details), y[kept]


def make_dataset(
    modality: Modality, rows: Rows, settings: DataSettings, classes: Sequence[str] | None = None
) -> Dataset:
    assert rows.labels is not None
    classes = list(classes or settings.classes or find_classes(rows.labels))
    rows, y = with_class_ids(rows, classes)
    train, validation, test = (split_by_hash if settings.partition else split_rows)(rows, y, settings)
    return Dataset(modality.knowing(train.x, train.y), classes, train, validation, test, rows.label_column)
