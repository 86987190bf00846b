"""The kinds of data. Each folder's `__init__.py` describes one, without TensorFlow, and `parts.py` implements it."""
