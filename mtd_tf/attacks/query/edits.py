"""A beam search over a threat's edits: word swaps and typos in text, single columns in a table."""

from dataclasses import dataclass

import numpy as np

from mtd_tf.attacks.base import Attack, Batch, Knowledge
from mtd_tf.attacks.discrete_search import DiscreteSearch
from mtd_tf.attacks.gradient.search import Loss
from mtd_tf.attacks.target import Target
from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs
from mtd_tf.threats.base import EditGuide, EditThreat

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
        return None if isinstance(target.threat, EditThreat) else "it is for text and tables"

    def title(self, target: Target) -> str:
        return f"{super().title(target)}-{self.candidates}" + ("-from-best" if self.warm else "")

    def propose(self, target: Target, batch: Batch, rng: np.random.Generator) -> Inputs:
        threat = target.threat
        assert isinstance(threat, EditThreat)
        beam, owners = batch.best if self.warm else batch.x, np.arange(len(batch.goal))
        search = DiscreteSearch(target, batch.goal, beam)
        patience = _MOST_STALLS if self.warm else np.inf
        for _, rows in search.rounds(threat.depth + self.extra_steps, patience=patience):
            if not (stands := np.isin(owners, rows)).any():
                break
            beam, part = inputs.take(beam, stands), batch.take(owners[stands])
            guide = _guide(target, beam, part) if target.members else None
            found, parents = threat.edits(part.x, beam, most=self.candidates, rng=rng, guide=guide)
            if not len(owners := owners[stands][parents]):
                break
            kept = search.offer(owners, found).best(self.beam)
            beam, owners = inputs.take(found, kept), owners[kept]
        return search.result()


def _guide(target: Target, current: Inputs, batch: Batch) -> EditGuide:
    weights = Loss(batch.goal).weigh(target.run(current)[1])[0]
    return EditGuide([member.model for member in target.members], weights, *batch.goal.sides())
