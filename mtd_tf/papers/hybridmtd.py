"""The experiments of "HybridMTD: Enhancing Robustness Against Adversarial Attacks with Ensemble Neural Networks
and Moving Target Defense", on one data set.

Each attack runs as the paper aims it, and as an adaptive attacker would.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import keras
import numpy as np

from mtd_tf.attacks.base import EFFORTS, AimedAttack, Attack
from mtd_tf.attacks.classifier import Classifier
from mtd_tf.attacks.goal import Best, Goal
from mtd_tf.attacks.gradient.carlini_wagner import CarliniWagner
from mtd_tf.attacks.gradient.jsma import JSMA
from mtd_tf.attacks.gradient.pgd import BIM, FGSM, PGD
from mtd_tf.attacks.query.label_only import LabelOnly
from mtd_tf.attacks.target import Target
from mtd_tf.auditing.poisoning import choices, mixed
from mtd_tf.core.confusion import confusion
from mtd_tf.core.errors import InputError
from mtd_tf.data.splits import Split
from mtd_tf.defense.vote_rule import VoteRule, chance_right
from mtd_tf.measuring import metrics, plans
from mtd_tf.measuring.attack_log import behind_encoder
from mtd_tf.measuring.scoreboard import Scoreboard, attacked
from mtd_tf.runs.commands.member_jobs import job_for
from mtd_tf.runs.commands.poison import Twins, collide, flip_labels
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.runs.store.models import load_data
from mtd_tf.training import model_files
from mtd_tf.training.parallel import Workers, train_all

Answers = dict[str, np.ndarray]
"""For each defense, its members' labels on the inputs that were sent to it."""

_EFFORT = EFFORTS["quick"]
SINGLE_MODELS = {"mnist": "cnn", "twitter": "lstm", "kdd99": "mlp", "mitdb": "cnn"}
# In the paper's Table 2 the recall of these two equals their accuracy, as it does when classes are weighted.
WEIGHTED = ("kdd99", "mitdb")
_TRAINING_ROWS = {"kdd99": 100_000, "mitdb": 30_000}
_MOST_TEST_ROWS, _SURROGATE_ROWS = 20_000, 60_000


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


def size_of(quick: bool, samples: int | None) -> Size:
    size = Size(20, 10, 1, 5, 1) if quick else Size(300, 90, 3, 20, 3)
    return replace(size, samples=samples, unbounded_samples=samples) if samples else size


def pool_settings(dataset: str, quick: bool) -> dict[str, Any]:
    # The paper has no benign class, and other data may lack the preset's.
    if not quick:
        return {"audit.benign": None, "data.limit": _TRAINING_ROWS.get(dataset)}
    training, poisoning = {"epochs": 3, "batch_size": 64}, {"targets": 2, "poisons": 10, "steps": 10}
    return {"audit.benign": None, "data.limit": 2000, "training": training, "poisoning": poisoning}


class Study:
    """Each cell is an attack. It holds every defense's figures under the paper's attacker and under ours."""

    def __init__(self, name: str, folder: RunFolder, size: Size, workers: Workers) -> None:
        self.name, self.folder, self.config = name, folder, folder.config()
        self.size, self.workers = size, workers
        architectures = [record.architecture for record in folder.manifest().pool.members]
        if len(architectures) < 4:
            raise InputError("This paper needs a pool of at least 4 members.")
        self.single = architectures.index(SINGLE_MODELS[name]) if SINGLE_MODELS[name] in architectures else 0
        self._evasions: dict[int, Evasion] = {}

    def cells(self, attacks: Sequence[str]) -> Sequence[str]:
        return attacks

    def measure(self, cell: str) -> dict[str, Any]:
        if cell in ("clean", "flip", "collision"):
            return {"clean": self._clean, "flip": self._flip, "collision": self._collision}[cell]()
        samples = self.size.unbounded_samples if cell in ("jsma", "cw") else self.size.samples
        test = self._twins.dataset.test.sample(samples)
        if samples not in self._evasions:
            pool, x = self._in_papers_space(self._twins.pool.members, test)
            defenses = {"single": pool.only([self.single]), "mtd": pool.voting(1), "hybrid": pool}
            self._evasions[samples] = Evasion(defenses, x, test.y, self.size)
        evasion = self._evasions[samples]
        if cell == "transfer":
            paper, adaptive = evasion.transfer(self._in_papers_space(self._surrogates(), test)[0])
        else:
            paper, adaptive = evasion.white_box(cell)
        return self._cell([paper], [adaptive], test.y)

    @cached_property
    def _twins(self) -> Twins:
        dataset = load_data(self.folder, self.config)
        return Twins(self.folder, self.config, dataset, dataset.test.sample(_MOST_TEST_ROWS), self.workers)

    def _in_papers_space(self, members: Sequence[keras.Model], test: Split) -> tuple[Target, np.ndarray]:
        target = self._twins.target
        if isinstance(test.x, np.ndarray) and test.x.dtype.kind in "iuf":
            alone = [Classifier(member, target.threat, test.x) for member in members]
            return Target(alone, target.rule, target.threat), test.x
        if (shared := behind_encoder(members, target.rule, test.x)) is None:
            raise InputError(
                "This paper attacks tables and text behind one encoder. Set pool.shared_encoder."
            )
        return shared

    def _surrogates(self) -> list[keras.Model]:
        """Four, of architectures that the pool lacks where there are such."""
        dataset, used = self._twins.dataset, self.config.pool.architectures or []
        known = [name for name in dataset.modality.builder.architectures if name not in ("ngrams", "stretch")]
        names = sorted(known, key=lambda name: (name in used, name == "xor_cnn"))[:4]
        job = job_for(self.config, dataset, slot=0, serial=0, seed=0, imports=())
        assert job.settings.epochs is not None
        effort = min(job.settings.effort, _SURROGATE_ROWS / len(dataset.train) / job.settings.epochs)
        job = replace(job, settings=job.settings.model_copy(update={"effort": effort}), network=None)
        member_jobs = [
            replace(job, name=f"surrogate_{name}", architecture=name, seed=(turn,))
            for turn, name in enumerate(names)
        ]
        return [model_files.from_bytes(done.content) for done in train_all(member_jobs, self.workers)]

    def _clean(self) -> dict[str, Any]:
        twins, training = self._twins, self.config.training
        assert training.epochs is not None
        answers = self._by_defense(twins.clean)
        return self._cell([answers], [answers], twins.test.y) | {
            "training_rows": len(twins.dataset.train),
            "epochs": training.epochs * training.effort,
            "single_model": self.folder.manifest().pool.members[self.single].architecture,
        }

    def _flip(self) -> dict[str, Any]:
        twins, share = self._twins, self.config.poisoning.share
        others = np.random.default_rng(0).permutation(np.delete(np.arange(twins.target.n), self.single))
        four = flip_labels(twins, share, randomly=True, slots=[self.single, *others[:3].tolist()])
        shared = flip_labels(twins, share, randomly=False)
        return self._cell([self._by_defense(four.labels)], [self._by_defense(shared.labels)], twins.test.y)

    def _collision(self) -> dict[str, Any]:
        twins = self._twins
        trial = collide(twins, self.config.poisoning)
        assert trial.targets is not None and trial.wanted is not None
        shared = self._by_defense(trial.labels)
        fours = [
            self._by_defense(mixed(twins.clean, trial.labels, four)) | {"single": shared["single"]}
            for four in choices(twins.target.n, 4)
        ]
        targets, wanted = trial.targets, trial.wanted

        def won(pools: list[Answers], name: str, k: int) -> float:
            return float(np.mean([chance_right(pool[name][targets], wanted, k) for pool in pools]))

        success = {
            attacker: {name: won(pools, name, k) for name, k in self._voters.items()}
            for attacker, pools in (("paper_attacker", fours), ("adaptive", [shared]))
        }
        return self._cell(fours, [shared], twins.test.y) | trial.facts | {"success": success}

    @property
    def _voters(self) -> dict[str, int]:
        return {"single": 1, "mtd": 1, "hybrid": self.config.pool.k}

    def _by_defense(self, labels: np.ndarray) -> Answers:
        return {"single": labels[:, [self.single]], "mtd": labels, "hybrid": labels}

    def _cell(self, paper: list[Answers], adaptive: list[Answers], y: np.ndarray) -> dict[str, Any]:
        classes = self._twins.dataset.classes

        def figures(pools: list[Answers], name: str) -> dict[str, float]:
            rule = VoteRule(self._voters[name])
            odds = np.mean([rule.odds(pool[name], len(classes)) for pool in pools], axis=0)
            matrix = confusion(odds, y)
            rows = metrics.per_class(matrix, classes).values()
            weights = [row["support"] for row in rows] if self.name in WEIGHTED else None
            f1, recall = (np.average([row[key] for row in rows], weights=weights) for key in ("f1", "recall"))
            return {"accuracy": float(matrix.trace() / len(y)), "f1": float(f1), "recall": float(recall)}

        return {
            "samples": len(y),
            "paper_attacker": {name: figures(paper, name) for name in self._voters},
            "adaptive": {name: figures(adaptive, name) for name in self._voters},
        }
