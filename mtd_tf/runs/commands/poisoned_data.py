"""Poisoning a run's training data, and what its members then answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.poisoning.collision import Collider, Poisons
from mtd_tf.attacks.poisoning.flipping import flipped
from mtd_tf.attacks.poisoning.settings import PoisoningSettings
from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import bar, log
from mtd_tf.data.splits import joined
from mtd_tf.modalities.image.threat import PixelThreat
from mtd_tf.runs.commands.twins import Twins

_POISON_SHARE, _POISON_LIMITS = 0.02, (5, 50)
_BUDGET = 3
# Beyond this an image may no longer look like its label.
_MOST_PIXEL_CHANGE = 0.3


@dataclass(frozen=True)
class Trial:
    logits: np.ndarray
    """Those of each member's twin, (members, test rows, classes)."""
    facts: dict[str, Any]
    targets: np.ndarray | None = None
    """The test rows that the attacker is after."""
    wanted: np.ndarray | None = None

    @property
    def labels(self) -> np.ndarray:
        """What each twin answers, (test rows, members)."""
        return self.logits.argmax(axis=-1).T


def flip_labels(twins: Twins, share: float, *, randomly: bool, slots: Sequence[int] | None = None) -> Trial:
    """The validation split comes from the same file, so it is flipped too."""
    dataset, rng = twins.dataset, np.random.default_rng(0)
    log.info("Training twins with %.3g%% of the labels flipped", 100 * share)
    train, validation = (
        flipped(rows, len(dataset.classes), share, rng, randomly=randomly)
        for rows in (dataset.train, dataset.validation)
    )
    facts = {"share": share, "poisoned_rows": int((train.y != dataset.train.y).sum())}
    return Trial(twins.poisoned_logits(train, validation, slots=slots), facts)


def collide(twins: Twins, settings: PoisoningSettings) -> Trial:
    """The attacker holds the weights, and the members retrain their last layer: the setting in which Shafahi et
    al. found the attack strongest."""
    dataset, rng = twins.dataset, np.random.default_rng(0)
    train = dataset.train
    usual, budget = twins.target.threat, settings.budget or _BUDGET
    if settings.budget is None and isinstance(usual, PixelThreat) and usual.geometry.per_value:
        budget = float(np.clip(_MOST_PIXEL_CHANGE / usual.epsilon, 1, _BUDGET))
    threat = usual.scaled(budget)
    if threat is None:
        raise InputError(f"A poisoning.budget of {budget:g} allows no change. Raise it.")
    targets, wanted = _aims(twins, settings.targets, rng)
    each = settings.poisons or int(np.clip(_POISON_SHARE * len(train), *_POISON_LIMITS))
    log.info("Crafting %d poisons for each of %d targets", each, len(targets))
    collider = Collider(twins.pool.members, threat, twins.test.x)
    made: list[Poisons] = []
    with bar("Crafting") as show:
        for row, label in zip(targets, wanted, strict=True):
            aim = inputs.take(twins.test.x, slice(row, row + 1))
            made.append(collider.poisons(aim, train.take(train.y == label), each, settings.steps, rng))
            show(len(made) / len(targets))
    facts = {
        "targets": len(targets),
        "poisoned_rows": each * len(targets),
        "threat": threat.describe(),
        "distance_left": float(np.mean([poisons.distance_left for poisons in made])),
    }
    log.info("Retraining the last layers on the poisoned data")
    poisoned = joined([train, *(poisons.rows for poisons in made)])
    return Trial(twins.poisoned_logits(poisoned, dataset.validation, warm=True), facts, targets, wanted)


def _aims(twins: Twins, count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Random counted rows that most members get right, and for each the likeliest wrong class that has rows."""
    test, pool = twins.test, twins.target
    is_right = (twins.clean == test.y[:, None]).mean(axis=1) > 0.5
    right = np.flatnonzero(is_right & pool.threat.attackers(test.y))
    if not len(right):
        raise InputError("The clean pool gets no test input right, so a collision has nothing to spoil.")
    targets = np.sort(rng.permutation(right)[:count])
    chosen = test.take(targets)
    logits = pool.run(chosen.x)[1]
    logits[..., np.bincount(twins.dataset.train.y, minlength=pool.classes) == 0] = -1e30
    return targets, Goal(chosen.y, pool.classes).rivals(logits)[0]
