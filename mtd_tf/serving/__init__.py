"""Signatures, and publishing versions for TF Serving."""
