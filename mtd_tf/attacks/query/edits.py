"""A beam search over a threat's edits: word swaps and typos in text, single columns in a table."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mtd_tf.attacks.base import Attack, Batch, Knowledge
from mtd_tf.attacks.goal import Best
from mtd_tf.attacks.gradient.search import Loss
from mtd_tf.attacks.target import Target
from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs
from mtd_tf.threats.base import EditGuide

_MOST_STALLS = 2


@dataclass(frozen=True, kw_only=True)
class EditSearch(Attack):
    """After Ebrahimi et al., "HotFlip: White-Box Adversarial Examples for Text Classification". Gradients only
    rank the edits; every candidate is then scored from its raw form, on the real members. Without members,
    the edits are drawn at random.

    Args:
        candidates: Edits scored for each input in the beam, at each step.
        beam: Inputs kept for each row between steps.
        extra_steps: Steps beyond those that spend the budget, each of which may replace an earlier edit.
        warm: Start from the best input so far, and leave a row after two steps in a row with no progress.
    """

    name = "edits"
    needs_gradients = False
    candidates: int = 32
    beam: int = 2
    extra_steps: int = 1
    warm: bool = False

    def knowledge(self, target: Target) -> Knowledge:
        return "everything" if target.members else "queries"

    def obstacle(self, target: Target) -> str | None:
        return None if hasattr(target.threat, "edits") else "it is for text and tables"

    def title(self, target: Target) -> str:
        return f"{super().title(target)}-{self.candidates}" + "-from-best" * self.warm

    def propose(self, target: Target, batch: Batch, rng: np.random.Generator) -> Inputs:
        threat: Any = target.threat
        beam, owners = batch.best if self.warm else batch.x, np.arange(len(batch.goal))
        best = Best(beam, target.score(beam, batch.goal))
        stalls = np.zeros(len(owners), int)
        for _ in range(threat.depth + self.extra_steps):
            stands = (best.chance[owners] > 0) & ((stalls[owners] < _MOST_STALLS) | (not self.warm))
            beam, owners = inputs.take(beam, stands), owners[stands]
            if not len(owners):
                break
            guide = _guide(target, beam, batch.take(owners)) if target.members else None
            found, parents = threat.edits(
                inputs.take(batch.x, owners), beam, most=self.candidates, rng=rng, guide=guide
            )
            if not len(parents):
                break
            owners = owners[parents]
            verdict = target.score(found, batch.goal.take(owners))
            ranked = np.lexsort((verdict.gap, verdict.chance, owners))
            rank = np.arange(len(ranked)) - np.searchsorted(owners[ranked], owners[ranked])
            top, kept = ranked[rank == 0], ranked[rank < self.beam]
            stalls[owners[top]] = np.where(
                best.offer(owners[top], inputs.take(found, top), verdict.take(top)),
                0,
                stalls[owners[top]] + 1,
            )
            beam, owners = inputs.take(found, kept), owners[kept]
        return best.x


def _guide(target: Target, current: Inputs, batch: Batch) -> EditGuide:
    weights = Loss(batch.goal).weigh(target.run(current)[1])[0]
    return EditGuide([member.model for member in target.members], weights, *batch.goal.sides())
