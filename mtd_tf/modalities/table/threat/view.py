"""A member seen from the search space: scores of the real row that a point stands for, with gradients."""

from collections import defaultdict
from itertools import zip_longest
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.defense.classifiers import input_spec, scores_of
from mtd_tf.defense.member import as_member
from mtd_tf.modalities.table.members.layers import Curves, EncodeColumns
from mtd_tf.modalities.table.members.tree_layers import Leaves, leaves_layer, node_means
from mtd_tf.modalities.table.schema import UNSEEN, Schema, Slot
from mtd_tf.modalities.table.threat.space import Space
from mtd_tf.threats.base import EncoderView
from mtd_tf.trees.forest import Forest

_STEP_WIDTH = 0.05
"""In positions: how far from its threshold a split still pulls."""


def encoding_layer(member: keras.Model) -> EncodeColumns | None:
    """The encoder of a member that we built."""
    parts = as_member(member)
    last = None if parts is None else parts.encoder.layers[-1]
    return last if isinstance(last, EncodeColumns) else None


@tf.custom_gradient
def _through(forward: tf.Tensor, backward: tf.Tensor) -> tuple[tf.Tensor, Any]:
    """The values of `forward` with the gradient of `backward`. The audit sees through `tf.stop_gradient`."""
    return tf.identity(forward), lambda gradient: (None, gradient)


class _Snapping:
    """In a graph: what `Space` says that a point stands for."""

    def __init__(self, space: Space) -> None:
        self.space = space
        curves = space.curves.values()
        self._curves = Curves([positions for _, positions in curves], [values for values, _ in curves])
        self._whole = np.array([scale.whole for scale in space.schema.numbers.values()])

    def numbers(self, z: tf.Tensor) -> tf.Tensor:
        space = self.space
        positions = z[:, : len(space.position)]
        values = self._curves.at(positions)
        values = _through(tf.where(self._whole, tf.round(values), values), values)
        if not space.flag:
            return values
        flags = tf.gather(z, [space.flag.get(name, 0) for name in space.position], axis=1)
        return tf.where((flags > 0.5) & [name in space.flag for name in space.position], np.nan, values)

    def marks(self, z: tf.Tensor) -> list[tf.Tensor]:
        """The flags, and then each column's category, one-hot."""
        start = len(self.space.position)
        flags = z[:, start : start + len(self.space.flag)]
        marks = [_through(tf.cast(flags > 0.5, tf.float32), flags)]
        for group in self.space.group.values():
            scores = z[:, group]
            # As shares, only categories that beat the present mix rise, so the best one is left on top.
            shares = scores / tf.maximum(tf.reduce_sum(scores, axis=1, keepdims=True), 1e-6)
            marks.append(_through(tf.one_hot(tf.argmax(scores, axis=1), scores.shape[1]), shares))
        return marks


class _Features:
    """From points to what a member's own encoder gives for their rows, without passing through text."""

    def __init__(self, space: Space, encoder: EncodeColumns) -> None:
        self._snapping, self._encoder = _Snapping(space), encoder
        self._numbers = [space.position[name] for name in encoder.schema.numbers]
        self._trend = None if space.linear == encoder.linear else _trend(space, encoder)

        def as_read(slot: Slot) -> Slot:
            return (*slot[:2], encoder.schema.key(slot[2]))

        # The member may take several of the space's spellings for one category, and adds those up. It may
        # also have seen other data: what only it knows is read from a last column of zeros.
        slots, places = space.slots[len(space.position) :], defaultdict(list)
        for place, slot in enumerate(slots):
            places[as_read(slot)].append(place)
        mark_slots = encoder.schema.slots()[len(self._numbers) :]
        marks = [places[as_read(slot)] or [len(slots)] for slot in mark_slots]
        self._marks = list(zip_longest(*marks, fillvalue=len(slots)))

    def __call__(self, z: tf.Tensor) -> tf.Tensor:
        parts = []
        if self._numbers:
            numbers = tf.gather(self._snapping.numbers(z), self._numbers, axis=1)
            at = _picked(z, self._numbers)
            trend = self._trend.at(at) if self._trend else at
            parts.append(_through(self._encoder.positions(numbers), trend))
        if self._marks:
            marks = tf.concat([*self._snapping.marks(z), tf.zeros_like(z[:, :1])], axis=1)
            parts.append(tf.add_n([_picked(marks, list(places)) for places in self._marks]))
        return tf.concat(parts, axis=1)


def _trend(space: Space, encoder: EncodeColumns) -> Curves:
    """From the space's positions to the encoder's, coarsely: the slope at one point says little of a move."""
    knots, heights = [], []
    for name, scale in encoder.schema.numbers.items():
        values = np.unique(np.interp(np.linspace(0, 1, 5), scale.positions(), scale.values))
        at, to = space.positions(name, values), np.interp(values, *scale.curve(encoder.linear))
        knots.append(np.concatenate([at[:1] - 1, at, at[-1:] + 1]))
        heights.append(np.concatenate([to[:1] - 1, to, to[-1:] + 1]))
    return Curves(knots, heights)


def _picked(matrix: tf.Tensor, columns: list[int]) -> tf.Tensor:
    """Those columns, as slices: the gradient of a gather costs more than a small body does."""
    runs = np.split(np.array(columns), np.flatnonzero(np.diff(columns) != 1) + 1)
    return tf.concat([matrix[:, run[0] : run[-1] + 1] for run in runs], axis=1)


class _RawInputs:
    """From points to the raw inputs of a user's network. Only its floats have gradients."""

    def __init__(self, space: Space, spec: Any) -> None:
        self._snapping, self._spec = _Snapping(space), spec

    def __call__(self, z: tf.Tensor) -> Any:
        space, spec = self._snapping.space, self._spec
        if not isinstance(spec, dict):
            return tf.cast(self._snapping.numbers(z), spec.dtype)
        columns = {}
        if space.position:
            columns = dict(zip(space.position, tf.unstack(self._snapping.numbers(z), axis=1), strict=True))
        for name, group in space.group.items():
            known = [*space.schema.categories[name], UNSEEN]
            columns[name] = tf.gather(known, tf.argmax(z[:, group], axis=1))
        return {
            name: tf.reshape(tf.cast(columns[name], part.dtype), (-1, *part.shape[1:]))
            for name, part in spec.items()
        }


def cuts_in(space: Space, schema: Schema, forest: Forest) -> tuple[np.ndarray, np.ndarray]:
    """For each node of a member with that `schema`: the value of a point that it reads, and its threshold there."""
    known = {(name, role, schema.key(category)): at for at, (name, role, category) in enumerate(space.slots)}
    places, cuts = np.zeros(len(forest.feature), np.int32), np.full(len(forest.feature), 0.5, np.float32)
    for feature, (name, role, category) in enumerate(schema.slots()):
        nodes, place = forest.feature == feature, known.get((name, role, schema.key(category)))
        if place is None:  # No point has this category, so the split is out of reach.
            cuts[nodes] = np.inf
            continue
        places[nodes] = place
        if role == "position":
            cuts[nodes] = space.positions(name, forest.threshold[nodes])
    return places, cuts


class _SlopedTrees:
    """A body of trees with its real scores, and the gradient that it would have if each split were a soft step."""

    def __init__(self, space: Space, schema: Schema, body: keras.Model, leaves: Leaves) -> None:
        forest, self._leaves = leaves.forest(), leaves
        self._places, self._cuts = cuts_in(space, schema, forest)
        means = node_means(forest)[:, -leaves.value.shape[1] :]
        self._steps = ((means[forest.right] - means[forest.left]) / np.pi).astype(np.float32)
        self._rest = keras.Model(leaves.output, body.output)

    def __call__(self, features: tf.Tensor, z: tf.Tensor) -> tf.Tensor:
        *path, last = self._leaves.path(features)
        values = soft = tf.gather(tf.convert_to_tensor(self._leaves.value), last)
        for nodes in path:
            past = tf.gather(z, tf.gather(self._places, nodes), batch_dims=1) - tf.gather(self._cuts, nodes)
            soft += tf.gather(self._steps, nodes) * tf.atan(past / _STEP_WIDTH)[..., None]
        return self._rest(_through(values, soft))


class PointModel(keras.Model):
    """`member` as a model of points. It shares the member's weights, so training one trains the other."""

    def __init__(self, member: keras.Model, space: Space, spec: Any = None) -> None:
        super().__init__()
        encoder, parts = encoding_layer(member), as_member(member)
        spec = input_spec(member) or spec
        self.network = member if encoder is None or parts is None else parts.body
        self._inputs_at = _RawInputs(space, spec) if encoder is None else _Features(space, encoder)
        leaves = encoder and leaves_layer(self.network)
        self._trees = (
            _SlopedTrees(space, encoder.schema, self.network, leaves) if encoder and leaves else None
        )
        self.built = True

    def call(self, z: tf.Tensor, training: bool = False) -> Any:
        if self._trees:
            return self._trees(self._inputs_at(z), z)
        return self.network(self._inputs_at(z), training=training)


class TableView(EncoderView):
    def __init__(self, member: keras.Model, space: Space, spec: Any) -> None:
        self._model = PointModel(member, space, spec)

    def trace(self, z: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        encoded = tf.identity(z)
        return scores_of(self._model, encoded), [encoded]
