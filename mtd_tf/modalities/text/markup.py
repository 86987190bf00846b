"""How HTML shows a text: without its tags and comments, and with each entity as the character that it stands for.

A tag runs from `<` and a letter, `/`, `!` or `?` to the first `>` outside a quoted value. One that meets another `<`
or the end of the text first is no tag. A comment that is never closed runs to the end, as in a browser. What an
element holds is always kept, even if a style would hide it. Nothing is read twice, so `&lt;b&gt;` is no tag.
"""

import re
from html.entities import html5

import numpy as np
import tensorflow as tf

# Python and RE2 read these alike. Neither has to go back over a tag, since every part after its start is optional.
_TAG = r"""<!--(?:-?>|.*?--!?>|.*)|<[A-Za-z/!?](?:=[\t\n\f\r ]*(?:"[^"]*"?|'[^']*'?)?|[^<>=]+)*>?"""
_CLOSED = r"<!--.*|<[A-Za-z/!?].*>"
_NAMES = sorted(html5, key=lambda name: (-len(name), name))
_NUMBERED = "&#(?:[0-9]+|[xX][0-9a-fA-F]+);?"
_ENTITY = f"{_NUMBERED}|&(?:{'|'.join(_NAMES)})"
_TAGS, _CLOSED_TAG = re.compile(f"({_TAG})", re.DOTALL), re.compile(_CLOSED, re.DOTALL)
_ENTITIES = re.compile(_ENTITY)
_MOST_DIGITS = 8
_REPLACEMENT = 0xFFFD
_FIRST_CODES = [_REPLACEMENT, *(ord(bytes([n]).decode("cp1252", "ignore") or chr(n)) for n in range(1, 256))]
"""Browsers take the numbers below 256 as Windows-1252."""
_CUT = b"\xff"
"""A byte that no UTF-8 text holds."""


def may_hold_markup(text: str) -> bool:
    return "<" in text or "&" in text


def rendered(text: str) -> str:
    """`text` as HTML shows it: `fr<b>e</b>&#101;` gives `free`."""
    if not may_hold_markup(text):
        return text
    pieces = (piece for piece in _TAGS.split(text) if not _CLOSED_TAG.fullmatch(piece))
    return "".join(_ENTITIES.sub(_character, piece) for piece in pieces)


def _character(entity: re.Match[str]) -> str:
    if not entity[0].startswith("&#"):
        return html5[entity[0][1:]]
    digits = entity[0].lstrip("&#xX0").rstrip(";")[:_MOST_DIGITS]
    code = int(digits or "0", 16 if entity[0][2] in "xX" else 10)
    if code < len(_FIRST_CODES):
        return chr(_FIRST_CODES[code])
    return chr(_REPLACEMENT if _is_no_character(code) else code)


def _is_no_character(code: int | tf.Tensor) -> bool | tf.Tensor:
    is_surrogate, is_reserved = (code >= 0xD800) & (code < 0xE000), (code >= 0xFDD0) & (code < 0xFDF0)
    return is_surrogate | is_reserved | (code % 0x10000 >= 0xFFFE) | (code >= 0x110000)


# Traced once for all members.
@tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
def rendered_in_graph(texts: tf.Tensor) -> tf.Tensor:
    """`rendered` for a batch, in stock ops and in linear time."""

    def rewritten() -> tf.Tensor:
        pieces, rows = _split(texts, tf.range(tf.size(texts)), _TAG)
        pieces, rows = _split(tf.where(_matches(pieces, _CLOSED), "", pieces), rows, _ENTITY)
        places = tf.where(_matches(pieces, _ENTITY))
        pieces = tf.tensor_scatter_nd_update(pieces, places, _characters(tf.gather_nd(pieces, places)))
        return tf.strings.unsorted_segment_join(pieces, rows, tf.size(texts))

    shown = tf.cond(tf.reduce_any(_matches(texts, ".*[<&].*")), rewritten, lambda: texts)
    return tf.ensure_shape(shown, [None])


def _matches(texts: tf.Tensor, pattern: str) -> tf.Tensor:
    return tf.strings.regex_full_match(texts, f"(?s){pattern}")


def _split(texts: tf.Tensor, rows: tf.Tensor, pattern: str) -> tuple[tf.Tensor, tf.Tensor]:
    """The matches and what lies between them, in a line, and the row of each."""
    marked = tf.strings.regex_replace(texts, f"(?s){pattern}", tf.constant(_CUT + rb"\0" + _CUT))
    pieces = tf.raw_ops.StringSplitV2(input=marked, sep=_CUT)
    return pieces.values, tf.gather(rows, pieces.indices[:, 0])


def _characters(entities: tf.Tensor) -> tf.Tensor:
    # The names come first, so each keeps its own number. A lookup table would have to be initialised.
    numbers = tf.unique(tf.concat([[f"&{name}" for name in _NAMES], entities], 0)).idx[len(_NAMES) :]
    named = tf.gather([html5[name] for name in _NAMES], tf.minimum(numbers, len(_NAMES) - 1))

    digits = tf.strings.regex_replace(entities, "^&#[xX]?0*|;$", "")
    digits = tf.cast(tf.io.decode_raw(digits, tf.uint8, fixed_length=_MOST_DIGITS), tf.int64)
    base = tf.where(_matches(entities, "&#[xX].*"), np.int64(16), np.int64(10))
    code = tf.zeros_like(base)
    for digit in tf.unstack(tf.reshape(digits, (-1, _MOST_DIGITS)), axis=1):
        # In ASCII, the letters of either case end in the bits of 1 to 6, and are above 64.
        code = tf.where(digit > 0, code * base + digit % 16 + 9 * (digit // 64), code)
    code = tf.cast(tf.where(_is_no_character(code), np.int64(_REPLACEMENT), code), tf.int32)
    code = tf.where(code < len(_FIRST_CODES), tf.gather(_FIRST_CODES, code % len(_FIRST_CODES)), code)
    return tf.where(numbers < len(_NAMES), named, tf.strings.unicode_encode(code[:, None], "UTF-8"))
