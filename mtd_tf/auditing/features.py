"""The space that the papers attack tables and text in: scaled features, or embeddings."""

from collections.abc import Sequence
from itertools import zip_longest

import keras
import numpy as np

from mtd_tf.attacks.classifier import Classifier
from mtd_tf.attacks.target import Target
from mtd_tf.core.inputs import Inputs
from mtd_tf.defense.calibration import Reading
from mtd_tf.defense.classifiers import as_tensors
from mtd_tf.defense.member import as_member
from mtd_tf.defense.vote_rule import VoteRule
from mtd_tf.threats.box import BoxThreat

PAPER_EPSILON = 0.1


def behind_encoder(
    members: Sequence[keras.Model], rule: VoteRule, x: Inputs, readings: Sequence[Reading] = ()
) -> tuple[Target, np.ndarray] | None:
    """The members' bodies as a target, and `x` as they see it. `None` unless they share one encoder.

    `readings` carry a pool's threshold over to the bodies.
    """
    parts = list(filter(None, map(as_member, members)))
    if len(parts) < max(2, len(members)):
        return None
    features, *others = (np.asarray(part.encoder(as_tensors(x)), np.float32) for part in parts)
    if not all(np.array_equal(features, other) for other in others):
        return None
    threat = BoxThreat(PAPER_EPSILON)
    bodies = [
        Classifier(part.body, threat, features, reading) for part, reading in zip_longest(parts, readings)
    ]
    return Target(bodies, rule, threat), features
