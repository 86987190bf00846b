"""The space that the papers attack tables and text in: scaled features, or embeddings."""

from __future__ import annotations

from collections.abc import Sequence

import keras
import numpy as np

from mtd_tf.attacks.member import Member
from mtd_tf.attacks.target import Target
from mtd_tf.defense.classifiers import as_tensors
from mtd_tf.inputs import Inputs
from mtd_tf.modalities.members import split_member
from mtd_tf.threats.box import BoxThreat

PAPER_EPSILON = 0.1


def behind_encoder(members: Sequence[keras.Model], k: int, x: Inputs) -> tuple[Target, np.ndarray] | None:
    """The members' bodies as a target, and `x` as they see it. `None` unless they share one encoder."""
    parts = list(filter(None, map(split_member, members)))
    if len(parts) < max(2, len(members)):
        return None
    features, *others = (np.asarray(encoder(as_tensors(x)), np.float32) for encoder, _ in parts)
    if not all(np.array_equal(features, other) for other in others):
        return None
    threat = BoxThreat(PAPER_EPSILON)
    return Target([Member(body, threat, features) for _, body in parts], k, threat), features
