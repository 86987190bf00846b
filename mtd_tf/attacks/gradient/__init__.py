"""Attacks that follow gradients: the model's, or a surrogate's."""
