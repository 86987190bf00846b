"""Ratios to a peer, measured in one run. Start each from the checkout: `python -m benchmarks.NAME`."""

from mtd_tf.training.workers import quiet_tensorflow

quiet_tensorflow()
