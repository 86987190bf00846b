"""Label flipping, after Biggio et al., "Support Vector Machines Under Adversarial Label Noise"."""

from dataclasses import replace

import numpy as np

from mtd_tf.data.splits import Split


def flipped(rows: Split, classes: int, share: float, rng: np.random.Generator, *, randomly: bool) -> Split:
    """Gives a random `share` of the rows the next class, or `randomly` any other.

    Random flips scatter, so with many classes the true one stays the commonest. Flips that agree do more harm.
    """
    chosen = rng.permutation(len(rows))[: round(share * len(rows))]
    y = rows.y.copy()
    y[chosen] = (y[chosen] + (rng.integers(1, classes, len(chosen)) if randomly else 1)) % classes
    return replace(rows, y=y)
