"""The `image` section of a config."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from mtd_tf.core.section import Section

_PAPER_CNNS = ("cnn", "cnn_deep", "cnn_wide", "lenet5", "mobilenet")
_PAPER_OTHERS = ("mlp", "mlp_deep", "rnn", "lstm", "gru", "mlp_wide")
_STRIDED = ("strided", "strided_deep", "strided_wide", "patches", "pooled")
_FOR_PROOFS = ("saturating", "thresholded")
ARCHITECTURES = (*_PAPER_CNNS, *_PAPER_OTHERS, "xor_cnn", *_STRIDED, *_FOR_PROOFS, "residual", "global_max")

MAX_SIDE = 1024
"""The longest side of a model's input, in pixels."""
MAX_SHIFT = 64

PREPROCESSING = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "caffe": ((123.68 / 255, 116.779 / 255, 103.939 / 255), (1 / 255,)),
    "tf": ((0.5,), (0.5,)),
}
"""The mean and the standard deviation, as in the modes torch, caffe and tf of `keras.applications`."""

Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]


class ImageSettings(Section):
    """How images are read and encoded."""

    size: tuple[Side, Side] | None = None
    """Height and width. Image files are resized to it. Unset: their usual size, scaled down to at most 64."""
    channels: Annotated[int, Field(ge=1, le=64)] | None = None
    """1 for grey, 3 for colour. Unset: 3 if any file has colour."""
    range: tuple[float, float] | None = None
    """For arrays of floats, the values that stand for 0 and 255. Unset: read from the data."""
    crop: float | None = Field(default=None, gt=0, le=1)
    """Keep this share of a file's centre, such as 0.875, in the proportions of `size`. Unset: stretch it whole."""
    interpolation: Literal["bilinear", "bicubic", "keras", "nearest"] = "bilinear"
    """Pillow's `bilinear` and `bicubic` smooth as they shrink; `keras` does not, like image_dataset_from_directory."""
    preprocess: Literal["imagenet", "caffe", "tf"] | None = None
    """What your network expects: `imagenet` standardises, `caffe` centres BGR from 0 to 255, `tf` gives -1 to 1."""
    mean: list[float] | None = Field(default=None, min_length=1)
    """Or its own mean, for pixels from 0 to 1: one number, or one for each channel."""
    std: list[Annotated[float, Field(gt=0)]] | None = Field(default=None, min_length=1)
    """And its own standard deviation."""
    dead_zone: float = Field(default=0, ge=0, lt=0.5)
    """Members see this share of the range at each end as plain black or white. For ink on paper."""
    shift: int = Field(default=0, ge=0, le=MAX_SHIFT)
    """Training moves each image by up to this many pixels."""
    flip: bool = False
    """Training also shows mirror images."""

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _may_be_one_number(cls, value: Any) -> Any:
        return [value] if isinstance(value, int | float) else value

    @model_validator(mode="after")
    def _is_one_preprocessing(self) -> Self:
        if self.preprocess and (self.mean or self.std):
            raise ValueError("give preprocess, or mean and std, and not both")
        if max(map(abs, [*(self.mean or [0]), *(self.std or [0])])) > 1:
            raise ValueError("mean and std are for pixels from 0 to 1, so divide them by 255")
        return self

    @property
    def standardisation(self) -> tuple[Sequence[float], Sequence[float]] | None:
        """The mean and the standard deviation that a user's network expects, if they are declared."""
        if self.preprocess:
            return PREPROCESSING[self.preprocess]
        return (self.mean or [0.0], self.std or [1.0]) if self.mean or self.std else None
