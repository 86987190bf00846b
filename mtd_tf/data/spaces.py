"""White space in a graph, as Python's `str.strip` knows it. TensorFlow's own `strip` knows only ASCII."""

import tensorflow as tf

SPACES = r"[\t-\r\x1c-\x1f\x85\p{Z}]+"


def trimmed(strings: tf.Tensor) -> tf.Tensor:
    """Each string without the white space around it."""
    return tf.strings.regex_replace(strings, f"^{SPACES}|{SPACES}$", "")
