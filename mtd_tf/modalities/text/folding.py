"""How a text looks: which characters look alike, cannot be seen, or only separate, by Unicode's data.

The attacker's disguises and the members' folding both come from one `Alphabet`, so the folding covers every disguise.
Each character is folded by itself, apart from two controls that act on their neighbours.

A backspace erases the character before it. Then each stretch from an override to the next `END_OF_OVERRIDE`, or to
the end of its paragraph, is reversed. Both controls are then dropped.
"""

import base64
import json
import re
import string
import unicodedata
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from typing import Self

import regex
import tensorflow as tf

# U+FFFC stands for a missing picture, and most programs draw nothing for it.
_INVISIBLE = regex.compile(r"[[\p{DI}\p{Cf}\p{Cc}\ufffc]--[\s\x1c-\x1f]]", regex.V1)
_MARK = regex.compile(r"\p{M}")
# Accents belong to no script. Nor do the voicing marks of kana, but they make another syllable.
_SPELLING_MARK = regex.compile(r"[[\p{M}--\p{Script=Inherited}]\u3099\u309a]", regex.V1)
# The last two are the blank hieroglyphs.
_SEPARATOR = regex.compile(
    r"[[\s\x1c-\x1f\p{Z}\p{P}\p{Sm}\p{Sk}\p{NChar}[\p{So}--\p{Extended_Pictographic}]"
    r"[\p{Lm}&&\p{Script=Common}]\U00013441\U00013442]--[!?]]",
    regex.V1,
)
_LETTER_NAME = regex.compile(
    r"\b(?P<script>LATIN|GREEK|CYRILLIC)\b.* (?:LETTER|LIGATURE) (?P<words>.+)"
    r"|^(?:MODIFIER|REGIONAL INDICATOR SYMBOL) LETTER (?P<words>.+)"
    r"|^(?:TURNED|REVERSED|ROTATED|SCRIPT|DOUBLE-STRUCK) .*(?:CAPITAL|SMALL) (?P<words>.+)"
)
_DIGIT_NAME = regex.compile(r"\bDIGIT (?:ZERO|ONE|TWO|THREE|FOUR|FIVE|SIX|SEVEN|EIGHT|NINE)\b")
_SQUARED_WORDS = range(0x1F191, 0x1F19B)
_RAREST_SCRIPT = 0.01
_MOST_TEXTS = 20_000
BACKSPACE, OVERRIDE, END_OF_OVERRIDE = "\b", "\u202e", "\u202c"
_ENDS = END_OF_OVERRIDE + "\n\r\x1c\x1d\x1e\x85\u2029"
LEET = {
    "a": "4@", "b": "8", "e": "3€", "g": "96", "i": "1!|", "l": "1|!", "o": "0", "s": "5$", "t": "7", "z": "2",
}  # fmt: skip
"""The digits and signs that may stand for each letter, the commonest first."""
_OVERRIDDEN = re.compile(f"{OVERRIDE}([^{_ENDS}]*)")


@dataclass(frozen=True, eq=False)
class Alphabet:
    """What each character counts as. Members store it, since Pythons differ in the Unicode that they know.

    Args:
        unicode: The version that it was worked out from.
        scripts: Those that the texts are written in, other than Latin. They keep their marks and letters.
        invisibles: Zero-width characters, direction marks, fillers and control codes.
        separators: Spaces, punctuation but for `!` and `?`, symbols but for emoji and currency signs, and
            whatever looks like them.
        plain: The lower-case characters that each character is a form of, and none for a mark.
        leet: For `str.translate`: the letter that each plain form stands for. Only `with_leet` has any.
    """

    unicode: str
    scripts: tuple[str, ...]
    invisibles: frozenset[str]
    separators: frozenset[str]
    plain: Mapping[str, str]
    leet: Mapping[int, str] = field(default_factory=dict)

    @cached_property
    def with_leet(self) -> Self:
        """Where the signs of `LEET` count as letters, and as nothing else."""
        leet = {
            ord(c): letter.replace("i", "l")
            for letter, signs in LEET.items()
            for c in letter + letter.upper() + signs
        }
        separators = frozenset(
            c for c in self.separators if leet.keys().isdisjoint(map(ord, self.plain.get(c, c)))
        )
        # Unicode takes the euro sign for a form of C.
        plain = {c: form for c, form in self.plain.items() if c != "€"}
        return replace(self, separators=separators, plain=plain, leet=leet)

    def folding(self, *, spaces: bool) -> dict[int, str]:
        """For `str.translate`: plain forms, without invisibles. A separator is nothing, or with `spaces` a space,
        unless it is ASCII punctuation."""
        dropped = self.separators - {*string.punctuation} if spaces else self.separators
        apart = dict.fromkeys(map(ord, sorted(dropped)), " " if spaces else "")
        forms = {ord(c): plain.translate(self.leet).translate(apart) for c, plain in self.plain.items()}
        return apart | {**self.leet} | forms | dict.fromkeys(map(ord, sorted(self.invisibles)), "")

    @cached_property
    def packed(self) -> str:
        sets = ("".join(sorted(characters)) for characters in (self.invisibles, self.separators))
        content = [self.unicode, self.scripts, *sets, "".join(self.plain), [*self.plain.values()]]
        return base64.b64encode(zlib.compress(json.dumps(content, ensure_ascii=False).encode())).decode()


@lru_cache(maxsize=4)
def unpacked_alphabet(packed: str) -> Alphabet:
    unicode, scripts, invisibles, separators, *plain = json.loads(zlib.decompress(base64.b64decode(packed)))
    forms = dict(zip(*plain, strict=True))
    return Alphabet(unicode, tuple(scripts), frozenset(invisibles), frozenset(separators), forms)


def scripts_of(texts: Collection[str]) -> tuple[str, ...]:
    """The scripts other than Latin that have at least 1% of the letters.

    Twins of Latin letters do not count: spam that is disguised with them is not written in Cyrillic.
    """
    sample = unicodedata.normalize("NFKC", "".join([*texts][:: 1 + len(texts) // _MOST_TEXTS]))
    counts: Counter[str] = Counter()
    for character, count in Counter(sample).items():
        if unicodedata.category(character) in ("Ll", "Lu", "Lo"):
            is_latin = character.isascii() or _is_plain(_prototypes().get(character, ""))
            counts["LATIN" if is_latin else _script(character)] += count
    common = {script for script, count in counts.items() if count >= _RAREST_SCRIPT * counts.total()}
    return tuple(sorted(common - {"LATIN", ""}))


@lru_cache(maxsize=4)
def alphabet_for(scripts: tuple[str, ...]) -> Alphabet:
    """By the Unicode data that is installed."""
    invisibles = frozenset(_INVISIBLE.findall(_characters()))
    skeletons = _skeletons(scripts, invisibles)
    plain = _with_named_forms(skeletons, scripts, invisibles)
    # Chinese radicals are symbols, and the prototypes of common words.
    looks = "".join(form for c, form in plain.items() if unicodedata.category(c) == "Lo")
    radicals = {*regex.findall(r"\p{So}", looks)}
    apart = {*_SEPARATOR.findall(_characters())} - plain.keys() - invisibles - radicals
    separators = frozenset(apart | {c for c, form in plain.items() if form and {*form} <= apart})
    return Alphabet(unicodedata.unidata_version, scripts, invisibles, separators, plain)


def _script(character: str) -> str:
    """The first word of its name."""
    return unicodedata.name(character, "").removeprefix("COMBINING KATAKANA-").partition(" ")[0]


@cache
def _characters() -> str:
    every = "".join(map(chr, range(0x110000)))
    return regex.sub(r"[[\p{Cn}\p{Co}\p{Cs}]--\p{DI}--\p{NChar}]+", "", every, flags=regex.V1)


@cache
def _prototypes() -> dict[str, str]:
    """The table of Unicode Technical Standard 39. The library lists each pair both ways, between direction marks."""
    from confusable_homoglyphs.confusables import confusables_data  # Slow, and predicting needs none.

    alike = {
        key.strip("\u200e"): [other["c"].strip("\u200e") for other in others]
        for key, others in confusables_data.items()
    }
    pairs = ((key, others[0]) for key, others in alike.items() if len(key) == 1 == len(others))
    return {key: other for key, other in pairs if len(alike[other]) > 1 or len(other) > 1 or other < key}


def _is_plain(text: str) -> bool:
    return text.isascii() and text.isalnum()


def _skeletons(scripts: tuple[str, ...], invisibles: frozenset[str]) -> dict[str, str]:
    """What characters come to by their decompositions, their confusable twins and their case."""
    marks = {*_MARK.findall(_characters())}
    spelling = {mark for mark in _SPELLING_MARK.findall(_characters()) if _script(mark) in scripts}

    def skeleton(c: str, seen: str = "") -> str:
        parts = unicodedata.normalize("NFKD", c)
        if c in spelling:
            return parts
        if c in invisibles or (c in marks and not _is_plain(_prototypes().get(c, ""))):
            return ""
        # A full-width hyphen is a hyphen, though it looks like a longer dash.
        is_wide = parts.isascii() and unicodedata.decomposition(c).startswith("<wide>")
        # The percent sign is listed as "o/o", which nobody reads as two letters.
        if not is_wide and not (unicodedata.category(c) == "Po" and "/" in _prototypes().get(c, "")[1:]):
            parts = _prototypes().get(c, parts)
        if c in seen:
            return min(seen[seen.index(c) :])
        return parts if parts == c else "".join(skeleton(part, seen + c) for part in parts)

    changing = (c for c in _characters() if c.casefold() != c or not unicodedata.is_normalized("NFKD", c))
    # A capital I looks like an l, and must also read as an i does.
    steps = {c: skeleton(c).casefold() for c in {*changing, *_prototypes(), *marks} - invisibles} | {"i": "l"}
    return _settled(steps)


def _with_named_forms(
    skeletons: dict[str, str], scripts: tuple[str, ...], invisibles: frozenset[str]
) -> dict[str, str]:
    """Adds the forms that only their names give away. A letter or digit that a character looks like comes first."""
    table = str.maketrans(skeletons)
    written = [c for c in _characters() if scripts and c.isalpha() and _script(c) in scripts]
    # In Russian, the small capital B is another way to write a letter of its own.
    taken = {*written, *"".join(written).translate(table), *invisibles}
    forms: dict[str, str] = {}
    for c in _characters():
        if c not in taken and (look := skeletons.get(c, c)) and not _is_plain(look):
            capital = c.upper().translate(table)
            if form := _named_form(c) or (capital if _is_plain(capital) else ""):
                forms[c] = form
    # Its twins follow a form, unless they are forms themselves.
    twins = {skeletons[c]: c for c in forms if len(skeletons.get(c, "")) == 1 and skeletons[c].isalpha()}
    return _settled(skeletons | {twin: forms[c] for twin, c in twins.items() if twin not in taken} | forms)


def _named_form(character: str) -> str:
    """What its name says that it is a circled, squared, small, turned, hooked or other form of."""
    name = unicodedata.name(character, "")
    if ord(character) in _SQUARED_WORDS:
        return name.removeprefix("SQUARED ").replace(" WITH EXCLAMATION MARK", "!")
    if found := _DIGIT_NAME.search(name):
        return unicodedata.lookup(found[0])
    if "CIRCLED NUMBER" in name or "PARENTHESIZED NUMBER" in name:
        return f"{unicodedata.numeric(character):g}"
    if found := _LETTER_NAME.search(regex.split(" WITH | PRECEDED BY ", name)[0]):
        for word in reversed(found["words"].split()):
            with suppress(KeyError):
                letter = unicodedata.lookup(f"{found['script'] or 'LATIN'} SMALL LETTER {word}")
                return letter if letter != character else ""
    return ""


def _settled(steps: Mapping[str, str]) -> dict[str, str]:
    """Where each character ends up if the steps are taken again and again, for those that change."""

    def end(characters: Iterable[str], seen: str) -> str:
        return "".join(
            min(seen[seen.index(c) :]) if c in seen else end(steps[c], seen + c) if c in steps else c
            for c in characters
        )

    return {c: found for c in sorted(steps) if (found := end(c, "")) != c}


def shows_as_written(text: str) -> bool:
    return BACKSPACE not in text and OVERRIDE not in text


def displayed(text: str) -> str:
    if shows_as_written(text):
        return text
    left: list[str] = []
    for character in text:
        if character == BACKSPACE:
            del left[-1:]
        else:
            left.append(character)
    return _OVERRIDDEN.sub(lambda stretch: stretch[1][::-1].replace(OVERRIDE, ""), "".join(left))


# Traced once for all members.
@tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
def displayed_in_graph(texts: tf.Tensor) -> tf.Tensor:
    """`displayed` for a batch, in stock ops. A noncharacter may become U+FFFD, which is a separator too."""

    def rewritten() -> tf.Tensor:
        codes = _reversed(_erased(tf.strings.unicode_decode(texts, "UTF-8")))
        return tf.strings.unicode_encode(tf.ragged.boolean_mask(codes, codes != ord(OVERRIDE)), "UTF-8")

    has_controls = tf.strings.regex_full_match(texts, f"(?s).*[{BACKSPACE}{OVERRIDE}].*")
    return tf.cond(tf.reduce_any(has_controls), rewritten, lambda: texts)


def _erased(codes: tf.RaggedTensor) -> tf.RaggedTensor:
    """A character is erased if the cursor is ever again one column to the left of where that character put it."""
    is_typed, place = codes.values != ord(BACKSPACE), tf.range(tf.size(codes.values, tf.int64))
    # Each text's columns start far beyond all those of the text before.
    column = tf.cumsum(2 * tf.cast(is_typed, tf.int64) - 1) + codes.value_rowids() * 2**32
    distinct, numbers = tf.unique(tf.concat([column, column - 1], 0))
    reached, to_the_left = tf.split(numbers, 2)
    last_visit = tf.math.unsorted_segment_max(place, reached, tf.size(distinct))
    is_kept = is_typed & (tf.gather(last_visit, to_the_left) < place)
    return tf.ragged.boolean_mask(codes, codes.with_values(is_kept))


def _reversed(codes: tf.RaggedTensor) -> tf.RaggedTensor:
    size = tf.size(codes.values, tf.int64)
    is_end = tf.reduce_any(codes.values[:, None] == [*map(ord, _ENDS)], axis=1)
    place, stretch = tf.range(size), tf.cumsum(tf.cast(is_end, tf.int64)) + codes.value_rowids()
    overrides, count = tf.where(codes.values == ord(OVERRIDE), place, size), size + codes.nrows()
    first = tf.gather(tf.math.unsorted_segment_min(overrides, stretch, count), stretch)
    last = tf.gather(tf.math.unsorted_segment_max(place, stretch, count), stretch)
    return codes.with_values(tf.gather(codes.values, tf.where(place < first, place, first + last - place)))
