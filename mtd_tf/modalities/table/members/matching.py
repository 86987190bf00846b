"""`category_key` in a graph. Stock TF Serving has no op for Unicode normalisation, so it is done by table."""

import unicodedata
from collections.abc import Iterable
from functools import cache

import numpy as np
import tensorflow as tf

from mtd_tf.data.spaces import SPACES, trimmed
from mtd_tf.modalities.table.schema import WHOLE_CODE, category_key, folded
from mtd_tf.modalities.table.settings import Spelling

_END_OF_FOLDS = 0x30000
_PADDING = -1


@cache
def _folds() -> dict[str, str]:
    characters = map(chr, range(_END_OF_FOLDS))
    return {character: fold for character in characters if (fold := folded(character)) != character}


def tidied(strings: tf.Tensor, spelling: Spelling = "exact") -> tf.Tensor:
    """Categories without the spaces around them, and with 80 for 80.0."""
    return tf.strings.regex_replace(trimmed(strings), WHOLE_CODE[spelling], r"\1")


class CategoryKeys:
    """Gives a string the key of a known category exactly when `category_key` does.

    Its table holds only the characters that can occur in a spelling of one of `known`.
    """

    def __init__(self, known: Iterable[str], spelling: Spelling | None) -> None:
        self.spelling = spelling
        alphabet = set("".join(category_key(category, spelling) for category in known))
        folds = {character: character for character in alphabet}
        if alphabet and spelling == "loose":
            folds |= {character: fold for character, fold in _folds().items() if alphabet.issuperset(fold)}
        characters = sorted(folds)
        self._characters = np.array([*map(ord, characters), np.iinfo(np.int32).max], np.int32)
        self._folds = np.full((len(folds) + 1, max([1, *map(len, folds.values())])), _PADDING, np.int32)
        self._classes = np.zeros(self._folds.shape, np.int64)
        for place, character in enumerate(characters):
            for step, part in enumerate(folds[character]):
                self._folds[place, step], self._classes[place, step] = ord(part), unicodedata.combining(part)

    def __call__(self, columns: list[tf.Tensor]) -> list[tf.Tensor]:
        if self.spelling is None or not columns:
            return columns
        strings, places = tf.unique(tf.concat(columns, axis=0))
        keys = tidied(strings, self.spelling)
        if self.spelling == "loose":
            keys = self._folded(tf.strings.regex_replace(keys, SPACES, " "))
        return tf.unstack(tf.reshape(tf.gather(keys, places), (len(columns), tf.size(columns[0]))))

    def _folded(self, strings: tf.Tensor) -> tf.Tensor:
        starts, characters = tf.raw_ops.UnicodeDecode(input=strings, input_encoding="UTF-8")
        places = tf.searchsorted(self._characters, characters)
        is_listed = (tf.gather(self._characters, places) == characters)[:, None]
        unchanged = tf.where(np.arange(self._folds.shape[1]) == 0, characters[:, None], _PADDING)
        parts = tf.where(is_listed, tf.gather(self._folds, places), unchanged)
        used = tf.where(parts != _PADDING)
        starts, characters = tf.searchsorted(used[:, 0], starts, out_type=tf.int64), tf.gather_nd(parts, used)
        if len(np.unique(self._classes)) > 2:
            # Unicode's canonical order: the accents of one letter, sorted by their combining class.
            classes = tf.gather_nd(tf.gather(self._classes, places) * tf.cast(is_listed, tf.int64), used)
            owners = tf.searchsorted(starts, tf.range(starts[-1]), "right", tf.int64)
            letters = tf.cumsum(tf.cast(classes == 0, tf.int64)) + owners
            characters = tf.gather(characters, tf.argsort(256 * letters + classes, stable=True))
        return tf.raw_ops.UnicodeEncode(input_values=characters, input_splits=starts, output_encoding="UTF-8")
