"""Trains members that score a text by its best stretch. Each text is tokenised once, and no graph is run."""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from scipy import sparse
from scipy.special import softmax

from mtd_tf.defense.member import Member
from mtd_tf.modalities.text.folding import displayed
from mtd_tf.modalities.text.markup import rendered
from mtd_tf.modalities.text.ngrams.layers import StretchScores
from mtd_tf.modalities.text.ngrams.member import assembled, fitted_member, linears_of, packed_vocabulary
from mtd_tf.modalities.text.ngrams.stretches import LONGEST, best_ending, prefixes_of
from mtd_tf.modalities.text.ngrams.vocabulary import Vocabulary, code_points, unpacked_vocabulary
from mtd_tf.modalities.text.settings import TextSettings
from mtd_tf.modalities.text.threat.lexicon import Corpus
from mtd_tf.training.fitting import History
from mtd_tf.training.settings import TrainingSettings

_BENIGN_LEAD = 3.0
_FIRST_WEIGHT, _PACE, _COMMONNESS_POWER = 0.02, 6.0, -0.3
_PARTS, _SHORTEST_PART = 3, 30
"""Each hostile text is also seen as this many random parts, so that every passage learns to raise the alarm alone."""
_HOSTILE_WEIGHT = 0.15
_LONGEST_HOSTILE = 4000
_MOST_MEASURED = 500


@lru_cache(maxsize=3)
def _windows(vocabulary: Vocabulary, corpus: Corpus) -> list[np.ndarray]:
    prefixes, texts = prefixes_of(vocabulary), [*corpus.texts]
    if vocabulary.reads_markup:
        # A member reads a text both as shown and as written, so it learns from half of the texts in each way.
        texts[::2] = map(rendered, texts[::2])
    return [prefixes.of(vocabulary.spell(code_points(displayed(text)))[0]) for text in texts]


def _shortened(text: TextSettings) -> TextSettings:
    return text.model_copy(update={"longest": min(text.longest, LONGEST)})


def _figures(chances: np.ndarray, y: np.ndarray) -> dict[str, float]:
    loss = -np.log(chances[np.arange(len(y)), y] + 1e-12).mean()
    return {"loss": float(loss), "accuracy": float((chances.argmax(axis=1) == y).mean())}


def _history(epoch: float, chances: Callable[[Corpus], np.ndarray], train: Corpus, held: Corpus) -> History:
    """The one point of the training curves."""
    step = 1 + len(train.y) // _MOST_MEASURED
    some = Corpus.of(train.texts[::step], train.y[::step])
    found = {f"validation_{name}": value for name, value in _figures(chances(held), held.y).items()}
    return [{"epoch": epoch, "loss": _figures(chances(some), some.y)["loss"], **found}]


def plain_member(
    corpus: Corpus,
    validation: Corpus,
    text: TextSettings,
    classes: int,
    name: str,
    lexicon: str,
    undone: tuple[str, ...],
) -> tuple[Member, History]:
    """What a stretch member is without its defense: a logistic regression on the same n-grams, over the whole text."""
    member = fitted_member(corpus, _shortened(text), classes, name, lexicon=lexicon, undone=undone)
    (linear,) = linears_of([member]) or []

    def chances(rows: Corpus) -> np.ndarray:
        return softmax(linear.vocabulary.presence(rows.texts) @ linear.weights + linear.offsets, axis=1)

    return member, _history(1.0, chances, corpus, validation)


class StretchTraining:
    """Adagrad on the cross-entropy. A class's score has its gradient in the windows of its best stretch.

    Args:
        edits: How many edits to harden against. Each is taken to wipe out the heaviest few windows of the stretch.
        undone: See `Vocabulary.fitted`.
    """

    def __init__(
        self,
        corpus: Corpus,
        text: TextSettings,
        classes: int,
        benign: int,
        edits: int,
        rng: np.random.Generator,
        undone: tuple[str, ...] = (),
    ) -> None:
        self.corpus, self.classes, self.benign, self.edits, self.rng = corpus, classes, benign, edits, rng
        self.packed = packed_vocabulary(corpus, _shortened(text), undone)
        self.vocabulary = unpacked_vocabulary(self.packed)
        self.contents, self.hostile = (
            prefixes_of(self.vocabulary).contents(),
            np.delete(range(classes), benign),
        )
        self.windows = _windows(self.vocabulary, corpus)
        # N-grams start from their log-odds, and those that tell the classes apart learn faster.
        counts = self._texts_with_each_gram()
        leaning = np.log(counts / ((counts.sum(axis=0) + 1) / (counts.sum() + classes)) + 2)
        odds = (leaning[:, self.hostile] - leaning[:, [benign]]).astype(np.float32)
        paces = (abs(odds) + 0.1) * (counts.sum(axis=1, keepdims=True) + 1) ** _COMMONNESS_POWER
        self.weights = _FIRST_WEIGHT * odds
        self.paces = (_PACE * paces / paces.mean() * rng.uniform(0.5, 1.5, paces.shape)).astype(np.float32)

    def _texts_with_each_gram(self) -> np.ndarray:
        distinct = [*map(np.unique, self.windows)]
        grams, starts = np.concatenate(distinct), np.cumsum([0, *map(len, distinct)])
        shape = len(distinct), self.contents.shape[0]
        held = sparse.csr_array((np.ones(len(grams), np.float32), grams, starts), shape) @ self.contents
        held.data[:] = 1
        return held.T @ np.eye(self.classes, dtype=np.float32)[self.corpus.y]

    def fit(self, settings: TrainingSettings, validation: Corpus) -> History:
        """Trains, and gives the figures at the end."""
        assert settings.epochs is not None
        rows, size = len(self.windows), settings.batch_size
        passes = settings.epochs * settings.effort
        order = np.concatenate([self.rng.permutation(rows) for _ in range(math.ceil(passes))])
        steps, squares = math.ceil(passes * rows / size), np.zeros_like(self.weights)
        for step in range(steps):
            gradient = self._gradient(order[step * size : (step + 1) * size], settings.clean_weight)
            squares += gradient**2
            rate = settings.learning_rate * min(1, 2 * (1 - step / steps))
            self.weights -= rate * self.paces * gradient / (np.sqrt(squares) + 0.1)
        table = self._table()

        def chances(rows: Corpus) -> np.ndarray:
            return np.array([self._chances(table, one, 0)[0] for one in _windows(self.vocabulary, rows)])

        return _history(passes, chances, self.corpus, validation)

    def raises_alarms(self) -> bool:
        """Whether it catches any hostile training text."""
        table, rows = self._table(), np.flatnonzero(self.corpus.y != self.benign)
        return any(self._chances(table, self.windows[row], 0)[0].argmax() != self.benign for row in rows)

    def _table(self) -> np.ndarray:
        """The weights of the windows, of shape (hostile classes, grams + 1)."""
        return np.ascontiguousarray((self.contents @ self.weights).T)

    def _examples(self, row: int) -> list[tuple[np.ndarray, float]]:
        windows = self.windows[row]
        if self.corpus.y[row] == self.benign:
            return [(windows, 1.0)]
        longest = min(len(windows), _LONGEST_HOSTILE)
        sizes = np.minimum(_SHORTEST_PART * (longest / _SHORTEST_PART) ** self.rng.random(_PARTS), longest)
        sizes = np.append(longest, sizes).astype(int)
        starts = self.rng.integers(len(windows) - sizes + 1)
        return [(windows[at : at + size], _HOSTILE_WEIGHT) for at, size in zip(starts, sizes, strict=True)]

    def _gradient(self, rows: np.ndarray, clean_weight: float) -> np.ndarray:
        table, gradient = self._table(), np.zeros((len(self.hostile), self.contents.shape[0]), np.float32)
        for row, label in zip(rows, self.corpus.y[rows], strict=True):
            for windows, weight in self._examples(row):
                is_attacked = label != self.benign and self.rng.random() >= clean_weight
                chances, stretches = self._chances(table, windows, self.edits * is_attacked)
                # Some parts of spam are innocent, and some harmless mail quotes spam: a lost example counts less.
                weight *= math.sqrt(chances[label]) + 0.02
                for column, (hostile, stretch) in enumerate(zip(self.hostile, stretches, strict=True)):
                    if abs(slope := weight * (chances[hostile] - (hostile == label))) > 1e-4:
                        # Where nothing is suspicious yet, the whole text learns.
                        is_blank = hostile == label and len(stretch) <= LONGEST
                        np.add.at(gradient[column], windows if is_blank else stretch, np.float32(slope))
        return self.contents.T @ gradient.T

    def _chances(
        self, table: np.ndarray, windows: np.ndarray, edits: int
    ) -> tuple[np.ndarray, list[np.ndarray]]:
        """Each class's probability, and the windows that count for each hostile class."""
        scores, stretches = np.full(self.classes, _BENIGN_LEAD), []
        for hostile, weights in zip(self.hostile, table, strict=True):
            ending = best_ending(weights[windows])
            end = int(ending.argmax())
            stretch = windows[end - int(ending[end::-1].argmin()) : end]
            for _ in range(edits):
                stretch = _without_heaviest(stretch, weights, self.vocabulary.layout.longest + 1)
            scores[hostile] = weights[stretch].sum()
            stretches.append(stretch)
        return softmax(scores), stretches

    def member(self, name: str, lexicon: str) -> Member:
        layer = StretchScores(self.packed, self.classes, self.benign, lexicon, name="ngrams")
        member = assembled(layer, _BENIGN_LEAD * (np.arange(self.classes) == self.benign), name)
        layer.kernel.assign(np.insert(self._table().T[:-1], self.benign, 0, axis=1))
        return member


def _without_heaviest(stretch: np.ndarray, weights: np.ndarray, count: int) -> np.ndarray:
    if len(stretch) <= count:
        return stretch[:0]
    start = int(np.convolve(weights[stretch], np.ones(count), "valid").argmax())
    return np.append(stretch[:start], stretch[start + count :])
