"""The `image` section of a config."""

from typing import Annotated

from pydantic import Field

from mtd_tf.core.section import Section

_PAPER_CNNS = ("cnn", "cnn_deep", "cnn_wide", "lenet5", "mobilenet")
_PAPER_OTHERS = ("mlp", "mlp_deep", "rnn", "lstm", "gru", "mlp_wide")
_STRIDED = ("strided", "strided_deep", "strided_wide", "patches", "pooled")
ARCHITECTURES = (*_PAPER_CNNS, *_PAPER_OTHERS, "xor_cnn", *_STRIDED)

MAX_SIDE = 1024
"""The longest side of a model's input, in pixels."""
MAX_FILE_PIXELS = 50_000_000
"""The largest image file that is read, or accepted by an export."""

Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]


class ImageSettings(Section):
    """How images are read and encoded."""

    size: tuple[Side, Side] | None = None
    """Height and width. Image files are resized to it. Unset: their usual size, scaled down to at most 64."""
    channels: Annotated[int, Field(ge=1, le=64)] | None = None
    """1 for grey, 3 for colour. Unset: 3 if any file has colour."""
    range: tuple[float, float] | None = None
    """For arrays of floats, the values that stand for 0 and 255. Unset: read from the data."""
    dead_zone: float = Field(default=0, ge=0, lt=0.5)
    """Members see this share of the range at each end as plain black or white. For ink on paper."""
    shift: int = Field(default=0, ge=0, le=64)
    """Training moves each image by up to this many pixels."""
