"""Works out the modality of a model, of data in memory or of a path."""

import math
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd

from mtd_tf.core.errors import InputError
from mtd_tf.core.stored_rows import as_rows
from mtd_tf.data.sheets import holds_text, looks_like_text
from mtd_tf.defense.classifiers import input_spec, is_pool
from mtd_tf.modalities.catalog import MODALITIES, named_modality
from mtd_tf.modalities.image.pixels import fits, usual_range
from mtd_tf.modalities.modality import Modality

SHEET_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".parquet", ".pq", ".gz", ".xlsx", ".jsonl")


def stored_modality(model: Any, name: str | None = None) -> Modality | None:
    """The modality that a pool was trained with, unless it stores none or `name` asks for another."""
    stored = model.modality if is_pool(model) else None
    if stored is None or name not in (None, stored["name"]):
        return None
    modality = MODALITIES.named(stored["name"])
    return modality.with_settings(modality.settings.model_validate(stored["settings"]))


def for_model(model: keras.Model, x: Any = None, name: str | None = None) -> Modality:
    """The modality of a ready model, set to give inputs that it takes. `x` settles what its input leaves open."""
    if stored := stored_modality(model, name):
        return stored
    modality = MODALITIES.named(name or _recognised(x) or _name_for_spec(input_spec(model), x))
    return modality.with_settings(modality.adapter.settings_for(model, x))


def _recognised(source: Any) -> str | None:
    asked = () if source is None else MODALITIES.values()
    return next((found.name for found in asked if found.recognises and found.recognises(source)), None)


def _name_for_spec(spec: Any, x: Any) -> str:
    if isinstance(spec, dict):
        return "table"
    if spec is None:
        if hasattr(x, "keys") or (x is not None and as_rows(x).dtype.kind in "OUS"):
            return name_for_data(x)
    elif spec.dtype.name == "string":
        return "text"
    elif len(spec.shape) == 4 or (spec.dtype.name == "uint8" and (len(spec.shape) > 2 or x is None)):
        return "image"
    elif hasattr(x, "keys") and len(spec.shape) == 2:
        return "table"
    return "image" if x is not None and holds_pixels(as_rows(x)) else "signal"


def holds_pixels(x: np.ndarray) -> bool:
    """Whether an array is plainly one of images, by its dtype, its shape or its values."""
    if x.dtype.kind not in "iuf" or not x.size:
        return False
    if x.ndim == 2:  # Flags and counts are no pixels.
        fills_a_range = fits(x, (0, 1)) or (x.dtype == np.uint8 and usual_range(x) is not None)
        if holds_flags(x) or not (fills_a_range or may_be_flat_picture(x)):
            return False
    if x.dtype == np.uint8 or x.ndim == 4:
        return True
    is_square = x.ndim == 3 and x.shape[1] == x.shape[2] > 4
    is_whole = np.allclose(x[:100], np.rint(x[:100]), rtol=0, atol=1e-3)
    return bool(is_square or fits(x, (0, 1)) or (x[0].size >= 64 and is_whole and fits(x, (0, 255))))


def may_be_flat_picture(x: np.ndarray) -> bool:
    """Whether each row is as long as a square picture of at least 8 by 8 pixels."""
    width = x[0].size
    is_square = any(width == channels * math.isqrt(width // channels) ** 2 for channels in (1, 3))
    return x.ndim == 2 and width >= 64 and is_square


def holds_flags(x: np.ndarray) -> bool:
    """Whether a matrix holds only 0 and 1."""
    return x.ndim == 2 and bool(np.isin(x[:1000], (0, 1)).all())


def name_for_data(x: Any) -> str:
    """The modality that inputs in memory most likely have."""
    if name := _recognised(x):
        return name
    if hasattr(x, "keys"):
        return "text" if looks_like_text(pd.DataFrame(x)) else "table"
    x = as_rows(x)
    if x.dtype.kind in "OUS" and (x.ndim == 1 or x.shape[1:] == (1,)):
        return "text"
    if x.ndim <= 2:
        is_flat_square = x.dtype == np.uint8 and x[:1].size >= 64 and np.sqrt(x[:1].size) % 1 == 0
        return "image" if is_flat_square and not holds_flags(x) else "table"
    return "image" if x.ndim == 4 or (x.shape[2] > 4 and holds_pixels(x)) else "signal"


def name_for_threat(threat: Any, x: Any) -> str | None:
    """The modality that a threat implies by naming columns, if `x` has any."""
    has_columns = getattr(threat, "columns", None) and (hasattr(x, "keys") or np.ndim(x) == 2)
    return "table" if has_columns else None


def name_for_source(source: str | Path, label: str | None, model: keras.Model | None = None) -> str:
    """The modality of a named set or a path. A model's input decides, unless it is plain floats, which fit any."""
    if model is not None and (name := for_model(model).name) != "signal":
        return name
    return named_modality(str(source)) or name_for_path(Path(source), label)


def name_for_path(path: Path, label: str | None) -> str:
    """The modality that a user's file or folder most likely has. Not for `.npz`, which holds arrays."""
    if name := _recognised(path):
        return name
    if path.is_dir():
        return "signal" if any(file.suffix.lower() == ".hea" for file in path.iterdir()) else "image"
    if path.suffix.lower() == ".zip":
        return "image"
    if path.suffix.lower() == ".hea":
        return "signal"
    if path.suffix.lower() in SHEET_SUFFIXES:
        return "text" if holds_text(path, label) else "table"
    raise InputError(
        f"Cannot tell what kind of data {path} holds. Give a folder or zip file of images per class, a folder of WFDB "
        "records, or a .npz, .csv, .tsv, .xlsx, .jsonl or .parquet file."
    )
