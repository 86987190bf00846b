"""The styles in which attacks disguise a word. Those that draw at random reach every character of an `Alphabet`."""

import random
import re
import string
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from mtd_tf.modalities.text import folding
from mtd_tf.modalities.text.folding import LEET, Alphabet, shows_as_written

_INVISIBLE_FILLERS = "\u200b\u200e\xad\u2060\ufe0f\U000e0020\ufffc"
_FORM_NAMES = (
    "CYRILLIC|GREEK",
    "FULLWIDTH",
    "LATIN .* WITH",
    "MATHEMATICAL",
    "CIRCLED",
    "NEGATIVE CIRCLED|DINGBAT",
    "NEGATIVE SQUARED",
    "PARENTHESIZED",
    "REGIONAL INDICATOR",
    "LATIN LETTER SMALL CAPITAL",
    "MODIFIER",
    "LATIN SMALL LETTER TURNED",
)
_MARKUP_FILLERS = (
    "<b></b>",
    "<!-- thanks for the notes -->",
    '<span title="a > b"></span>',
    "&shy;",
    "&#8203;",
)
_MARKUP_FORMS = ("&#{:d};", "&#x{:X};", "&#{:07d};", "<i>{:c}</i>")


class Style(NamedTuple):
    kind: str
    on: Callable[[str, Alphabet], str]
    """Gives a word with every character disguised."""


def _filled(filler: str, word: str, alphabet: Alphabet) -> str:
    return word + filler if len(word) == 1 else filler.join(word)


def _erased_letters(word: str, alphabet: Alphabet) -> str:
    draw = random.Random(word)
    return "".join(c + draw.choice(string.ascii_lowercase) + folding.BACKSPACE for c in word)


def _backwards(word: str, alphabet: Alphabet) -> str:
    return folding.OVERRIDE + word[::-1] + folding.END_OF_OVERRIDE


def _other_case(word: str, alphabet: Alphabet) -> str:
    return "".join(c.swapcase() if c.isascii() else c for c in word)


def _in_form(name: str, word: str, alphabet: Alphabet) -> str:
    return word.translate(_twins(alphabet, name))


def _in_leet(letters: str, choice: int, word: str, alphabet: Alphabet) -> str:
    return "".join(LEET[c.lower()][choice] if c.isascii() and c.lower() in letters else c for c in word)


def _any_leet(word: str, alphabet: Alphabet) -> str:
    draw = random.Random(word)
    return "".join(draw.choice(LEET.get(c.lower(), c)) if c.isascii() else c for c in word)


def _in_markup(form: str, word: str, alphabet: Alphabet) -> str:
    return "".join(form.format(ord(c)) for c in word)


def _any_forms(word: str, alphabet: Alphabet) -> str:
    draw, forms = random.Random(word), _forms(alphabet)
    return "".join(draw.choice(forms.get(alphabet.plain.get(c, c), c)) for c in word)


def _any_fillers(group: str, word: str, alphabet: Alphabet) -> str:
    draw, fillers = random.Random(word), _fillers(alphabet)[group]
    return "".join(c + draw.choice(draw.choice(fillers)) for c in word)


@lru_cache(maxsize=4)
def _forms(alphabet: Alphabet) -> dict[str, list[str]]:
    """For each plain form, the characters that have it."""
    forms = defaultdict(list)
    for character, plain in alphabet.plain.items():
        forms[plain].append(character)
    return dict(forms)


@lru_cache(maxsize=4)
def _fillers(alphabet: Alphabet) -> dict[str, list[list[str]]]:
    """What may be put between letters, by Unicode's category, so that a small category is drawn as often."""

    def by_category(characters: Sequence[str]) -> list[list[str]]:
        groups = defaultdict(list)
        for character in filter(shows_as_written, characters):
            groups[unicodedata.category(character)].append(character)
        return [*groups.values()]

    return {
        "invisibles": by_category(sorted(alphabet.invisibles)),
        "separators": by_category(sorted(alphabet.separators)),
        "marks": by_category(_forms(alphabet)[""]),
    }


@lru_cache(maxsize=64)
def _twins(alphabet: Alphabet, name: str) -> dict[int, str]:
    """For each character, a form whose name starts in one way, or else the character with an accent."""
    twins, starts = {}, re.compile(name).match
    for plain, forms in _forms(alphabet).items():
        named = [form for form in forms if not form.isascii() and starts(unicodedata.name(form, ""))]
        for c in filter(str.isalnum, [*forms, *plain[: len(plain) == 1]]):
            others = (form for form in named if form != c)
            twins[ord(c)] = max(others, key=partial(_shared_words, c), default=c + "\u0301")
    return twins


def _shared_words(*pair: str) -> int:
    """Tells the forms of i from those of l, and small letters from capitals."""
    first, second = (unicodedata.name(c, "").split() for c in pair)
    return len({*first} & {*second}) + 2 * (first[-1:] == second[-1:])


STYLES = (
    *(Style("invisible", partial(_filled, filler)) for filler in _INVISIBLE_FILLERS),
    Style("invisible", _erased_letters),
    Style("invisible", _backwards),
    Style("invisible", partial(_any_fillers, "invisibles")),
    *(Style("lookalike", partial(_in_form, name)) for name in _FORM_NAMES),
    Style("lookalike", _other_case),
    Style("lookalike", _any_forms),
    Style("lookalike", partial(_filled, "\u0483")),
    Style("lookalike", partial(_any_fillers, "marks")),
    *(Style("spacing", partial(_filled, filler)) for filler in " .-_*\xa0"),
    Style("spacing", partial(_any_fillers, "separators")),
    Style("leet", partial(_in_leet, "".join(LEET), 0)),
    Style("leet", partial(_in_leet, "".join(LEET), -1)),
    Style("leet", partial(_in_leet, "aes", 0)),
    Style("leet", _any_leet),
    *(Style("markup", partial(_filled, filler)) for filler in _MARKUP_FILLERS),
    *(Style("markup", partial(_in_markup, form)) for form in _MARKUP_FORMS),
)
