"""The `text` section of a config."""

from pydantic import Field

from mtd_tf.core.section import Section

BAGS = ("bag", "bag_wide", "bag_deep", "bag_gated", "bag_skip")
"""The default pool."""
ARCHITECTURES = (*BAGS, "word_mlp", "attention", "cnn", "cnn_deep", "cnn_wide", "rnn", "lstm", "gru")

MAX_CHARACTERS = 20_000
"""The longest text that is read, or accepted by an export."""
MAX_EDITS = 100
"""The largest budget."""


class TextSettings(Section):
    """How texts are read and encoded."""

    column: str | None = None
    """The column that holds the text. Unset: worked out from the names and the cells."""
    vocabulary: int = Field(default=20_000, ge=10, le=200_000)
    """Members know at most this many words, the commonest in the training data."""
    min_count: int = Field(default=3, ge=1)
    """A word must be in this many training texts to be known."""
    width: int = Field(default=16, ge=4, le=1024)
    """Numbers per word."""
    length: int | None = Field(default=None, ge=4, le=4096)
    """Word positions. Longer texts wrap round and lose nothing. Unset: enough for 99% of texts, up to 256."""
    sparsity: float = Field(default=12.0, ge=0)
    """How strongly training pushes words to mean nothing. Such words are of no use to an attacker."""
