"""Reads what epsilon means for the data that `fit` is given, by the audit's own rules."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import GeneratorType
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.core.section import Section
from mtd_tf.data.splits import Split
from mtd_tf.defense.classifiers import input_spec
from mtd_tf.modalities.arrays import numeric_array
from mtd_tf.modalities.guessing import for_model
from mtd_tf.modalities.image.physical.threat import PhysicalThreat, physical_threat
from mtd_tf.runs.config.loading import read_threat, validated
from mtd_tf.threats.box import BoxThreat
from mtd_tf.threats.geometry import GEOMETRIES, L0Region, Region
from mtd_tf.threats.scenes import Scenes
from mtd_tf.threats.settings import PHYSICAL_KEYS, ThreatSettings, ThreatWithTransforms
from mtd_tf.training.physical import check_method
from mtd_tf.training.settings import TrainingSettings

_SAMPLE_ROWS, _SAMPLE_VALUES = 1024, 20_000_000
_WIDE = 0.25
_ONE_ARRAY = (
    "Hardened is for a classifier of one array of numbers, such as images or signals. For tables with rules for "
    "their columns, and for text, use mtd_tf.train."
)


class Budget(Section):
    """A threat in the unit of the inputs that the network is fed."""

    norm: Literal["linf", "l2", "l0"]
    reach: float
    value_range: tuple[float, float] | None

    def region(self, x: Any, share: Any) -> Region:
        """The allowed points around a batch, as tensors, for a share of the budget."""
        centre = tf.cast(x, tf.float32)
        lowest, highest = self.value_range or (-np.inf, np.inf)
        # Augmentation may take a clean value past the range.
        lowest, highest = tf.minimum(centre, lowest), tf.maximum(centre, highest)
        radius = tf.fill(tf.shape(centre), tf.cast(share * self.reach, tf.float32))
        if self.norm == "l0":
            return L0Region(centre, lowest, highest, tf.maximum(tf.round(radius), 1))
        low, high = tf.maximum(centre - radius, lowest), tf.minimum(centre + radius, highest)
        return GEOMETRIES[self.norm](centre, low, high, radius)

    def is_wide(self, share: Any) -> Any:
        """Whether that share of the budget moves each value so far that a network learns to mislead a few steps."""
        low, high = self.value_range or (-np.inf, np.inf)
        return self.norm == "linf" and share * self.reach > _WIDE * (high - low)

    def check_unit(self, x: np.ndarray) -> None:
        """On inputs of a larger unit, the same budget would be next to no attack."""
        low, high = self.value_range or (-np.inf, np.inf)
        if x.min() < 2 * low - high or x.max() > 2 * high - low:
            raise InputError(
                f"These inputs run from {x.min():g} to {x.max():g}, and the budget was set for inputs from "
                f"{low:g} to {high:g}. Scale all your data in the same way."
            )


def checked_settings(
    threat: Any, stated: dict[str, Any], training: dict[str, Any]
) -> tuple[ThreatSettings, TrainingSettings]:
    """The arguments of `Hardened`. What is `stated` replaces the same key of `threat`."""
    if isinstance(threat, str | Path):
        threat = read_threat(Path(threat))
    if not isinstance(threat, Mapping | None):
        raise InputError(f"`threat` takes a mapping or a YAML file. Received: {type(threat).__name__}")
    given = {**(threat or {}), **{key: value for key, value in stated.items() if value is not None}}
    limits = validated(ThreatWithTransforms if "transforms" in given else ThreatSettings, given, "the threat")
    settings = validated(TrainingSettings, training, "these options")
    if limits.physical:
        check_method(settings)
        if not limits.epsilon and settings.method == "n-fgsm":  # They differ only in their attack on pixels.
            settings = settings.with_values(method="pgd")
    elif not limits.epsilon:
        raise InputError(
            "Say how much the attacker may change: give an epsilon above 0, such as 8/255 for images."
        )
    if others := limits.model_dump(exclude_defaults=True).keys() - {*stated, *PHYSICAL_KEYS}:
        raise InputError(f"threat.{min(others)} cannot be used. {_ONE_ARRAY}")
    if settings.method in ("n-fgsm", "interval") and limits.norm != "linf":
        raise InputError(f"The method {settings.method} is for the norm linf. Use method='pgd'.")
    return limits, settings


def read_budget(network: keras.Model, sample: Split, limits: ThreatSettings, asked: str | None) -> Budget:
    modality, x = for_model(network, sample.x, asked), sample.x
    if "range" not in modality.threat_keys:
        raise InputError(f"This is {modality.name} data. {_ONE_ARRAY}")
    modality.check_threat(limits)
    spec = input_spec(network)
    if x.dtype.kind != "f" and (spec is None or spec.dtype.is_floating):
        # The audit must find out how a trained network wants bytes scaled. Here it gets them as they are.
        extremes = (np.full(x.shape[1:], extreme) for extreme in (x.min(), x.max()))
        x = np.array([*x[:256], *extremes], np.float32)
    stated = modality.adapter.range_for(network, [x], sample.y, limits, is_stated=asked is not None)
    threat = modality.threat(
        limits.with_values(range=stated), modality.adapter.inputs_for(network, x, stated)
    )
    assert isinstance(threat, BoxThreat | PhysicalThreat)
    log.info("Hardening against an attacker who may %s", threat.describe())
    pixels = threat.pixels if isinstance(threat, PhysicalThreat) else threat
    norm, reach = (limits.norm, pixels.reach) if pixels else ("linf", 0.0)
    return Budget(norm=norm, reach=reach, value_range=threat.value_range)


def read_scenes(limits: ThreatSettings, budget: Budget, x: np.ndarray) -> Scenes | None:
    """The physical part of the threat, for images like `x`."""
    if not limits.physical:
        return None
    assert budget.value_range is not None
    return physical_threat(limits, x, None, budget.value_range).scenes()


def unsaved_transform(name: str) -> Callable[[np.ndarray], Any]:
    """Stands for a function that a file could not hold, so that training does not go on without it."""

    def refuse(images: np.ndarray) -> Any:
        raise InputError(
            f"The transform {name} was not saved with this model. To train or evaluate it, wrap its `network` "
            "in a new Hardened, and give `transforms` again."
        )

    refuse.__name__ = name
    return refuse


def class_numbers(y: Any) -> tf.Tensor:
    """From labels in any form that a Keras loss takes: class numbers, one-hot or soft rows, 0 and 1, or -1 and 1."""
    y = tf.cast(y, tf.float32)
    if y.shape.rank == 2 and y.shape[1] != 1:
        return tf.argmax(y, 1, tf.int32)
    return tf.cast(tf.maximum(tf.round(tf.reshape(y, [-1])), 0), tf.int32)


def peeked(x: Any) -> tuple[Any, Any]:
    """`x`, and something to read its first batches from that leaves it whole."""
    if not isinstance(x, GeneratorType):
        return x, x
    first = [*_first_batches(x)]
    return (batch for batch in itertools.chain(first, x)), iter(first)


def _first_batches(batches: Any) -> Iterator[Any]:
    rows = values = 0
    for batch in batches:
        yield batch
        shape = np.shape(tf.nest.flatten(batch)[0]) or (1,)
        rows, values = rows + shape[0], values + math.prod(shape)
        if rows >= _SAMPLE_ROWS or values >= _SAMPLE_VALUES:
            return


def sample_of(x: Any, y: Any) -> Split:
    """All of the arrays, or the first batches of a dataset. The labels are class numbers."""
    if y is not None:
        return _checked(x, y)
    if isinstance(x, keras.utils.PyDataset):
        x = map(x.__getitem__, range(x.num_batches or _SAMPLE_ROWS))
    elif isinstance(x, tf.distribute.DistributedDataset):
        x = (tf.nest.map_structure(lambda part: getattr(part, "values", [part])[0], batch) for batch in x)
    batches = [*_first_batches(x)]
    if not batches or not all(isinstance(batch, tuple | list) and len(batch) in (2, 3) for batch in batches):
        raise InputError("Hardening needs labels. Give `y`, or a dataset of (inputs, labels) batches.")
    parts = [_checked(*batch[:2]) for batch in batches]
    alike = [part for part in parts if part.x.shape[1:] == parts[0].x.shape[1:]]
    return Split(np.concatenate([part.x for part in alike]), np.concatenate([part.y for part in alike]))


def _checked(x: Any, y: Any) -> Split:
    is_several = isinstance(x, list | tuple) and len(x) != len(y)
    # The audit reads a DataFrame as a table, whose epsilon is in quantiles.
    if hasattr(x, "keys") or is_several or np.asarray(x[:1]).dtype.kind in "OUS":
        raise InputError(f"{_ONE_ARRAY} To change every column by up to epsilon, give a NumPy array.")
    y = np.asarray(y)
    if (
        y.dtype.kind not in "biuf"
        or y.ndim not in (1, 2)
        or (y.ndim == 2 and (y > 0.5).sum(axis=1).max() > 1)
    ):
        raise InputError(
            "Each input needs one class: give batches of class numbers or one-hot rows. "
            f"Received labels of dtype={y.dtype.name}, shape={y.shape}"
        )
    return Split(numeric_array(np.asarray(x)), class_numbers(y).numpy())
