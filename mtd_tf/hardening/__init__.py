"""Hardening a network inside Keras's own `fit`."""
