"""N-grams as 64-bit keys, and the ways in which a stretch of text may hold one."""

from functools import cache

import numpy as np

SHORT = 5
"""N-grams up to this size may run across words."""
SHORTEST_NEAR = 7
"""From this size an n-gram is also recognised with a typo in it. Shorter ones would be seen all over."""
NEAR = 1 << 60
"""Marks the key of an n-gram that has lost one symbol."""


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
        shapes += [
            (size, skip, NEAR) for size in range(SHORTEST_NEAR - 1, longest) for skip in range(1, size + 1)
        ]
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
