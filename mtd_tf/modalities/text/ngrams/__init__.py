"""Members that read character n-grams, and the exact search of their edits."""
