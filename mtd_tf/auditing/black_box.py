"""A model that can be asked and nothing more, such as an estimator, a function or an endpoint."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.attacks.goal import Goal
from mtd_tf.attacks.score import Score
from mtd_tf.attacks.target import Target
from mtd_tf.auditing.replies import ReplyReader
from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.core.inputs import Inputs
from mtd_tf.defense.vote_rule import VoteRule
from mtd_tf.threats.base import Cuts, Threat

DRAWS = 32
_REPEATS = 3
_ROWS_TRIED_ALONE = 8


class OutOfQueries(InputError):
    """The next request would pass the cap on queries, so it was not sent."""


class BlackBox(ABC):
    """A subclass says how its model is called. `adapt` and `expect` come before the first question."""

    name: str
    specs: Any = None
    """What the model takes, as a `TensorSpec` or a dict or list of them."""
    class_names: list[str] | None = None
    is_random = False
    queries_left: float = math.inf
    doubts: Sequence[str] = ()
    """Why its audit may not say `ok`, whatever is found."""
    reader: ReplyReader
    prepare: Callable[[Inputs], Any] = staticmethod(lambda x: x)
    """From inputs as they are attacked to those of `specs`, where the two differ."""

    _instead: Mapping[tuple[str, str], str] = {}

    @abstractmethod
    def reply(self, x: Any) -> Any:
        """The model's own output for inputs of `specs`."""

    def adapt(self, like: Any) -> None:  # noqa: B027
        """Learns from the user's data whatever the model does not say about its inputs."""

    def expect(self, classes: Sequence[str], output: str | int | None = None) -> None:
        self.reader = ReplyReader(self.name, classes, output)

    def refusals(self, x: Inputs, odd: Sequence[str]) -> set[tuple[str, str]]:
        """The columns and `odd` categories on which the model fails, as a strict encoder does. A refused input
        fools nobody, so from now on a known category is sent in their place."""
        row = inputs.take(x, slice(1))
        self.answers(row)
        texts = [name for name in row if row[name].dtype == object] if isinstance(row, dict) else []
        for name, category in product(texts, odd):
            try:
                self.answers(row | {name: np.full(row[name].shape, category, object)})
            except OutOfQueries:
                raise
            except InputError:
                self._instead = {**self._instead, (name, category): row[name].item()}
        return set(self._instead)

    def sent(self, x: Inputs) -> Any:
        """Inputs as they are attacked, in the form of `specs`."""
        for (name, category), known in self._instead.items():
            x = x | {name: np.where(x[name] == category, known, x[name])}
        return self.prepare(x)

    def cuts(self, x: Inputs) -> Cuts | None:
        """Where the model's answer can change, if that can be read from it."""
        return None

    def vocabulary_sizes(self) -> list[int]:
        """For each input, how many ids the model knows; 0 for one that it is not seen to look up."""
        return [0] * len(tf.nest.flatten(self.specs))

    def stand_in(self) -> keras.Model:
        """A Keras model with the same raw input, for working out the modality."""
        raw = placeholders_for(self.specs)
        return keras.Model(raw, tf.nest.map_structure(lambda x: keras.layers.Identity()(x), raw))

    def answers(self, x: Inputs) -> tuple[np.ndarray, np.ndarray]:
        """Each row's class number and logits, asked once."""
        parts = [
            self.reader.read(self.reply(self.sent(inputs.take(x, rows))), rows.stop - rows.start)
            for rows in inputs.batches(inputs.count(x), inputs.batch_size(x, 16_384))
        ]
        width = len(self.reader.classes)
        logits = [np.pad(own, [(0, 0), (0, width - own.shape[1])]) for _, own in parts]
        return np.concatenate([labels for labels, _ in parts]), np.concatenate(logits)

    def varies_on(self, x: Inputs, repeats: int = _REPEATS) -> bool:
        """Whether the same inputs get other answers when they are sent again."""
        first = self.answers(x)
        return any(_differ(first, self.answers(x)) for _ in range(repeats))


def placeholders_for(specs: Any) -> Any:
    """Keras inputs for `specs`, whose keys may be any text."""
    flat = enumerate(tf.nest.flatten(specs))
    raw = [keras.Input(own.shape[1:], dtype=own.dtype.name, name=f"column_{place}") for place, own in flat]
    return tf.nest.pack_sequence_as(specs, raw)


def _differ(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> bool:
    return bool((first[0] != second[0]).any()) or not np.allclose(first[1], second[1], rtol=1e-3, atol=1e-3)


@dataclass(frozen=True, kw_only=True)
class BlackBoxTarget(Target):
    """A target without members. A random one is scored by asking it `DRAWS` times; its "labels" are the answers."""

    box: BlackBox
    class_count: int
    draws: int
    reads_batch: bool = False

    @classmethod
    def asking(cls, box: BlackBox, threat: Threat, x: Inputs, classes: int) -> Self:
        """Finds out on the clean inputs `x` whether the model is random, or reads the rest of its batch."""
        box.is_random = box.is_random or box.varies_on(x)
        reads_batch = False
        if not box.is_random:
            some = min(_ROWS_TRIED_ALONE, inputs.count(x))
            alone = [box.answers(inputs.take(x, row)) for row in inputs.batches(some, 1)]
            reads_batch = _differ(
                [part[:some] for part in box.answers(x)], [*map(np.concatenate, zip(*alone, strict=True))]
            )
        draws = DRAWS if box.is_random else 1
        return cls(
            [], VoteRule(1), threat, box=box, class_count=classes, draws=draws, reads_batch=reads_batch
        )

    @property
    def n(self) -> int:
        return 1

    @property
    def classes(self) -> int:
        return self.class_count

    @property
    def has_gradients(self) -> bool:
        return False

    @property
    def has_scores(self) -> bool:
        return self.box.reader.has_scores and self.draws == 1

    @property
    def depends_on_batch(self) -> bool:
        return self.reads_batch

    @property
    def is_costly(self) -> bool:
        """Whether to spare it questions that no attack needs."""
        return self.draws > 1 or self.reads_batch or self.box.queries_left < math.inf

    def _answers(self, x: Inputs) -> tuple[np.ndarray, np.ndarray]:
        labels, logits = self.box.answers(x)
        if unknown := self.box.reader.classes[self.classes :]:
            raise InputError(
                f"{self.box.name} answered {unknown[0][:60]!r}, which is not among the classes "
                f"{self.box.reader.classes[: min(self.classes, 20)]}. Give data of every class, or class_names."
            )
        return labels, logits

    def run(self, x: Inputs) -> tuple[np.ndarray, np.ndarray]:
        labels, logits = zip(*(self._answers(x) for _ in range(self.draws)), strict=True)
        return np.stack(labels, axis=1), np.mean(logits, axis=0, keepdims=True)

    def score(self, x: Inputs, goal: Goal, *, one_by_one: bool = False) -> Score:
        """A call to an estimator or a server costs far more than a row does, so the batches are its own."""
        if one_by_one:
            return super().score(x, goal, one_by_one=True)
        return Score.of(*self.run(x), goal, self.rule)

    def ask(self, x: Inputs, rng: np.random.Generator) -> np.ndarray:
        return self._answers(x)[0]
