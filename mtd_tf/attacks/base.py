"""What every attack is given, what it gives back, and how hard an audit runs it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

import numpy as np

from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.settings import AIMS
from mtd_tf.attacks.target import Target
from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError, suggest
from mtd_tf.core.inputs import Inputs

Knowledge = Literal["data", "queries", "everything"]
Role = Literal["climb", "search", "exact", "staged", "extra"]
_LARGE_INPUT = 96 * 96 * 3


@dataclass(frozen=True)
class Batch:
    x: Inputs
    goal: Goal
    best: Inputs
    """The most harmful inputs found so far, which an attack may start from."""

    def take(self, rows: np.ndarray | slice) -> Batch:
        return Batch(inputs.take(self.x, rows), self.goal.take(rows), inputs.take(self.best, rows))


@dataclass(frozen=True, kw_only=True)
class Attack(ABC):
    """Proposes one raw input per row. It never scores itself.

    Args:
        targeted: Aim for a chosen wrong class, not for any.
        target_class: That class's number. `None`: a random wrong class for each input.
    """

    name: ClassVar[str]
    bounded: ClassVar[bool] = True
    """Whether its proposals stay within the threat's budget."""
    needs_gradients: ClassVar[bool] = True
    is_repeatable: ClassVar[bool] = False
    """Whether a second run on the same inputs would propose the same."""
    in_every_audit: ClassVar[bool] = False
    """Whether every audit runs it with its defaults, after the planned attacks."""
    role: ClassVar[Role | None] = None
    """For an attack on one kind of data, its place in an audit: a further long `"climb"`, a `"search"` in place
    of the long `edits`, an `"exact"` search in place of all adaptive attacks, or an `"extra"` one after them.
    A `"staged"` one is the whole search of a `StagedThreat`."""

    targeted: bool = False
    target_class: int | None = None

    @classmethod
    def at_effort(cls, effort: Effort) -> Self:
        """The attack as an audit runs it in its `role`."""
        return cls()

    def is_worthwhile(self, target: Target) -> bool:
        """Whether an audit gains by running it in its `role`, given that it can run."""
        return True

    def knowledge(self, target: Target) -> Knowledge:
        return "everything"

    def obstacle(self, target: Target) -> str | None:
        """Why the attack cannot run on `target`, if it cannot."""
        if self.needs_gradients and not target.has_gradients:
            return "it needs gradients with respect to the input"
        return None

    def title(self, target: Target) -> str:
        return self.name + ("-targeted" if self.targeted else "")

    def queries(self) -> int | None:
        """For a query attack: how many it sends per input, at most."""
        return None

    def goal_for(self, goal: Goal, rng: np.random.Generator) -> Goal:
        if not self.targeted or goal.wanted is not None:
            return goal
        wanted = (goal.y + rng.integers(1, goal.classes, len(goal))) % goal.classes
        if self.target_class is not None:
            if not 0 <= self.target_class < goal.classes:
                raise InputError(
                    f"`target_class` must be from 0 to {goal.classes - 1}. Received: {self.target_class}"
                )
            wanted = np.full(len(goal), self.target_class)
        return replace(goal, wanted=wanted)

    def prepared(self, target: Target, whole: Batch, rng: np.random.Generator) -> Attack:
        """The attack with whatever it settles once for all batches."""
        return self

    @abstractmethod
    def propose(self, target: Target, batch: Batch, rng: np.random.Generator) -> Inputs: ...


@dataclass(frozen=True, kw_only=True)
class AimedAttack(Attack):
    """An attack of the papers, which may aim at part of the pool.

    Args:
        aim: `"one"` member, `"four"` at once as in HybridMTD, a member `"redrawn"` at every step as in the XOR
            paper, or the whole `"pool"`.
        members: The members' places, for `"one"` and `"four"`. `None`: the first, or four at random.
    """

    aim: str = "pool"
    members: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if self.aim not in AIMS:
            raise InputError(f"Unknown aim {self.aim!r}. {suggest(self.aim, AIMS)}")

    def title(self, target: Target) -> str:
        return super().title(target) + ("" if self.aim == "pool" or target.n == 1 else f"-at-{self.aim}")

    def prepared(self, target: Target, whole: Batch, rng: np.random.Generator) -> AimedAttack:
        if self.members is not None:
            if not self.members or not set(self.members) <= set(range(target.n)):
                raise InputError(
                    f"`members` must be places from 0 to {target.n - 1}. Received: {self.members}"
                )
            return self
        chosen = {"one": [0], "four": sorted(rng.permutation(target.n)[:4].tolist())}
        return replace(self, members=tuple(chosen.get(self.aim, range(target.n))))

    def aimed(self, rng: np.random.Generator) -> list[int]:
        """The places of the members that the next step aims at."""
        assert self.members is not None
        return [int(rng.choice(self.members))] if self.aim == "redrawn" else list(self.members)


@dataclass(frozen=True)
class Effort:
    steps: int
    """Of the long climbs. The short ones, which every input gets, take a third as many."""
    rivals: int
    queries: int
    patience: float | None
    """See `Scoreboard.run`. `None`: every attack goes to every input that still stands."""
    surrogates: int
    surrogate_updates: int
    side_rows: int
    """Inputs for the curve, the self-checks and the transfer table."""
    unbounded_rows: int
    """Inputs for JSMA, Carlini-Wagner and the generator."""

    attack_every_survivor: bool = True
    """Whether the first long attacks go to every input that still stands."""

    trusts_gradients: bool = True
    """Whether further climbs may give up on an input where the gradient promises far too little."""

    black_box_first: bool = True
    """Whether the attackers without the weights get separate figures. If not, they go last, to what is left."""

    def for_inputs(self, x: Inputs) -> Effort:
        """On large images, the side figures and the surrogates shrink. The bounded attacks on the weights do not."""
        if sum(column[:1].size for column in inputs.columns(x)) < _LARGE_INPUT:
            return self
        return replace(
            self,
            side_rows=self.side_rows // 8,
            surrogate_updates=self.surrogate_updates // 8,
            unbounded_rows=0,
            black_box_first=False,
        )

    def escalated(self) -> Effort:
        return replace(
            self,
            steps=2 * self.steps,
            rivals=9,
            queries=4 * self.queries,
            patience=self.patience and 2 * self.patience,
            trusts_gradients=False,
        )


EFFORTS = {
    "quick": Effort(24, 1, 100, 0.05, 1, 150, 48, 0, attack_every_survivor=False),
    "standard": Effort(45, 3, 400, 0.1, 2, 300, 64, 32),
    "thorough": Effort(90, 9, 1500, None, 4, 800, 128, 64, trusts_gradients=False),
}


@dataclass(frozen=True)
class Stage:
    attack: Attack
    patience: float | None = None
    """`None`: every input that still stands is attacked."""
