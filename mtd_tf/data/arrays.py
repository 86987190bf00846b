"""Data that is already arrays: `.npz` files, NumPy arrays, DataFrames and `tf.data`."""

import math
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError, suggest
from mtd_tf.core.stored_rows import chunks_of, gathered, rows_per_chunk

_SUFFIXES = {"_train": "train", "_val": "validation", "_valid": "validation", "_test": "test"}
_KEEPING_LABELS = {"Cache", "Prefetch", "Shuffle", "Take", "Skip", "Batch", "Unbatch", "Filter"}


@dataclass(frozen=True)
class Arrays:
    """Inputs before any modality has checked them."""

    x: Any
    y: Any = None
    part: np.ndarray | None = None
    details: pd.DataFrame | None = None
    classes: list[str] | None = None
    """The names of the class numbers in `y`, where the source has them."""


def packed(x: Any) -> np.ndarray:
    """Inputs as one array that loads without pickle. A table becomes a structured array."""
    plain = inputs.each(lambda column: column.astype(str) if column.dtype == object else column, x)
    if not isinstance(plain, dict):
        return plain
    return np.rec.fromarrays(list(plain.values()), dtype=[(name, plain[name].dtype) for name in plain])


def unpacked(x: Any) -> Any:
    return pd.DataFrame(x) if getattr(getattr(x, "dtype", None), "names", None) else x


def read_npz(path: Path, *, labelled: bool) -> Arrays:
    try:
        loaded = np.load(path, allow_pickle=False)
        is_alone = isinstance(loaded, np.ndarray)
        found = {"x": loaded} if is_alone else {name.lower(): _array_in(loaded, name) for name in loaded}
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise InputError(
            f"{path} is damaged, or holds Python objects, which are not loaded because they can run code. "
            "Save plain arrays with numpy.savez."
        ) from None
    suffixes = [""] if "x" in found else [suffix for suffix in _SUFFIXES if f"x{suffix}" in found]
    if not labelled and len(found) == 1:
        return Arrays(unpacked(*found.values()))
    if not labelled and "signal" in found and not suffixes:  # A strip of ECG, with its `beats` or `rate`.
        return Arrays(found)
    if not suffixes or (labelled and any(f"y{suffix}" not in found for suffix in suffixes)):
        raise InputError(
            f"{path} must hold `x` and `y`, or `x_train`, `y_train`, `x_test` and `y_test`. "
            f"It holds: {', '.join(found) or 'nothing'}."
        )
    x = [found[f"x{suffix}"] for suffix in suffixes]
    if min(piece.ndim for piece in x) == 0 or len({piece.shape[1:] for piece in x}) > 1:
        raise InputError(
            f"{path} must hold rows of one shape. Its inputs have shapes {[p.shape for p in x]}."
        )
    sizes = [len(piece) for piece in x]
    part = None if suffixes == [""] else np.repeat([_SUFFIXES[suffix] for suffix in suffixes], sizes)
    y = None
    if labelled:
        for suffix, piece in zip(suffixes, x, strict=True):
            check_lengths(piece, found[f"y{suffix}"], f"{path}: `x{suffix}`")
        y = np.concatenate([found[f"y{suffix}"] for suffix in suffixes])
    return Arrays(unpacked(inputs.join(x)), y, part, _details(found, suffixes))


def _array_in(archive: Any, name: str) -> Any:
    """Images come a chunk at a time, since they may not fit in memory."""
    if f"{name}.npy" in archive.zip.namelist():
        with archive.zip.open(f"{name}.npy") as file:
            if np.lib.format.read_magic(file) == (1, 0):
                shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
                if len(shape) == 4 and all(shape) and not is_fortran and dtype.kind in "iuf":
                    row = math.prod(shape[1:]) * dtype.itemsize
                    counts = (
                        batch.stop - batch.start for batch in inputs.batches(shape[0], rows_per_chunk(row))
                    )
                    chunks = (
                        np.frombuffer(bytearray(file.read(n * row)), dtype).reshape(n, *shape[1:])
                        for n in counts
                    )
                    return gathered(chunks)
    return archive[name]


def write_npz(file: Any, arrays: dict[str, Any]) -> None:
    """As `np.savez_compressed`, without bringing stored rows into memory."""
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                if isinstance(array, np.ndarray):
                    np.lib.format.write_array(entry, array, allow_pickle=False)
                    continue
                header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
                np.lib.format.write_array_header_1_0(entry, header)
                for chunk in chunks_of(array):
                    entry.write(chunk.tobytes())


def _details(found: dict[str, np.ndarray], suffixes: list[str]) -> pd.DataFrame:
    """The other arrays that have one value for each row."""
    names = {name.removesuffix(suffixes[0]) for name in found} - {"x", "y"}
    columns = {}
    for name in sorted(names):
        if all(np.shape(found.get(name + s, 0)) == found[f"x{s}"].shape[:1] for s in suffixes):
            columns[name] = np.concatenate([found[name + suffix] for suffix in suffixes])
    return pd.DataFrame(columns)


def check_lengths(x: Any, y: Any, name: str = "`x`") -> None:
    rows, labels = inputs.count(x), len(np.atleast_1d(y))
    if rows != labels or not rows:
        raise InputError(f"{name} has {rows} rows, with {labels} labels. Each input needs one label.")


def from_memory(data: Any, label: str | None, *, labelled: bool) -> Arrays:
    """Takes `(x, y)`, a DataFrame with a label column, or a `tf.data.Dataset`."""
    if are_datasets(data):
        raise InputError(f"Expected one tf.data.Dataset, such as the held-out one. Received {len(data)}.")
    if isinstance(data, tf.data.Dataset):
        return replace(from_memory(_gathered(data), label, labelled=labelled), classes=dataset_classes(data))
    if not labelled:
        return Arrays(unpacked(data[0] if isinstance(data, tuple) else data))
    if isinstance(data, pd.DataFrame):
        label = "label" if label is None else label
        if label not in data:
            hint = suggest(label, map(str, data.columns))
            raise InputError(f"The DataFrame has no column {label!r}. Name the label column. {hint}")
        data = (data.drop(columns=label), data[label])
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise InputError(
            f"Expected a path, (x, y), a DataFrame or a tf.data.Dataset. Received: {type(data).__name__}"
        )
    check_lengths(*data)
    x = unpacked(data[0])
    return Arrays(x, data[1], details=x.rename(columns=str) if isinstance(x, pd.DataFrame) else None)


def are_datasets(data: Any) -> bool:
    """Whether `data` is a tuple or list of `tf.data.Dataset`s."""
    return isinstance(data, tuple | list) and bool(data) and all(isinstance(d, tf.data.Dataset) for d in data)


def from_splits(datasets: Sequence[tf.data.Dataset]) -> Arrays:
    """The last is the test split. Test rows drawn from the first would flatter a network trained on it."""
    names = {2: ["train", "test"], 3: ["train", "validation", "test"]}.get(len(datasets))
    if names is None:
        raise InputError(
            f"Expected the datasets (train, held_out) or (train, validation, test). Received {len(datasets)}."
        )
    parts = [from_memory(dataset, None, labelled=True) for dataset in datasets]
    listed = {tuple(part.classes) for part in parts if part.classes}
    if len(listed) > 1:
        raise InputError(
            f"The datasets number their classes differently: {sorted(listed)}. Give each the same class_names."
        )
    try:
        x, y = inputs.join([part.x for part in parts]), np.concatenate([part.y for part in parts])
    except (ValueError, KeyError, IndexError):
        raise InputError(
            f"The datasets must hold rows of one form: {[d.element_spec for d in datasets]}"
        ) from None
    sizes = [len(part.y) for part in parts]
    return Arrays(x, y, np.repeat(names, sizes), classes=list(listed.pop()) if listed else None)


def dataset_classes(data: tf.data.Dataset) -> list[str] | None:
    """The `class_names` of a Keras dataset, looked for behind steps such as `cache` that drop them."""
    steps = {f"{step}Dataset" for step in _KEEPING_LABELS}
    while not hasattr(data, "class_names") and type(data).__name__.strip("_") in steps:
        data = data._input_dataset
    names = getattr(data, "class_names", None)
    return [*map(str, names)] if names else None


def _gathered(data: tf.data.Dataset) -> Any:
    if data.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise InputError("The tf.data.Dataset never ends. Remove its `repeat()`.")
    specs = tf.nest.flatten(data.element_spec)
    is_pair = isinstance(data.element_spec, tuple)
    # A batch shows as a first axis that is unknown, or that inputs and labels have in common.
    firsts = {spec.shape[0] if spec.shape.rank else "none" for spec in specs}
    is_batched = firsts == {None} or (is_pair and len(firsts) == 1 and "none" not in firsts)
    first = data.element_spec[0] if is_pair else data.element_spec
    is_numbers = isinstance(first, tf.TensorSpec) and first.dtype != tf.string
    has_images = is_numbers and first.shape.rank == 3 + is_batched
    batches = (data if is_batched else data.batch(32 if has_images else 1024)).as_numpy_iterator()
    if not (pieces := [*islice(batches, 1 if has_images else None)]):
        raise InputError("The tf.data.Dataset is empty.")
    if has_images:
        return _images_of(chain(pieces, batches), is_pair)
    return tf.nest.map_structure(_joined, *pieces)


def _joined(*parts: np.ndarray) -> np.ndarray:
    whole = np.concatenate(parts)
    return np.vectorize(bytes.decode, otypes=[object])(whole) if whole.dtype == object else whole


def _images_of(batches: Iterable[Any], is_pair: bool) -> Any:
    """In one pass, since a shuffled dataset gives another order each time. Many images are kept on disk."""
    rest: list[Any] = []

    def images() -> Iterator[np.ndarray]:
        for batch in batches:
            if is_pair:
                rest.append(batch[1:])
            yield batch[0] if is_pair else batch

    try:
        x = gathered(images())
    except ValueError:
        raise InputError("The inputs differ in size. Bring them to the one size that you serve.") from None
    return (x, *tf.nest.map_structure(_joined, *rest)) if is_pair else x
