"""The `text` section of a config."""

from pydantic import Field

from mtd_tf.core.section import Section

BAGS = ("bag", "bag_wide", "bag_deep", "bag_gated", "bag_skip")
ON_WORDS = (*BAGS, "word_mlp", "attention", "cnn", "cnn_deep", "cnn_wide", "rnn", "lstm", "gru")
NGRAMS = "ngrams"
"""The default: linear in the character n-grams that a text holds."""
STRETCH = "stretch"
"""The default where harmless text may be added: the sum over a text's most suspicious stretch."""
ARCHITECTURES = (*ON_WORDS, NGRAMS, STRETCH)

MAX_CHARACTERS = 2_000_000
"""The longest text that is read, or accepted by an export."""
PASSAGE = 20_000
"""The most characters of a text in which a search looks for edits, unless it can try them all."""
MAX_EDITS = 100
"""The largest budget."""


class TextSettings(Section):
    """How texts are read and encoded."""

    column: str | None = None
    """The column that holds the text. Unset: worked out from the names and the cells."""
    leave_out_over: int = Field(default=MAX_CHARACTERS, ge=1, le=MAX_CHARACTERS)
    """Training and audits leave out labelled texts of more characters, unless those are over 5% of the rows."""
    ngrams: int = Field(default=100_000, ge=10, le=2_000_000)
    """`ngrams` members know at most this many n-grams, the commonest in the training data."""
    longest: int = Field(default=8, ge=5, le=8)
    """The longest n-gram. Those over 5 lie inside a word, and those over 6 are also recognised with a typo."""
    spaces: bool = False
    """Whether `ngrams` members see spaces and punctuation, so that spacing can fool them. Unset: a trial decides."""
    places: int | None = Field(default=8, ge=1)
    """Hardening `ngrams` tries every letter at this many places of a text, and this many swaps. Unset: all."""
    vocabulary: int = Field(default=20_000, ge=10, le=200_000)
    """The other members know at most this many words, the commonest in the training data."""
    min_count: int = Field(default=3, ge=1)
    """A word or n-gram must be in this many training texts to be known."""
    width: int = Field(default=16, ge=4, le=1024)
    """Numbers per word."""
    length: int | None = Field(default=None, ge=4, le=4096)
    """Word positions. Longer texts wrap round and lose nothing. Unset: enough for 99% of texts, up to 256."""
    sparsity: float = Field(default=12.0, ge=0)
    """How strongly training pushes words to mean nothing. Such words are of no use to an attacker."""
