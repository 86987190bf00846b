"""What epsilon means for a user's array. Where the data leaves that open, the user is asked."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from mtd_tf.core import inputs
from mtd_tf.core.confusion import beats_majority, confusion
from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.defense.classifiers import input_spec
from mtd_tf.modalities.arrays import numeric_array
from mtd_tf.modalities.base import Range, StandIn
from mtd_tf.modalities.guessing import holds_flags, may_be_flat_picture
from mtd_tf.modalities.image import IMAGE
from mtd_tf.modalities.image.pixels import (
    SAY_RANGE,
    float_logits,
    range_of,
    takes_floats,
    to_floats,
    usual_range,
    working_ranges,
)
from mtd_tf.threats.settings import ThreatSettings

_SHARE_OR_AMOUNT = (
    "For a share of the pixel range, pass modality='image' and threat={'range': [LOW, HIGH]}, the values of black "
    "and white; for an amount, pass modality='signal'. On the command line: --set data.modality=image --range LOW "
    "HIGH, or --set data.modality=signal."
)
_PUT_INSIDE = "If it needs other preprocessing, declare that with --preprocess, or put that inside the model."


def refuse_unclear_unit(x: np.ndarray, threat: ThreatSettings) -> None:
    """For an array that is not plainly an image. A share of the range, read as an amount, overstates the model."""
    span, epsilon = float(x.max()) - float(x.min()), threat.epsilon or 0
    if holds_flags(x) and x.shape[1] > 1 and threat.range is None:
        raise InputError(
            "These values are all 0 or 1, so they could be yes/no columns or black and white pixels. For columns, "
            "give a DataFrame or pass modality='table'. For pixels, pass modality='image' and "
            "threat={'range': [0, 1]}. On the command line: --set data.modality=table."
        )
    is_unclear = _may_be_flat_pixels(x) or epsilon < min(1, span / 100)
    if is_unclear and not holds_flags(x) and threat.norm != "l0":
        raise InputError(
            f"These values span {span:g}, so an epsilon of {epsilon:g} could be a share of that range or "
            f"an amount in their own unit. {_SHARE_OR_AMOUNT}"
        )


def _may_be_flat_pixels(x: np.ndarray) -> bool:
    """Rows as long as a square picture, with few levels or a common background, however they were scaled."""
    width = x[0].size
    if not may_be_flat_picture(x):
        return False
    some = x[:: max(1, len(x) // 256)]
    has_few_levels = len(np.unique(some)) <= min(3 * 256, some.size // 4)
    has_background = (some == some.min(axis=0)).mean() > 0.1 + 1 / len(some)
    return bool(has_few_levels or has_background or width in (28 * 28, 32 * 32 * 3))


def plain_bytes(model: keras.Model | None, x: Any) -> np.ndarray:
    """Plain pixels as the bytes that go into declared preprocessing."""
    x = numeric_array(x)
    if x.dtype != np.uint8 and usual_range(x) is None:
        raise InputError(
            f"With preprocessing declared, give plain pixels. These run from {x.min():g} to {x.max():g}."
        )
    settings = IMAGE.adapter.settings_for(model) if isinstance(model, keras.Model) else IMAGE.settings
    return IMAGE.with_settings(settings).reader.convert(x).x


def pixel_range(
    model: keras.Model,
    xs: Sequence[np.ndarray],
    y: np.ndarray,
    stated: Range | None,
    *,
    is_declared_image: bool,
) -> Range | None:
    """The values that a float model takes for black and white. `xs` is the test data, then any training data."""
    spec, x = input_spec(model), xs[0]
    if spec.dtype.is_integer if spec is not None else x.dtype == np.uint8 and not takes_floats(model, x):
        return stated
    if x.dtype.kind == "f" or range_of(x) != (0, 255):
        extremes = np.array([(part.min(), part.max()) for part in xs])
        return float_range(extremes, stated, is_declared_image=is_declared_image)
    if stated is not None:
        return stated
    logits = model.queried().logits if isinstance(model, StandIn) else float_logits(model)
    return range_for_bytes(logits, x, y)


def float_range(x: np.ndarray, stated: Range | None, *, is_declared_image: bool) -> Range:
    """The values of black and white in float images."""
    if stated is not None:
        return range_of(x, stated)
    if found := usual_range(x):
        return found
    if is_declared_image:
        return float(x.min()), float(x.max())
    raise InputError(
        f"These images run from {x.min():g} to {x.max():g}, which is no usual pixel range, so epsilon could be a "
        f"share of their range or an amount in their own unit. {_SHARE_OR_AMOUNT} If each channel was "
        "standardised, put that step inside the model and give it plain pixels."
    )


def range_for_bytes(logits: Callable[[np.ndarray], np.ndarray], pixels: np.ndarray, y: np.ndarray) -> Range:
    """The range in which a float model takes pixels, if it works on just one."""
    found = working_ranges(logits, pixels, y)
    if not found and not _beats_majority(logits, pixels, y):
        # No figure rests on this choice: the audit of such a model is inconclusive.
        log.warning("The model works on no usual pixel range, and gets 0 to 1. %s %s", SAY_RANGE, _PUT_INSIDE)
        return (0, 1)
    if len(found) != 1:
        tried = " and on ".join(f"{low:g} to {high:g}" for low, high in found)
        seen = f"does about as well on {tried}" if found else "works well on no usual range"
        raise InputError(
            f"These pixels are bytes, and the model takes floats. It {seen}. {SAY_RANGE} {_PUT_INSIDE}"
        )
    log.info("The model takes floats, and works only on pixels from %g to %g", *found[0])
    return found[0]


def _beats_majority(logits: Callable[[np.ndarray], np.ndarray], pixels: np.ndarray, y: np.ndarray) -> bool:
    """On pixels from 0 to 1, by the audit's own test."""
    batches = inputs.batches(len(y), inputs.batch_size(pixels))
    scores = np.concatenate([logits(to_floats(pixels[batch], (0, 1))) for batch in batches])
    answers = np.arange(scores.shape[1]) == scores.argmax(axis=1)[:, None]
    return beats_majority(confusion(answers.astype(float), y))
