"""What a text shows once its backspaces and right-to-left overrides have acted, in Python and in a graph.

A backspace erases the character before it. Then each stretch from an override to the next `END_OF_OVERRIDE`, or to
the end of its paragraph, is reversed. Both controls are then dropped.
"""

import re

import tensorflow as tf

BACKSPACE, OVERRIDE, END_OF_OVERRIDE = "\b", "\u202e", "\u202c"
_ENDS = END_OF_OVERRIDE + "\n\r\x1c\x1d\x1e\x85\u2029"
_OVERRIDDEN = re.compile(f"{OVERRIDE}([^{_ENDS}]*)")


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


@tf.function(
    input_signature=[tf.TensorSpec([None], tf.string)], autograph=False
)  # Traced once for all members.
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
