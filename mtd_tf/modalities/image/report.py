"""What images add to an audit's report: pictures of the inputs that got through, and a word on a small budget."""

import math
from typing import Any

import numpy as np
from PIL import Image

from mtd_tf.measuring.result import Result
from mtd_tf.measuring.section import ModalityAudit, ReportSection
from mtd_tf.modalities.image.architectures import is_photograph
from mtd_tf.modalities.image.physical.by_kind import ByKind
from mtd_tf.modalities.image.physical.sticker_report import StickerSection
from mtd_tf.reports.blocks import Block, Pictures

_LARGEST_SIDE = 160
_LEAST_BENCHMARK_BUDGET = 4 / 255


class SmallBudget(ReportSection):
    """Keeps a figure at the default budget for photographs from being read beside published ones."""

    name = "small_budget"
    place = 1

    def headline(self, report: Result) -> list[str]:
        is_small = report.norm == "linf" and round(report.epsilon / _LEAST_BENCHMARK_BUDGET, 2) < 1
        if not is_small or not is_photograph(report.attacked_form[0]):
            return []
        return [
            f"That is at a small budget, {255 * report.epsilon:.2g}/255. Published figures for photographs are "
            "mostly at 4/255 or 8/255, where fewer answers stay right."
        ]


class ImageAudit(ModalityAudit):
    sections = (SmallBudget, ByKind, StickerSection)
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
