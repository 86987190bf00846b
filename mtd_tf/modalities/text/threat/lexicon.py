"""Which words an attacker may swap and which characters they may type: a fixed rule on labelled texts.

No model and no seed enters the rule, so every member and every run on the same data faces the same threat.
"""

import base64
import json
import re
import string
import unicodedata
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.spatial.distance import cdist

from mtd_tf.core import inputs
from mtd_tf.modalities.text.layers import UNSPACED

SWAPS_PER_WORD = 50
FEWEST_TEXTS = 5
"""A word in fewer texts has no swaps, and is no other word's swap: too little is known of it."""
MOST_LEAN = 0.15
"""How far apart two words' shares of the classes may lie, as a total variation distance."""
KEYS = string.ascii_lowercase + " " + string.digits + ".-"
LONGEST_WORD = 24

_MOST_WORDS = 8000
_CONTEXT_WORDS = 1000
_PRIOR_TEXTS = 2
_RAREST_LETTER = 0.001
_MOST_OTHER_LETTERS = 40
_TELLING_WORDS = 60

# Python's \w leaves out combining marks, without which a Hindi word would fall apart.
_MARKS = "".join(c for c in map(chr, range(0x300, 0x2000)) if unicodedata.category(c).startswith("M"))
WORD = re.compile(rf"[{UNSPACED}]|(?:[^\W_{UNSPACED}]|(?![{UNSPACED}])[{_MARKS}])+")


@dataclass(frozen=True)
class Corpus:
    """Labelled texts. Equal contents compare equal, so that what is fitted on them can be cached."""

    texts: np.ndarray = field(compare=False, repr=False)
    y: np.ndarray = field(compare=False, repr=False)
    digest: bytes

    @classmethod
    def of(cls, texts: np.ndarray, y: np.ndarray) -> Self:
        digest = pd.util.hash_array(texts, categorize=False).tobytes() + y.astype("<i4").tobytes()
        return cls(texts, y, digest)


@dataclass(frozen=True, eq=False)
class Lexicon:
    """What an attacker may write.

    Args:
        swaps: For each lower-case word, the words that may replace it.
        alphabet: The characters that may be typed.
        telling: The words that point most clearly to a class. Only an attacker with no budget may write them.
    """

    swaps: Mapping[str, tuple[str, ...]] = field(repr=False)
    alphabet: str = KEYS
    telling: tuple[str, ...] = ()

    @cached_property
    def packed(self) -> str:
        places = {word: place for place, word in enumerate(self.swaps)}
        swaps = {word: [places[other] for other in others] for word, others in self.swaps.items()}
        compressed = zlib.compress(json.dumps([swaps, self.alphabet, self.telling]).encode())
        return base64.b64encode(compressed).decode()


def united(lexicons: Sequence[Lexicon]) -> Lexicon:
    """Whatever any of them allows."""
    if len(lexicons) == 1:
        return lexicons[0]
    swaps: dict[str, tuple[str, ...]] = {}
    for lexicon in lexicons:
        for word, others in lexicon.swaps.items():
            swaps[word] = tuple(dict.fromkeys((*swaps.get(word, ()), *others)))
    alphabet = dict.fromkeys("".join(lexicon.alphabet for lexicon in lexicons))
    telling = dict.fromkeys(word for lexicon in lexicons for word in lexicon.telling)
    return Lexicon(swaps, "".join(alphabet), tuple(telling))


@lru_cache(maxsize=2)
def unpacked(packed: str) -> Lexicon:
    swaps, alphabet, telling = json.loads(zlib.decompress(base64.b64decode(packed)))
    words = list(swaps)
    named = {word: tuple(words[place] for place in swaps[word]) for word in words}
    return Lexicon(named, alphabet, tuple(telling))


@lru_cache(maxsize=2)
def lexicon_of(corpus: Corpus) -> Lexicon:
    """A word's swaps are the words used most like it, among those that lean toward the classes as it does.

    Use alone would offer "terrible" for "great", which changes the true label.
    """
    texts = [WORD.findall(text.lower()) for text in corpus.texts]
    counts = Counter(word for text in texts for word in set(text) if len(word) <= LONGEST_WORD)
    ranked = sorted(counts, key=lambda word: (-counts[word], word))[:_MOST_WORDS]
    words = [word for word in ranked if counts[word] >= FEWEST_TEXTS]
    if not words:
        return Lexicon({}, _alphabet(corpus.texts), tuple(ranked[:_TELLING_WORDS]))
    places = {word: place for place, word in enumerate(words)}
    numbered = [[places.get(word, len(words)) for word in text] for text in texts]
    seen, uses = _class_counts(numbered, corpus.y, len(words)), _uses(numbered, len(words))
    prior = seen.sum(axis=0) / seen.sum()
    shares = (seen + _PRIOR_TEXTS * prior) / (seen.sum(axis=1, keepdims=True) + _PRIOR_TEXTS)

    swaps = {}
    for rows in inputs.batches(len(words), 256):
        # Rounded, with ties going to the commoner word, so that every machine makes the same choice.
        rank = np.rint(1e4 * (uses[rows] @ uses.T).toarray()) - np.arange(len(words)) / len(words)
        rank[cdist(shares[rows], shares, "cityblock") / 2 > MOST_LEAN] = -np.inf
        np.fill_diagonal(rank[:, rows], -np.inf)
        nearest = np.sort(np.argpartition(-rank, min(SWAPS_PER_WORD, len(words) - 1))[:, :SWAPS_PER_WORD])
        for word, others, ranks in zip(words[rows], nearest, rank, strict=True):
            swaps[word] = tuple(words[other] for other in others[np.isfinite(ranks[others])])
    clearest = np.argsort(-shares, axis=0, kind="stable")[: max(2, _TELLING_WORDS // len(prior))]
    return Lexicon(swaps, _alphabet(corpus.texts), tuple(words[place] for place in np.unique(clearest)))


def _class_counts(texts: list[list[int]], y: np.ndarray, words: int) -> np.ndarray:
    """For each word, how many texts of each class hold it."""
    seen = np.zeros((words + 1, y.max() + 1))
    for text, label in zip(texts, y, strict=True):
        seen[text, label] += 1
    return seen[:words]


def _uses(texts: list[list[int]], words: int) -> sparse.csr_matrix:
    """A unit vector per word: its positive mutual information with the common words to its left and right."""
    from sklearn.preprocessing import normalize

    pairs = np.array([pair for text in texts for pair in pairwise([words, *text, words])], np.int32)
    follows = sparse.csr_array((np.ones(len(pairs)), tuple(pairs.T)), (words + 1, words + 1))
    common = min(words, _CONTEXT_WORDS)
    beside = sparse.hstack([follows[:words, :common], follows.T[:words, :common]], "coo")
    expected = beside.sum(axis=1)[beside.row] * beside.sum(axis=0)[beside.col] / max(1, beside.sum())
    beside.data = np.log(beside.data / expected).clip(0)
    return normalize(sparse.csr_matrix(beside))


def _alphabet(texts: np.ndarray) -> str:
    counts = Counter("".join(texts[:: max(1, len(texts) // 20_000)]).lower())
    least = _RAREST_LETTER * counts.total()
    others = [c for c, count in counts.most_common() if count >= least and c not in KEYS and WORD.match(c)]
    return KEYS + "".join(sorted(others[:_MOST_OTHER_LETTERS]))
