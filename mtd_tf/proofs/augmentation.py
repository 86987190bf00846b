"""Training on intervals behind augmentation layers: the input is augmented first, and the box is drawn around that.

A proof needs none of this, since those layers do nothing at inference.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from mtd_tf.defense.classifiers import ancestors, varying_op
from mtd_tf.proofs.intervals import Interval, replayed


class Augmentation(NamedTuple):
    """One traced call of a random layer that comes before all weights."""

    before: tf.Tensor
    after: tf.Tensor

    @property
    def ops(self) -> list[tf.Operation]:
        return [*ancestors(self.after, self.before)]

    def redraw(self, box: Interval) -> Interval:
        """From the box around `before`, one as wide around `after`, which ends where the batch's range does."""
        (low, high), clean = box.ends, tf.cast(self.before, tf.float32)
        reach, varied = tf.maximum(high - clean, clean - low), tf.cast(self.after, tf.float32)
        within_row = [*range(1, clean.shape.rank - 1)]
        # Behind a dead zone each value has a different reach, which has to move with it.
        moved = tf.maximum(*(tf.abs(self._same_draw(clean + sign * reach) - varied) for sign in (-1, 1)))
        reach = tf.minimum(moved, tf.reduce_max(reach, within_row, keepdims=True))
        least = tf.minimum(tf.reduce_min(low, [0, *within_row]), varied)
        most = tf.maximum(tf.reduce_max(high, [0, *within_row]), varied)
        return Interval.between(tf.maximum(varied - reach, least), tf.minimum(varied + reach, most), 0.0)

    def _same_draw(self, x: tf.Tensor) -> tf.Tensor:
        known = {self.before.ref(): tf.saturate_cast(x, self.before.dtype)}
        for op in self.ops:
            if op.type != "Shape" and any(tensor.ref() in known for tensor in op.inputs):
                results = replayed(op, [known.get(tensor.ref(), tensor) for tensor in op.inputs])
                known |= {tensor.ref(): result for tensor, result in zip(op.outputs, results, strict=True)}
        return tf.cast(known.get(self.after.ref(), self.after), tf.float32)


@contextmanager
def augmentations_of(network: keras.Model) -> Iterator[list[Augmentation]]:
    """Collects them, at any depth and of any class, while `network` is called in a graph."""
    found: list[Augmentation] = []

    def watched(call: Any, x: Any, *arguments: Any, **options: Any) -> Any:
        varied = call(x, *arguments, **options)
        if tf.is_symbolic_tensor(x) and tf.is_symbolic_tensor(varied) and varied is not x:
            is_first = not any(
                op.type == "ReadVariableOp" and op.outputs[0].dtype.is_floating for op in ancestors(x)
            )
            if is_first and varying_op(varied, x) is not None:
                found.append(Augmentation(x, varied))
        return varied

    # A container may also scale its input, so its layers are watched in its place. RandAugment calls none of its own.
    layers = [
        layer
        for layer in network._flatten_layers(include_self=False)
        if not layer.weights and (not layer._layers or hasattr(layer, "transform_images"))
    ]
    calls = [vars(layer).get("call") for layer in layers]
    for layer in layers:
        vars(layer)["call"] = partial(watched, layer.call)
    try:
        yield found
    finally:
        for layer, call in zip(layers, calls, strict=True):
            vars(layer).update(call=call) if call else vars(layer).pop("call")
