"""The `mtd-tf` command. It parses and prints; the work is in `mtd_tf.runs`."""
