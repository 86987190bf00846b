"""Ranks all of a text's edits by gradient, for members that start with `WordVectors`.

Such a member reads each token by itself, and most of a word's hundreds of typos read alike. So each site is
worked out once, keeping one edit for each different reading. An edit's gain is then the gradient at its
position times the change in the word vectors, as in Ebrahimi et al.'s HotFlip.
"""

import string
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from scipy import sparse

from mtd_tf.core import inputs
from mtd_tf.defense.member import as_member
from mtd_tf.modalities.text.layers import ROLES, WordIndex, WordVectors
from mtd_tf.modalities.text.threat.sites import Edit, Rules, Site, sites_of
from mtd_tf.modalities.text.words.member import feature_counts
from mtd_tf.threats.ascent import margin_gradient

CHARACTERS_AT_ONCE = 20_000
"""The options of this much text fit in memory together."""
_SITES_KEPT = 250_000
_CHARACTERS_KEPT = 1_500_000
_SITES_AT_ONCE = 500
_LETTERS_SKIPPED_IN_HASTE = str.maketrans("", "", string.digits + ".-")


class _Readings(NamedTuple):
    """A site's edits that read differently, with each one's change to the feature counts as a sparse row."""

    tokens: int
    edits: list[Edit]
    sizes: np.ndarray
    features: np.ndarray
    changes: np.ndarray


class _Page(NamedTuple):
    """The readings of all of a text's sites, kept together because every epoch asks for them again."""

    edits: tuple[list[Edit], ...]
    start: np.ndarray
    position: np.ndarray
    counts: np.ndarray
    sizes: np.ndarray
    features: np.ndarray
    changes: np.ndarray


@dataclass(frozen=True)
class Options:
    """The edits of some texts that read differently, in order of text and site."""

    edits: list[list[Edit]]
    """For each site, as are the next four."""
    start: np.ndarray
    row: np.ndarray
    position: np.ndarray
    first: np.ndarray
    """The number of the site's first option, and at the end the count of all."""
    site: np.ndarray
    """For each option."""
    change: sparse.csr_array
    """(options, features)"""

    def edit(self, option: int) -> Edit:
        site = self.site[option]
        return self.edits[site][option - self.first[site]].moved(int(self.start[site]))

    def of_row(self, row: int) -> slice:
        return slice(*self.first[np.searchsorted(self.row, [row, row + 1])])


class Menu:
    """Lists texts' options for members with the given vocabularies.

    Args:
        hasty: For training. Leaves out digits and marks, and tries few edits of rare words and of gaps.
    """

    def __init__(self, rules: Rules, vocabularies: tuple[str, ...], hasty: bool) -> None:
        self.rules, self.hasty = rules, hasty
        self.indexes = [WordIndex(vocabulary) for vocabulary in vocabularies]
        self.offsets = np.cumsum([0, *(len(ROLES) * index.size for index in self.indexes)])
        self._salt = np.random.default_rng(0).integers(2**52, size=self.offsets[-1])
        self._known: dict[Site, _Readings] = {}
        self._pages: dict[str, _Page] = {}
        self._room = _CHARACTERS_KEPT

    def options(self, texts: np.ndarray) -> Options:
        pages = self._pages_of(texts)
        edits, start, position, counts, sizes, features, changes = zip(*pages, strict=True)
        ends = np.append(0, np.concatenate(sizes).cumsum()).astype(np.int32)
        entries = (np.concatenate(changes, dtype=np.float32), np.concatenate(features), ends)
        each = np.concatenate(counts)
        return Options(
            edits=list(chain.from_iterable(edits)),
            start=np.concatenate(start),
            row=np.repeat(np.arange(len(texts)), [*map(len, edits)]),
            position=np.concatenate(position),
            first=np.append(0, each.cumsum()),
            site=np.repeat(np.arange(len(each)), each),
            change=sparse.csr_array(entries, (len(ends) - 1, self.offsets[-1])),
        )

    def _pages_of(self, texts: np.ndarray) -> list[_Page]:
        if len(self._known) > _SITES_KEPT:
            self._known.clear()
        placed = {text: sites_of(text) for text in texts if text not in self._pages}
        sites = dict.fromkeys(site for in_text in placed.values() for _, site in in_text)
        new = [site for site in sites if site not in self._known]
        for batch in inputs.batches(len(new), _SITES_AT_ONCE):
            self._compute_readings(new[batch])
        pages = {}
        for text, in_text in placed.items():
            tokens, edits, *cells = zip(*(self._known[site] for _, site in in_text), strict=True)
            start, counts = np.array([start for start, _ in in_text]), np.array([*map(len, edits)])
            pages[text] = _Page(edits, start, np.cumsum(tokens) - tokens, counts, *map(np.concatenate, cells))
        if self._room > 0:
            self._pages |= pages
            self._room -= sum(map(len, pages))
        return [pages.get(text) or self._pages[text] for text in texts]

    def _edits_at(self, site: Site) -> list[Edit]:
        # The marks read as a space does, and in a long word without digits one digit reads as another.
        is_plain = len(site.text) > 3 and not any(map(str.isdigit, site.text))
        rules, skipped = self.rules, ".-123456789" if is_plain else ".-"
        alphabet = rules.lexicon.alphabet.translate(str.maketrans("", "", skipped))
        if self.hasty and not site.is_word:
            return list(rules.typos_at(site, ""))[:1]
        if self.hasty:
            is_common = site.middle.lower() in rules.lexicon.swaps
            alphabet = rules.lexicon.alphabet.translate(_LETTERS_SKIPPED_IN_HASTE) if is_common else " "
        return [*rules.swaps_at(site), *rules.typos_at(site, alphabet)]

    def _compute_readings(self, sites: list[Site]) -> None:
        edits = [self._edits_at(site) for site in sites]
        texts = [site.text for site in sites]
        edited = [edit.on(text) for text, at_site in zip(texts, edits, strict=True) for edit in at_site]
        strings = np.array([*texts, *(site.middle for site in sites), *edited], object)
        blocks, lengths = zip(*(feature_counts(index, strings) for index in self.indexes), strict=True)
        counts = sparse.hstack(blocks, "csr")
        owner = np.repeat(np.arange(len(sites)), [len(at_site) for at_site in edits])
        change = counts[2 * len(sites) :] - counts[owner]
        reading = change.astype(np.int64) @ self._salt
        # A swap and a typo that read alike are both kept, so that one menu serves each kind of edit.
        flat = [edit for at_site in edits for edit in at_site]
        reading += (reading != 0) & np.fromiter((edit.is_swap for edit in flat), bool, len(flat))
        order = np.lexsort((reading, owner))
        is_new = np.ones(len(order), bool)
        is_new[1:] = (np.diff(reading[order]) != 0) | (np.diff(owner[order]) != 0)
        kept = order[is_new & (reading[order] != 0)]
        change = change[kept]
        bounds = np.searchsorted(owner[kept], np.arange(len(sites) + 1))
        sizes = np.diff(change.indptr).astype(np.int16)
        features, changes = change.indices.astype(np.int32), change.data.astype(np.int8)
        for place, site in enumerate(sites):
            span = slice(bounds[place], bounds[place + 1])
            cells = slice(change.indptr[span.start], change.indptr[span.stop])
            tokens, distinct = lengths[0][len(sites) + place], [flat[edit] for edit in kept[span]]
            self._known[site] = _Readings(tokens, distinct, sizes[span], features[cells], changes[cells])


menu_for = lru_cache(maxsize=3)(Menu)


def word_vectors(member: keras.Model) -> WordVectors | None:
    """The whole encoder of a member that we built. A user's own model has none."""
    parts = as_member(member)
    layers = [] if parts is None else parts.encoder.layers
    return layers[1] if len(layers) == 2 and isinstance(layers[1], WordVectors) else None


class Probe:
    """One of our members, seen from its word vectors."""

    def __init__(self, member: keras.Model) -> None:
        words, parts = word_vectors(member), as_member(member)
        assert words is not None and parts is not None
        self.words, self.body, self.classes = words, parts.body, member.output.shape[-1]
        sides = tf.TensorSpec([None, self.classes], tf.bool)
        signature = [tf.TensorSpec([None], tf.string), sides, sides]
        self._slopes = tf.function(self._trace_slopes, autograph=False).get_concrete_function(*signature)

    def _trace_slopes(self, texts: tf.Tensor, up: tf.Tensor, down: tf.Tensor) -> tf.Tensor:
        vectors = self.words(texts)
        logits = self.body(vectors, training=False)
        return tf.gradients(logits, vectors, margin_gradient(logits, up, down, 1.0))[0]

    def shifts(self, change: sparse.csr_array) -> np.ndarray:
        """What each option adds to the word vectors."""
        return change @ self.words.vectors(tf.range(change.shape[1])).numpy()

    def gains(
        self, texts: np.ndarray, options: Options, shifts: np.ndarray, up: np.ndarray, down: np.ndarray
    ) -> np.ndarray:
        """To first order, how much each option raises the classes `up` over those `down`."""
        slopes = self._slopes(tf.constant(texts, tf.string), tf.constant(up), tf.constant(down)).numpy()
        at_sites = slopes[options.row, options.position % self.words.length]
        return np.einsum("ij,ij->i", at_sites.repeat(np.diff(options.first), axis=0), shifts)
