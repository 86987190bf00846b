"""Names that the command line needs before TensorFlow is loaded."""

AIMS = ("one", "four", "redrawn", "pool")
