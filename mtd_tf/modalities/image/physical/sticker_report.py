"""Stickers in the report: a map of where they work, and one sticker for all images."""

from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from mtd_tf.attacks.goal import Goal, Score
from mtd_tf.attacks.gradient.search import is_keyed
from mtd_tf.data.labels import class_number
from mtd_tf.measuring.result import Result
from mtd_tf.measuring.scoreboard import Scoreboard
from mtd_tf.measuring.section import Audit, ReportSection
from mtd_tf.modalities.image.physical.sticker_search import on_grid, score_stickers
from mtd_tf.modalities.image.physical.stickers import places
from mtd_tf.modalities.image.physical.threat import PhysicalThreat
from mtd_tf.modalities.image.physical.universal_sticker import UniversalSticker, universal_sticker
from mtd_tf.modalities.image.pixels import to_bytes
from mtd_tf.reports.blocks import Block, Cards, Chart, Heading, Note, Paragraph, Pictures, percent_up

_MAP_LINES, _UNIVERSAL_LINES = 16, 6
_PICTURES = 3


class StickerSection(ReportSection):
    """Its figures are `report.sections["stickers"]`. Every sticker that it tries counts toward the worst case."""

    name = "stickers"
    place = 45
    needs_weights = False

    def attack(self, audit: Audit[Any]) -> dict[str, Any] | None:
        board, threat = audit.board, audit.task.threat
        if not isinstance(threat, PhysicalThreat) or not threat.sticker or audit.task.figure_only:
            return None
        if board.target.is_costly:
            audit.log.not_run["sticker map and universal sticker"] = "they take too many queries"
            return None
        figures, answers = _map(board, threat, board.counted_rows(audit.effort.side_rows))
        named = audit.task.settings.sticker_class
        wanted = audit.benign if named is None else class_number(named, audit.task.classes)
        universal = _universal(audit, threat, int(answers.argmax()) if wanted is None else wanted)
        return {"side": threat.sticker, "map": figures, "universal": universal}

    def blocks(self, report: Result) -> list[Block]:
        if (figures := report.sections.get(self.name)) is None:
            return []
        caption = (
            f"The share of the right answers on {figures['map']['samples']} images that a plain black or white "
            "sticker turns, by the place of its middle. A sticker of other content can do more."
        )
        blocks = [Heading("Stickers"), Chart(lambda axes: _draw_map(axes, figures), caption, (4.6, 3.4))]
        if (universal := figures["universal"]) is None:
            return blocks
        words = (
            f"One sticker was made to get the answer {universal['class']!r} on any image. On "
            f"{universal['samples']} further images of other classes, it gets that answer "
            f"{percent_up(universal['at_any_place'])} of the time over a grid of {universal['places']} places, and "
            f"{percent_up(universal['at_best_place'])} at each image's best place. "
            f"Without it, the share is {percent_up(universal['without'])}."
        )
        blocks += [Heading("One sticker for all images", 3), Paragraph(words)]
        if report.keyed:
            return [
                *blocks,
                Note("It is neither shown nor saved, because it would give away bits of the keys."),
            ]
        return [*blocks, *report.attachments.get("sticker_cards", [])]


def _tried(board: Scoreboard, goal: Goal, rows: np.ndarray, sticker: UniversalSticker, lines: int) -> Any:
    """Puts the sticker on each of `rows` at every place of a grid, and submits each row's most harmful place.

    Gives the grid's corners, and the score for `goal` with the shape (rows, places).
    """
    corners = places(sticker.threat.shape, sticker.threat.sticker)
    corners = corners[on_grid(corners, lines)]
    pairs = rows.repeat(len(corners))
    score = score_stickers(board.target, board.x, goal, pairs, sticker.at(np.tile(corners, (len(rows), 1))))
    right = board.goal.take(pairs).chance_to_hold(score.labels, board.target.rule).reshape(len(rows), -1)
    board.submit_all(sticker.at(corners[right.argmin(axis=1)]).on(board.x[rows]), rows)
    return corners, Score(score.labels, score.chance.reshape(right.shape), score.gap.reshape(right.shape))


def _map(board: Scoreboard, threat: PhysicalThreat, rows: np.ndarray) -> tuple[dict[str, Any], np.ndarray]:
    """The map's figures, and how often plain stickers lead to each class as a wrong answer."""
    clean, classes = board.clean.chance[rows, None], board.goal.classes
    left, answers = clean, np.zeros(classes)
    lines = _UNIVERSAL_LINES if board.target.has_masks else _MAP_LINES
    for level in (0, 255):
        plain = UniversalSticker(threat, np.full((threat.sticker, threat.sticker, threat.shape[2]), level))
        corners, score = _tried(board, board.goal, rows, plain, lines)
        left = np.minimum(left, score.chance)
        is_wrong = score.labels != board.goal.y[rows].repeat(len(corners))[:, None]
        answers += np.bincount(score.labels[is_wrong], minlength=classes)
    tops, lefts = (np.unique(axis).tolist() for axis in corners.T)
    turned = (clean - left).sum(axis=0).reshape(len(tops), len(lefts)) / (clean.sum() or 1)
    return {"samples": len(rows), "tops": tops, "lefts": lefts, "turned": turned.round(4).tolist()}, answers


def _universal(audit: Audit[Any], threat: PhysicalThreat, wanted: int) -> dict[str, Any] | None:
    """Makes the sticker on half of the sampled images of the other classes, and measures it on the rest."""
    board, classes = audit.board, audit.task.classes
    others = board.rng.permutation(np.flatnonzero(board.counted & (board.goal.y != wanted)))
    if len(others) < 2:
        return None
    (made_on, rows), goal = np.array_split(others, 2), replace(board.goal, wanted=0 * board.goal.y + wanted)
    target = replace(board.target, threat=threat.surface)
    sticker = universal_sticker(target, threat, board.x[made_on], goal.take(made_on), audit.effort, board.rng)
    corners, score = _tried(board, goal, rows, sticker, _UNIVERSAL_LINES)
    if not is_keyed(target) and threat.shape[2] in (1, 3):
        shown = sticker.at(corners[score.gap[:_PICTURES].argmin(axis=1)]).on(board.x[rows[:_PICTURES]])
        odds = board.target.rule.odds(board.target.labels(shown), len(classes))
        audit.attachments["sticker"] = _plain(sticker.levels)
        cards = [(Pictures({"sticker": _plain(sticker.levels)}), "The sticker, saved beside this page")]
        for image, truth, answer in zip(
            threat.as_images(shown), goal.y[rows], odds.argmax(axis=1), strict=False
        ):
            picture = Pictures({"with the sticker": _plain(to_bytes(image, threat.value_range))})
            cards.append((picture, f"{classes[truth]}, answered as {classes[answer]}"))
        audit.attachments["sticker_cards"] = [Cards(cards)]
    return {
        "class": classes[wanted],
        "samples": len(rows),
        "places": len(corners),
        "without": float(1 - goal.chance_to_hold(board.clean.labels, board.target.rule)[rows].mean()),
        "at_any_place": float(1 - score.chance.mean()),
        "at_best_place": float(1 - score.chance.min(axis=1).mean()),
    }


def _plain(image: np.ndarray) -> np.ndarray:
    """A grey picture has no axis for channels."""
    return image[..., 0] if image.shape[2] == 1 else image


def _draw_map(axes: Axes, figures: dict[str, Any]) -> None:
    turned = np.array(figures["map"]["turned"])
    across, down = (np.add(figures["map"][key], (figures["side"] - 1) / 2) for key in ("lefts", "tops"))
    top = max(0.05, turned.max())
    mesh = axes.pcolormesh(across, down, turned, cmap="Oranges", vmin=0, vmax=top, edgecolors="face")
    axes.figure.colorbar(mesh, format=PercentFormatter(1, 0), label="answers turned")
    axes.set(aspect="equal", xlabel="pixels from the left", ylabel="pixels from the top")
    axes.invert_yaxis()
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(6, integer=True))
