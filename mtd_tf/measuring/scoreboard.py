"""The one place where proposals are checked against the threat and scored on the real members."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np

from mtd_tf.attacks.base import Attack, Batch, Stage
from mtd_tf.attacks.goal import Best, Goal, Score
from mtd_tf.attacks.target import Target
from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs
from mtd_tf.core.threads import in_threads
from mtd_tf.proofs.provers import Proof
from mtd_tf.threats.base import Threat

_FIRST_TRANCHE, _TRANCHE, _BATCH = 32, 96, 256
_STAGED_SCORES = 256
"""For a row, at the least effort. A staged attack gives nothing for a batch until it ends, so near a cap on queries
the batches shrink."""
_REACH = 2.0
_PARTS, _WORK_FOR_A_THREAD = 4, 4e7
"""A batch is shared among threads in parts of at least this many rows times weights."""
_SPOT_CHECKS = 24


class ProofBroken(RuntimeError):
    """An attack went below a proved floor or an exact figure, so neither figure can be trusted."""


@dataclass(frozen=True)
class Outcome:
    """What one attack did to each input that it was given."""

    x_adv: Inputs
    chance: np.ndarray
    """The exact chance that the model still answers right."""
    success: np.ndarray
    """The exact chance that it gives what the attack was after: any wrong class, or the targeted one."""
    within_budget: np.ndarray
    distortion: np.ndarray
    """In the unit of the threat's epsilon."""


class Scoreboard:
    """For each input, the allowed change found so far that leaves the lowest chance of a right answer."""

    def __init__(
        self, target: Target, x: Inputs, goal: Goal, rng: np.random.Generator, clean: Score | None = None
    ) -> None:
        """`clean` is the target's score on `x`, if that is known already."""
        self.target, self.x, self.goal, self.rng = target, x, goal, rng.spawn(1)[0]
        self.clean = clean or target.score(x, goal, one_by_one=target.depends_on_batch)
        self.counted = target.threat.attackers(goal.y)
        """The rows that every figure counts. Those of an exempt class never change, and would hide the others' fall."""
        self.best = Best(x, self.clean, self.counted)
        self.labels = self.clean.labels.copy()
        self.by_search = np.ones(len(goal))
        """The chance that was left wherever an attack without gradients lowered it."""
        self.finished: list[Attack] = []
        """The attacks that have nothing more to find."""
        self.refused: dict[str, int] = {}
        """Proposals outside the threat, by attack. They are faults, and leave inputs unattacked."""
        self.proof: Proof | None = None
        self.floor = np.where(self.best.may_change, 0.0, self.clean.chance)
        """For each input, a chance of a right answer that no allowed change can go below."""
        self.spot_checked = 0
        self.is_exact = False

    def settle(self, proof: Proof, spot_checks: int = _SPOT_CHECKS) -> None:
        """Takes the proved inputs out of the attacks, except for the few that are nearest to falling."""
        self.proof, self.floor = (
            proof,
            np.where(self.best.may_change, proof.floor(self.target.rule), self.floor),
        )
        proved = np.flatnonzero((self.floor == 1) & self.best.may_change)
        self.best.is_settled[proved[np.argsort(self.best.gap[proved], kind="stable")[spot_checks:]]] = True
        self.spot_checked = min(spot_checks, len(proved))
        self._check_floor()

    def declare_exact(self) -> None:
        """Records that every allowed change was covered. What is found from now on must do no more harm."""
        self.is_exact, self.floor = True, self.best.chance.copy()

    @property
    def is_settled(self) -> bool:
        """Whether each input has an allowed change that does as much harm as is proved possible."""
        return bool((self.best.chance <= self.floor + 1e-9).all())

    @property
    def has_searched_trees(self) -> bool:
        return self.proof is not None and np.ndim(self.proof.together) > 0

    def _check_floor(self) -> None:
        if (self.proof or self.is_exact) and len(
            rows := np.flatnonzero(self.best.chance < self.floor - 1e-9)
        ):
            claim = "exact" if self.is_exact else "proved"
            raise ProofBroken(
                f"On input {rows[0]} of the sample, an allowed change leaves a chance of "
                f"{self.best.chance[rows[0]]:.3g}, below the {claim} {self.floor[rows[0]]:.3g}. "
                "This is a bug in mtd-tf: please report it."
            )

    def mean(self, values: np.ndarray) -> float:
        """From a value for each row to the figure that a report gives."""
        return float(values[self.counted].mean())

    @property
    def accuracy(self) -> float:
        return self.mean(self.best.chance)

    @property
    def clean_accuracy(self) -> float:
        return self.mean(self.clean.chance)

    def counted_rows(self, most: int | None = None) -> np.ndarray:
        """The numbers of the counted rows, or of `most` of them: always the same ones."""
        return np.sort(np.random.default_rng(0).permutation(np.flatnonzero(self.counted))[:most])

    def submit(self, rows: np.ndarray, candidates: Inputs) -> tuple[np.ndarray, np.ndarray]:
        """Keeps what is allowed and does more harm. Gives the members' labels, and what was allowed."""
        score = self.target.score(candidates, self.goal.take(rows), one_by_one=self.target.depends_on_batch)
        allowed = self.target.threat.allows(inputs.take(self.x, rows), candidates)
        better = self.best.offer(rows[allowed], inputs.take(candidates, allowed), score.take(allowed))
        self.labels[rows[allowed][better]] = score.labels[allowed][better]
        self._check_floor()
        return score.labels, allowed

    def submit_all(self, candidates: Inputs, rows: np.ndarray | None = None) -> None:
        """Tries inputs that were found elsewhere, for the given rows or for all."""
        rows = np.arange(len(self.goal)) if rows is None else rows
        candidates = inputs.each(_with_digits, inputs.take(self.x, rows), candidates)
        for batch in inputs.batches(len(rows), inputs.batch_size(self.x)):
            self.submit(rows[batch], inputs.take(candidates, batch))

    def prepare(self, attack: Attack) -> Attack:
        return attack.prepared(self.target, Batch(self.x, self.goal, self.best.x), self.rng)

    def run_on(self, attack: Attack, rows: np.ndarray) -> Outcome:
        """Runs an attack on exactly these rows, whatever was found for them before."""
        attack, rule, threat, parts = self.prepare(attack), self.target.rule, self.target.threat, []
        for batch in inputs.batches(len(rows), self._most_rows(_BATCH)):
            goal = self.goal.take(rows[batch])
            aim = attack.goal_for(goal, self.rng)
            x_adv, labels, allowed = self._try(attack, rows[batch], aim)
            chance, success = goal.chance_to_hold(labels, rule), 1 - aim.chance_to_hold(labels, rule)
            distortion = threat.distortion(inputs.take(self.x, rows[batch]), x_adv)
            parts.append((x_adv, chance, success, allowed, distortion))
        return Outcome(*map(inputs.join, zip(*parts, strict=True)))

    def run(self, attack: Attack, patience: float | None = None) -> int:
        """Runs an attack on the inputs that still stand, and gives how many it was tried on.

        With `patience`, it takes them in order of how near they are to falling. It stops once the next is over
        twice as far as it has moved any, or once that share of all inputs, and at least 48, brought no gain.
        """
        rows = self.best.standing
        if not len(rows) or attack in self.finished:
            return 0
        if attack.is_repeatable and patience is None:
            self.finished.append(attack)
        attack = self.prepare(attack)
        rows = rows[np.argsort(self.best.gap[rows], kind="stable")]
        chances, gaps = self.best.chance[rows], self.best.gap[rows]
        done = 0
        while done < len(rows):
            size = _BATCH if patience is None else _TRANCHE if done else _FIRST_TRANCHE
            if attack.role == "staged":
                size = int(np.clip(self.target.scores_left / _STAGED_SCORES, 1, size))
            batch = rows[done : done + self._most_rows(size)]
            self._try(attack, batch, attack.goal_for(self.goal.take(batch), self.rng))
            done += len(batch)
            if patience is not None and _FIRST_TRANCHE <= done < len(rows):
                fell = self.best.chance[rows] < chances
                moved = np.where(fell, gaps, gaps - self.best.gap[rows]).max()
                in_vain = done - np.flatnonzero(fell).max(initial=-1) - 1
                if gaps[done] > _REACH * moved or in_vain >= max(_TRANCHE // 2, patience * len(self.goal)):
                    break
        return done

    def _most_rows(self, wanted: int) -> int:
        return min(wanted, _PARTS * inputs.batch_size(self.x))

    def _try(self, attack: Attack, rows: np.ndarray, aim: Goal) -> tuple[Inputs, np.ndarray, np.ndarray]:
        """Runs a prepared attack on some rows. Gives its proposals, their labels, and which were allowed."""
        batch, before = (
            Batch(inputs.take(self.x, rows), aim, inputs.take(self.best.x, rows)),
            self.best.chance[rows],
        )
        # The parts never depend on the machine, so neither does the result.
        work = len(rows) * sum(member.size for member in self.target.members) * self.target.has_gradients
        count = _PARTS if work > _PARTS**2 * _WORK_FOR_A_THREAD else 2 if work > 2 * _WORK_FOR_A_THREAD else 1
        size = min(-(-len(rows) // count), inputs.batch_size(self.x))
        parts = [(batch.take(part), self.rng.spawn(1)[0]) for part in inputs.batches(len(rows), size)]
        x_adv = inputs.join(in_threads(lambda part: attack.propose(self.target, *part), parts))
        if (is_exempt := ~self.best.may_change[rows]).any():
            inputs.put(x_adv, np.flatnonzero(is_exempt), inputs.take(batch.x, is_exempt))
        labels, allowed = self.submit(rows, x_adv)
        if attack.bounded and not allowed.all():
            self.refused[attack.name] = self.refused.get(attack.name, 0) + int((~allowed).sum())
        if attack.queries() is not None:
            lowered = rows[self.best.chance[rows] < before]
            self.by_search[lowered] = self.best.chance[lowered]
        return x_adv, labels, allowed


def new_scoreboard(board: Scoreboard, rows: np.ndarray, threat: Threat | None = None) -> Scoreboard:
    """Makes a scoreboard for some of the same inputs, which knows nothing of what was found."""
    target = replace(board.target, threat=threat or board.target.threat)
    side = Scoreboard(
        target, inputs.take(board.x, rows), board.goal.take(rows), board.rng, board.clean.take(rows)
    )
    side.counted = board.counted[rows]
    return side


def toward_benign(board: Scoreboard, benign: int) -> tuple[Scoreboard, np.ndarray]:
    """Makes a scoreboard on which the other inputs try to pass as benign. Also gives their rows in `board`."""
    rows = np.flatnonzero(board.goal.y != benign)
    goal = Goal(board.goal.y[rows], board.goal.classes, np.full(len(rows), benign))
    side = Scoreboard(board.target, inputs.take(board.x, rows), goal, board.rng)
    side.submit_all(inputs.take(board.best.x, rows))
    return side, rows


def attacked(board: Scoreboard, stages: Iterable[Stage]) -> Scoreboard:
    for stage in stages:
        board.run(stage.attack, stage.patience)
    return board


def side_by_side(jobs: Sequence[tuple[Scoreboard, list[Stage]]]) -> list[Scoreboard]:
    """Attacks independent scoreboards, in threads if they have gradients. Other searches run in Python."""
    if all(board.target.has_gradients for board, _ in jobs):
        return in_threads(lambda job: attacked(*job), jobs)
    return [attacked(*job) for job in jobs]


def share_examples(boards: Sequence[Scoreboard]) -> None:
    """Tries each scoreboard's examples on the others: what was found against one model may be worst for another."""
    for finder, other in permutations(boards, 2):
        other.submit_all(inputs.take(finder.best.x, other.best.standing), other.best.standing)


def _with_digits(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """A number that another model was sent in fewer digits, and that did not change, gets them back."""
    return inputs.with_digits_of(old, new) if old.dtype == np.float64 != new.dtype else new
