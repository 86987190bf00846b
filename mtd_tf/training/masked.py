"""Trains a network to give the same right answer behind every pair of masks."""

from typing import Any

import numpy as np
import tensorflow as tf

from mtd_tf.core import inputs
from mtd_tf.core.tracing import Traced
from mtd_tf.data.splits import Split
from mtd_tf.defense.classifiers import logits_of, scores_of, spec_of
from mtd_tf.defense.masks import masked_vote
from mtd_tf.defense.member import Member
from mtd_tf.training.methods import as_logits, kl_divergence, output_of
from mtd_tf.training.precision import quick_precision
from mtd_tf.training.steps import Trainer, entropy

_AGREEMENT = 1.5
_TRAINING_PAIRS, _VALIDATION_PAIRS = 3, 6


class MaskTrainer(Trainer):
    """Shows each image twice, behind two pairs of masks, with a loss that makes the answers agree.

    That loss grows over `training.ramp`. After it, the second pair is the hardest of a few.
    """

    def __init__(self, member: Member, example: Split, *rest: Any) -> None:
        vote = masked_vote(member)
        assert vote is not None
        super().__init__(vote.network, *rest)
        self._vote, self._encoder, self.hardens = vote, member.encoder, True
        x, y, pairs = spec_of(example.x), spec_of(example.y), tf.TensorSpec([None, 2], tf.int32)
        self._step = Traced(self._trace_step, x, y, pairs, pairs, tf.TensorSpec([]))
        self._whole = Traced(lambda x: logits_of(scores_of(self.network, self._encoder(x))), x)
        self._masked = Traced(self._trace_masked, x, pairs)

    def _trace_masked(self, x: tf.Tensor, pairs: tf.Tensor) -> tf.Tensor:
        with quick_precision(self.network):
            return self._vote.logits(self._encoder(x), pairs[:, 0], pairs[:, 1])

    def _trace_step(
        self, x: tf.Tensor, y: tf.Tensor, first: tf.Tensor, second: tf.Tensor, share: tf.Tensor
    ) -> tf.Tensor:
        encoded = self._encoder(x)
        views = tf.concat([self._vote.hidden(encoded, two[:, 0], two[:, 1]) for two in (first, second)], 0)
        with quick_precision(self.network):
            one, other = tf.split(as_logits(output_of(self.network, views)), 2)
        apart = kl_divergence(one, other) + kl_divergence(other, one)
        return self._descend((entropy(y, one) + entropy(y, other) + _AGREEMENT * share * apart) / 2)

    def _pairs(self, rows: Split, rng: np.random.Generator) -> np.ndarray:
        return rng.integers(len(self._vote.masks), size=(len(rows), 2), dtype=np.int32)

    def _hardest(self, rows: Split, tries: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """For each row, the pair that leaves its label the least lead, and the logits behind it."""
        pairs = np.stack([self._pairs(rows, rng) for _ in range(tries)])
        logits, every = np.stack([self._masked(rows.x, two) for two in pairs]), np.arange(len(rows))
        rivals = np.where(np.arange(logits.shape[2]) == rows.y[:, None], -np.inf, logits).max(axis=2)
        worst = (logits[:, every, rows.y] - rivals).argmin(axis=0)
        return pairs[worst, every], logits[worst, every]

    def train(self, rows: Split, share: float, rng: np.random.Generator) -> np.ndarray:
        losses = []
        for batch in map(rows.take, inputs.batches(len(rows), self.settings.batch_size)):
            second = self._pairs(batch, rng) if share < 1 else self._hardest(batch, _TRAINING_PAIRS, rng)[0]
            losses.append(self._step(batch.x, batch.y, self._pairs(batch, rng), second, share))
        return np.concatenate(losses)

    def logits(self, rows: Split, rng: np.random.Generator, *, attacked: bool) -> np.ndarray:
        rows = rows.loaded()
        if not attacked:
            return self._whole(rows.x).numpy()
        # Every checkpoint meets the same pairs.
        return self._hardest(rows, _VALIDATION_PAIRS, np.random.default_rng(0))[1]
