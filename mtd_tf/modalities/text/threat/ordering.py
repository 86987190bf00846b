"""Puts a text's edits in order of promise, by table, gradient or trial: for audits, and quickly for training."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.core import inputs
from mtd_tf.defense.classifiers import logits_of, scores_of
from mtd_tf.modalities.text.ngrams.member import Linear, linears_of
from mtd_tf.modalities.text.ngrams.search import harm, single_edits
from mtd_tf.modalities.text.ngrams.vocabulary import in_runs
from mtd_tf.modalities.text.settings import MAX_CHARACTERS
from mtd_tf.modalities.text.threat.sites import Edit, Rules, applied, openings
from mtd_tf.modalities.text.words.ranking import CHARACTERS_AT_ONCE, Options, Probe, menu_for, word_vectors
from mtd_tf.threats.ascent import margins
from mtd_tf.threats.base import DiscreteThreat, EditGuide

Rankings = Iterator[Iterator[Edit]]

_MOST_RIVALS = 3
_FEWEST_TRIALS = 1000
_TRIALS_PER_CANDIDATE = 6
_RIVALS = 2
_TRIES_PER_RIVAL = 2
_BLIND_TRIES = 16


class View:
    """A member with its traced functions."""

    def __init__(self, member: keras.Model) -> None:
        self.member = member
        self.probe = None if word_vectors(member) is None else Probe(member)
        logits = tf.function(lambda texts: logits_of(scores_of(member, texts)), autograph=False)
        self._logits = logits.get_concrete_function(tf.TensorSpec([None], tf.string))

    def logits(self, texts: np.ndarray) -> np.ndarray:
        batches = inputs.batches_of(texts)
        return np.concatenate([self._logits(tf.constant(texts[batch], tf.string)) for batch in batches])

    @cached_property
    def vocabulary(self) -> frozenset[str]:
        """The words that the member is seen to know."""
        if self.probe is not None:
            return frozenset(self.probe.words.vocabulary.split())
        return frozenset(_stock_vocabulary(self.member))


def _stock_vocabulary(layer: keras.Layer) -> Iterator[str]:
    if isinstance(layer, keras.layers.TextVectorization | keras.layers.StringLookup):
        yield from layer.get_vocabulary()
    for inner in getattr(layer, "layers", ()):
        yield from _stock_vocabulary(inner)


def rivals(logits: np.ndarray, up: np.ndarray, most: int) -> list[np.ndarray]:
    """Masks of one class of `up` each, the nearest first. Each class has its own best edits."""
    nearest = np.argsort(-np.where(up, logits, -np.inf), axis=1)[:, : min(most, up.sum(axis=1).min())]
    return [np.arange(up.shape[1]) == rival[:, None] for rival in nearest.T]


def by_gradient(rules: Rules, texts: np.ndarray, views: list[View], guide: EditGuide) -> Rankings:
    """For each text, one edit for each way that the members can read it, the most promising first."""
    probes = [view.probe for view in views if view.probe is not None]
    vocabularies = tuple(dict.fromkeys(probe.words.vocabulary for probe in probes))
    menu = menu_for(replace(rules, swaps=True, characters=True), vocabularies, False)
    for run in in_runs(texts, CHARACTERS_AT_ONCE):
        options, down = menu.options(texts[run]), guide.down[run]
        ups = rivals(np.sum([view.logits(texts[run]) for view in views], axis=0), guide.up[run], _MOST_RIVALS)
        gains = np.zeros((len(ups) + 1, len(options.site)))
        for probe, weights in zip(probes, guide.weights[:, run], strict=True):
            place = vocabularies.index(probe.words.vocabulary)
            shifts = probe.shifts(options.change[:, menu.offsets[place] : menu.offsets[place + 1]])
            # The largest changes are tried too: a flat gradient says nothing of a long step.
            sizes = np.linalg.norm(shifts, axis=1)
            found = [*(probe.gains(texts[run], options, shifts, up, down) for up in ups), sizes]
            gains += weights[options.row[options.site]] * np.stack(found)
        for row in range(run.stop - run.start):
            edits = map(options.edit, _in_turn(options, options.of_row(row), gains))
            yield (edit for edit in edits if (rules.swaps if edit.is_swap else rules.characters))


def by_table(rules: Rules, texts: np.ndarray, linears: list[Linear], guide: EditGuide, most: int) -> Rankings:
    """For each text, the edits at its `most` weakest places, in order of what they do to the members."""
    for run, found in single_edits(linears, rules, texts, guide, most):
        order = np.lexsort((-harm(found.scores, run.start + found.row, guide), found.row))
        for of_row in np.split(order, np.bincount(found.row).cumsum()[:-1]):
            yield map(found.edit, of_row)


def _in_turn(options: Options, span: slice, gains: np.ndarray) -> np.ndarray:
    """Takes turns among the rankings, and between the best overall and each site's best."""
    sites = options.site[span]
    turn = np.full(len(sites), np.inf)
    for gain, wait in zip(gains[:, span], [*[1] * (len(gains) - 1), 3], strict=True):
        overall = np.argsort(np.argsort(-gain))
        at_site = np.argsort(np.lexsort((-gain, sites))) - np.searchsorted(sites, sites)
        spread = np.argsort(np.lexsort((-gain, at_site)))
        turn = np.minimum(turn, wait * (1 + np.minimum(overall, spread)))
    return span.start + np.argsort(turn, kind="stable")


def by_trial(
    rules: Rules, texts: np.ndarray, views: list[View], guide: EditGuide, most: int, rng: np.random.Generator
) -> Rankings:
    """For each text, a long list of likely edits, in order of what they do to the members."""
    known = frozenset(rules.lexicon.swaps).union(*(view.vocabulary for view in views))
    trials = max(_FEWEST_TRIALS, _TRIALS_PER_CANDIDATE * most)
    for row, text in enumerate(texts):
        if rules.estimated_edits(text) <= 2 * trials:
            edits = rules.every_edit(text)
        else:
            # A model that reads characters may fall to any typo, so some are always drawn at random.
            edits = rules.likely_edits(text, known, rng)[:trials]
            edits += rules.random_edits(text, trials // 2, rng)
        distinct = {edit.on(text): edit for edit in edits}
        if not distinct:
            yield iter(())
            continue
        tried, edits = np.array([*distinct], object), [*distinct.values()]
        found = [margins(view.logits(tried), guide.up[row], guide.down[row]) for view in views]
        yield map(edits.__getitem__, np.argsort(-guide.weights[:, row] @ found, kind="stable"))


def at_random(rules: Rules, texts: np.ndarray, most: int, rng: np.random.Generator) -> Rankings:
    for text in texts:
        if rules.estimated_edits(text) <= 2 * most:
            edits = rules.every_edit(text)
            yield map(edits.__getitem__, rng.permutation(len(edits)))
        else:
            yield iter(rules.random_edits(text, 2 * most + 4, rng))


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
        linears, attacked = linears_of([self.member]), x.copy()
        counts = _edit_counts(self.threat, y, share, rng)
        assert linears is not None
        down = np.arange(len(linears[0].offsets)) == y[:, None]
        for done in range(counts.max()):
            rows = np.flatnonzero(counts > done)
            guide = EditGuide([self.member], np.ones((1, len(rows)), np.float32), ~down[rows], down[rows])
            for run, found in single_edits(linears, self.rules, openings(attacked[rows]), guide, self.places):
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
            starts = openings(x[chosen])
            worst = self._worst(starts, y[chosen], counts[chosen], rng)
            attacked[chosen] = [
                new + x[row][len(old) :] for row, old, new in zip(chosen, starts, worst, strict=True)
            ]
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
        harms = margins(self.view.logits(made.ravel()).reshape(*made.shape, -1), ~down, down)
        return made[harms.argmax(axis=0), np.arange(len(texts))]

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
