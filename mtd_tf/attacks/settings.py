"""The attacks' settings, which the command line needs before TensorFlow is loaded."""

from collections.abc import Iterable
from importlib.metadata import entry_points
from typing import Literal

from pydantic import Field

from mtd_tf.core.errors import InputError, suggest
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


BUILT_IN = (
    *("apgd", "bim", "columns", "cw", "differences", "disguise", "edits", "every-edit", "few-pixels", "fgsm"),
    *("generator", "jsma", "label-only", "local-search", "noise", "per-byte", "pgd", "physical", "smooth"),
    *("smoothed-gradients", "square", "transfer", "transfer-own-keys", "vote"),
)
_PLUGIN_GROUPS = ("mtd_tf.attacks", "mtd_tf.modalities")
_OTHER_NAMES = {"igsm": "bim", "c&w": "cw", "carlini-wagner": "cw", "arc": "vote"}


def usual_name(name: str) -> str:
    name = name.lower().replace("_", "-")
    return _OTHER_NAMES.get(name, name)


def check_attack_names(names: Iterable[str]) -> None:
    """Refuses an unknown name early, unless an installed package may bring more attacks."""
    for name in map(usual_name, names):
        if name not in BUILT_IN and not any(entry_points(group=group) for group in _PLUGIN_GROUPS):
            raise InputError(f"Unknown attack {name!r}. {suggest(name, BUILT_IN)}")
