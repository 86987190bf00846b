"""Members inside a traced vote: what they are fed, and which of them are drawn."""

import numbers
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.defense.calibration import Reading
from mtd_tf.defense.classifiers import conform, input_spec, scores_of, spec_of


class Voter:
    """One member on one batch. Called with the numbers of some rows, it gives its labels for them, and with
    `with_logits` its logits too."""

    def __init__(self, member: keras.Model, reading: Reading, inputs: Any, *, with_logits: bool) -> None:
        spec = input_spec(member)
        if isinstance(spec, dict):
            inputs = {name: inputs[name] for name in spec}
        self.inputs = inputs if spec is None else tf.nest.map_structure(conform, inputs, spec)

        def answer(x: Any) -> Any:
            scores = scores_of(member, x)
            self.classes = max(2, scores.shape[-1])
            labels = reading.labels(scores)
            return (labels, reading.logits(scores)) if with_logits else labels

        # Inlined, a member that is not drawn would still cost a visit to each of its ops.
        traced = tf.function(answer, autograph=False, experimental_attributes={"_noinline": True})
        self._member, self._answer = member, traced.get_concrete_function(spec_of(self.inputs))

    def on_all_rows(self) -> Any:
        return with_padded_batch(self._member, self._answer, self.inputs)

    def __call__(self, rows: tf.Tensor) -> Any:
        # oneDNN builds its kernels anew for each batch size, so the draws must lead to few sizes.
        count = tf.size(rows)
        unit = tf.where(count > 512, 32, tf.where(count > 32, 8, 1))
        padded = tf.pad(rows, [(0, -count % unit)])
        chosen = tf.nest.map_structure(lambda x: tf.gather(x, padded), self.inputs)
        answers = with_padded_batch(self._member, self._answer, chosen)
        return tf.nest.map_structure(lambda answer: answer[:count], answers)


def with_padded_batch(network: keras.Model, answer: Callable[[Any], Any], inputs: Any) -> Any:
    """In a graph: `answer(inputs)`. If `network` convolves, a single row runs twice over; see `padded_rows`."""
    if all(len(weight.shape) < 3 for weight in network.weights):
        return answer(inputs)
    count = tf.shape(tf.nest.flatten(inputs)[0])[0]
    again = tf.cast(count == 1, tf.int32)
    answers = answer(tf.nest.map_structure(lambda x: tf.concat([x, x[:again]], 0), inputs))
    return tf.nest.map_structure(lambda part: part[:count], answers)


def secret_turns(inputs: Any, n: int) -> tf.Tensor:
    """In a graph: for each row, a permutation that says when each of `n` members is drawn.

    Neither TensorFlow's Mersenne Twister, which gives the seed, nor the Philox draw is cryptographic, and
    TensorFlow gives a running server no new entropy.
    """
    rows = tf.shape(tf.nest.flatten(inputs)[0])[0]
    # Every seeded generator would replay its draws in each process that loads an export.
    seed = tf.raw_ops.NonDeterministicInts(shape=[2], dtype=tf.int64)
    # That op's generator has only a 32-bit seed, which a caller could search. These 128 bits are the system's.
    seed = tf.bitwise.bitwise_xor(seed, np.frombuffer(secrets.token_bytes(16), np.int64))
    return tf.math.top_k(tf.random.stateless_uniform((rows, n), seed, dtype=tf.float64), n).indices


def run_drawn_voters(voters: Sequence[Voter], turns: tf.Tensor, k: int) -> tuple[tf.Tensor, tf.Tensor]:
    """In a graph: the labels, (rows, k), and the logits, (k, rows, classes), of each row's first k voters."""

    def hear(voter: Voter, rows: tf.Tensor) -> Any:
        nothing = tf.zeros([0], tf.int32), tf.zeros([0, voter.classes])
        return tf.cond(tf.size(rows) > 0, lambda: voter(rows), lambda: nothing)

    member_turns = tf.unstack(turns, len(voters), axis=1)
    due = [tf.cast(tf.where(turn < k)[:, 0], tf.int32) for turn in member_turns]
    seats = [rows * k + tf.gather(turn, rows) for turn, rows in zip(member_turns, due, strict=True)]
    labels, logits = (tf.dynamic_stitch(seats, part) for part in zip(*map(hear, voters, due), strict=True))
    by_row = tf.reshape(logits, (-1, k, voters[0].classes))
    return tf.reshape(labels, (-1, k)), tf.transpose(by_row, (1, 0, 2))


def as_column(values: Any, spec: tf.TensorSpec) -> Any:
    if tf.is_tensor(values):
        return values
    if spec.dtype != tf.string:
        return np.asarray(values, dtype=np.float32 if spec.dtype.is_floating else None)
    cells = np.asarray(values, dtype=object)
    text = [cell if isinstance(cell, str | bytes) else _as_text(cell) for cell in cells.ravel()]
    return tf.constant(text, tf.string, shape=cells.shape)


def _as_text(cell: Any) -> str:
    """A missing value is the empty string, and a whole number that pandas holds as 80.0 is "80"."""
    if isinstance(cell, numbers.Real) and not isinstance(cell, bool):
        return "" if cell != cell else str(int(float(cell)) if float(cell).is_integer() else cell)
    return "" if cell is None or type(cell).__name__ == "NAType" else str(cell)
