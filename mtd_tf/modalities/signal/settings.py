"""The `signal` section of a config."""

from mtd_tf.section import Section

ARCHITECTURES: tuple[str, ...] = ()


class SignalSettings(Section):
    """How signals are read and encoded."""
