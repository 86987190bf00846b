"""Attacks that follow gradients: the model's own, or a surrogate's."""
