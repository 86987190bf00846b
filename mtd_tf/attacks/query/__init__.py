"""Attacks that need only the model's answers or scores."""
