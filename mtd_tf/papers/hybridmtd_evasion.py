"""HybridMTD's five attacks on inputs: as the paper aims them, and as an adaptive attacker would."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mtd_tf.attacks.base import AimedAttack, Attack
from mtd_tf.attacks.effort import EFFORTS
from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.gradient.carlini_wagner import CarliniWagner
from mtd_tf.attacks.gradient.jsma import JSMA
from mtd_tf.attacks.gradient.pgd import BIM, FGSM, PGD
from mtd_tf.attacks.query.label_only import LabelOnly
from mtd_tf.attacks.score import Best
from mtd_tf.attacks.target import Target
from mtd_tf.auditing.checks.self_checks import attacked
from mtd_tf.measuring import plans
from mtd_tf.measuring.scoreboard import Scoreboard

Answers = dict[str, np.ndarray]
"""For each defense, its members' labels on the inputs that were sent to it."""

_EFFORT = EFFORTS["quick"]


@dataclass(frozen=True)
class Size:
    samples: int
    unbounded_samples: int
    """For JSMA and Carlini-Wagner."""
    draws: int
    """How many sets of four members the attacker tries, each on a share of the inputs."""
    steps: int
    searches: int


class Evasion:
    """Attacks `x`, in the space that `defenses` take. Those are "single", "mtd" and "hybrid"."""

    def __init__(self, defenses: dict[str, Target], x: np.ndarray, y: np.ndarray, size: Size) -> None:
        self.defenses, self.x, self.size = defenses, x, size
        self.pool = defenses["hybrid"]
        self.goal, self.rng = Goal(y, self.pool.classes), np.random.default_rng(0)

    def white_box(self, name: str) -> tuple[Answers, Answers]:
        """The paper's attacker aims at four members, and at the single model itself."""
        steps, features = self.size.steps, self.x[0].size
        attack: AimedAttack = {
            "fgsm": FGSM(),
            "bim": BIM(steps=steps, stop_early=False),
            "jsma": JSMA(gamma=min(0.15, 6 * steps / features)),
            "cw": CarliniWagner(steps=2 * steps, searches=self.size.searches),
        }[name]
        shares = np.array_split(np.arange(len(self.goal)), self.size.draws)
        members = np.tile(np.arange(self.pool.n), (len(shares), 1))
        fours = np.random.default_rng(0).permuted(members, axis=1)[:, :4]
        aimed = [replace(attack, aim="four", members=tuple(sorted(four))) for four in fours.tolist()]
        proposals = [self._proposed(one, self.pool, rows) for one, rows in zip(aimed, shares, strict=True)]
        at_four = np.concatenate(proposals)
        sent = {"single": self._proposed(attack, self.defenses["single"]), "mtd": at_four, "hybrid": at_four}
        if isinstance(attack, JSMA):
            attack = replace(attack, gamma=2 * attack.gamma)
        further = self._audited + ([] if attack.bounded else [self._proposed(attack, self.pool)])
        return self._answers(sent, lambda defense: further)

    def transfer(self, surrogates: Target) -> tuple[Answers, Answers]:
        """Neither attacker has the weights. The adaptive one also runs longer, and may query."""
        usual = self._proposed(BIM(steps=self.size.steps, stop_early=False), surrogates)
        longer = self._proposed(PGD(steps=2 * self.size.steps, stop_early=False), surrogates)

        def queried(defense: Target) -> list[np.ndarray]:
            board = self._board(defense, [usual, longer])
            board.run(LabelOnly(steps=5 * self.size.steps))
            return [board.best.x]

        return self._answers(dict.fromkeys(self.defenses, usual), queried)

    @cached_property
    def _audited(self) -> list[np.ndarray]:
        """What the quick audit's adaptive attacks find against each defense, within the budget."""
        found: list[np.ndarray] = []
        for defense in reversed(self.defenses.values()):
            stages = [*plans.short_attacks(defense, _EFFORT), *plans.long_attacks(defense, _EFFORT)]
            found.append(attacked(self._board(defense, found), stages).best.x)
        return found

    def _board(self, defense: Target, found: Sequence[np.ndarray]) -> Scoreboard:
        board = Scoreboard(defense, self.x, self.goal, self.rng)
        for candidates in found:
            board.submit_all(candidates)
        return board

    def _proposed(self, attack: Attack, target: Target, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        return self._board(target, []).run_on(attack, np.arange(len(self.goal))[rows]).x_adv

    def _answers(
        self, sent: dict[str, np.ndarray], further: Callable[[Target], list[np.ndarray]]
    ) -> tuple[Answers, Answers]:
        """On what the paper's attacker sent; and on the worst, for each input, of that and the `further` ones."""
        paper, adaptive = {}, {}
        for name, defense in self.defenses.items():
            worst = Best(self.x)
            for candidates in (self.x, sent[name], *further(defense)):
                worst.offer(np.arange(len(self.goal)), candidates, defense.score(candidates, self.goal))
            paper[name], adaptive[name] = defense.labels(sent[name]), defense.labels(worst.x)
        return paper, adaptive
