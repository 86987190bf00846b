"""Finds a modality by name, from a model's input, or from data."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mtd_tf.core.errors import InputError
from mtd_tf.core.section import Section

if TYPE_CHECKING:
    import keras

    from mtd_tf.modalities.base import Modality

NAMES = ("image", "signal", "table", "text")
SHEET_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".parquet", ".pq", ".gz", ".xlsx", ".jsonl")


def architecture_names(name: str) -> tuple[str, ...]:
    return import_module(f"mtd_tf.modalities.{name}.settings").ARCHITECTURES


def modality(name: str, settings: Section | None = None) -> Modality:
    if settings is None:
        settings = getattr(import_module(f"mtd_tf.modalities.{name}.settings"), f"{name.title()}Settings")()
    return getattr(import_module(f"mtd_tf.modalities.{name}.modality"), f"{name.title()}Modality")(settings)


def for_model(model: keras.Model, x: Any = None, name: str | None = None) -> Modality:
    """The modality of a ready model, set to give inputs that it takes. `x` settles what its input leaves open."""
    from mtd_tf.defense.classifiers import input_spec

    spec = input_spec(model)
    if name is None and isinstance(spec, dict):
        name = "table"
    elif name is None and spec is not None and spec.dtype.name == "string":
        name = "text"
    elif (
        name is None
        and hasattr(x, "keys")
        and (spec is None or (len(spec.shape) == 2 and spec.dtype.name != "uint8"))
    ):
        name = name_for_data(x) if spec is None else "table"
    elif name is None and spec is None and x is not None and np.asarray(x).dtype.kind in "OUS":
        name = name_for_data(x)
    elif name is None:
        is_image = spec is not None and (spec.dtype.name == "uint8" or len(spec.shape) == 4)
        name = "image" if is_image or (x is not None and holds_pixels(np.asarray(x))) else "signal"
    return modality(name, modality(name).settings_for(model))


def holds_pixels(x: np.ndarray) -> bool:
    """Whether an array is plainly one of images, by its dtype, its shape or its values."""
    from mtd_tf.modalities.image.pixels import fits

    if x.dtype.kind not in "iuf" or not x.size:
        return False
    if x.dtype == np.uint8 or x.ndim == 4:
        return True
    is_square = x.ndim == 3 and x.shape[1] == x.shape[2] > 4
    is_whole = np.allclose(x[:100], np.rint(x[:100]), rtol=0, atol=1e-3)
    return bool(is_square or fits(x, (0, 1)) or (x[0].size >= 64 and is_whole and fits(x, (0, 255))))


def name_for_data(x: Any) -> str:
    """The modality that inputs in memory most likely have."""
    if hasattr(x, "keys"):
        import pandas as pd

        from mtd_tf.data.sheets import looks_like_text

        return "text" if looks_like_text(pd.DataFrame(x)) else "table"
    x = np.asarray(x)
    if x.dtype.kind in "OUS" and (x.ndim == 1 or x.shape[1:] == (1,)):
        return "text"
    if x.ndim <= 2:
        is_flat_square = x.dtype == np.uint8 and x[:1].size >= 64 and np.sqrt(x[:1].size) % 1 == 0
        return "image" if is_flat_square else "table"
    return "image" if x.ndim == 4 or (x.shape[2] > 4 and holds_pixels(x)) else "signal"


def name_for_path(path: Path, label: str | None) -> str:
    """The modality that a user's file or folder most likely has. Not for `.npz`, which holds arrays."""
    if path.is_dir():
        return "signal" if any(file.suffix.lower() == ".hea" for file in path.iterdir()) else "image"
    if path.suffix.lower() == ".hea":
        return "signal"
    if path.suffix.lower() in SHEET_SUFFIXES:
        from mtd_tf.data.sheets import sheet_modality

        return sheet_modality(path, label)
    raise InputError(
        f"Cannot tell what kind of data {path} holds. Give a folder of images per class, a folder of WFDB "
        "records, or a .npz, .csv, .tsv, .xlsx, .jsonl or .parquet file."
    )
