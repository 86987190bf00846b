"""The fast attacks that members are trained against."""

from collections.abc import Iterable, Iterator

import keras
import numpy as np

from mtd_tf.modalities.text.ngrams.member import linears_of
from mtd_tf.modalities.text.ngrams.search import harm, single_edits
from mtd_tf.modalities.text.ngrams.vocabulary import in_runs
from mtd_tf.modalities.text.settings import MAX_CHARACTERS
from mtd_tf.modalities.text.threat.alignment import Edit, applied
from mtd_tf.modalities.text.threat.ordering import View, rivals
from mtd_tf.modalities.text.threat.sites import Rules
from mtd_tf.modalities.text.words.ranking import CHARACTERS_AT_ONCE, menu_for
from mtd_tf.threats.ascent import margins
from mtd_tf.threats.base import DiscreteThreat, EditGuide

_RIVALS = 2
_TRIES_PER_RIVAL = 2
_BLIND_TRIES = 16


def _edit_counts(threat: DiscreteThreat, y: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """A share of one edit is one edit in that share of the rows."""
    return (share * threat.depth + rng.random(len(y))).astype(int) * threat.attackers(y)


class NgramAdversary:
    """Makes the edit that most lowers a linear member's margin, and again for each further edit of the budget.

    Args:
        places: See `single_edits`.
    """

    def __init__(self, member: keras.Model, threat: DiscreteThreat, rules: Rules, places: int | None) -> None:
        self.member, self.threat, self.rules, self.places = member, threat, rules, places

    def __call__(self, x: np.ndarray, y: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
        linears, counts, attacked = (
            linears_of([self.member]),
            _edit_counts(self.threat, y, share, rng),
            x.copy(),
        )
        assert linears is not None
        down = np.arange(len(linears[0].offsets)) == y[:, None]
        for done in range(counts.max()):
            rows = np.flatnonzero(counts > done)
            guide = EditGuide([self.member], np.ones((1, len(rows)), np.float32), ~down[rows], down[rows])
            for run, found in single_edits(linears, self.rules, attacked[rows], guide, self.places):
                worst = map(found.edit, found.worst(harm(found.scores, run.start + found.row, guide)))
                attacked[rows[run]] = [*map(Edit.on, worst, attacked[rows[run]])]
        return attacked


class Adversary:
    """Makes a few sets of edits for each text, all from one gradient, and keeps the set that does most harm.

    A member that gives no gradient at its words gets random sets.
    """

    def __init__(self, member: keras.Model, threat: DiscreteThreat, rules: Rules) -> None:
        self.view, self.threat, self.rules = View(member), threat, rules

    def __call__(self, x: np.ndarray, y: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
        counts = _edit_counts(self.threat, y, share, rng)
        attacked, rows = x.copy(), np.flatnonzero(counts)
        for run in in_runs(x[rows], CHARACTERS_AT_ONCE):
            chosen = rows[run]
            attacked[chosen] = self._worst(x[chosen], y[chosen], counts[chosen], rng)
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
