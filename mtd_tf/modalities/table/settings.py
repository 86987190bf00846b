"""The `table` section of a config."""

from mtd_tf.section import Section

ARCHITECTURES: tuple[str, ...] = ()


class TableSettings(Section):
    """How tables are read and encoded."""
