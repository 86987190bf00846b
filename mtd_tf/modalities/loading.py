"""From any source to checked rows, and from those to a split data set."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
import pandas as pd

from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.data.arrays import Arrays, are_datasets, from_memory, from_splits, read_npz
from mtd_tf.data.delimited import name_key
from mtd_tf.data.labels import MISSING, as_text, class_ids, find_classes, refuse_typos
from mtd_tf.data.rows import Rows
from mtd_tf.data.settings import DataSettings
from mtd_tf.data.split_columns import find_group, find_split, grouped_by, split_by, split_by_time
from mtd_tf.data.splits import Split, split_by_hash, split_rows
from mtd_tf.modalities.catalog import check_source, named_modality, set_name
from mtd_tf.modalities.guessing import name_for_data, name_for_path
from mtd_tf.modalities.modality import Modality
from mtd_tf.threats.base import Threat
from mtd_tf.threats.settings import ThreatSettings

_ARRAY_SUFFIXES = (".npz", ".npy")


@dataclass(frozen=True)
class Dataset:
    modality: Modality
    classes: list[str]
    train: Split
    validation: Split
    test: Split
    label_column: str | None = None
    is_test_drawn: bool = False
    """Whether the test rows were drawn, since the source names none."""
    is_test_known: bool = False
    """Whether a network that members start from may have been trained on the test rows."""
    _threats: dict[str, Threat] = field(default_factory=dict, init=False, repr=False, compare=False)

    def threat(self, settings: ThreatSettings) -> Threat:
        """The threat around the training data. It is built once, for training and for the audit alike."""
        if (key := settings.model_dump_json()) not in self._threats:
            self._threats[key] = self.modality.threat(settings, self.train.x)
        return self._threats[key]

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self.classes).encode())
        for split in (self.train, self.validation, self.test):
            digest.update(split.fingerprint)
        return digest.hexdigest()


def as_arrays(source: Any, label: str | None, *, labelled: bool) -> Arrays | None:
    """The source's arrays, or `None` for a named set or a file that only a modality's reader understands."""
    if labelled and are_datasets(source):
        return from_splits(source)
    if not isinstance(source, str | Path):
        return from_memory(source, label, labelled=labelled)
    if isinstance(source, str) and named_modality(source):
        return None
    check_source(path := Path(source))
    return read_npz(path, labelled=labelled) if path.suffix.lower() in _ARRAY_SUFFIXES else None


def read_rows(
    source: Any, settings: DataSettings, modality_for: Callable[[str], Modality], *, labelled: bool = True
) -> tuple[Modality, Rows]:
    """Reads a named set, a path or data in memory. The modality comes back with its settings filled in."""
    arrays = as_arrays(source, settings.label, labelled=labelled)
    if arrays is not None:
        modality = modality_for(settings.modality or name_for_data(arrays.x))
        rows = _from_arrays(arrays, modality, settings, labelled=labelled)
    elif isinstance(source, str) and (name := named_modality(source)):
        if settings.modality not in (None, name):
            raise InputError(f"{source} holds {name} data, and {settings.modality} data is needed.")
        modality = modality_for(name)
        load = resolve_name(modality.named_sets[set_name(source)])
        rows = load(settings.model_copy(update={"source": source}), modality)
    else:
        modality = modality_for(settings.modality or name_for_path(Path(source), settings.label))
        rows = modality.reader.read(Path(source), labelled=labelled, label=settings.label)
    if labelled:
        rows = replace(rows, labels=as_text(rows.labels))
        infers = _may_infer(source, modality)
        rows = modality.reader.without_counters(rows) if infers else rows
        rows = _with_split_column(rows, modality, settings, infers=infers)
    return modality.with_settings(rows.settings), rows


def read_in_chunks(source: Any, settings: DataSettings, modality: Modality) -> Iterator[Rows]:
    """Unlabelled rows for a trained run. Files and folders come a chunk at a time, and arrays whole."""
    if isinstance(source, Path) and source.exists() and source.suffix.lower() not in _ARRAY_SUFFIXES:
        yield from modality.reader.read_in_chunks(source)
    elif (arrays := as_arrays(source, settings.label, labelled=False)) is not None:
        yield modality.reader.convert_for_answers(arrays.x)
    else:
        yield read_rows(source, settings, lambda name: modality, labelled=False)[1]


def _from_arrays(arrays: Arrays, modality: Modality, settings: DataSettings, *, labelled: bool) -> Rows:
    reader = modality.reader
    rows, kept = reader.convert_for_training(arrays.x) if labelled else (reader.convert(arrays.x), None)
    rows = replace(
        rows, labels=arrays.y, part=arrays.part, label_column=settings.label, details=arrays.details
    )
    if labelled and arrays.classes and settings.check_labels:
        names = {"": ""} | {str(place): name for place, name in enumerate(as_text(arrays.classes))}
        labels = np.array([names.get(label, label) for label in as_text(arrays.y)], object)
        rows = replace(rows, labels=labels, classes=list(names.values())[1:])
    return rows if kept is None else replace(rows, labels=as_text(rows.labels)).take_metadata(kept)


def _may_infer(source: Any, modality: Modality) -> bool:
    """Whether the data is a user's own table or texts, whose columns may say more than the settings do."""
    return modality.reader.has_columns and not (isinstance(source, str) and named_modality(source))


def _with_split_column(rows: Rows, modality: Modality, settings: DataSettings, *, infers: bool) -> Rows:
    """Other files than the one that was trained on need not have the column."""
    if rows.details is None or rows.part is not None:
        return rows
    column = None
    if settings.split:
        column = next((name for name in rows.details if name_key(name) == name_key(settings.split)), None)
    elif settings.split is None and infers:
        column = find_split(rows.details, modality.reader.declared_inputs())
    return rows if column is None else modality.reader.without_column(split_by(rows, column), column)


def _with_stated_split(rows: Rows, modality: Modality, settings: DataSettings) -> Rows:
    """`rows` split by `data.time`, or followed by those of `data.test`, which are read as they were."""
    if rows.part is not None and (rows.part == "test").any():
        advice = " Or ignore its split with --set data.split=false." if rows.split_column else ""
        raise InputError(
            f"The data has test rows of its own, so leave out data.time and --test-data.{advice}"
        )
    if settings.time:
        return split_by_time(rows, settings.time, settings, modality.reader.date_order(settings.time))
    as_read = {"label": rows.label_column, "modality": modality.name, "split": False}
    test = read_rows(settings.test, settings.model_copy(update=as_read), lambda name: modality)[1]
    if rows.origins is not None and settings.group is not False:
        _refuse_shared_patients(rows, test)
    return rows.followed_by_test(test)


def _refuse_shared_patients(rows: Rows, test: Rows) -> None:
    assert rows.groups is not None and test.groups is not None
    if shared := sorted({*rows.groups} & {*test.groups}):
        raise InputError(
            f"{len(shared):,} patients, such as {shared[0]!r}, are both in the data and in --test-data, which would "
            "flatter the model. Leave them out of one, or, if the names only coincide, --set data.group=false."
        )


def read_for_splitting(
    source: Any, settings: DataSettings, modality_for: Callable[[str], Modality]
) -> tuple[Modality, Rows]:
    """As `read_rows`, with the groups that must each stay in one split."""
    modality, rows = read_rows(source, settings, modality_for)
    stated, column = modality_for(modality.name), settings.group
    # A run's copy of data from memory has all three splits, and no longer the column that made them.
    is_split = rows.part is not None and len(set(rows.part)) == 3
    if (settings.time or settings.test) and not (is_split and Path(settings.source).name == "data.npz"):
        rows = _with_stated_split(rows, modality, settings)
        rows = stated.reader.without_column(rows, rows.time_column) if rows.time_column else rows
    details = pd.DataFrame() if rows.details is None else rows.details
    if column is None and settings.protocol != "paper" and _may_infer(source, modality):
        text = getattr(rows.settings, "column", None)
        others = details.drop(columns=text or [], errors="ignore")
        column = find_group(others, stated.reader.declared_inputs())
        # Customers may well come back, but an id is no input.
        if column and (settings.time or settings.test):
            rows, column = stated.reader.without_column(rows, column), None
    if column and not (is_split and name_key(column) not in map(name_key, details)):
        rows = grouped_by(rows, column)
        rows = stated.reader.without_column(rows, rows.group_column or column)
    return modality.with_settings(rows.settings), rows


def with_class_ids(rows: Rows, classes: Sequence[str]) -> tuple[Rows, np.ndarray]:
    """The rows that have a label, and their class numbers."""
    assert rows.labels is not None
    # A model that knows its classes only by number takes a dataset's names in their order.
    is_numbered = list(classes) == [*map(str, range(len(rows.classes or [])))]
    is_renamed = rows.classes and is_numbered and set(rows.classes) != set(classes)
    y = class_ids(rows.labels, rows.classes if rows.classes and is_renamed else classes)
    kept = y != MISSING
    if kept.all():
        return rows, y
    if not kept.any():
        raise InputError("No row has a label.")
    log.warning("Left out %d rows that have no label", (~kept).sum())
    return rows.take(kept), y[kept]


def make_dataset(
    modality: Modality, rows: Rows, settings: DataSettings, classes: Sequence[str] | None = None
) -> Dataset:
    assert rows.labels is not None
    listed = classes or settings.classes or rows.classes
    classes = list(listed or find_classes(rows.labels, join_accents=settings.check_labels))
    rows, y = with_class_ids(rows, classes)
    if not listed and settings.check_labels and _may_infer(settings.source, modality):
        numbers = pd.RangeIndex(len(y)) if rows.details is None or rows.details.empty else rows.details.index
        refuse_typos(y, classes, numbers)
    train, validation, test = (split_by_hash if settings.partition else split_rows)(rows, y, settings)
    if not listed and rows.part is not None and not named_modality(settings.source):
        _refuse_untrained(classes, y, rows.part)
    is_drawn = rows.part is None or not (rows.part == "test").any()
    modality = modality.fitted_on(train.x, train.y)
    return Dataset(modality, classes, train, validation, test, rows.label_column, is_test_drawn=is_drawn)


def _refuse_untrained(classes: Sequence[str], y: np.ndarray, part: np.ndarray) -> None:
    """No member could learn a class that only held-out rows have."""
    if len(missing := np.setdiff1d(y, y[part == "train"])):
        found = ", ".join(f"{classes[label]!r} ({(y == label).sum():,})" for label in missing[:10])
        where = " and ".join(sorted(set(part[np.isin(y, missing)])))
        raise InputError(
            f"These labels are in {where} rows, and in no training row: {found}. Correct them, or take those rows "
            "out. To keep them as classes that the model cannot learn, list every class in data.classes."
        )
