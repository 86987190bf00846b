"""Attacking a surrogate model, and sending the result to the real one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from mtd_tf.attacks.base import AimedAttack, Batch, Knowledge
from mtd_tf.attacks.gradient.pgd import PGD
from mtd_tf.attacks.gradient.search import is_keyed
from mtd_tf.attacks.query.edits import EditSearch
from mtd_tf.attacks.target import Target
from mtd_tf.core.inputs import Inputs
from mtd_tf.threats.base import StagedThreat


@dataclass(frozen=True, kw_only=True)
class Transfer(AimedAttack):
    """Papernot et al., "Transferability in Machine Learning". PGD, or the edit search, on surrogates that the
    attacker trained on the same data. `aim` chooses among the surrogates.

    Args:
        surrogates: Gives them, from whether they should have keys. The audit fills this in where it has
            training data.
        steps: Steps of the attack on them.
    """

    name = "transfer"
    needs_gradients = False
    keyed: ClassVar[bool] = False
    surrogates: Callable[[bool], Target] | None = None
    steps: int = 20

    def knowledge(self, target: Target) -> Knowledge:
        return "data"

    def obstacle(self, target: Target) -> str | None:
        if isinstance(target.threat, StagedThreat):
            return "it does not search this kind of threat"
        return "there is no training data to train surrogates on" if self.surrogates is None else None

    def _surrogate(self, target: Target) -> Target:
        assert self.surrogates is not None
        return replace(self.surrogates(self.keyed), threat=target.threat)

    def prepared(self, target: Target, whole: Batch, rng: np.random.Generator) -> AimedAttack:
        return super().prepared(self._surrogate(target), whole, rng)

    def propose(self, target: Target, batch: Batch, rng: np.random.Generator) -> Inputs:
        surrogate, batch = self._surrogate(target), replace(batch, best=batch.x)
        if surrogate.has_gradients:
            attack = PGD(steps=self.steps, aim=self.aim, members=self.members, stop_early=False)
            return attack.propose(surrogate, batch, rng)
        # With one voter, the search goes on until every surrogate is fooled.
        surrogate = surrogate.only(self.aimed(rng)).voting(1)
        return EditSearch(candidates=self.steps, beam=1).propose(surrogate, batch, rng)


@dataclass(frozen=True, kw_only=True)
class OwnKeys(Transfer):
    """Transfer from surrogates behind keys that the attacker made up. Only the trend of a key's table carries
    over to another key, and that trend is what PGD follows."""

    name = "transfer-own-keys"
    keyed = True

    def obstacle(self, target: Target) -> str | None:
        return super().obstacle(target) if is_keyed(target) else "no member is keyed"
