"""A model that can be asked and nothing more, such as an estimator, a function or an endpoint."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Self

import numpy as np
import pandas as pd
import tensorflow as tf

from mtd_tf.attacks.goal import Goal, Score
from mtd_tf.attacks.target import Target
from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.core.inputs import Inputs
from mtd_tf.data.labels import classes_for_outputs, find_classes
from mtd_tf.data.settings import MAX_CLASSES
from mtd_tf.data.splits import Split
from mtd_tf.defense.vote_rule import VoteRule
from mtd_tf.modalities.base import Range, StandIn
from mtd_tf.modalities.image.pixels import to_floats
from mtd_tf.modalities.modality import Modality
from mtd_tf.modalities.multi_input.layout import Layout
from mtd_tf.modalities.table.reading.reader import as_frame
from mtd_tf.modalities.table.schema import UNSEEN
from mtd_tf.modalities.units import range_for_bytes
from mtd_tf.subjects.base import Scenario, Subject
from mtd_tf.subjects.replies import ReplyReader
from mtd_tf.threats.base import Cuts, Threat
from mtd_tf.trees.forest import TreeModel

DRAWS = 32
_REPEATS = 3
_ROWS_TRIED_ALONE = 8
_ROUNDED = (
    "The audit holds an array as float32, and the model answers some inputs differently once they are rounded so. "
    "Shift or scale very large numbers, such as timestamps, or give a DataFrame."
)


class OutOfQueries(InputError):
    """The next request would pass the cap on queries, so it was not sent."""


class BlackBox(Subject):
    """A subclass says how its model is called."""

    has_weights = False
    specs: Any = None
    """What the model takes, as a `TensorSpec` or a dict or list of them."""
    class_count: int | None = None
    """Known only for a model whose outputs have a fixed order, which need not be that of the data's classes."""
    is_random = False
    queries_left: float = math.inf
    reader: ReplyReader
    prepare: Callable[[Inputs], Any] = staticmethod(lambda x: x)
    """From inputs as they are attacked to those of `specs`, where the two differ."""
    categories: Mapping[str, Sequence[str]] = {}
    """Those that the model tells apart in each column, where they can be read from it."""

    _instead: Mapping[tuple[str, str], str] = {}

    @abstractmethod
    def reply(self, x: Any) -> Any:
        """The model's raw output for inputs of `specs`."""

    def adapt(self, like: Any, numbers: Sequence[str]) -> None:
        """Learns from the user's inputs whatever the model does not say about them, and calls `takes`."""

    def takes(self, specs: Any) -> None:
        self.specs, self.network = specs, StandIn(specs, lambda: self)

    def expect(self, classes: Sequence[str], output: str | int | None = None) -> None:
        self.reader = ReplyReader(self.name, classes, output)

    def inspect(
        self, x: Any, labels: np.ndarray, numbers: list[str], names: list[str], output: str | int | None
    ) -> list[str]:
        self.adapt(x, numbers)
        classes = names or self._classes_for(labels)
        self.expect(classes, output)
        return classes

    def _classes_for(self, labels: np.ndarray) -> list[str]:
        if self.class_count is not None:
            return classes_for_outputs(labels, self.class_count)
        used = set(labels) - {""}
        # Without a 0, labels such as 1 and 2 are names.
        are_places = all(name.isdecimal() and int(name) < MAX_CLASSES for name in used)
        if are_places and ("0" in used or len(used) < 2):
            return [*map(str, range(max(2, 1 + max(map(int, used), default=0))))]
        return find_classes(labels)

    def vocabulary_sizes(self, parts: Sequence[np.ndarray]) -> list[int]:
        return [0] * len(parts)

    def join(self, layout: Layout) -> None:
        self.layout = layout
        self.prepare = lambda matrix: tf.nest.pack_sequence_as(self.specs, layout.arrays(matrix))

    def accept(
        self, test: Split, modality: Modality, classes: Sequence[str], samples: int
    ) -> tuple[Split, Sequence[str]]:
        """A table keeps every digit that it was given. An array is attacked in float32, which may leave a doubt."""
        is_table = test.unrounded is not None and modality.reader.has_columns
        if is_table:
            test = replace(test, x=test.unrounded)
        some, known = test.sample(samples), len(self.reader.classes)
        answers = self.answers(some.x)[0]  # One row would not show how its replies are to be read.
        if not np.isin(answers, test.y).any() and len(self.reader.classes) > known:
            found = [name[:60] for name in self.reader.classes[known:][:10]]
            raise InputError(f"{self.name} answers {found}, and the data's labels are {list(classes)[:10]}.")
        is_rounded = not is_table and some.unrounded is not None and (some.unrounded != some.x).any()
        if is_rounded and (self.answers(some.unrounded)[0] != answers).any() and not self.varies_on(some.x):
            self.doubts = [_ROUNDED]
        return test, [*classes, *self.reader.classes[known:]]

    def target(self, threat: Threat, x: Inputs, classes: int) -> Target:
        return BlackBoxTarget.asking(self, threat, x, classes)

    def beside(self, scenario: Scenario, like: Any = None, pixel_range: Range | None = None) -> Split:
        other, test = scenario.subject, scenario.test
        x = test.x if test.unrounded is None else test.unrounded
        columns = [*x] if isinstance(x, dict) else scenario.threat.column_names()
        is_as_given = columns and isinstance(like, pd.DataFrame) and set(columns) <= set(map(str, like))
        if is_as_given:
            given = like.rename(columns=str)[columns]
        else:
            self.prepare = other.prepare if isinstance(other, BlackBox) else other.to_user
            if (given := other.to_user(x)) is x and columns and not isinstance(like, np.ndarray):
                given = as_frame(x).set_axis(columns, axis=1)
        numbers = [name for name in columns if not isinstance(x, dict) or x[name].dtype != object]
        self.adapt(given, numbers)
        self._check_classes(scenario.classes, in_order=self.class_count is None)
        self.expect(scenario.classes)
        self._match_inputs(test.sample(256), pixel_range, are_respelled=not is_as_given)
        test = self.accept(test, scenario.modality, scenario.classes, 256)[0]
        self.refusals(test.x)
        repair, prepare = scenario.threat.repair_for(self.accepts, test.x), self.prepare
        self.prepare = lambda rows: prepare(repair(rows))
        return test

    def _match_inputs(self, some: Split, pixel_range: Range | None, *, are_respelled: bool) -> None:
        """As a baseline: takes inputs that were read for another model."""
        if getattr(some.x, "dtype", None) == np.uint8 and tf.nest.flatten(self.specs)[0].dtype.is_floating:
            found = pixel_range or range_for_bytes(self.logits, some.x, some.y)
            self.prepare = lambda pixels: to_floats(pixels, found)

    def refusals(self, x: Inputs) -> set[tuple[str, str]]:
        """The columns at which the model fails on an empty or an unseen category, as a strict encoder does. A
        refused input fools nobody, so from now on a known category is sent in its place."""
        row = inputs.take(x, slice(1))
        texts = [name for name in row if row[name].dtype == object] if isinstance(row, dict) else []
        for name, category in product(texts, ("", UNSEEN)):
            if not self.accepts(row | {name: np.full(row[name].shape, category, object)}):
                self._instead = {**self._instead, (name, category): row[name].item()}
        return set(self._instead)

    def accepts(self, x: Inputs) -> bool:
        """Whether the model answers all of `x` with a known class."""
        known = len(self.reader.classes)
        try:
            return bool((self.answers(x)[0] < known).all())
        except OutOfQueries:
            raise
        except InputError:
            return False
        finally:
            del self.reader.classes[known:]

    def sent(self, x: Inputs) -> Any:
        """Inputs as they are attacked, in the form of `specs`."""
        for (name, category), known in self._instead.items():
            x = x | {name: np.where(x[name] == category, known, x[name])}
        return self.prepare(x)

    def cuts(self, x: Inputs) -> Cuts | None:
        """Where the model's answer can change, if that can be read from it."""
        return None

    def trees(self, x: Inputs, *, thresholded: bool = True) -> TreeModel | None:
        """The trees that it answers with, if they can be read from it. Unless `thresholded`, those of its scores."""
        return None

    def logits(self, x: Inputs) -> np.ndarray:
        return self.answers(x)[1]

    def answers(self, x: Inputs) -> tuple[np.ndarray, np.ndarray]:
        """Each row's class number and logits, asked once."""
        parts = [
            self.reader.read(self.reply(self.sent(inputs.take(x, rows))), rows.stop - rows.start)
            for rows in inputs.batches(inputs.count(x), inputs.batch_size(x, 16_384))
        ]
        width = len(self.reader.classes)
        logits = [np.pad(scores, [(0, 0), (0, width - scores.shape[1])]) for _, scores in parts]
        return np.concatenate([labels for labels, _ in parts]), np.concatenate(logits)

    def varies_on(self, x: Inputs, repeats: int = _REPEATS) -> bool:
        """Whether the same inputs get other answers when they are sent again."""
        first = self.answers(x)
        return any(_differ(first, self.answers(x)) for _ in range(repeats))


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
            together = [part[:some] for part in box.answers(x)]
            reads_batch = _differ(together, [*map(np.concatenate, zip(*alone, strict=True))])
        draws, rule = DRAWS if box.is_random else 1, VoteRule(1)
        return cls([], rule, threat, box=box, class_count=classes, draws=draws, reads_batch=reads_batch)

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
        return self.draws > 1 or self.reads_batch or self.box.queries_left < math.inf

    @property
    def scores_left(self) -> float:
        return self.box.queries_left / self.draws

    def trees(self, x: Inputs) -> dict[int, TreeModel]:
        model = None if self.is_costly or self.box.doubts else self.box.trees(x)
        return {} if model is None else {0: model}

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
        """A call to an estimator or a server costs far more than a row does, so the subject chooses the batches."""
        if one_by_one:
            return super().score(x, goal, one_by_one=True)
        return Score.of(*self.run(x), goal, self.rule)

    def ask(self, x: Inputs, rng: np.random.Generator) -> np.ndarray:
        return self._answers(x)[0]
