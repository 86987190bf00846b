"""A member's character n-grams, as numbers. `ngram_layers.py` reads texts in the same way inside a graph."""

import base64
import json
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from mtd_tf.modalities.text.folding import folding

LONGEST = 5
BITS = 12
"""An n-gram's key holds its symbols side by side, the first lowest. No two n-grams share a key."""
UNKNOWN = 2**BITS - 1
MASKS = (1 << BITS * np.arange(LONGEST + 1)) - 1
"""By size: the bits of a key that an n-gram fills."""

_BORDER = 0x110000
_CHARACTERS_AT_ONCE = 500_000


def ranges(starts: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Several ranges end to end: the number of the range that each value is from, and the values."""
    owners = np.repeat(np.arange(len(sizes)), sizes)
    return owners, np.arange(len(owners)) + (starts + sizes - np.cumsum(sizes))[owners]


def keys_from(symbols: np.ndarray) -> np.ndarray:
    """The key of the longest n-gram that starts at each place."""
    padded = np.append(symbols, [UNKNOWN] * LONGEST).astype(np.int64)
    return np.bitwise_or.reduce([padded[at : at + len(symbols)] << BITS * at for at in range(LONGEST)])


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4").astype(np.int64)


class Vocabulary:
    """Folds texts into numbered symbols, and knows some n-grams of those.

    Args:
        letters: The symbols, numbered from 1. With a space among them, a text starts and ends with one.
        folds: What each character reads as. Any other than these and `letters` is an unknown symbol.
        keys: The known n-grams, in ascending order.
    """

    def __init__(self, letters: str, folds: Mapping[str, str], keys: Sequence[int] | np.ndarray) -> None:
        self.letters, self.folds, self.keys = letters, folds, np.asarray(keys, np.int64)
        self.size, self._index = len(self.keys), pd.Index(self.keys)
        numbers = {letter: number for number, letter in enumerate(letters, 1)}
        readings = {
            ord(character): [numbers.get(letter, UNKNOWN) for letter in folded]
            for character, folded in sorted({**dict(zip(letters, letters, strict=True)), **folds}.items())
        }
        self.edge = [numbers[" "]] if " " in numbers else []
        readings[_BORDER] = [*self.edge, *[UNKNOWN] * LONGEST, *self.edge]
        self.codes = np.array([*readings])
        """The characters that have a reading. The reading after the last is that of all others."""
        self.lengths = np.array([*map(len, readings.values()), 1])
        self.symbols = np.concatenate([*readings.values(), [UNKNOWN]]).astype(np.int64)
        self.starts = np.cumsum(self.lengths) - self.lengths
        self._places = np.full(_BORDER + 1, len(readings), np.int32)
        self._places[self.codes] = range(len(readings))

    @classmethod
    def fitted(cls, texts: np.ndarray, *, spaces: bool, min_count: int, most: int) -> Self:
        """With the `most` n-grams that are in the most texts, and in `min_count` at least."""
        table = folding(spaces=spaces)
        counts = Counter(" " * spaces + "".join(texts).translate(table))
        letters = "".join(sorted(counts, key=lambda letter: (-counts[letter], letter))[: UNKNOWN - 1])
        known = {*letters}
        folds = {
            chr(code): new for code, new in table.items() if not new or known & {*new} or chr(code) in known
        }
        blank, seen = cls(letters, folds, []), pd.Series([], pd.Index([], np.int64), np.int64)
        for run in in_runs(texts, _CHARACTERS_AT_ONCE):
            symbols, rows, _ = blank.read(texts[run])
            grams = pd.DataFrame(
                {"key": (keys_from(symbols)[:, None] & MASKS[1:]).ravel(), "row": rows.repeat(LONGEST)}
            )
            seen = seen.add(grams.drop_duplicates()["key"].value_counts(), fill_value=0)
        seen = seen.sort_index()
        parts = symbols_of(seen.index.to_numpy())
        # Without these, spaces around a text change nothing.
        is_space = np.isin(parts, blank.edge)
        is_blank = (is_space[:, :-1] & is_space[:, 1:]).any(axis=1) | np.isin(seen.index, blank.edge)
        seen = seen[~is_blank & (parts != UNKNOWN).all(axis=1)]
        # A handful of texts may repeat almost nothing.
        common = seen[seen >= min_count] if (seen >= min_count).sum() >= 200 else seen
        return cls(letters, folds, np.sort(common.nlargest(most).index))

    @cached_property
    def packed(self) -> str:
        content = json.dumps([self.letters, self.folds, np.diff(self.keys, prepend=0).tolist()])
        return base64.b64encode(zlib.compress(content.encode())).decode()

    def spell(self, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The symbols of some characters, and how many each character gives."""
        places = self._places[codes]
        return self.symbols[ranges(self.starts[places], self.lengths[places])[1]], self.lengths[places]

    def spell_all(self, words: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The symbols of some strings, and how many each string gives."""
        symbols, lengths = self.spell(code_points("".join(words)))
        return symbols, np.diff(np.append(0, lengths.cumsum())[np.cumsum([0, *map(len, words)])])

    def read(self, texts: Sequence[str] | np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """All texts in a line, with a border before each and after the last. Gives the symbols, the row of each,
        and where among them each character or border starts."""
        sizes = np.array([*map(len, texts)], int)
        symbols, lengths = self.spell(
            np.insert(code_points("".join(texts)), np.append(0, sizes.cumsum()), _BORDER)
        )
        rows = np.append(np.repeat(np.arange(len(texts)), sizes + 1), len(texts) - 1)
        return symbols, rows.repeat(lengths), np.cumsum(lengths) - lengths

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The number of each n-gram, or -1."""
        return self._index.get_indexer(keys.ravel()).reshape(keys.shape)

    def presence(self, texts: np.ndarray) -> sparse.csr_array:
        """1 where a text holds an n-gram, of shape (texts, n-grams)."""
        blocks = []
        for run in in_runs(texts, _CHARACTERS_AT_ONCE):
            symbols, rows, _ = self.read(texts[run])
            grams = self.find(keys_from(symbols)[:, None] & MASKS[1:])
            cells = (rows[np.nonzero(grams >= 0)[0]], grams[grams >= 0])
            blocks.append(
                sparse.csr_array((np.ones(len(cells[0]), bool), cells), (len(texts[run]), self.size))
            )
        return sparse.vstack(blocks, "csr", np.float32)


def symbols_of(keys: np.ndarray) -> np.ndarray:
    """Of shape (keys, `LONGEST`), with zeros after an n-gram's end."""
    return keys[:, None] >> BITS * np.arange(LONGEST) & UNKNOWN


@lru_cache(maxsize=8)
def unpacked_vocabulary(packed: str) -> Vocabulary:
    letters, folds, steps = json.loads(zlib.decompress(base64.b64decode(packed)))
    return Vocabulary(letters, folds, np.cumsum(steps))


def in_runs(texts: np.ndarray, characters: int) -> list[slice]:
    """Runs of rows with about that many characters in each."""
    run = np.cumsum([len(text) + 1 for text in texts]) // characters
    starts = np.flatnonzero(np.diff(run, prepend=-1))
    return [slice(start, stop) for start, stop in zip(starts, [*starts[1:], len(texts)], strict=False)]
