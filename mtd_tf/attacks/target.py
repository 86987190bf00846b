"""The model under attack, on real inputs: its members' answers, their exact score, and a caller's view."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.attacks.classifier import Classifier
from mtd_tf.attacks.goal import Goal, Score
from mtd_tf.attacks.joint_calls import JoinedMembers, SharedStem
from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs
from mtd_tf.core.tracing import Traced
from mtd_tf.defense.calibration import NEAR_TIE, finite
from mtd_tf.defense.classifiers import is_pool
from mtd_tf.defense.masks import masked_vote
from mtd_tf.defense.vote_rule import VoteRule
from mtd_tf.threats.base import ContinuousThreat, Threat
from mtd_tf.trees.forest import TreeModel


@dataclass(frozen=True)
class Target:
    """A pool's members, the rule of their vote, and the threat. One classifier is a pool of one."""

    members: Sequence[Classifier]
    rule: VoteRule
    threat: Threat
    serves_scores: bool = False
    """Whether a caller of a pool gets more than the label."""
    shared: SharedStem | None = None
    joined: JoinedMembers | None = None

    @classmethod
    def of(cls, model: keras.Model, threat: Threat, x: Inputs) -> Self:
        if not is_pool(model):
            return cls([Classifier(model, threat, x)], VoteRule(1), threat)
        pairs = zip(model.members, model.readings, strict=True)
        members = [Classifier(member, threat, x, reading) for member, reading in pairs]
        if model.rule.margin is not None:
            # They are calibrated, and share one margin.
            common = float(np.median([member.scale for member in members]))
            for member in members:
                member.scale = common
        return cls(
            members,
            model.rule,
            threat,
            shared=SharedStem.of(members, threat.surface),
            joined=JoinedMembers(members),
        )

    @property
    def n(self) -> int:
        return len(self.members)

    @property
    def stem(self) -> SharedStem | None:
        """Runs all of these members at once, where they share a backbone."""
        return self.shared if self.shared is not None and self.shared.members is self.members else None

    def in_one_call(self, values: int) -> JoinedMembers | None:
        """Runs all of these members in one call, where that is faster for a batch of so many values."""
        is_whole = self.joined is not None and self.joined.members is self.members
        return self.joined if is_whole and self.n > 1 and values <= JoinedMembers.MOST_VALUES else None

    @property
    def classes(self) -> int:
        return self.members[0].classes

    @property
    def continuous(self) -> ContinuousThreat:
        assert isinstance(self.threat, ContinuousThreat)
        return self.threat

    @property
    def has_gradients(self) -> bool:
        return isinstance(self.threat, ContinuousThreat)

    @property
    def has_scores(self) -> bool:
        return True

    @property
    def depends_on_batch(self) -> bool:
        """Whether a member's answer to a row changes with the other rows. It is then scored one row at a time."""
        return any(member.depends_on_batch for member in self.members)

    @property
    def has_masks(self) -> bool:
        """Whether every member votes from behind masks, so that an answer costs many passes."""
        return bool(self.members) and all(masked_vote(member.model) for member in self.members)

    @property
    def is_costly(self) -> bool:
        """Whether to ask it about the sample alone, and spare it questions that no attack needs."""
        return False

    @property
    def scores_left(self) -> float:
        """How many more inputs may be scored."""
        return np.inf

    def trees(self, x: Inputs) -> dict[int, TreeModel]:
        """By their places, the members that are made of trees, each at the threshold that it votes with."""
        found = {}
        for place, member in enumerate(self.members):
            if (model := self.threat.trees(member.model, x)) is None:
                continue
            reading = member.reading
            forests = [
                replace(one, link="probability" if reading.takes_log else "logit") for one in model.forests
            ]
            model = replace(model, forests=forests, near_tie=NEAR_TIE)
            shift = reading.offset / reading.scale
            found[place] = model if reading.benign is None else model.favouring(reading.benign, shift)
        return found

    def only(self, places: Sequence[int]) -> Self:
        """Some of the members, all voting."""
        return replace(self, members=[self.members[place] for place in places]).voting(len(places))

    def voting(self, k: int) -> Self:
        return replace(self, rule=replace(self.rule, k=k, runoff=False))

    def run(self, x: Inputs) -> tuple[np.ndarray, np.ndarray]:
        """For one batch: every member's label, (rows, members), and scaled logits, (members, rows, classes)."""
        rows = inputs.count(x)
        order, sizes = np.arange(rows)[inputs.padded_rows(rows)], inputs.row_sizes(x)
        order[rows:] = sizes.argmin() if rows else 0  # The last row may be a very long text.
        packed = self.members[0].packing.pack(inputs.take(x, order) if len(order) > rows else x)
        if self.stem is not None:
            labels, logits = map(finite, self.stem.run(*packed))
        else:
            joined = self.in_one_call(int(sizes.sum()))
            outputs = joined.run(*packed) if joined else [member.traced(*packed) for member in self.members]
            answers = [*zip(*map(Classifier.read, self.members, outputs), strict=True)]
            labels, logits = np.stack(answers[0], axis=1), np.stack(answers[1])
        return self.rule.ballots(labels[:rows], logits[:, :rows]), logits[:, :rows]

    def run_all(self, x: Inputs) -> tuple[np.ndarray, np.ndarray]:
        """`run` for any number of inputs."""
        labels, logits = zip(*self._runs(x), strict=True)
        return np.concatenate(labels), np.concatenate(logits, axis=1)

    def labels(self, x: Inputs) -> np.ndarray:
        """Every member's label, (rows, members), for any number of inputs."""
        return np.concatenate([labels for labels, _ in self._runs(x)])

    def _runs(self, x: Inputs) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        batches = inputs.batches_of(x, 1 if self.depends_on_batch else 4096)
        return (self.run(inputs.take(x, rows)) for rows in batches)

    def score(self, x: Inputs, goal: Goal, *, one_by_one: bool = False) -> Score:
        """The exact score of any number of inputs."""
        batches = inputs.batches(len(goal), 1) if one_by_one else inputs.batches_of(x)
        parts = [Score.of(*self.run(inputs.take(x, rows)), goal.take(rows), self.rule) for rows in batches]
        return Score(**inputs.join([vars(part) for part in parts]))

    def ask(self, x: Inputs, rng: np.random.Generator) -> np.ndarray:
        """One answer per row, as a caller gets it: from freshly drawn members."""
        if self.rule.runoff or self.stem is not None:  # All members run anyway.
            odds = self.rule.odds(self.labels(x), self.classes)
            return (np.log(odds + 1e-300) + rng.gumbel(size=odds.shape)).argmax(axis=1)
        turns = self.rule.draw(inputs.count(x), self.n, rng)
        return self._poll(tf.constant(turns), *self.members[0].packing.pack(x)).numpy()

    @cached_property
    def _poll(self) -> Any:
        def poll(turns: tf.Tensor, *packed: tf.Tensor) -> tf.Tensor:
            def labels(member: Classifier, rows: tf.Tensor) -> tf.Tensor:
                padded = tf.pad(rows, [(0, -tf.size(rows) % 8)])
                return member.traced(*(tf.gather(part, padded) for part in packed))[0][: tf.size(rows)]

            return self.rule.poll([partial(labels, member) for member in self.members], turns, self.classes)

        specs = (tf.TensorSpec((None, self.n), tf.int32), *self.members[0].packing.specs)
        return Traced(poll, *specs)
