"""The fast attack that a member is trained against."""

from collections.abc import Iterable, Iterator

import keras
import numpy as np

from mtd_tf.modalities.text.alignment import Edit, applied
from mtd_tf.modalities.text.ranking import in_runs, menu_for
from mtd_tf.modalities.text.search import View, rivals
from mtd_tf.modalities.text.settings import MAX_CHARACTERS
from mtd_tf.modalities.text.sites import Rules
from mtd_tf.threats.ascent import margins

_RIVALS = 2
_TRIES_PER_RIVAL = 2
_BLIND_TRIES = 16


class Adversary:
    """Makes a few sets of edits for each text, all from one gradient, and keeps the set that does most harm.

    A member that gives no gradient at its words gets random sets.
    """

    def __init__(self, member: keras.Model, rules: Rules, budget: int) -> None:
        self.view, self.rules, self.budget = View(member), rules, budget

    def __call__(self, x: np.ndarray, y: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
        # A share of one edit is one edit in that share of the rows.
        counts = (share * self.budget + rng.random(len(x))).astype(int)
        attacked, rows = x.copy(), np.flatnonzero(counts)
        for run in in_runs(x[rows]):
            own = rows[run]
            attacked[own] = self._worst(x[own], y[own], counts[own], rng)
        return attacked

    def _worst(
        self, texts: np.ndarray, y: np.ndarray, counts: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        logits = self.view.logits(texts)
        down = np.arange(logits.shape[1]) == y[:, None]
        if self.view.probe is None:
            tries: Iterable[list[Iterable[Edit]]] = (
                [self.rules.random_edits(text, count, rng) for text, count in zip(texts, counts, strict=True)]
                for _ in range(_BLIND_TRIES)
            )
        else:
            tries = self._ranked(texts, rivals(logits, ~down, _RIVALS), down)
        made = np.array([[*map(_edited, texts, edits, counts)] for edits in tries], object)
        harm = margins(self.view.logits(made.ravel()).reshape(*made.shape, -1), ~down, down)
        return made[harm.argmax(axis=0), np.arange(len(texts))]

    def _ranked(
        self, texts: np.ndarray, ups: list[np.ndarray], down: np.ndarray
    ) -> Iterator[list[Iterable[Edit]]]:
        """For each try and text: each site's best edit, from the best site down. Later tries start lower."""
        probe = self.view.probe
        assert probe is not None
        options = menu_for(self.rules, (probe.words.vocabulary,), True).options(texts)
        if not len(options.site):
            yield [[] for _ in texts]
            return
        shifts, starts = probe.shifts(options.change), np.unique(options.first)
        for up in ups:
            gains = probe.gains(texts, options, shifts, up, down)
            peaks = np.flatnonzero(gains == np.maximum.reduceat(gains, starts[:-1]).repeat(np.diff(starts)))
            rows = options.row[options.site[peaks]]
            row_starts = np.searchsorted(rows, range(1, len(texts)))
            ranked = np.split(peaks[np.lexsort((-gains[peaks], rows))], row_starts)
            for skipped in range(_TRIES_PER_RIVAL):
                yield [map(options.edit, best[skipped:]) for best in ranked]


def _edited(text: str, edits: Iterable[Edit], count: int) -> str:
    """`text` after the first `count` edits that do not touch each other."""
    chosen: list[Edit] = []
    for edit in edits:
        if all(edit.end < other.start or other.end < edit.start for other in chosen):
            chosen.append(edit)
            if len(chosen) == count:
                break
    result = applied(text, sorted(chosen))
    return result if len(result) <= MAX_CHARACTERS else text
