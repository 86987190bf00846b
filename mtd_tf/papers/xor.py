"""The experiments of "Adversarial Attacks Neutralization via Data Set Randomization"."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from mtd_tf.attacks.base import Attack
from mtd_tf.attacks.classifier import Classifier
from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.gradient.apgd import APGD
from mtd_tf.attacks.gradient.carlini_wagner import CarliniWagner
from mtd_tf.attacks.gradient.generator import Generator
from mtd_tf.attacks.gradient.per_byte import PerByte
from mtd_tf.attacks.gradient.pgd import BIM, FGSM, PGD
from mtd_tf.attacks.target import Target
from mtd_tf.core.errors import InputError
from mtd_tf.defense.vote_rule import VoteRule
from mtd_tf.measuring.scoreboard import Scoreboard
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.runs.store.models import load_data, load_member, load_pool
from mtd_tf.training.parallel import Workers

_STEP = 0.01
GENERATORS = {"generator-64": 64, "generator-128": 128}


@dataclass(frozen=True)
class Size:
    samples: int
    generated: int
    steps: int
    """Of IGSM, PGD and the adaptive attack."""
    searches: int
    """Of Carlini-Wagner."""


def size_of(quick: bool, samples: int | None) -> Size:
    size = Size(20, 50, 30, 1) if quick else Size(200, 1000, 100, 5)
    return replace(size, samples=samples or size.samples)


def pool_settings(dataset: str, quick: bool) -> dict[str, Any]:
    if not quick:
        return {"pool.n": 12}
    # The paper's SGD learns little in so few steps.
    recipe = {"epochs": 2, "optimizer": "adamw", "learning_rate": 0.003, "batch_size": 32}
    return {"pool.n": 4, "data.limit": 3000, "training": recipe}


def adaptive_for(attack: str) -> list[str]:
    """The cells of the adaptive attacks that need no more freedom than this attack has."""
    return ["adaptive", "adaptive-unbounded"] if attack in ("cw", *GENERATORS) else ["adaptive"]


class _KeyBlind(Classifier):
    """The paper's attacker gets gradients, but knows of no key, and so takes XOR for the identity."""

    def to_search_space(self, encoded_gradients: Any) -> Any:
        assert self.view.slopes is not None
        return encoded_gradients[0] * float(np.abs(self.view.slopes).max())


class Study:
    """Cells are named `<attack>/<keys>`, where 0 keys is the model without the defense."""

    def __init__(self, name: str, folder: RunFolder, size: Size, workers: Workers) -> None:
        self.folder, self.config, self.size = folder, folder.config(), size
        if not self.config.pool.keyed or self.config.pool.n < 2:
            raise InputError("This paper needs a pool of at least 2 keyed members.")

    def cells(self, attacks: Sequence[str]) -> list[str]:
        names = [name for name in attacks if name not in ("clean", "generator")]
        names += GENERATORS if "generator" in attacks else []
        names += sorted({cell for name in names for cell in adaptive_for(name)})
        key_counts = range(0, self.config.pool.n + 1, 2)
        return ["clean", *(f"{name}/{keys}" for keys in key_counts for name in names)]

    @cached_property
    def _data(self) -> Any:
        return load_data(self.folder, self.config)

    @cached_property
    def _members(self) -> tuple[Target, Target, Target]:
        """The undefended model; the pool; the pool as the paper's attacker sees it."""
        x, undefended = self._data.test.x, self.folder.manifest().pool.undefended
        assert undefended is not None
        threat = self._data.modality.threat(self.config.threat, self._data.train.x)
        pool = load_pool(self.folder, self.config)
        blind = Target([_KeyBlind(member, threat, x) for member in pool.members], VoteRule(1), threat)
        return Target.of(load_member(self.folder, undefended), threat, x), Target.of(pool, threat, x), blind

    def measure(self, cell: str) -> dict[str, Any]:
        if cell == "clean":
            return self._clean()
        name, count = cell.split("/")
        keys, (undefended, *pools) = int(count), self._members
        informed, blind = (pool.only(range(keys)).voting(1) if keys else undefended for pool in pools)
        if name in GENERATORS:
            generator = Generator(epochs=GENERATORS[name], aim="redrawn")
            return self._success(generator, blind, self.size.generated)
        if name == "adaptive-unbounded":
            informed = replace(informed, threat=informed.threat.unbounded(self._data.test.x))
        if name.startswith("adaptive"):
            search = PerByte if keys else APGD
            return self._success(search(steps=self.size.steps), informed, self.size.samples)
        return self._success(self._attack(name), blind, self.size.samples)

    def _attack(self, name: str) -> Attack:
        assert self.config.threat.epsilon is not None
        steps, step_size = self.size.steps, _STEP / self.config.threat.epsilon
        return {
            "fgsm": FGSM(aim="redrawn"),
            "igsm": BIM(aim="redrawn", steps=steps, step_size=step_size),
            "pgd": PGD(aim="redrawn", steps=steps, step_size=step_size),
            "cw": CarliniWagner(aim="redrawn", steps=3 * steps // 5, searches=self.size.searches),
        }[name]

    def _success(self, attack: Attack, target: Target, samples: int) -> dict[str, Any]:
        """The exact chance that a random member gives the class that was chosen for an input."""
        test, rng = self._data.test.sample(samples), np.random.default_rng(0)
        wanted = (test.y + rng.integers(1, target.classes, len(test))) % target.classes
        board = Scoreboard(target, test.x, Goal(test.y, target.classes, wanted), rng)
        outcome = board.run_on(attack, np.arange(len(test)))
        right = target.labels(outcome.x_adv) == test.y[:, None]
        success, accuracy = float(outcome.success.mean()), float(right.mean())
        return {"success": success, "accuracy": accuracy, "samples": len(test)}

    def _clean(self) -> dict[str, Any]:
        (undefended, pool, _), validation = self._members, self._data.validation
        plain, keyed = (
            (side.labels(validation.x) == validation.y[:, None]).mean(axis=0) for side in (undefended, pool)
        )
        assert self.config.training.epochs is not None
        return {
            "undefended": float(plain[0]),
            "keyed": keyed.tolist(),
            "samples": len(validation),
            "training_rows": len(self._data.train),
            "epochs": self.config.training.epochs * self.config.training.effort,
            "optimizer": self.config.training.optimizer,
            "epsilon": self.config.threat.epsilon,
        }
