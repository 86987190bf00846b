"""The search that attacks share where they try candidates in place of following a gradient."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from mtd_tf.attacks.goal import Best, Goal, Score
from mtd_tf.attacks.target import Target
from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs

_ROWS_AT_ONCE = 4096


class Ranking(NamedTuple):
    """How some candidates did."""

    score: Score
    order: np.ndarray
    """The candidates' numbers: row by row, and within a row the most harmful first."""
    rank: np.ndarray
    """For each entry of `order`, its place within its row."""

    def best(self, count: int = 1) -> np.ndarray:
        """The numbers of each row's `count` most harmful candidates."""
        return self.order[self.rank < count]


class DiscreteSearch:
    """Scores the candidates that an attack proposes, keeps each row's best, and retires the rows that fall.

    Args:
        start: The first candidate of each row.
        realise: From rows and their candidates to raw inputs, where a candidate has another form.
        score: Scores raw inputs in place of `target.score`.

    Example:
        search = DiscreteSearch(target, batch.goal, batch.best)
        for _, rows in search.rounds(10):
            search.offer(rows, target.threat.sample(inputs.take(batch.x, rows), rng))
        return search.result()
    """

    def __init__(
        self,
        target: Target,
        goal: Goal,
        start: Inputs,
        *,
        realise: Callable[[np.ndarray, Inputs], Inputs] = lambda rows, candidates: candidates,
        score: Callable[[Inputs, Goal], Score] | None = None,
    ) -> None:
        self._target, self._goal, self._realise, self._score = target, goal, realise, score or target.score
        self._rows, self._stalls = np.arange(len(goal)), np.zeros(len(goal), int)
        self.best = Best(start, self._score(realise(self._rows, start), goal))

    def rounds(self, count: int, *, patience: float = np.inf) -> Iterator[tuple[int, np.ndarray]]:
        """Yields each round's number and the rows to work on, until there are none.

        A row is retired when it falls, or after `patience` offers in a row brought it no gain.
        """
        for number in range(count):
            rows = self.best.standing
            if not len(rows := rows[self._stalls[rows] < patience]):
                return
            yield number, rows

    def measure(self, rows: np.ndarray, candidates: Inputs) -> tuple[Score, np.ndarray]:
        """Gives the score to `offer` and the members' logits, for an attack that steers by a loss."""
        return measure(self._target, self._realise(rows, candidates), self._goal.take(rows))

    def offer(
        self,
        rows: np.ndarray,
        candidates: Inputs,
        score: Score | None = None,
        *,
        ties: np.ndarray | None = None,
    ) -> Ranking:
        """Keeps each row's most harmful candidate, if it beats the best so far.

        Args:
            rows: The row of each candidate. A row may have any number of them.
            score: Their score, if it is known.
            ties: Of equally harmful candidates, the one with the lowest value wins. `None`: the first.
        """
        if score is None:
            score = self._score(self._realise(rows, candidates), self._goal.take(rows))
        order = np.lexsort((np.zeros(len(rows)) if ties is None else ties, score.gap, score.chance, rows))
        ranking = Ranking(score, order, np.arange(len(rows)) - np.searchsorted(rows[order], rows[order]))
        top = ranking.best()
        gained = self.best.offer(rows[top], inputs.take(candidates, top), score.take(top))
        self._stalls[rows[top]] = np.where(gained, 0, self._stalls[rows[top]] + 1)
        return ranking

    def result(self) -> Inputs:
        """Each row's best candidate, as a raw input."""
        return self._realise(self._rows, self.best.x)


def measure(target: Target, x: Inputs, goal: Goal) -> tuple[Score, np.ndarray]:
    """The exact score and the members' logits, for any number of raw inputs."""
    runs = [target.run(inputs.take(x, rows)) for rows in inputs.batches_of(x, _ROWS_AT_ONCE)]
    logits = np.concatenate([logits for _, logits in runs], axis=1)
    return Score.of(np.concatenate([labels for labels, _ in runs]), logits, goal, target.rule), logits
