"""The rule of the vote. It answers, gives its exact odds, and says how many changed members it is sure to withstand.

The plain vote's certificate follows Levine and Feizi, "Deep Partition Aggregation: Provable Defense against General
Poisoning Attacks". Their ties go to the lower class. Ours are random, so a tie is never counted as safe.

The two-round vote follows Rezaei et al., "Run-Off Election: Improved Provable Defense against Data Poisoning
Attacks". Its logits have the shape (members, rows, classes).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import comb
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

Voter = Callable[[tf.Tensor], tf.Tensor]
"""In a graph: from the numbers of some rows to one member's labels for them."""
NOT_CERTIFIED = -1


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


def least_lead(logits: tf.Tensor, answers: tf.Tensor) -> tf.Tensor:
    """In a graph: the smallest lead that any voter gives each row's answer. Below 0, the voters disagree."""
    return tf.gather(tf.reduce_min(leads(logits), axis=0), answers, batch_dims=1)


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
        least = least_lead(logits, answers)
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


def chance_right(labels: np.ndarray, y: np.ndarray, k: int) -> np.ndarray:
    """Gives, for each row, the exact chance that a vote of `k` random members answers `y`.

    Args:
        labels: Every member's label, of shape (rows, members).
        y: The class asked about, for each row.
        k: How many members vote.

    Example:

    >>> mtd_tf.chance_right([[0, 0, 0, 1, 1]], [0], k=3)
    array([0.7])
    """
    labels, y = np.asarray(labels), np.asarray(y)
    if labels.ndim != 2 or y.shape != labels.shape[:1]:
        raise ValueError(
            f"Expected `labels` of shape (rows, members) and `y` of shape (rows,). "
            f"Received: {labels.shape} and {y.shape}"
        )
    if not 1 <= k <= labels.shape[1]:
        raise ValueError(f"`k` must be from 1 to the number of members, {labels.shape[1]}. Received: k={k}")
    right = labels == y[:, None]
    chance = right.all(axis=1).astype(float)
    disputed = np.flatnonzero(right.any(axis=1) & (chance == 0))
    if len(disputed):
        tallies = _tallies(np.where(right[disputed], -1, labels[disputed].astype(np.int64)))
        as_bytes = tallies.view(f"V{tallies.strides[0]}").ravel()
        _, first, same_as = np.unique(as_bytes, return_index=True, return_inverse=True)
        odds = [
            _chance_to_win(supporters, tuple(filter(None, rivals)), k)
            for supporters, *rivals in tallies[first].tolist()
        ]
        chance[disputed] = np.array(odds)[same_as]
    return chance


def odds_among(labels: np.ndarray, backs: np.ndarray, k: int) -> np.ndarray:
    """For each row and class, the chance that the class wins and that all k voters are among the members that
    back it. `backs` has the shape (rows, classes, members)."""
    counts, odds = backs.sum(axis=-1), np.zeros(backs.shape[:2])
    for count in np.unique(counts[counts >= k]).tolist():
        rows, answers = np.nonzero(counts == count)
        among = labels[rows][backs[rows, answers]].reshape(-1, count)
        odds[rows, answers] = comb(count, k) / comb(labels.shape[1], k) * chance_right(among, answers, k)
    return odds


def _tallies(labels: np.ndarray) -> np.ndarray:
    """For each row, how many members say -1, and then how many say each other class, in rising order."""
    rows, width = len(labels), labels.shape[1] + 1
    group = np.cumsum(np.diff(np.sort(labels, axis=1), axis=1, prepend=-1) != 0, axis=1)
    tallies = np.bincount((group + width * np.arange(rows)[:, None]).ravel(), minlength=rows * width)
    tallies = tallies.reshape(rows, width).astype(np.int32)
    tallies[:, 1:].sort(axis=1)
    return tallies


@lru_cache(maxsize=100_000)
def _chance_to_win(supporters: int, rivals: tuple[int, ...], k: int) -> float:
    """The chance that a class with `supporters` members wins against classes with `rivals` members each."""
    others = sum(rivals)
    ways = 0.0
    for votes in range(max(1, k - others), min(supporters, k) + 1):
        rest = k - votes
        unbeatable = votes > min(rest, max(rivals))
        ways += comb(supporters, votes) * (
            comb(others, rest) if unbeatable else _ways_to_win(rivals, votes, rest)
        )
    return min(1.0, ways / comb(supporters + others, k))


def _ways_to_win(rivals: tuple[int, ...], votes: int, rest: int) -> float:
    """Ways to draw `rest` rivals so that no class passes `votes`; a tie with t classes counts 1/(t+1)."""
    ways = np.zeros((rest + 1, min(len(rivals), rest // votes) + 2))  # by rivals drawn and classes tied
    ways[0, 0] = 1
    for size in rivals:
        before, ways = ways, np.zeros_like(ways)
        for drawn in range(min(size, votes, rest) + 1):
            reached = float(comb(size, drawn)) * before[: rest + 1 - drawn]
            if drawn == votes:
                ways[drawn:, 1:] += reached[:, :-1]
            else:
                ways[drawn:] += reached
    return float(ways[rest] @ (1 / np.arange(1, ways.shape[1] + 1)))


def certified_radius(labels: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Gives, for each row, how many members may change at will while the full vote still answers `y`.

    Args:
        labels: Every member's label, of shape (rows, members).
        y: The right class of each row. Where the vote is wrong or tied already, the radius is -1.

    Example:

    >>> mtd_tf.certified_radius([[0, 0, 0, 0, 0, 1, 2]], [0])
    array([1])
    """
    labels, y = np.asarray(labels), np.asarray(y)
    right_votes, rival = (labels == y[:, None]).sum(axis=1), np.zeros(len(y), int)
    for answer in np.unique(labels):
        rival = np.maximum(rival, (labels == answer).sum(axis=1) * (y != answer))
    return np.maximum((right_votes - rival - 1) // 2, NOT_CERTIFIED)


def second_round(logits: Any) -> tf.Tensor:
    """Each member's choice, (rows, members), between the two classes with the most votes. Where classes tie for
    a place, or a member ranks them alike, the lower class number goes first."""
    votes = tf.reduce_sum(tf.one_hot(tf.argmax(logits, axis=-1), logits.shape[-1]), axis=0)
    finalists = tf.sort(tf.math.top_k(votes, 2).indices, axis=1)
    ratings = tf.gather(tf.transpose(logits, (1, 0, 2)), finalists, axis=2, batch_dims=1)
    return tf.where(ratings[..., 1] > ratings[..., 0], finalists[:, 1:], finalists[:, :1])


def runoff_radius(logits: np.ndarray, y: np.ndarray) -> np.ndarray:
    """For each row, how many members may change at will while the run-off is still sure to answer `y`.

    To beat `y`, two classes must pass it in the first round, or one must reach the second and at least tie there.
    """
    rows, classes = np.arange(len(y)), np.arange(logits.shape[-1])
    is_right = classes == y[:, None]
    # A standing ranks by votes, and then by the lower class number.
    standing = (logits.argmax(axis=-1)[..., None] == classes).sum(axis=0) - classes / (2 * len(classes))
    rivals = np.where(is_right, -np.inf, standing)
    best = np.sort(rivals, axis=1)[:, ::-1][:, :2]
    # A changed member closes one gap by two votes, and the other by one.
    gaps = np.maximum(np.ceil(standing[rows, y][:, None] - best), 0)
    to_drop = np.maximum(np.ceil(gaps / 2).max(axis=1), np.ceil(gaps.sum(axis=1) / 3))
    to_reach = np.ceil(np.ceil(best[:, :1] - rivals) / 2)
    right_logits = logits[:, rows, y][..., None]
    prefer_right = ((right_logits > logits) | ((right_logits == logits) & (y[:, None] < classes))).sum(axis=0)
    to_tie = np.ceil(prefer_right - len(logits) / 2)
    to_beat = np.maximum(to_reach, to_tie).min(axis=1)
    return np.maximum(np.minimum(to_drop, to_beat) - 1, NOT_CERTIFIED).astype(int)
