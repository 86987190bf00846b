"""Running all members of a pool in one call, for an attack's inner loop."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from mtd_tf.attacks.classifier import Classifier
from mtd_tf.core.tracing import Traced
from mtd_tf.defense.member import Member, shared_backbone
from mtd_tf.threats.ascent import input_gradients, margin_gradient
from mtd_tf.threats.box import BoxThreat


class JoinedMembers:
    """The members' own graphs, joined. On a small batch, a call for each would cost as much as their arithmetic."""

    MOST_VALUES = 40_000
    """In a batch. All members' activations are held at once."""

    def __init__(self, members: Sequence[Classifier]) -> None:
        self.members = members
        self.run = Traced(lambda *x: [member.traced(*x) for member in members], *members[0].packing.specs)

    @cached_property
    def gradients(self) -> Traced:
        """Each member's `Classifier.gradient`, with a sharpness for each."""
        each = [member.gradient for member in self.members]
        return Traced(
            lambda z, up, down, sharpness: [one(z, up, down, sharpness[at]) for at, one in enumerate(each)],
            *each[0].specs[:3],
            tf.TensorSpec([len(each)]),
        )


class SharedStem:
    """Traced functions of all the `members` of one backbone, whose stem runs once for all of them."""

    def __init__(self, backbone: Member, members: Sequence[Classifier], threat: BoxThreat) -> None:
        self.members, self._backbone, self._threat = members, backbone, threat

    @classmethod
    def of(cls, members: Sequence[Classifier], threat: Any) -> "SharedStem | None":
        backbone = shared_backbone([member.model for member in members])
        if backbone is None or len(members) < 2 or any(member.takes_log for member in members):
            return None
        return cls(backbone, members, threat) if isinstance(threat, BoxThreat) else None

    def _heads(self, features: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        scores = [(member, member.model.head(features, training=False)) for member in self.members]
        labels = [member.reading.labels(output) for member, output in scores]
        logits = [member.scale * member.reading.logits(output) for member, output in scores]
        return tf.stack(labels, axis=1), tf.stack(logits)

    @cached_property
    def run(self) -> Any:
        """From raw inputs to the labels, (rows, members), and the scaled logits, (members, rows, classes)."""
        return Traced(lambda x: self._heads(self._backbone(x, training=False)), self.members[0].spec)

    @cached_property
    def _view(self) -> Any:
        return self._threat.view(self._backbone, self.members[0].spec)

    @cached_property
    def logits_at(self) -> Any:
        """From points of the search space to the scaled logits."""
        view = self._view
        return Traced(lambda z: self._heads(view.trace(z)[0])[1], tf.TensorSpec(self.members[0].spec.shape))

    @cached_property
    def gradient(self) -> Any:
        """Of `(z, up, down, sharpness, weights)`: the members' `Classifier.gradient`s in the search space, summed."""
        view = self._view

        def gradient(
            z: tf.Tensor, up: tf.Tensor, down: tf.Tensor, sharpness: tf.Tensor, weights: tf.Tensor
        ) -> Any:
            with input_gradients(z.graph):
                features, encoded = view.trace(z)
                logits = self._heads(features)[1]
            pull = weights[..., None] * margin_gradient(logits, up, down, sharpness[:, None, None])
            found = tf.gradients(logits, encoded, pull, stop_gradients=encoded, unconnected_gradients="zero")
            slopes = np.ones(len(found)) if view.slopes is None else view.slopes
            parts = zip(found, slopes, strict=True)
            total = tf.add_n([tf.reshape(part, tf.shape(z)) * np.float32(slope) for part, slope in parts])
            return tf.where(tf.math.is_finite(total), total, 0.0)

        first = self.members[0]
        mask, n = tf.TensorSpec((None, first.classes), tf.bool), len(self.members)
        specs = tf.TensorSpec(first.spec.shape), mask, mask, tf.TensorSpec([n]), tf.TensorSpec((n, None))
        return Traced(gradient, *specs)
