"""The `data` section of a config."""

from typing import Literal

from pydantic import Field

from mtd_tf.section import Section

NAMED = {"digits": "image", "mnist": "image", "kdd99": "table", "mitdb": "signal", "twitter": "text"}
TFDS_PREFIX = "tfds:"


def named_modality(source: str) -> str | None:
    """The modality of a named set; `None` for a path."""
    return "image" if source.startswith(TFDS_PREFIX) else NAMED.get(source)


class DataSettings(Section):
    """Where the data comes from, and how it is split."""

    source: str = "digits"
    """digits, mnist, kdd99, mitdb, twitter, tfds:NAME, or the path of a file or folder."""
    modality: Literal["image", "signal", "table", "text"] | None = None
    """Unset: worked out from the data."""
    label: str | None = None
    """The column that holds the class. Unset: worked out from the names."""
    protocol: Literal["realistic", "paper"] = "realistic"
    """With `paper`, rows are split at random as in the HybridMTD paper, even where that flatters a model."""
    test_share: float = Field(default=0.2, gt=0, lt=1)
    """Held out for the audit, unless the source has its own test split."""
    validation_share: float = Field(default=0.1, gt=0, lt=1)
    """Of the rest, held out for choosing checkpoints."""
    limit: int | None = Field(default=None, ge=10)
    """Train on at most this many rows."""
