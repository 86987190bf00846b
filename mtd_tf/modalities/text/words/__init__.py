"""Members that read word vectors."""
