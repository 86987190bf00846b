"""The inputs of a model of several arrays or of token ids, as one matrix under one threat."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mtd_tf.core.errors import InputError
from mtd_tf.core.section import Section
from mtd_tf.modalities.arrays import in_shape, numeric_array
from mtd_tf.modalities.guessing import holds_flags, holds_pixels
from mtd_tf.modalities.image.pixels import SAY_RANGE, to_floats
from mtd_tf.modalities.image.threat import PixelThreat
from mtd_tf.modalities.modality import Modality
from mtd_tf.modalities.multi_input.layout import JointThreat, Layout
from mtd_tf.modalities.multi_input.tokens import TokenThreat
from mtd_tf.modalities.signal import SIGNAL
from mtd_tf.modalities.text import TEXT
from mtd_tf.modalities.units import float_range, refuse_unclear_unit
from mtd_tf.threats.base import Threat
from mtd_tf.threats.box import BoxThreat
from mtd_tf.threats.geometry import GEOMETRIES
from mtd_tf.threats.settings import ThreatSettings

ARRAYS = Modality(name="arrays", settings=Section(), architectures=(), parts=None)
"""Such models are audited, and never trained."""


def shaped_parts(names: Sequence[str], spec: Any, parts: Sequence[Any]) -> list[np.ndarray]:
    """Each input as numbers in the shape that the model declares."""
    shaped = []
    for name, declared, part in zip(names, tf.nest.flatten(spec), map(np.asarray, parts), strict=True):
        try:
            values = numeric_array(part[:, None] if part.ndim == 1 else part)
            shape = tuple(declared.shape[1:])
            shaped.append(in_shape(values, shape) if shape else values.reshape(len(part)))
        except ValueError as error:
            raise InputError(f"The input {name!r}: {error}") from None
    lengths = [len(part) for part in shaped]
    if len(set(lengths)) > 1:
        raise InputError(f"Each input needs one row per label. Their lengths: {lengths}")
    return shaped


def joined_threat(
    settings: ThreatSettings,
    names: Sequence[str],
    spec: Any,
    parts: Sequence[np.ndarray],
    sizes: Sequence[int],
    modality: str | None,
) -> tuple[Threat, Layout, np.ndarray]:
    """The threat on all the inputs, their layout, and the joined data."""
    assert settings.epsilon is not None
    specs = tf.nest.flatten(spec)
    others = (part for size, part in zip(sizes, parts, strict=True) if not size)
    has_measurements = any(not np.isin(part, (0, 1)).all() for part in others)
    if any(sizes) and has_measurements and modality is None:
        raise InputError(
            "The model takes both ids and measurements, and one epsilon cannot bound both. To replace ids, pass "
            "modality='text'; to move the measurements, pass modality='signal' or 'image'. On the command line: "
            "--set data.modality=text."
        )
    if any(sizes) and modality in (None, "text"):
        TEXT.check_threat(settings)
        if unused := sorted(settings.model_dump(exclude_defaults=True).keys() & {"edits", "benign_attacks"}):
            raise InputError(
                f"The model takes token ids, which can only be replaced. Remove threat.{unused[0]}."
            )
        if settings.edits != ThreatSettings().edits:
            raise InputError(
                "threat.edits is for a model of strings. For token ids, epsilon counts replaced ids."
            )
        for name, part, size in zip(names, parts, sizes, strict=True):
            if size and not 0 <= part.min() <= part.max() < size:
                raise InputError(f"The model knows ids from 0 to {size - 1}, and {name!r} holds others.")
        layout = Layout.of(names, parts)
        return TokenThreat(settings.epsilon, layout, tuple(sizes)), layout, layout.join(parts)
    SIGNAL.check_new_threat(settings)
    kinds = [
        modality or ("image" if holds_pixels(part) else "signal") if part[0].size > 1 else "signal"
        for part in parts
    ]
    pairs = []
    for part, declared, size, kind in zip(parts, specs, sizes, kinds, strict=True):
        has_range = kind == "image" or "image" not in kinds  # Beside an image, a range is the pixels' alone.
        limits = settings if has_range else settings.model_copy(update={"range": None})
        pairs.append((part, None) if size else _one_input(limits, declared, part, kind, modality))
    fed, threats = zip(*pairs, strict=True)
    layout = Layout.of(names, fed)
    if not any(threats):
        raise InputError(f"An epsilon of {settings.epsilon:g} allows no change to any of the model's inputs.")
    if GEOMETRIES[settings.norm].per_value:
        return JointThreat(settings.epsilon, layout, threats), layout, layout.join(fed)
    if len(set(threats)) > 1 or any(part.dtype.kind != "f" for part in fed):
        raise InputError(
            "An L2 length over several inputs needs floats of one unit and range. Use the norm linf."
        )
    return threats[0], layout, layout.join(fed)


def _one_input(
    settings: ThreatSettings, spec: tf.TensorSpec, x: np.ndarray, kind: str, asked: str | None
) -> tuple[np.ndarray, BoxThreat | None]:
    """One input as the model takes it, and its threat. Flags and counts that cannot move have none."""
    assert settings.epsilon is not None
    if not spec.dtype.is_floating:
        whole = x.astype(spec.dtype.as_numpy_dtype)
        if (whole != x).any():
            raise InputError(
                f"An input takes {spec.dtype.name}, and its values run from {x.min():g} to {x.max():g}."
            )
        if spec.dtype == tf.uint8 and kind == "image":
            return whole, PixelThreat(settings.epsilon, settings.norm)
        can_move = settings.epsilon >= 1 and spec.dtype.is_integer
        return whole, BoxThreat(settings.epsilon, settings.norm, settings.range) if can_move else None
    if kind != "image":
        if asked is None and not holds_flags(x):  # Beside other inputs, those are masks.
            refuse_unclear_unit(x, settings)
        return x.astype(np.float32), BoxThreat(settings.epsilon, settings.norm, settings.range)
    if x.dtype == np.uint8:
        if settings.range is None:
            raise InputError(f"One input's pixels are bytes, and the model takes floats. {SAY_RANGE}")
        x = to_floats(x, settings.range)
    low, high = float_range(x, settings.range, is_declared_image=asked == "image")
    threat = PixelThreat(settings.epsilon, settings.norm, (low, high), whole=False)
    return x.astype(np.float32).clip(low, high), threat


def as_records(parts: Any) -> Any:
    """Several inputs as one structured array, for a `.npz` file. Those in a list are named x0, x1 and so on."""
    if isinstance(parts, list):
        parts = {f"x{place}": part for place, part in enumerate(parts)}
    if not isinstance(parts, dict) or any(part.dtype == object for part in parts.values()):
        return parts
    fields = [(name, part.dtype, part.shape[1:]) for name, part in parts.items()]
    return np.rec.fromarrays(list(parts.values()), dtype=fields)
