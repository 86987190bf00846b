"""How hard an audit attacks, and one step of its plan."""

from __future__ import annotations

from dataclasses import dataclass, replace

from mtd_tf.attacks.base import Attack
from mtd_tf.core.inputs import Inputs, columns

_LARGE_INPUT = 96 * 96 * 3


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
        if sum(column[:1].size for column in columns(x)) < _LARGE_INPUT:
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
