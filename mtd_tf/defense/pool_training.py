"""One step of a pool's `fit`. A vote has no gradient, so each member learns from its own loss."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from mtd_tf.core.errors import InputError
from mtd_tf.defense.classifiers import conform, input_spec, network_of
from mtd_tf.defense.keyed_xor import ROUND_FIRST


def train_members(
    pool: keras.Model, members: Sequence[keras.Model], x: Any, y: Any, sample_weight: Any
) -> None:
    """Updates every member once, and the pool's metrics with each member's output.

    A weight that several members share gets the mean of their gradients, so that the size of its steps does not
    depend on the size of the pool.
    """
    if pool.loss is None:
        raise ValueError("No loss to train the members on. Provide a `loss` argument in `compile()`.")
    if not all(model.built for model in (pool, *pool.members)):
        pool(x)
    if not pool.trainable_weights:
        raise ValueError("No member has trainable weights, so there is nothing to train.")
    gradients: dict[int, list[tf.Tensor]] = {id(weight): [] for weight in pool.trainable_weights}
    outputs = []
    for member in members:
        if weights := member.trainable_weights:
            output, found = _learn(pool, member, _inputs_for(network_of(member), x), y, sample_weight)
            outputs.append(output)
            for weight, gradient in zip(weights, found, strict=True):
                if gradient is not None:
                    gradients[id(weight)].append(tf.convert_to_tensor(gradient))
    _check_one_loss_fits(outputs, pool.loss)
    means = [tf.add_n(parts) / len(parts) if parts else None for parts in gradients.values()]
    pool.optimizer.apply(means, pool.trainable_weights)


def _learn(pool: keras.Model, member: Any, x: Any, y: Any, sample_weight: Any) -> tuple[tf.Tensor, list[Any]]:
    """One member's output and gradients. The pool's loss and metrics take it in."""
    network, is_eager = network_of(member), tf.executing_eagerly()

    def loss_of(output: tf.Tensor) -> tf.Tensor:
        return sum(
            map(pool._aggregate_additional_loss, network.losses), pool._compile_loss(y, output, sample_weight)
        )

    attacked = None if member is network else member.attacked(x, y)
    with tf.GradientTape(watch_accessed_variables=is_eager) as tape:
        if attacked is None:
            loss = loss_of(output := member(x, training=True))
        else:
            loss, output = member.training_loss(x, attacked, y, loss_of, sample_weight)
        scaled = pool.optimizer.scale_loss(loss)
    # Only `tf.gradients` passes through the bounds of interval training.
    gradients = (tape.gradient if is_eager else tf.gradients)(
        scaled, [w.value for w in member.trainable_weights]
    )
    replicas = tf.distribute.get_strategy().num_replicas_in_sync  # Each has only its share of the loss.
    pool._loss_tracker.update_state(loss * replicas, sample_weight=tf.shape(output)[0])
    if pool._compile_metrics is not None:
        clean = output if attacked is None else network(x, training=False)
        pool._compile_metrics.update_state(y, clean, sample_weight)
    return output, gradients


def _inputs_for(member: keras.Model, x: Any) -> Any:
    spec = input_spec(member)
    if isinstance(spec, dict):
        x = {name: x[name] for name in spec}
    return x if spec is None else tf.nest.map_structure(conform, x, spec, check_types=False)


def _check_one_loss_fits(outputs: Sequence[tf.Tensor], loss: Any) -> None:
    """A loss for logits finds those behind a softmax. One for probabilities would silently misread logits."""
    are_squashed = {hasattr(output, "_keras_logits") for output in outputs}
    if len(are_squashed) > 1 and not getattr(loss, "from_logits", False):
        raise ValueError(
            "Some members end in a softmax or sigmoid and others do not, so this loss cannot train them all. "
            "Compile with a loss that has `from_logits=True`, or give all members the same ending."
        )
    if len({output.shape[1:].num_elements() for output in outputs}) > 1:
        raise ValueError("Some members give one column and others two, so one loss cannot train them all.")


def like_members(pool: keras.Model, y: Any, vote: Any) -> Any:
    """A vote between two classes as one column, if the loss and the labels are those of one-column members."""
    is_sparse = "sparse" in str(getattr(pool.loss, "name", pool.loss)).lower()
    declared = [output for member in pool.members for output in getattr(member, "outputs", None) or []]
    has_two_columns = any(tuple(part.shape[1:]) == (2,) for part in (y, *declared) if part is not None)
    return vote if vote.shape[-1] > 2 or is_sparse or has_two_columns else vote[:, 1:]


@contextmanager
def plain_refusals() -> Iterator[None]:
    """Gives the reason why a graph refused its input, without TensorFlow's pages of stack around it."""
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        if not (
            refusal := re.search(r"The model takes (\w+): whole numbers .*? other values\.", error.message)
        ):
            raise
        raise InputError(f"{refusal[0]} {ROUND_FIRST}" if refusal[1] == "uint8" else refusal[0]) from None
