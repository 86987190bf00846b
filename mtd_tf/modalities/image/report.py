"""What images add to an audit's report: pictures of the inputs that got through."""

import math
from typing import Any

import numpy as np
from PIL import Image

from mtd_tf.measuring.result import Result
from mtd_tf.measuring.section import ModalityAudit
from mtd_tf.reports.blocks import Block, Pictures

_LARGEST_SIDE = 160


class ImageAudit(ModalityAudit):
    feature_name = "pixel"

    def examples_note(self, report: Result) -> str:
        note = "Clean on the left, attacked on the right."
        if report.keyed:
            note += (
                " The attacked ones are blurred, because their exact pixels would give away bits of the keys."
            )
        return note

    def example(self, report: Result, clean: Any, attacked: Any) -> Block:
        x = report.attacked_form[0]
        low, high = (0, 255) if clean.dtype == np.uint8 else (float(x.min()), float(x.max()))
        before, after = thumbnail(clean, low, high), thumbnail(attacked, low, high, blurred=report.keyed)
        return Pictures({"clean": before, "attacked": after})


def thumbnail(image: np.ndarray, low: float, high: float, *, blurred: bool = False) -> np.ndarray:
    """Shrinks an image for the page. One crafted against a keyed member reveals bits of the key unless `blurred`."""
    if image.ndim == 1:
        side = math.isqrt(image.size)
        image = image.reshape(side if side**2 == image.size else 1, -1)
    if image.ndim > 2 and image.shape[2:] != (3,):
        image = image.reshape(*image.shape[:2], -1)[..., 0]
    levels = np.rint(255 * (image.astype(float) - low) / ((high - low) or 1))
    picture = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
    picture.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    if blurred:
        picture = picture.reduce(2).point(lambda level: level // 32 * 36)
    return np.asarray(picture)
