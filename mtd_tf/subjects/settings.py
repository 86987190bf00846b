"""What the command line needs to know of subjects before TensorFlow is loaded."""

from typing import Any

from pydantic import Field

from mtd_tf.core.section import Section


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
