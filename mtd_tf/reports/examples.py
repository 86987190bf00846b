"""A few attacked inputs, each in the form that suits it."""

import difflib
import io
import math
from operator import itemgetter
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from PIL import Image

from mtd_tf.auditing.result import Report
from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs
from mtd_tf.reports import plots

_SHOWN = 8
_LARGEST_SIDE = 160
_LONGEST_RUN = 600


def examples(report: Report) -> list[dict[str, Any]]:
    """The inputs whose chance of a right answer fell most, from as many classes as possible."""
    if report.records and report.records["context"]:  # Such inputs are no signal. `ecg.py` draws the records.
        return []
    clean, attacked = report.odds
    harm = clean[np.arange(len(report.y)), report.y] - report.chances
    ranked = [row for row in np.argsort(-harm, kind="stable") if harm[row] > 0]
    firsts = {report.y[row]: row for row in reversed(ranked)}
    rows = sorted(ranked, key=lambda row: firsts[report.y[row]] != row)[:_SHOWN]
    shown = []
    for row in rows:
        wrong = np.where(np.arange(len(report.classes)) == report.y[row], -1, attacked[row]).argmax()
        truth, answer = report.classes[report.y[row]], report.classes[wrong]
        facts = {"truth": truth, "answer": answer, "odds": attacked[row, wrong]}
        before, after = (inputs.each(itemgetter(row), x) for x in (report.x, report.examples))
        shown.append(facts | _view(report, before, after))
    return shown


def _view(report: Report, before: Inputs, after: Inputs) -> dict[str, Any]:
    if isinstance(before, dict):
        cells = ((name, _cell(before[name]), _cell(after[name])) for name in before)
        return {"columns": [cell for cell in cells if cell[1] != cell[2]]}
    if report.modality == "text":
        return {"words": _marked_words(*(str(np.ravel(text)[0]) for text in (before, after)))}
    if report.modality == "image":
        low, high = (0, 255) if before.dtype == np.uint8 else (float(report.x.min()), float(report.x.max()))
        images = [_png(before, low, high, blurred=False), _png(after, low, high, blurred=report.keyed)]
        return {"images": images}

    def draw(axes: Axes) -> None:
        for values, colour, label in ((before, plots.GREY, "clean"), (after, plots.ORANGE, "attacked")):
            axes.plot(values.reshape(len(values), -1)[:, 0], color=colour, linewidth=0.8, label=label)
        axes.legend(frameon=False, ncols=2, loc="lower left", bbox_to_anchor=(0, 1))

    return {"chart": plots.chart(draw, (4.2, 2.0))}


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value
    return "" if np.isnan(value) else np.format_float_positional(value, trim="-")


def _marked_words(before: str, after: str) -> list[tuple[str, str]]:
    """Runs of words, each marked "same", "del" or "ins"."""
    old, new, runs = before.split(), after.split(), []
    for kind, i, i_end, j, j_end in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if kind == "equal":
            runs.append(("same", " ".join(old[i:i_end])))
        else:
            runs += [("del", " ".join(old[i:i_end])), ("ins", " ".join(new[j:j_end]))]
    # Appended text may be very long, and an invisible character would not show.
    shown = ((kind, words if kind == "same" else _visible(words)) for kind, words in runs if words)
    return [(kind, words[:_LONGEST_RUN] + "…" * (len(words) > _LONGEST_RUN)) for kind, words in shown]


def _visible(words: str) -> str:
    return "".join(character if character.isprintable() else "·" for character in words)


def _png(image: np.ndarray, low: float, high: float, *, blurred: bool) -> str:
    """An image as a data URI. One crafted against a keyed member reveals bits of the key unless `blurred`."""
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
    content = io.BytesIO()
    picture.save(content, "PNG")
    return plots.data_uri(content.getvalue(), "png")
