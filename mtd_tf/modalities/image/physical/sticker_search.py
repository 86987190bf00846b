"""The search for each image's most harmful sticker: plain colours at every place, then any content at the best."""

import math
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

import numpy as np

from mtd_tf.attacks.base import Effort
from mtd_tf.attacks.goal import Best, Goal, Score
from mtd_tf.attacks.gradient.apgd import AutoStep
from mtd_tf.attacks.gradient.per_byte import ByteStep
from mtd_tf.attacks.gradient.search import GradientSearch, Loss, is_keyed
from mtd_tf.attacks.target import Target
from mtd_tf.core import inputs
from mtd_tf.modalities.image.physical.stickers import cut, paste, places, random_places
from mtd_tf.proofs.masks import MaskProver
from mtd_tf.threats.geometry import LinfRegion

_COARSE_LINES, _FINE_LINES = 12, 32
"""Of the grids for plain stickers. The fine one grows with the effort, and holds every place of a small image."""
_PLACES_AT_ONCE = 32
_TRIES_AT_ONCE = 4
_MOVING_SHARE = 0.2
_CHANCE_WEIGHT = 1e6
"""A lower chance of the right answer counts for more than any gap."""


@dataclass(frozen=True)
class Stickers:
    """One sticker a row: `corners` of shape (rows, 2), and `content` of shape (rows, side, side, channels)."""

    corners: np.ndarray
    content: np.ndarray
    shape: tuple[int, ...]
    """An image's height, width and channels. Its row may be flat, or lack the last axis."""

    def on(self, images: np.ndarray) -> np.ndarray:
        """A copy of `images`, each with its sticker."""
        return paste(images.reshape(len(images), *self.shape), self.content, self.corners).reshape(
            images.shape
        )

    def under(self, images: np.ndarray) -> np.ndarray:
        """What `images` hold at the stickers' places."""
        return cut(images.reshape(len(images), *self.shape), self.corners, self.content.shape[1])

    def take(self, rows: np.ndarray | slice) -> Self:
        return replace(self, corners=self.corners[rows], content=self.content[rows])


def on_grid(corners: np.ndarray, lines: int) -> np.ndarray:
    """Marks the `corners` on an even grid of at most so many `lines` each way, which reaches all four edges."""
    kept = (np.isin(axis, np.linspace(0, axis.max(), lines).round()) for axis in corners.T)
    return np.logical_and(*kept)


def score_stickers(
    target: Target, images: np.ndarray, goal: Goal, rows: np.ndarray, stickers: Stickers
) -> Score:
    """The exact score of each sticker on its row of `images`, with few pasted images in memory at a time."""
    batches = inputs.batches(len(rows), inputs.batch_size(images, 2048))
    parts = (target.score(stickers.take(at).on(images[rows[at]]), goal.take(rows[at])) for at in batches)
    return Score(**inputs.join([vars(part) for part in parts]))


def repainted(
    content: np.ndarray, left: float, value_range: tuple[float, float], rng: np.random.Generator
) -> np.ndarray:
    """Each sticker with a random square in one extreme colour. Squares shrink as `left` falls from 1 to 0."""
    rows, side, _, channels = content.shape
    size = int(rng.integers(1, 2 + int(0.7 * side * left**2)))
    squares = np.tile(rng.choice(value_range, (rows, 1, 1, channels)), (1, size, size, 1))
    return paste(content, squares, random_places(rows, (side, side), size, rng))


@dataclass(frozen=True)
class StickerSearch:
    """Finds for each image the sticker that leaves the lowest chance of a right answer.

    Plain stickers show which places matter. Gradient climbs start at many of those, and the better ones go on for
    longer. A random search ends it, after Croce et al., "Sparse-RS", and does all the work without gradients.

    Args:
        side: Of the square, in pixels.
        value_range: The darkest and the brightest value.
        effort: Sets how many climbs, steps and random tries there are.
        shape: An image's height, width and channels.

    Example:
        `StickerSearch(5, (0, 255), EFFORTS["standard"], (32, 32, 3)).run(target, x, goal, rng).on(x)`
    """

    side: int
    value_range: tuple[float, float]
    effort: Effort
    shape: tuple[int, ...]

    def run(self, target: Target, images: np.ndarray, goal: Goal, rng: np.random.Generator) -> Stickers:
        """Gives each row's best sticker. Where none does harm, its content is what the image has there."""
        search, steps = _Search(self, target, images, goal, rng), self.effort.steps
        shades = [*product(self.value_range, repeat=3 if self.shape[2] == 3 else 1)]
        # Black and white, and then the other corners of the colour cube.
        colours = np.array(sorted(shades, key=lambda shade: len(set(shade))), images.dtype)
        affordable = min(_COARSE_LINES // 2, 1 + math.isqrt(self.effort.queries))
        coarse = on_grid(search.places, affordable if target.is_costly else _COARSE_LINES)
        search.try_plain(colours[:2], coarse | target.has_masks)
        if target.has_gradients:
            search.climb([(2, steps // 4)])
        if not (target.is_costly or target.has_masks):
            search.try_plain(colours[:2], on_grid(search.places, max(_FINE_LINES, steps)) & ~coarse)
            search.try_plain(colours[2:], on_grid(search.places, _COARSE_LINES // 2))
        if target.has_gradients:
            search.climb(
                [(4 * steps, 2), (steps, steps // 8), (steps // 4, steps // 3), (steps // 12, steps)]
            )
        search.try_at_random(self.effort.queries * (1 if target.has_gradients or target.is_costly else 6))
        return search.found


class _Search:
    """One batch under attack. Each step works on the rows that still stand."""

    def __init__(
        self, plan: StickerSearch, target: Target, images: np.ndarray, goal: Goal, rng: np.random.Generator
    ) -> None:
        self.plan, self.target, self.images, self.goal, self.rng = plan, target, images, goal, rng
        self.places = places(plan.shape, plan.side)
        corners = np.zeros((len(images), 2), int)
        unchanged = cut(images.reshape(len(images), *plan.shape), corners, plan.side)
        self.best = Best(unchanged, target.score(images, goal))
        self.found = Stickers(corners, self.best.x, plan.shape)
        self.resistance = np.full((len(images), len(self.places)), np.inf)
        """How well each row held against plain stickers at each place."""
        self.is_hopeful = self._open_places() if target.has_masks else np.ones(self.resistance.shape, bool)
        """The places at which to start on each row."""

    def _open_places(self) -> np.ndarray:
        """Against masks, most places are harmless whatever the content, and no gradient shows which. So this draws
        a few of the others, or any places where there are none."""
        asked = self.images, self.goal.y, self.places, self.plan.side
        weak = sum(MaskProver(member.model).open_places(*asked) for member in self.target.members)
        rank = np.argsort(np.argsort(-weak - self.rng.random(self.resistance.shape), axis=1), axis=1)
        return (rank < _PLACES_AT_ONCE) & ((weak > 0) | ~np.any(weak, axis=1, keepdims=True))

    def offer(self, rows: np.ndarray, stickers: Stickers) -> np.ndarray:
        """Keeps each row's most harmful sticker; `rows` may repeat. Gives how well the model held against each."""
        score = score_stickers(self.target, self.images, self.goal, rows, stickers)
        order = np.lexsort((score.gap, score.chance))
        first = order[np.unique(rows[order], return_index=True)[1]]
        better = first[self.best.offer(rows[first], stickers.content[first], score.take(first))]
        self.found.corners[rows[better]] = stickers.corners[better]
        return _CHANCE_WEIGHT * score.chance + score.gap

    def try_plain(self, colours: np.ndarray, is_chosen: np.ndarray) -> None:
        chosen = self.rng.permutation(np.flatnonzero(is_chosen))
        for some, colour in product(inputs.batches(len(chosen), _PLACES_AT_ONCE), colours):
            rows, at = (axis.ravel() for axis in np.meshgrid(self.best.standing, chosen[some]))
            rows, at = (axis[self.is_hopeful[rows, at]] for axis in (rows, at))
            if len(rows):
                content = np.broadcast_to(colour, (len(rows), *self.best.x.shape[1:]))
                held = self.offer(rows, Stickers(self.places[at], content, self.plan.shape))
                self.resistance[rows, at] = np.minimum(self.resistance[rows, at], held)

    def climb(self, rounds: list[tuple[int, int]]) -> None:
        """Successive halving. Each round says how many climbs a row gets, and of how many steps."""
        standing = self.best.standing
        if not len(standing):
            return
        ranks = np.arange(rounds[0][0])
        in_turn = ranks % self.is_hopeful[standing].sum(axis=1, keepdims=True)
        at = np.take_along_axis(np.argsort(self.resistance[standing], axis=1), in_turn, axis=1)
        rows, corners = standing.repeat(len(ranks)), self.places[at.ravel()]
        stickers = Stickers(corners, self._random_content(len(rows)), self.plan.shape)
        rival = None
        if self.goal.has_rivals:
            logits = self.target.run_all(self.found.take(standing).on(self.images[standing]))[1]
            rivals = self.goal.take(standing).rivals(logits)[: self.plan.effort.rivals + 1]
            rival = rivals[ranks % len(rivals)].T.ravel()
        loss, held = Loss(self.goal.take(rows), rival), np.zeros(len(rows))
        for count, steps in rounds:
            order = np.lexsort((held, rows))
            rank = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
            # Every row's best start goes first, so that a row which falls is spared the others.
            kept = order[rank < count][np.argsort(rank[rank < count], kind="stable")]
            rows, stickers, loss, held = rows[kept], stickers.take(kept), loss.take(kept), held[kept]
            for batch in inputs.batches(len(rows), inputs.batch_size(self.images, 128)):
                live = np.arange(len(rows))[batch][self.best.chance[rows[batch]] > 0]
                if len(live):
                    climbed = self._climbed(rows[live], stickers.take(live), loss.take(live), steps)
                    stickers.content[live], held[live] = climbed.content, self.offer(rows[live], climbed)

    def _climbed(self, rows: np.ndarray, start: Stickers, loss: Loss, steps: int) -> Stickers:
        images, (low, high) = self.images[rows].astype(np.float32), self.plan.value_range
        black, white = (
            replace(start, content=np.full_like(start.content, edge)).on(images) for edge in (low, high)
        )
        region = LinfRegion(images, black, white, np.full_like(images, (high - low) / 2))
        search = GradientSearch(self.target, region, self.rng)
        search.climb(start.on(images), loss, ByteStep if is_keyed(self.target) else AutoStep, steps)
        content = start.under(search.best.x)
        content = content if self.images.dtype.kind == "f" else content.round()
        return replace(start, content=content.astype(self.images.dtype))

    def _random_content(self, count: int) -> np.ndarray:
        shape = (count, *self.best.x.shape[1:])
        return self.rng.choice(np.array(self.plan.value_range, self.images.dtype), shape)

    def try_at_random(self, tries: int) -> None:
        """Paints ever smaller squares of the best sticker in one colour, or moves it ever less far."""
        rng, steps = self.rng, tries // _TRIES_AT_ONCE
        for step in range(steps):
            rows, left = self.best.standing.repeat(_TRIES_AT_ONCE), 1 - step / steps
            if not len(rows):
                return
            now = self.found.take(rows)
            content = repainted(now.content, left, self.plan.value_range, rng)
            moves = rng.random(len(rows)) < _MOVING_SHARE
            content[moves] = now.content[moves]
            reach = 1 + int(self.places.max() * left**4)
            corners = now.corners + moves[:, None] * rng.integers(-reach, reach + 1, (len(rows), 2))
            if not self.target.has_scores:  # Labels show no progress, so every try starts afresh.
                corners, content = rng.choice(self.places, len(rows)), self._random_content(len(rows))
            self.offer(rows, Stickers(corners.clip(0, self.places[-1]), content, self.plan.shape))
