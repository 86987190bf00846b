"""Tree ensembles as arrays: reading them from their libraries, and finding their worst case."""
