"""The poisoning certificate of a partitioned pool, as the report holds it."""

import numpy as np

from mtd_tf.auditing.sections import Certificate
from mtd_tf.defense.vote_rule import VoteRule


def certificate(
    logits: np.ndarray, y: np.ndarray, rule: VoteRule, unit: str, counted: np.ndarray
) -> Certificate:
    """From every member's logits on clean inputs. `unit` is what a partition is made of: sample or source.

    Every input gets a radius, and the curve is for the `counted` ones.
    """
    radius = rule.radius(logits, y)
    return {
        "unit": unit,
        "samples": int(counted.sum()),
        "curve": [
            {
                "poisoned": poisoned,
                "full_vote": float((radius >= poisoned)[counted].mean()),
                "random_vote": float(rule.guaranteed_chance(logits, y, poisoned)[counted].mean()),
            }
            for poisoned in range((len(logits) + 1) // 2 + 1)
        ],
        "radius": radius.tolist(),
    }
