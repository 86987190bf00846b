"""The proof of a `MaskedVote`: a sticker changes nothing where the voter who cannot see it never wavers."""

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.core import inputs
from mtd_tf.core.tracing import Traced
from mtd_tf.defense.calibration import NEAR_TIE
from mtd_tf.defense.classifiers import ancestors, input_spec
from mtd_tf.defense.masks import masked_vote
from mtd_tf.threats.base import NoProof, Threat


class MaskProver:
    """Asks the network of a `member` that votes from behind masks, for any pair of those."""

    def __init__(self, member: keras.Model) -> None:
        vote = masked_vote(member)
        assert vote is not None
        self.vote, numbers = vote, tf.TensorSpec([None], tf.int32)
        self._logits = Traced(
            lambda x, first, second: vote.logits(member.encoder(x), first, second),
            input_spec(member),
            numbers,
            numbers,
        )

    def check(self, threat: Threat) -> None:
        """Raises `NoProof` unless one mask hides all that `threat` may change, and rounding is slight."""
        if (side := threat.lone_sticker(self.vote.masks.shape[1:])) > self.vote.sticker:
            raise NoProof(
                f"the masks hide a sticker of up to {self.vote.sticker} pixels, and this one has {side}"
            )
        for op in ancestors(self._logits.concrete.outputs[0]):
            if rough := {tensor.dtype.name for tensor in op.outputs} & {"float16", "bfloat16"}:
                raise NoProof(f"it computes in {rough.pop()}, so another batch may round to another answer")

    def _is_right(self, x: np.ndarray, y: np.ndarray, rows: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        """For each of `rows` behind its pair: whether the label leads by more than rounding could undo."""
        found = np.zeros(len(rows), bool)
        for batch in inputs.batches(len(rows), inputs.batch_size(x)):
            chosen = np.arange(len(rows))[batch]
            padded = chosen[inputs.padded_rows(len(chosen))]
            logits = self._logits(x[rows[padded]], *pairs[padded].T.astype(np.int32)).numpy()[: len(chosen)]
            is_label = np.arange(logits.shape[1]) == y[rows[chosen], None]
            lead = logits[is_label] - np.where(is_label, -np.inf, logits).max(axis=1)
            found[chosen] = lead > NEAR_TIE * np.maximum(1, np.abs(logits).max(axis=1))
        return found

    def holds(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """For each image, whether the network is right behind every pair of masks, and so under every sticker."""
        pairs = np.random.default_rng(0).permutation(np.transpose(np.triu_indices(len(self.vote.masks))))
        rows = np.arange(len(y))
        # A few pairs at a time, so that an image costs nothing after its first failure.
        for some in np.array_split(pairs, len(self.vote.masks)):
            is_right = self._is_right(x, y, rows.repeat(len(some)), np.tile(some, (len(rows), 1)))
            rows = rows[is_right.reshape(len(rows), len(some)).all(axis=1)]
        return np.isin(np.arange(len(y)), rows)

    def open_places(self, x: np.ndarray, y: np.ndarray, corners: np.ndarray, side: int) -> np.ndarray:
        """(images, corners): where a sticker may do harm, since no voter who cannot see it is always right."""
        masks = self.vote.masks
        pairs, is_right = (
            np.transpose(np.triu_indices(len(masks))),
            np.ones((len(y), len(masks), len(masks)), bool),
        )
        found = self._is_right(x, y, np.arange(len(y)).repeat(len(pairs)), np.tile(pairs, (len(y), 1)))
        is_right[:, pairs[:, 0], pairs[:, 1]] = found.reshape(len(y), len(pairs))
        is_firm = is_right.all(axis=1) & is_right.all(axis=2)
        hides = np.array(
            [masks[:, top : top + side, left : left + side].all(axis=(1, 2)) for top, left in corners]
        )
        return ~(is_firm @ hides.T)
