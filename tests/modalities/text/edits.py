"""Rules of edit, and their distances by brute force."""

import re

import numpy as np

from mtd_tf.modalities.text.threat.lexicon import Corpus, Lexicon, lexicon_of
from mtd_tf.modalities.text.threat.sites import Rules
from tests.modalities.text.sample import sample_arrays

SWAPS = {"a": ("bab", "b"), "ab": ("a", "bbbb"), "b": (), "bab": ("ab",), "bbbb": ()}
TINY = Rules(Lexicon(SWAPS, "ab "))
REAL = Rules(lexicon_of(Corpus.of(*sample_arrays())))


def column(*texts):
    return np.array(texts, object)


def within(text, budget, start=0):
    """Brute force: all that edits to separate parts of `text[start:]` can make of it, with their count.
    Each result marks its swapped words, which must still be whole words at the end."""
    rest = text[start:]
    found = {(rest, 0)}
    if not budget:
        return found
    moves = [(0, letter) for letter in "ab "]
    if rest:
        found |= {(rest[0] + tail, cost) for tail, cost in within(text, budget, start + 1)}
        moves += [(1, new) for new in ("", *"ab ")] + [(2, rest[:2][::-1])] * (len(rest) > 1)
    for word in re.finditer(r"\w+", text):
        if word.start() == start:
            moves += [(len(word[0]), f"<{other}>") for other in SWAPS.get(word[0], ())]
    for size, new in moves:
        found |= {(new + tail, cost + 1) for tail, cost in within(text, budget - 1, start + size)}
    return found


def distances(text, budget):
    found = sorted(within(text, budget), key=lambda result: -result[1])
    return {re.sub("[<>]", "", new): cost for new, cost in found if not re.search(r"[\w>]<|>\w", new)}
