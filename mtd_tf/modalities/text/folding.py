"""Which characters look alike, cannot be seen, or only separate: from Unicode's data.

The attacker's disguises and the members' folding both come from here, so the folding covers every disguise.
Each character is folded by itself, and so a folded text stays whole inside any longer one.
"""

import unicodedata
from functools import cache

import regex

_INVISIBLE = regex.compile(r"[\p{Default_Ignorable_Code_Point}\p{Cf}\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f]")
# The vowel signs of Hindi or Thai belong to their scripts, and are not accents.
_ACCENT = regex.compile(r"(?=\p{M})\p{Script=Inherited}")
# The last two are the blank Braille cell, and the prototype of the long dashes.
_SEPARATOR = regex.compile(r"(?![!?])[\s\x1c-\x1f\p{Z}\p{P}\p{Sm}\p{Sk}\u2800\u30fc]")
_PLANES = (range(0xD800), range(0xE000, 0x32400), range(0xE0000, 0xE1000))


@cache
def _prototypes() -> dict[str, str]:
    """The table of Unicode Technical Standard 39. The library lists each pair both ways, between direction marks."""
    from confusable_homoglyphs.confusables import confusables_data  # Slow, and a trained member needs none.

    alike = {
        key.strip("\u200e"): [other["c"].strip("\u200e") for other in others]
        for key, others in confusables_data.items()
    }
    pairs = ((key, others[0]) for key, others in alike.items() if len(key) == 1 == len(others))
    return {key: other for key, other in pairs if len(alike[other]) > 1 or len(other) > 1 or other < key}


def _skeleton(character: str, seen: str = "") -> str:
    if _ACCENT.match(character) and not _INVISIBLE.match(character):
        return ""
    parts = unicodedata.normalize("NFKD", character)
    # A full-width hyphen is a hyphen, though it looks like a longer dash.
    if not (parts.isascii() and unicodedata.decomposition(character).startswith("<wide>")):
        parts = _prototypes().get(character, parts)
    if character in seen:
        return min(seen[seen.index(character) :])
    return parts if parts == character else "".join(_skeleton(part, seen + character) for part in parts)


@cache
def _characters() -> str:
    return regex.sub(
        r"[\p{Cn}--\p{DI}]", "", "".join(chr(code) for plane in _PLANES for code in plane), flags=regex.V1
    )


@cache
def invisibles() -> frozenset[str]:
    """Zero-width characters, direction marks, fillers and control codes."""
    return frozenset(_INVISIBLE.findall(_characters()))


@cache
def skeletons() -> dict[str, str]:
    """What each character looks like, where that is something else: no accent, and no styled or foreign twin."""
    changing = (c for c in _characters() if c in _prototypes() or not unicodedata.is_normalized("NFKD", c))
    found = {c: _skeleton(c) for c in (*changing, *_ACCENT.findall(_characters())) if c not in invisibles()}
    return {c: skeleton for c, skeleton in found.items() if skeleton != c}


@cache
def separators() -> frozenset[str]:
    """Spaces, punctuation but for `!` and `?`, mathematical signs, and whatever looks like them."""
    plain = {*_SEPARATOR.findall(_characters())} - skeletons().keys()
    return frozenset(plain | {c for c, skeleton in skeletons().items() if skeleton and {*skeleton} <= plain})


@cache
def folding(*, spaces: bool) -> dict[int, str]:
    """For `str.translate`: the lower-case skeleton, without invisibles. A separator is a space, or nothing."""

    def folded(character: str) -> str:
        lowered = skeletons().get(character, character).casefold()
        parts = (
            part for c in lowered for part in skeletons().get(c, c).casefold() if part not in invisibles()
        )
        # A capital I looks like an l, and must also read as an i does.
        return "".join(" " * spaces if part in separators() else part for part in parts).replace("i", "l")

    cased = (c for c in _characters() if c.casefold() != c)
    return {ord(c): folded(c) for c in sorted({"i", *cased, *skeletons(), *invisibles(), *separators()})}
