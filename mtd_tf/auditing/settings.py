"""The `audit` section of a config."""

from typing import Any, Literal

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
    all_k: bool = False
    """Also attack the pool at every k from 1 to n."""


class EndpointLimits(Section):
    """How much an audit may ask of a URL."""

    max_queries: int = Field(default=100_000, ge=1)
    """Inputs sent in all, retries included."""
    rate: float = Field(default=20, gt=0)
    """Requests a second."""
    timeout: float = Field(default=30, gt=0, allow_inf_nan=False)
    """Seconds to wait for a reply."""
    retries: int = Field(default=3, ge=0)
    """Further tries after a time-out, a lost connection, or a status such as 429 or 503."""


def is_url(model: Any) -> bool:
    """Also for a mistyped scheme, so that no error shows such a URL as a path, password and all."""
    return isinstance(model, str) and "://" in model
