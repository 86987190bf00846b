"""Reading `--data` for a model file, in the size and form that the model takes."""

import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from mtd_tf.core.errors import InputError
from mtd_tf.core.stored_rows import as_rows
from mtd_tf.data.arrays import check_lengths
from mtd_tf.data.delimited import name_key
from mtd_tf.data.sheets import find_label, read_sheet_in_blocks
from mtd_tf.data.split_columns import find_split
from mtd_tf.defense.classifiers import input_spec, members_of
from mtd_tf.modalities.guessing import SHEET_SUFFIXES, name_for_source, stored_modality
from mtd_tf.modalities.loading import as_arrays, read_rows
from mtd_tf.modalities.modality import Modality
from mtd_tf.modalities.table import TABLE
from mtd_tf.runs.config.sections import Config
from mtd_tf.subjects.base import Subject
from mtd_tf.subjects.network import input_names, is_several, simplified, takes_columns


def source_of(data: Any) -> Any:
    return Path(data) if isinstance(data, str) and Path(data).exists() else data


def labelled_data(
    subject: Subject, data: Any, config: Config
) -> tuple[Any, np.ndarray, np.ndarray | None, str | None]:
    """The inputs, their labels, each row's split if the source has one, and the modality if that is known."""
    source, network = source_of(data), subject.network
    name: str | None = config.data.modality
    spec = None if network is None else input_spec(network)
    is_nested = isinstance(spec, dict | list | tuple)
    is_npz = isinstance(source, Path) and source.suffix.lower() == ".npz" and source.is_file()
    if is_nested and is_npz and (named := _named_arrays(source, input_names(members_of(network)[0]))):
        return *named, name
    if spec is None and is_npz and (unnamed := _undeclared_arrays(source)):
        return *unnamed, name
    is_listed = isinstance(source, tuple) and len(source) == 2 and isinstance(source[0], list | tuple)
    if is_listed and (is_nested or spec is None) and is_several(source[0], len(source[1])):
        return list(map(np.asarray, source[0])), np.asarray(source[1]), None, name
    # Arrays go to the model as they are, with no rounding to bytes on the way.
    if (arrays := as_arrays(source, config.data.label, labelled=True)) is not None:
        x = arrays.x if hasattr(arrays.x, "keys") else as_rows(arrays.x)
        return x, np.asarray(arrays.y), arrays.part, name
    if isinstance(spec, tf.TensorSpec) and spec.dtype == tf.string and not subject.has_weights:
        kind = config.configured(name or name_for_source(data, config.data.label))
        network = None if kind.adapter.takes_files else network
    if network is None and (table := _table_for(subject, source, config)):
        _, rows = read_rows(source, config.data.with_values(modality=table.name), lambda name: table)
        assert rows.labels is not None
        return subject.from_sheet(rows.unrounded), rows.labels, rows.part, table.name
    if network is None:

        def for_queries(name: str) -> Modality:
            modality = config.configured(name)
            return modality.with_settings(modality.adapter.settings_for_queries())

        modality, rows = read_rows(source, config.data, for_queries)
        assert rows.labels is not None
        return rows.unrounded or rows.x, rows.labels, rows.part, modality.name
    network = simplified(network)
    if len(tf.nest.flatten(spec)) > 1 and not takes_columns(spec):
        raise InputError(f"The model takes several arrays: {spec}. Give a .npz file of them.")
    stored = stored_modality(network, name)
    if stored is not None:
        name = stored.name
    elif name is None:
        name = name_for_source(data, config.data.label, network)
    modality = config.configured(name)
    if stored is None:
        settings = modality.adapter.settings_for(network)
    else:
        settings = stored.settings.model_copy(update=modality.settings.model_dump(exclude_unset=True))
    if isinstance(source, Path):
        settings = modality.with_settings(settings).adapter.settings_for_path(source)
    as_read = config.data.with_values(modality=name)
    _, rows = read_rows(source, as_read, lambda name: modality.with_settings(settings))
    assert rows.labels is not None
    if isinstance(rows.x, dict) and isinstance(spec, tf.TensorSpec):
        # The columns may yet prove to be token ids.
        return pd.DataFrame(rows.unrounded or rows.x), rows.labels, rows.part, config.data.modality
    return rows.unrounded or rows.x, rows.labels, rows.part, name


def _table_for(subject: Subject, source: Any, config: Config) -> Modality | None:
    """Reads just the columns of a sheet that the model takes, and as it takes them, if it knows those."""
    is_sheet = isinstance(source, Path) and source.is_file() and source.suffix.lower() in SHEET_SUFFIXES
    if not is_sheet or not subject.knows_columns or config.data.modality not in (None, TABLE.name):
        return None
    frame = next(read_sheet_in_blocks(source, [*filter(None, [config.data.label])], quietly=True))
    ignored = [name for name, kind in config.table.columns.items() if kind == "ignore"]
    split = find_split(frame, ()) if config.data.split is None else config.data.split
    others = {*map(name_key, [find_label(frame, config.data.label, source), split or "", *ignored])}
    types = subject.column_types([name for name in frame if name_key(name) not in others])
    return TABLE.with_settings(config.table.with_values(columns=types, other_columns="ignore"))


def _arrays_in(path: Path) -> dict[str, np.ndarray]:
    """Empty for a file that cannot be read: `read_npz` explains those."""
    unreadable = (ValueError, TypeError, EOFError, zipfile.BadZipFile)
    with suppress(*unreadable), np.load(path, allow_pickle=False) as file:
        return dict(file)
    return {}


def _undeclared_arrays(path: Path) -> tuple[Any, np.ndarray, None] | None:
    """For a subclassed model, which names no inputs: x0, x1 and so on as a list, or other arrays as a dict."""
    x = _arrays_in(path)
    y = x.pop("y", None)
    if y is None or len(x) < 2 or "x" in map(str.lower, x):
        return None
    for name, part in x.items():
        check_lengths(np.atleast_1d(part), y, f"{path}: `{name}`")
    numbered = [f"x{place}" for place in range(len(x))]
    return [x[name] for name in numbered] if set(x) == set(numbered) else x, y, None


def _named_arrays(path: Path, names: list[str]) -> tuple[dict[str, np.ndarray], np.ndarray, None] | None:
    """The test data of a `.npz` file that has an array for each input, under its name or as x0, x1 and so on."""
    found = {key.lower(): part for key, part in _arrays_in(path).items()}
    if "x" in found and found["x"].dtype.names:
        found |= {key.lower(): found["x"][key] for key in found["x"].dtype.names}
    for keys in ([name.lower() for name in names], [f"x{place}" for place in range(len(names))]):
        for suffix in ("_test", ""):
            if all(key + suffix in found for key in (*keys, "y")):
                x = {name: found[key + suffix] for name, key in zip(names, keys, strict=True)}
                for name, part in x.items():
                    check_lengths(np.atleast_1d(part), found["y" + suffix], f"{path}: `{name}`")
                return x, found["y" + suffix], None
    if found and not any(getattr(part.dtype, "names", None) for part in found.values()):
        raise InputError(
            f"The model takes the inputs {names}. {path} must hold an array of each name, or x0, x1 and so on in "
            f"that order, and `y`. It holds: {', '.join(found)}."
        )
    return None
