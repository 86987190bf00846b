"""The rule of the vote. It answers, gives its exact odds, and tells an attack how many members it must fool."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from mtd_tf.defense.certificates import certified_radius, runoff_radius, second_round
from mtd_tf.defense.odds import chance_right, odds_among

Voter = Callable[[tf.Tensor], tf.Tensor]
"""In a graph: from the numbers of some rows to one member's labels for them."""


class Answers(NamedTuple):
    """For each row: the winning class, the calibrated chance of each class, and the flag."""

    class_id: tf.Tensor
    scores: tf.Tensor
    unsure: tf.Tensor


def leads(logits: Any) -> Any:
    """How far each class's logit is above the highest of the others, for arrays or tensors."""
    is_tensor = tf.is_tensor(logits)
    top = tf.math.top_k(logits, 2).values[..., ::-1] if is_tensor else np.partition(logits, -2)[..., -2:]
    second, first = top[..., :1], top[..., 1:]
    return logits - (tf if is_tensor else np).where(logits == first, second, first)


@dataclass(frozen=True)
class VoteRule:
    """`k` members are drawn for each input, and the class with the most votes wins.

    A tie goes to the tied class whose voter was drawn first, which by symmetry is a uniform tie-break.
    Members' `labels` always have the shape (rows, members), and their `logits` (members, rows, classes).
    """

    k: int
    margin: float | None = None
    """An answer is flagged unless every voter gives it this lead. At 0, or unset, that is when they disagree.
    Below 0, a voter that only just prefers another class lets it pass."""
    slope: float = np.nan
    biases: tuple[float, ...] = (0.0,)
    """With `slope`, these make scores of the `pooled` logits. Until they are fitted, the scores are NaN."""
    runoff: bool = False
    """Whether all members vote twice: the second time between the two classes that led the first."""

    @property
    def fewest_to_win(self) -> int:
        return (self.k + 1) // 2

    def ballots(self, labels: Any, logits: Any) -> Any:
        """The labels that are counted, as arrays or tensors. All odds follow from them, also in a run-off."""
        if not self.runoff:
            return labels
        return second_round(logits) if tf.is_tensor(logits) else second_round(logits).numpy()

    def poll(self, voters: Sequence[Voter], turns: tf.Tensor, classes: int) -> tf.Tensor:
        """In a graph: each row's answer. A row of `turns` is a permutation that says when each member is drawn.

        All k voters run. To stop once the result is certain would show, in the time taken, whether they disagreed.
        """
        due = tf.unstack(turns < self.k, len(voters), axis=1)
        labels = tf.stack([*map(_labels_where_due, voters, due)], axis=1)
        return self._winners(labels, turns, classes)

    def _winners(self, labels: tf.Tensor, turns: tf.Tensor, classes: int) -> tf.Tensor:
        """Ranks the classes by their votes, and then by whose voter was drawn first. A label of -1 is no vote."""
        k, votes = self.k, tf.one_hot(labels, classes, dtype=tf.int32)
        earliness = tf.reduce_max(votes * (k - turns)[:, :, None], axis=1)
        return tf.argmax(tf.reduce_sum(votes, axis=1) * (k + 1) + earliness, axis=1)

    def decide(self, labels: tf.Tensor, logits: tf.Tensor) -> Answers:
        """In a graph: all that the vote can tell, from the k voters in the order drawn."""
        answers = self._winners(self.ballots(labels, logits), tf.range(self.k)[None], logits.shape[-1])
        least = tf.gather(tf.reduce_min(leads(logits), axis=0), answers, batch_dims=1)
        scores = tf.nn.softmax(self.slope * self.pooled(logits) + np.array(self.biases))
        return Answers(answers, scores, ~(least >= (self.margin or 0.0)))

    def pooled(self, logits: Any) -> tf.Tensor:
        """The k voters' median log-probability of each class. Unlike a mean, one fooled voter cannot drag it
        far; and for two classes and an odd k, it ranks every alarm above every other answer."""
        by_voter = tf.transpose(tf.nn.log_softmax(tf.cast(logits, tf.float64)), (1, 2, 0))
        upper = tf.math.top_k(by_voter, self.k // 2 + 1).values
        return tf.reduce_mean(upper[..., (self.k - 1) // 2 :], axis=-1)

    def pooled_at_random(self, logits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """`pooled` for a draw from all members' logits."""
        drawn = self.draw(logits.shape[1], len(logits), rng)[:, : self.k]
        return self.pooled(np.take_along_axis(logits, drawn.T[..., None], axis=0)).numpy()

    @staticmethod
    def draw(rows: int, n: int, rng: np.random.Generator) -> np.ndarray:
        """Turns for `poll` that can be repeated, as an audit needs. Served draws cannot."""
        return rng.random((rows, n)).argsort(axis=1).astype(np.int32)

    def chance(self, labels: np.ndarray, answer: np.ndarray) -> np.ndarray:
        """For each row, the exact chance that the vote gives that row's `answer`."""
        return chance_right(labels, answer, self.k)

    def odds(self, labels: np.ndarray, classes: int) -> np.ndarray:
        """The exact chance of every answer, of shape (rows, classes)."""
        odds, rows = np.zeros((len(labels), classes)), np.arange(len(labels))
        for answer in labels.T:
            odds[rows, answer] = self.chance(labels, answer)
        return odds

    def unflagged_odds(self, labels: np.ndarray, lead: np.ndarray) -> np.ndarray:
        """The exact chance that each class is answered and not flagged, from the `leads` of the logits."""
        return odds_among(labels, np.moveaxis(lead >= (self.margin or 0.0), 0, -1), self.k)

    def floor(self, right: np.ndarray, n: int) -> np.ndarray:
        """A lower bound on the chance of the right answer, where `right` of `n` members are sure to give it. It
        supposes that all the others agree, which is the worst they can do."""
        from scipy.stats import hypergeom

        k, drawn = self.k, hypergeom(n, np.arange(n + 1), self.k)
        chances = drawn.sf(k // 2) + (k % 2 == 0) * drawn.pmf(k // 2) / 2
        return np.where(drawn.cdf(k // 2) == 0, 1.0, chances)[np.maximum(right, 0)]

    def radius(self, logits: np.ndarray, y: np.ndarray) -> np.ndarray:
        """For each row, how many members may change at will while the full vote is sure to answer `y`."""
        return runoff_radius(logits, y) if self.runoff else certified_radius(logits.argmax(axis=-1).T, y)

    def radius_of_every_draw(self, logits: np.ndarray, y: np.ndarray) -> np.ndarray:
        """As `radius`, whichever k members are drawn."""
        if self.k == len(logits):
            return self.radius(logits, y)
        others = (logits.argmax(axis=-1) != y).sum(axis=0)
        return np.maximum(-1, (self.k - 1) // 2 - others)

    def guaranteed_chance(self, logits: np.ndarray, y: np.ndarray, changed: np.ndarray | int) -> np.ndarray:
        """A lower bound on the chance of `y`, however `changed` members change."""
        bound = self.floor((logits.argmax(axis=-1) == y).sum(axis=0) - changed, len(logits))
        return np.maximum(bound, self.radius(logits, y) >= changed) if self.k == len(logits) else bound

    def shortfalls(self, lead: np.ndarray) -> np.ndarray:
        """From each member's lead for one class, (members, rows), to what it lacks for that class to win
        unflagged: all need the margin, and enough of them must also vote for it."""
        must_vote = (-lead).argsort(axis=0).argsort(axis=0) < self.fewest_to_win
        return np.where(must_vote, max(self.margin or 0.0, 0.0), self.margin or 0.0) - lead

    def quorum(self, fooled: np.ndarray, *, unflagged: bool = False) -> np.ndarray:
        """From which members are `fooled` now, (rows, members), to how many an attack must fool next: enough
        to win a vote, or to fill it if the answer must go `unflagged`, and one more than now."""
        return np.clip(fooled.sum(axis=1) + 1, self.k if unflagged else self.fewest_to_win, fooled.shape[1])


def _labels_where_due(voter: Voter, due: tf.Tensor) -> tf.Tensor:
    """The member's label in the rows that are due, and -1 in the others."""
    rows, no_votes = tf.where(due), tf.fill(tf.shape(due), -1)
    return tf.cond(
        tf.size(rows) > 0,
        lambda: tf.tensor_scatter_nd_update(no_votes, rows, voter(rows[:, 0])),
        lambda: no_votes,
    )
