"""Every modality and named data set. Another package adds to them with the entry point `mtd_tf.modalities`."""

from pathlib import Path

from mtd_tf.core.errors import InputError
from mtd_tf.core.registry import Registry
from mtd_tf.modalities.image import IMAGE
from mtd_tf.modalities.modality import Modality
from mtd_tf.modalities.signal import SIGNAL
from mtd_tf.modalities.table import TABLE
from mtd_tf.modalities.text import TEXT

BUILT_IN = (IMAGE, SIGNAL, TABLE, TEXT)
MODALITIES = Registry[Modality]("modality", "mtd_tf.modalities", *BUILT_IN)


def register_modality(modality: Modality) -> Modality:
    """Adds a kind of data for this process. A package does the same with the entry point `mtd_tf.modalities`.

    Args:
        modality: A `mtd_tf.modalities.modality.Modality`. Its name becomes a value of `data.modality`, and a
            section of the config.

    Example:

    >>> from dataclasses import replace
    >>> from mtd_tf.modalities.signal import SIGNAL
    >>> mtd_tf.register_modality(replace(SIGNAL, name="vibration", named_sets={})).name
    'vibration'
    """
    return MODALITIES.register(modality)


def set_name(source: str) -> str:
    """The key of a source in `Modality.named_sets`: "tfds:" for "tfds:cifar10"."""
    return "".join(source.partition(":")[:2])


def named_modality(source: str) -> str | None:
    """The modality of a named set; `None` for a path."""
    return next((name for name, found in MODALITIES.items() if set_name(source) in found.named_sets), None)


def check_source(source: str | Path) -> None:
    """Refuses what is neither a named set nor an existing path."""
    if not (isinstance(source, str) and named_modality(source)) and not Path(source).exists():
        names = (name for found in MODALITIES.values() for name in found.named_sets if not name.endswith(":"))
        raise InputError(f"There is no file or folder {source}. The named data sets are: {', '.join(names)}.")
