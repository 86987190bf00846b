"""The attack under a physical threat: the worst views, a sticker on those, and then the pixel budget."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mtd_tf.attacks.base import EFFORTS, Attack, Batch, Effort, Knowledge, Stage
from mtd_tf.attacks.goal import Best, Goal
from mtd_tf.attacks.query.label_only import LabelOnly
from mtd_tf.attacks.query.random_search import Noise, Square
from mtd_tf.attacks.target import Target
from mtd_tf.modalities.image.physical.sticker_search import StickerSearch
from mtd_tf.modalities.image.physical.threat import PhysicalThreat
from mtd_tf.modalities.image.physical.view_search import worst_views

_PIXEL_QUERIES = 4
"""In units of the effort's queries."""


@dataclass(frozen=True, kw_only=True)
class Physical(Attack):
    """Searches an image's views. Where the model holds, it adds a sticker and then the usual attacks on the pixel
    budget, to the worst views and to the clean image. It uses gradients where there are any.

    Args:
        effort: Sets the size of the grid, the number of views to go on from, and the steps.
    """

    name = "physical"
    needs_gradients = False
    is_repeatable = True
    role = "staged"
    effort: Effort = EFFORTS["standard"]

    @classmethod
    def at_effort(cls, effort: Effort) -> Self:
        return cls(effort=effort)

    def knowledge(self, target: Target) -> Knowledge:
        return "everything" if target.members else "queries"

    def obstacle(self, target: Target) -> str | None:
        is_physical = isinstance(target.threat, PhysicalThreat)
        return (
            None if is_physical else "it is for a threat with a sticker, a turn or another view of an image"
        )

    def propose(self, target: Target, batch: Batch, rng: np.random.Generator) -> np.ndarray:
        threat, x, goal = target.threat, batch.x, batch.goal
        assert isinstance(threat, PhysicalThreat)
        best = Best(x, target.score(x, goal))
        starts = [np.zeros((len(x), len(threat.views.columns)), np.float32)]
        if threat.views.kinds:
            found = worst_views(target, threat, x, goal, self.effort.queries, rng)
            seen = threat.recorded(x, found[0])
            best.offer(np.arange(len(x)), seen, target.score(seen, goal))
            starts = [found[0]] if target.is_costly else [*found[: 1 + self.effort.rivals // 3], *starts]
        for number, parameters in enumerate(starts if threat.sticker or threat.pixels else ()):
            rows = best.standing
            for earlier in starts[:number]:
                rows = rows[(earlier[rows] != parameters[rows]).any(axis=1)]
            if len(rows):
                aim = goal.take(rows)
                changed = self._finished(target, threat, threat.recorded(x[rows], parameters[rows]), aim, rng)
                best.offer(rows, changed, target.score(changed, aim))
        return best.x

    def _finished(
        self, target: Target, threat: PhysicalThreat, seen: np.ndarray, goal: Goal, rng: np.random.Generator
    ) -> np.ndarray:
        if threat.sticker:
            search = StickerSearch(threat.sticker, threat.value_range, self.effort, threat.shape)
            seen = search.run(replace(target, threat=threat.surface), seen, goal, rng).on(seen)
        if threat.pixels is None:
            return seen
        return self._with_pixel_budget(replace(target, threat=threat.pixels), seen, goal, rng)

    def _with_pixel_budget(
        self, target: Target, seen: np.ndarray, goal: Goal, rng: np.random.Generator
    ) -> np.ndarray:
        # These import the catalog, which imports this attack.
        from mtd_tf.measuring import plans
        from mtd_tf.measuring.scoreboard import Scoreboard, attacked

        steps = _PIXEL_QUERIES * self.effort.queries
        by_queries = Square(steps=steps) if target.has_scores else LabelOnly(steps=steps, warm=True)
        stages = plans.white_box_attacks(target, self.effort) if target.has_gradients else [Stage(by_queries)]
        return attacked(Scoreboard(target, seen, goal, rng), [Stage(Noise()), *stages]).best.x
