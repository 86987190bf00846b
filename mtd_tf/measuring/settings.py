"""The `audit` section of a config."""

from typing import Literal

from pydantic import Field

from mtd_tf.core.section import Section

EFFORTS = ("quick", "standard", "thorough")
METRICS = ("accuracy", "macro-recall", "macro-f1", "detection-rate")
ATTEMPTS = (1, 10, 100)


class AuditSettings(Section):
    """How the pool is attacked and scored."""

    effort: Literal["quick", "standard", "thorough"] = "standard"
    """quick, standard or thorough."""
    samples: int = Field(default=500, ge=1)
    """The size of the fixed random subset of the test data that is attacked."""
    balanced: bool = False
    """Draw that subset evenly from the classes, so that rare ones are measured well."""
    benign: str | None = None
    """For a detector: the class that raises no alarm."""
    queries: int | None = Field(default=None, ge=1, le=10_000_000)
    """Follow a caller for this many queries on every sampled input. Unset: a short search on a few, for a pool."""
    sticker_class: str | None = None
    """Under a sticker threat: the class that one sticker for all images aims at. Unset: the benign class, or else
    the one that plain stickers lead to most."""
    all_k: bool = False
    """Also attack the pool at every k from 1 to n."""
