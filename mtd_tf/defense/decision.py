"""What is fitted on validation data after training: the threshold, the flag's margin and the calibration."""

import numpy as np
import tensorflow as tf

from mtd_tf.core.section import Section
from mtd_tf.defense.classifiers import labels_of, logits_of
from mtd_tf.defense.vote_rule import VoteRule

NEAR_TIE = 1e-4
"""Logits that are closer than this may swap places in another batch or on another machine."""


class Reading(Section):
    """How one member's output becomes the logits that it votes with."""

    takes_log: bool = False
    """Whether the output is probabilities that no softmax at its end accounts for."""
    scale: float = 1.0
    """The inverse of its temperature."""
    benign: int | None = None
    offset: float = 0.0
    """Added to the scaled logit of the `benign` class."""

    def logits(self, scores: tf.Tensor) -> tf.Tensor:
        logits = logits_of(scores)
        logits = self.scale * (tf.math.log(logits + 1e-30) if self.takes_log else logits)
        return logits + np.float32(self.offset) * (np.arange(logits.shape[-1]) == self.benign)

    def labels(self, scores: tf.Tensor) -> tf.Tensor:
        """Without a threshold nothing fitted touches the label, which a partitioned pool's certificate needs."""
        return labels_of(scores if self.benign is None else self.logits(scores))


class Decision(Section):
    """The fitted values, and what they were fitted for."""

    k: int
    false_alarms: float | None = None
    review: float | None = None
    readings: tuple[Reading, ...]
    margin: float | None = None
    slope: float
    biases: tuple[float, ...]

    @property
    def rule(self) -> VoteRule:
        return VoteRule(self.k, self.margin, self.slope, self.biases)
