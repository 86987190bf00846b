"""A member's character n-grams, as 64-bit keys. `layers.py` reads texts in the same way inside a graph."""

import base64
import json
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache, cached_property, lru_cache
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from mtd_tf.modalities.text.folding import alphabet_for, displayed, scripts_of
from mtd_tf.modalities.text.markup import rendered

SHORT = 5
"""N-grams up to this size may run across words."""
SHORTEST_NEAR = 7
"""From this size an n-gram is also recognised with a typo in it. Shorter ones would be seen all over."""
NEAR = 1 << 60
"""Marks the key of an n-gram that has lost one symbol."""
NO_LETTER = "\U0010fffd"
"""A character for private use, which reads as an unknown symbol."""
_BORDER = 0x110000
_CHARACTERS_AT_ONCE = 100_000
_MOST_UNKNOWN = 0.001
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)


def ranges(starts: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Several ranges end to end: the number of the range that each value is from, and the values."""
    owners = np.repeat(np.arange(len(sizes)), sizes)
    return owners, np.arange(len(owners)) + (starts + sizes - np.cumsum(sizes))[owners]


class Layout:
    """A key holds an n-gram's symbols side by side, the first lowest, so no two n-grams share one.

    A *window* is the key of the `longest` symbols from some place on. A *shape* picks a key out of a window: its
    first symbols, perhaps skipping one. A text *nearly holds* an n-gram if, with one symbol skipped or none, it
    holds that n-gram less one symbol. That stays true after any one typo in the n-gram.
    """

    def __init__(self, longest: int) -> None:
        self.longest, self.bits = longest, 60 // longest
        self.unknown = 2**self.bits - 1
        self.masks = (1 << self.bits * np.arange(longest + 1)) - 1
        """By size: the bits of a key that an n-gram fills."""
        shapes = [(size, size, 0) for size in range(1, longest + 1)]
        near_sizes = range(SHORTEST_NEAR - 1, longest)
        shapes += [(size, skip, NEAR) for size in near_sizes for skip in range(1, size + 1)]
        sizes, self.skips, self.marks = np.array(shapes).T
        self.widths = sizes + (self.skips < sizes)
        self.heads, self.tails = self.masks[self.skips], self.masks[sizes] & ~self.masks[self.skips]

    def windows(self, symbols: np.ndarray) -> np.ndarray:
        """The window at each place."""
        padded = np.append(symbols, [self.unknown] * self.longest).astype(np.int64)
        parts = [padded[at : at + len(symbols)] << self.bits * at for at in range(self.longest)]
        return np.bitwise_or.reduce(parts)

    def keys(self, windows: np.ndarray, shapes: np.ndarray | slice = np.s_[:]) -> np.ndarray:
        """What the shapes pick. They broadcast against `windows`."""
        keys = windows & self.heads[shapes]
        if self.longest >= SHORTEST_NEAR:
            keys |= windows >> self.bits & self.tails[shapes]
            keys |= self.marks[shapes]
        return keys

    def symbols(self, keys: np.ndarray) -> np.ndarray:
        """Of shape (keys, `longest`), with zeros after an n-gram's end."""
        return keys[:, None] >> self.bits * np.arange(self.longest) & self.unknown

    def sizes(self, keys: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.masks, keys)

    def shortened(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each way in which each n-gram can lose a symbol: the number of the n-gram, and the marked key."""
        owner, cut = ranges(0 * keys, self.sizes(keys))
        return owner, keys[owner] & self.masks[cut] | keys[owner] >> self.bits & ~self.masks[cut] | NEAR


layout_for = cache(Layout)


class KeyIndex:
    """Finds keys among distinct ones. Most that are asked for are absent, and a sieve turns those away cheaply."""

    def __init__(self, keys: np.ndarray) -> None:
        self._index, self._bits = pd.Index(keys), (8 * len(keys) + 1).bit_length()
        self._sieve = np.zeros(2**self._bits, bool)
        self._sieve[self._slots(keys)] = True

    def _slots(self, keys: np.ndarray) -> np.ndarray:
        slots = keys.view(np.uint64) * _SCRAMBLE
        slots >>= np.uint64(64 - self._bits)
        return slots.view(np.int64)

    def find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The flat places of the keys that are here, and their numbers."""
        places = np.flatnonzero(self._sieve.take(self._slots(keys.ravel())))
        numbers = self._index.get_indexer(keys.take(places))
        return places[numbers >= 0], numbers[numbers >= 0]


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4").astype(np.int64)


class Vocabulary:
    """Folds texts into numbered symbols, and knows some n-grams of those.

    Its `size` *grams* are the known n-grams, and then the long ones again, as nearly held.

    Args:
        letters: The symbols, numbered from 1. With a space among them, a text starts and ends with one.
        folds: What each character reads as. Any other than these and `letters` is an unknown symbol.
        keys: The known n-grams, in ascending order.
        longest: The size that keys are laid out for.
        alphabet: The packed `Alphabet` that `folds` came from. With one, a text is read as it is displayed.
        reads_markup: Whether a text is first rendered as HTML.
    """

    def __init__(
        self,
        letters: str,
        folds: Mapping[str, str],
        keys: Sequence[int] | np.ndarray,
        longest: int = SHORT,
        alphabet: str = "",
        reads_markup: bool = False,
    ) -> None:
        self.reads_markup = reads_markup
        self.alphabet, self.reads_displayed = alphabet, bool(alphabet)
        self.letters, self.folds, self.keys = letters, folds, np.asarray(keys, np.int64)
        self.layout = layout_for(longest)
        long = self.keys[self.layout.sizes(self.keys) >= SHORTEST_NEAR]
        self.size, unknown = len(self.keys) + len(long), self.layout.unknown
        owner, near = self.layout.shortened(long)
        order = np.argsort(near, kind="stable")
        self.grams = np.append(np.arange(len(self.keys)), len(self.keys) + owner[order])
        self.clues, self.clue_sizes = np.unique(np.append(self.keys, near), return_counts=True)
        """The keys that show a text to hold some gram. Each stands for the next so many of `grams`."""
        self.clue_starts = np.cumsum(self.clue_sizes) - self.clue_sizes

        numbers = {letter: number for number, letter in enumerate(letters, 1)}
        readings = {
            ord(character): [numbers.get(letter, unknown) for letter in folded]
            for character, folded in sorted({**dict(zip(letters, letters, strict=True)), **folds}.items())
        }
        self.edge = [numbers[" "]] if " " in numbers else []
        readings[_BORDER] = [*self.edge, *[unknown] * longest, *self.edge]
        self.codes = np.array([*readings])
        """The characters that have a reading. The reading after the last is that of all others."""
        self.lengths = np.array([*map(len, readings.values()), 1])
        self.symbols = np.concatenate([*readings.values(), [unknown]]).astype(np.int64)
        self.starts = np.cumsum(self.lengths) - self.lengths
        self._places = np.full(_BORDER + 1, len(readings), np.int32)
        self._places[self.codes] = range(len(readings))

    @classmethod
    def fitted(
        cls,
        texts: np.ndarray,
        *,
        spaces: bool,
        min_count: int,
        most: int,
        longest: int,
        undone: tuple[str, ...] = (),
    ) -> Self:
        """With the `most` n-grams that are in the most texts, and in `min_count` at least.

        Longer keys have room for fewer letters, so a large alphabet gets shorter n-grams than `longest`. Of a very
        long text, the start counts. It undoes `leet` and `markup` only if `undone` names them.
        """
        starts = (text[:_CHARACTERS_AT_ONCE] for text in texts)
        texts = np.array([*map(displayed, map(rendered, starts) if "markup" in undone else starts)], object)
        stored = alphabet_for(scripts_of(texts))
        alphabet = stored.with_leet if "leet" in undone else stored
        table = alphabet.folding(spaces=spaces)
        counts = Counter(" " * spaces + "".join(texts).translate(table))
        ranked = sorted(counts, key=lambda letter: (letter != " ", -counts[letter], letter))
        for size in range(longest, SHORT - 1, -1):
            room = layout_for(size).unknown - 1
            if sum(map(counts.__getitem__, ranked[room:])) <= _MOST_UNKNOWN * counts.total():
                break
        letters, known = "".join(ranked[:room]), {*ranked[:room]}
        # A skip gets past one unknown symbol but not past two, so then their number matters.
        folds = {
            chr(code): new if known & {*new, chr(code)} else "\0\0"[: len(new)]
            for code, new in table.items()
            if not new or known & {*new, chr(code)} or (len(new) > 1 and size >= SHORTEST_NEAR)
        }
        blank = cls(letters, folds, [], size)
        apart = dict.fromkeys(map(ord, alphabet.separators), f" {NO_LETTER} ")
        words = np.array([text.translate(apart) for text in texts], object)
        masks = blank.layout.masks
        seen = pd.concat([blank._seen(texts, masks[1 : SHORT + 1]), blank._seen(words, masks[SHORT + 1 :])])
        # Without these, spaces around a text change nothing.
        is_space = np.isin(blank.layout.symbols(seen.index.to_numpy()), blank.edge)
        seen = seen[~(is_space[:, :-1] & is_space[:, 1:]).any(axis=1) & ~np.isin(seen.index, blank.edge)]
        # A handful of texts may repeat almost nothing.
        common = seen[seen >= min_count] if (seen >= min_count).sum() >= 200 else seen
        return cls(
            letters, folds, np.sort(common.nlargest(most).index), size, stored.packed, "markup" in undone
        )

    def _seen(self, texts: np.ndarray, masks: np.ndarray) -> pd.Series:
        """In how many texts each n-gram of known symbols is, for the sizes of `masks`."""
        seen = pd.Series([], pd.Index([], np.int64), np.int64)
        for run in in_runs(texts, 5 * _CHARACTERS_AT_ONCE):
            symbols, rows, _ = self.read(texts[run])
            unknowns = self.layout.windows(symbols == self.layout.unknown)
            place, size = np.nonzero(unknowns[:, None] & masks == 0)
            keys = self.layout.windows(symbols)[place] & masks[size]
            grams = pd.DataFrame({"key": keys, "row": rows[place]})
            seen = seen.add(grams.drop_duplicates()["key"].value_counts(), fill_value=0)
        return seen.sort_index()

    @cached_property
    def packed(self) -> str:
        steps = np.diff(self.keys, prepend=0).tolist()
        content = json.dumps(
            [self.letters, self.folds, steps, self.layout.longest, self.alphabet, self.reads_markup]
        )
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
        codes = np.insert(code_points("".join(texts)), np.append(0, sizes.cumsum()), _BORDER)
        symbols, lengths = self.spell(codes)
        rows = np.append(np.repeat(np.arange(len(texts)), sizes + 1), len(texts) - 1)
        return symbols, rows.repeat(lengths), np.cumsum(lengths) - lengths

    @cached_property
    def _index(self) -> KeyIndex:
        return KeyIndex(self.clues)

    def find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each gram that a key stands for: the key's flat place, and the gram."""
        places, clues = self._index.find(keys)
        owner, entry = ranges(self.clue_starts[clues], self.clue_sizes[clues])
        return places[owner], self.grams[entry]

    def occurrences(self, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The start, the end and the gram of each occurrence, by start."""
        found, gram = self.find(self.layout.keys(windows[:, None]))
        start, shape = np.divmod(found, len(self.layout.widths))
        return start, start + self.layout.widths[shape], gram

    def presence(self, texts: np.ndarray) -> sparse.csr_array:
        """1 where a text holds a gram, of shape (texts, grams)."""
        blocks = []
        if self.reads_markup:
            texts = np.array([*map(rendered, texts)], object)
        if self.reads_displayed:
            texts = np.array([*map(displayed, texts)], object)
        for run in in_runs(texts, _CHARACTERS_AT_ONCE):
            symbols, rows, _ = self.read(texts[run])
            held = sparse.csr_array((len(texts[run]), self.size), dtype=bool)
            for first in range(0, len(symbols), _CHARACTERS_AT_ONCE):
                piece = symbols[first : first + _CHARACTERS_AT_ONCE + self.layout.longest]
                start, _, gram = self.occurrences(self.layout.windows(piece))
                held += sparse.csr_array((np.ones(len(gram), bool), (rows[first + start], gram)), held.shape)
            blocks.append(held)
        return sparse.vstack(blocks, "csr", np.float32)


@lru_cache(maxsize=8)
def unpacked_vocabulary(packed: str) -> Vocabulary:
    letters, folds, steps, *rest = json.loads(zlib.decompress(base64.b64decode(packed)))
    return Vocabulary(letters, folds, np.cumsum(steps), *rest)


def in_runs(texts: np.ndarray, characters: int) -> list[slice]:
    """Runs of rows with about that many characters in each."""
    run = np.cumsum([len(text) + 1 for text in texts]) // characters
    starts = np.flatnonzero(np.diff(run, prepend=-1))
    return [slice(start, stop) for start, stop in zip(starts, [*starts[1:], len(texts)], strict=False)]
