"""Text: one string per input."""
