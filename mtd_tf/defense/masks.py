"""Two rounds of masking, after Xiang et al., "PatchCleanser: Certifiably Robust Defense against Adversarial Patches
for Any Image Classifier"."""

from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.core.errors import InputError
from mtd_tf.defense.classifiers import labels_of, logits_of, scores_of
from mtd_tf.defense.member import Member, as_member

_GREY = 128
_LEAST_LEAD, _LOWEST_SCORE = 0.01, -1e3
_VALUES_AT_ONCE = 400_000


def _bands(length: int, sticker: int, count: int) -> np.ndarray:
    """Up to `count` runs of pixels, (runs, length), of which one holds any run of `sticker`."""
    places = np.array_split(np.arange(length - sticker + 1), min(count, length - sticker + 1))
    return np.array([np.isin(np.arange(length), range(own[0], own[-1] + sticker)) for own in places])


def mask_grid(size: Sequence[int], sticker: int, most: int) -> np.ndarray:
    """Up to `most` rectangles, (masks, height, width), of which one hides any square of `sticker` pixels.

    Of all grids it takes the one whose largest mask is smallest.

    Example:

    >>> mask_grid((32, 32), 5, 16).sum(axis=(1, 2)).tolist() == [11 * 11] * 16
    True
    """
    if sticker >= min(size):
        raise InputError(
            f"Masks for a sticker of {sticker} pixels would hide images of {size[0]} by {size[1]} from edge to edge. "
            "Lower threat.sticker."
        )
    grids = [
        (_bands(size[0], sticker, rows), _bands(size[1], sticker, most // rows))
        for rows in range(1, most + 1)
    ]
    down, across = min(grids, key=lambda grid: grid[0][0].sum() * grid[1][0].sum())
    return (down[:, None, :, None] & across[None, :, None, :]).reshape(-1, *size)


@keras.saving.register_keras_serializable(package="mtd_tf")
class MaskedVote(keras.layers.Layer):
    """Lets one network vote from behind each mask of a grid.

    A voter who dissents from the majority is asked again, with each other mask added. One who never wavers
    wins, and otherwise the majority does. So if the network gives one class behind every pair of masks, no sticker
    changes the answer: the voter who cannot see it never wavers, and any other does once it is hidden too.

    The output is the voters' mean logits, with the winner raised to the top. Gradients are the mean's.

    Args:
        network: From encoded images to class scores.
        size: The images' height and width. An encoded image may have another shape, in the same order.
        sticker: The side of the largest sticker that one mask always hides.
        most: The most masks that the grid may have.
        fill: The encoded value that a mask shows.
    """

    def __init__(
        self, network: keras.Model, size: Sequence[int], sticker: int, most: int, fill: float, **kwargs: Any
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.network, self.sticker, self.most, self.fill = network, sticker, most, fill
        self.masks = mask_grid(size, sticker, most)
        self.supports_jit = False
        self.built = True

    def compute_output_shape(self, shape: Any) -> tuple[Any, int]:
        return shape[0], max((2, *self.network.outputs[0].shape[1:]))

    def hidden(self, x: tf.Tensor, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        """In a graph: each image behind the two masks of those numbers."""
        masks = tf.constant(self.masks.reshape(len(self.masks), -1, 1))
        pixels = tf.reshape(x, (-1, masks.shape[1], x.shape[1:].num_elements() // masks.shape[1]))
        shown = tf.where(tf.gather(masks, first) | tf.gather(masks, second), self.fill, pixels)
        return tf.reshape(shown, (-1, *x.shape[1:]))

    def logits(self, x: tf.Tensor, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        """In a graph: the network's logits behind those masks. The vote and its proof both ask here."""
        scores = scores_of(self.network, self.hidden(x, first, second))
        labels_of(scores)  # Refuses an output that does not say where its classes divide.
        return logits_of(scores)

    def _asked(self, x: tf.Tensor, rows: tf.Tensor, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        """The `logits` of some rows, in batches of bounded memory, and of few sizes for oneDNN's sake."""
        count, size = tf.size(rows), 4 * max(1, _VALUES_AT_ONCE // (4 * x.shape[1:].num_elements()))
        asked = tf.pad(tf.stack([rows, first, second]), [(0, 0), (0, -count % 4)])
        classes, steps = self.compute_output_shape(x.shape)[1], -(-count // size)

        def step(number: tf.Tensor, found: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
            rows, first, second = tf.unstack(asked[:, number * size : (number + 1) * size], 3)
            return number + 1, found.write(number, self.logits(tf.gather(x, rows), first, second))

        found = tf.TensorArray(tf.float32, steps, infer_shape=False, element_shape=(None, classes))
        found = tf.while_loop(lambda number, _: number < steps, step, (0, found), parallel_iterations=1)[1]
        return tf.reshape(found.concat(), (-1, classes))[:count]

    def _unwavering(self, x: tf.Tensor, labels: tf.Tensor, voters: tf.Tensor) -> tf.Tensor:
        """Those of `voters`, each a row and a mask, who keep their label whichever mask is added."""

        def step(added: tf.Tensor, voters: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            logits = self._asked(x, voters[:, 0], voters[:, 1], tf.fill(tf.shape(voters)[:1], added))
            keeps = tf.argmax(logits, 1, tf.int32) == tf.gather_nd(labels, voters)
            return added + 1, tf.boolean_mask(voters, keeps)

        def goes_on(added: tf.Tensor, voters: tf.Tensor) -> tf.Tensor:
            return (added < len(self.masks)) & (tf.size(voters) > 0)

        shapes = tf.TensorShape(()), tf.TensorShape((None, 2))
        return tf.while_loop(goes_on, step, (0, voters), shapes, parallel_iterations=1)[1]

    def _vote(self, x: tf.Tensor) -> tf.Tensor:
        count, classes = len(self.masks), self.compute_output_shape(x.shape)[1]
        seats = tf.range(tf.shape(x)[0] * count)
        logits = tf.reshape(
            self._asked(x, seats // count, seats % count, seats % count), (-1, count, classes)
        )
        labels = tf.argmax(logits, 2, tf.int32)
        majority = tf.argmax(tf.reduce_sum(tf.one_hot(labels, classes), 1), 1, tf.int32)
        dissenters = tf.cast(tf.where(labels != majority[:, None]), tf.int32)
        firm = self._unwavering(tf.stop_gradient(x), labels, dissenters)
        # Two who never waver have one label, since each was asked behind the other's mask.
        overruling = tf.math.unsorted_segment_max(tf.gather_nd(labels, firm), firm[:, 0], tf.shape(x)[0])
        return _led_by(tf.where(overruling < 0, majority, overruling), tf.reduce_mean(logits, 1))

    def call(self, x: tf.Tensor) -> tf.Tensor:
        # Reading the network's last operation takes a graph.
        return tf.function(self._vote, autograph=False)(x) if tf.executing_eagerly() else self._vote(x)

    def get_config(self) -> dict[str, Any]:
        own = {
            "size": list(self.masks.shape[1:]),
            "sticker": self.sticker,
            "most": self.most,
            "fill": self.fill,
        }
        return {"name": self.name, "network": keras.saving.serialize_keras_object(self.network), **own}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**{**config, "network": keras.saving.deserialize_keras_object(config["network"])})


def _led_by(winner: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Raises each winner to the top. Its lead still grows with its own logit, which a search can follow."""
    logits = tf.where(tf.math.is_finite(logits), logits, 0.0)
    logits = tf.maximum(logits - tf.stop_gradient(tf.reduce_max(logits, 1, keepdims=True)), _LOWEST_SCORE)
    wins = tf.one_hot(winner, logits.shape[1], True, False)
    rival = tf.reduce_max(tf.where(wins, -np.inf, logits), 1, keepdims=True)
    raised = tf.where(wins, rival + tf.nn.softplus(logits - rival) + _LEAST_LEAD, logits)
    return logits + tf.stop_gradient(raised - logits)


def _keeps_pixels_apart(encoder: keras.Model) -> bool:
    return all(
        getattr(layer, "is_per_value", False) or type(layer) is keras.layers.Reshape
        for layer in encoder.layers[1:]
    )


def behind_masks(model: keras.Model, sticker: int, most: int) -> Member:
    """A member for images that answers by the `MaskedVote` of `model`'s own layers."""
    member = as_member(without_masks(model))
    if member is None or not _keeps_pixels_apart(member.encoder):
        raise InputError(
            f"pool.split: masks needs a network of floats with no key, and {model.name!r} is none."
        )
    shape = member.input.shape[1:]
    fill = float(np.ravel(member.encoder(np.full((1, *shape), _GREY, np.uint8)))[0])
    encoded = keras.Input(member.encoder.output.shape[1:])
    vote = MaskedVote(member.body, shape[:2], sticker, most, fill, name="masked_vote")
    return Member(member.encoder, keras.Model(encoded, vote(encoded), name="body"), member.name)


def masked_vote(model: keras.Model) -> MaskedVote | None:
    """The vote that alone decides `model`'s answer, if any. It goes by the layers, since a proof rests on it."""
    if not isinstance(model, Member) or not _keeps_pixels_apart(model.encoder):
        return None
    layers = model.body.layers[1:]
    is_alone = len(layers) == 1 == len(model.body.operations) - 1 and type(layers[0]) is MaskedVote
    return layers[0] if is_alone else None


def without_masks(model: keras.Model) -> keras.Model:
    """The network that votes in `model`, on whole images. Any other model as it is."""
    vote = masked_vote(model)
    return model if vote is None else Member(model.encoder, vote.network, model.name)
