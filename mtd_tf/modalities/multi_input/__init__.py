"""Models of several arrays or of token ids, which attacks see as one matrix."""
