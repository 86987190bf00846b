"""The `text` section of a config."""

from mtd_tf.section import Section

ARCHITECTURES: tuple[str, ...] = ()


class TextSettings(Section):
    """How texts are read and encoded."""
