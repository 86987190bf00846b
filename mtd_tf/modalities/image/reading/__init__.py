"""From image files to pixels, in Python and in an export's graph."""
