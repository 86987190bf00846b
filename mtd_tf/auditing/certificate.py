"""The poisoning certificate of a partitioned pool, as the report holds it."""

import numpy as np

from mtd_tf.auditing.sections import Certificate
from mtd_tf.defense.vote_rule import VoteRule


def certificate(logits: np.ndarray, y: np.ndarray, rule: VoteRule, unit: str) -> Certificate:
    """From every member's logits on clean inputs. `unit` is what a partition is made of: sample or source."""
    radius = rule.radius(logits, y)
    return {
        "unit": unit,
        "samples": len(y),
        "curve": [
            {
                "poisoned": poisoned,
                "full_vote": float((radius >= poisoned).mean()),
                "random_vote": float(rule.guaranteed_chance(logits, y, poisoned).mean()),
            }
            for poisoned in range((len(logits) + 1) // 2 + 1)
        ],
        "radius": radius.tolist(),
    }
