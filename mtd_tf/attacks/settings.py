"""The attacks' settings, which the command line needs before TensorFlow is loaded."""

from typing import Literal

from pydantic import Field

from mtd_tf.core.section import Section

AIMS = ("one", "four", "redrawn", "pool")


AttackName = Literal["flip", "flip-random", "collision"]
POISONING_ATTACKS: tuple[AttackName, ...] = ("flip", "flip-random", "collision")


class PoisoningSettings(Section):
    """What `mtd-tf poison` tries."""

    attacks: list[AttackName] = Field(default=list(POISONING_ATTACKS), min_length=1)
    """`flip` moves labels to the next class, `flip-random` to any other; `collision` keeps labels true."""
    share: float = Field(default=0.5, gt=0, le=1)
    """The share of labels that are flipped."""
    targets: int = Field(default=10, ge=1, le=1000)
    """For `collision`: how many test inputs the attacker wants misread."""
    poisons: int | None = Field(default=None, ge=1, le=2000)
    """For `collision`: rows added for each target. Unset: 2% of the training data, from 5 to 50."""
    budget: float | None = Field(default=None, gt=0, le=100)
    """For `collision`: how far a poison may be from a real row, as a multiple of the threat's budget. Unset: 3,
    or less if that would move pixels by over 0.3 of their range."""
    steps: int = Field(default=40, ge=1, le=10_000)
    """For `collision`: steps of the search, or for text the edits tried at each step."""
