"""Attacks on the training data."""
