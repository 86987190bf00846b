"""The kinds of data. Each folder holds a reader, an encoder, architectures, a threat and signatures.

A folder's `settings.py` imports no TensorFlow, so that a config can be checked without it.
"""
