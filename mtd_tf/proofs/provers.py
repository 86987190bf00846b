"""Proves members right on every input of a cover, and from that a floor under the chance that the vote is right."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs
from mtd_tf.defense.calibration import NEAR_TIE, Reading
from mtd_tf.defense.classifiers import ancestors, final_op, logits_of
from mtd_tf.defense.vote_rule import VoteRule, leads
from mtd_tf.proofs.propagation import Propagation, why_not
from mtd_tf.threats.base import Cover, NoProof, Threat

_HOPELESS = 40
"""Where intervals miss by this many times the clean lead, the linear pass is not worth its time."""
_MOST_CELLS = 2560
_MATH_MODES = ("TF_SET_ONEDNN_FPMATH_MODE", "ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE")


class MemberProver:
    """Traces the bounds of `cover`'s network once, for any later cover of the same member.

    Raises:
        NoProof: If the network cannot be bounded.
    """

    def __init__(self, cover: Cover, reading: Reading) -> None:
        if reading.takes_log and reading.offset:
            raise NoProof("its threshold is set on probabilities that no softmax accounts for")
        refuse_lowered_precision()
        self._network, self._dtype, self._reading = cover.network, cover.dtype, reading
        self._box = (tf.TensorSpec((None, *cover.centre.shape[1:])),) * 2
        traced = tf.function(self._trace_intervals, autograph=False)
        self._intervals = traced.get_concrete_function(*self._box, tf.TensorSpec([None], tf.int64))

    def _propagate(self, low: tf.Tensor, high: tf.Tensor) -> Propagation:
        source = tf.identity(tf.cast(low, self._dtype))
        scores = self._network(source)
        if scores.dtype != tf.float32:
            raise NoProof(f"it computes in {scores.dtype.name}, and bounds are for float32")
        for op in ancestors(scores, final_op(scores).outputs[0]):
            if op.type == "Cast" and op.outputs[0].dtype.size < tf.float32.size:
                dtype = op.outputs[0].dtype.name
                raise NoProof(f"rounds the scores to {dtype}, and bounds are for float32", op)
        # Several sigmoids may all round to 1, so their logits do not say which wins, unless a threshold is on those.
        saturates = final_op(scores).type == "Sigmoid" and scores.shape[-1] > 1
        logits = scores if saturates and self._reading.benign is None else logits_of(scores)
        self.classes = logits.shape[-1]
        return Propagation(source, logits, low, high)

    def _trace_intervals(self, low: tf.Tensor, high: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        bounds = self._propagate(low, high)
        return tf.where(bounds.is_finite, bounds.least_leads(y), -np.inf)

    @cached_property
    def _linear(self) -> Any:
        def trace(low: tf.Tensor, high: tf.Tensor, weights: tf.Tensor) -> Any:
            bounds = self._propagate(low, high)
            return *bounds.linear_bound(weights), bounds.start.centre, bounds.is_finite

        weights = tf.TensorSpec((None, self.classes))
        return tf.function(trace, autograph=False).get_concrete_function(*self._box, weights)

    def interval_leads(self, cover: Cover, y: np.ndarray) -> np.ndarray:
        """A lower bound on how far the logit of `y` is above each, (rows, classes)."""
        size = inputs.batch_size(cover.low, max(4, _MOST_CELLS // self.classes))
        batches, y = inputs.batches(len(y), size), y.astype(np.int64)
        return np.concatenate([_bounded(self._intervals, cover.take(batch), y[batch]) for batch in batches])

    def linear_leads(self, cover: Cover, y: np.ndarray, rival: np.ndarray) -> np.ndarray:
        """A lower bound on how far the logit of `y` is above that of each row's `rival`."""
        every, leads = np.arange(self.classes), []
        for batch in inputs.batches(len(y), inputs.batch_size(cover.low, 256)):
            weights = np.float32(every == y[batch, None]) - (every == rival[batch, None])
            stopped, offset, slope, origin, is_finite = _bounded(self._linear, cover.take(batch), weights)
            with np.errstate(all="ignore"):
                lead = np.fmax(stopped, offset + cover.take(batch).least(slope, origin))
            leads.append(np.where(is_finite, lead, -np.inf))
        return np.concatenate(leads)

    def holds(self, cover: Cover, y: np.ndarray, clean_leads: np.ndarray) -> np.ndarray:
        """For each row, whether the member is certain to answer `y`. `clean_leads` only guides the effort."""
        reading, every = self._reading, np.arange(self.classes)
        shift = reading.offset / reading.scale * (every == reading.benign)
        needed = NEAR_TIE * (1 + np.abs(shift).max()) + shift - shift[y, None]
        spare = np.where(every == y[:, None], np.inf, self.interval_leads(cover, y) - needed)
        spare = np.where(np.isnan(spare), -np.inf, spare)
        has_budget = cover.most is not None or cover.length is not None
        is_hopeful = has_budget | (spare.min(axis=1) > -_HOPELESS * clean_leads)
        # The most doubtful rival goes first, so a row that cannot be proved costs one pass.
        while len(rows := np.flatnonzero(is_hopeful & (spare.min(axis=1) <= 0))):
            rival = spare[rows].argmin(axis=1)
            is_hopeful[rows] = self.linear_leads(cover.take(rows), y[rows], rival) > needed[rows, rival]
            spare[rows, rival] = np.where(is_hopeful[rows], np.inf, -np.inf)
        return spare.min(axis=1) > 0


@contextmanager
def without_tf32() -> Iterator[None]:
    """By default, a recent GPU multiplies float32 numbers with 10 of their 23 bits."""
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)


def refuse_lowered_precision() -> None:
    """Raises `NoProof` if the user has asked TensorFlow to run float32 graphs in 16 bits."""
    options = tf.config.optimizer.get_experimental_options()
    lowering = [name for name, is_on in options.items() if is_on and name.startswith("auto_mixed_precision")]
    lowering += [name for name in _MATH_MODES if os.environ.get(name, "").upper() not in ("", "STRICT")]
    if lowering:
        raise NoProof(f"{lowering[0]} lowers the precision of float32, which bounds do not allow for")


@without_tf32()
def _bounded(traced: Any, cover: Cover, per_row: np.ndarray) -> Any:
    """What a traced function of a cover's edges gives for its rows, run at a size that is quick."""
    padded = inputs.padded_rows(len(per_row))
    edges = (tf.constant(edge[padded], tf.float32) for edge in (cover.low, cover.high))
    found = traced(*edges, tf.constant(per_row[padded]))
    arrays = tf.nest.map_structure(np.asarray, found)
    return tf.nest.map_structure(lambda part: part[: len(per_row)] if part.ndim else part, arrays)


@dataclass(frozen=True)
class Proof:
    """What is certain of each member on each row, whatever allowed input is sent."""

    y: np.ndarray
    logits: np.ndarray
    """On the clean inputs, (members, rows, classes)."""
    held: np.ndarray
    """(rows, members): whether bounds show that the member stays right."""
    reached: int
    """The most members that one allowed change can touch. Of a split pool, that is only some."""

    def only(self, places: Sequence[int]) -> Self:
        return replace(self, logits=self.logits[places], held=self.held[:, places])

    def floor(self, rule: VoteRule) -> np.ndarray:
        """For each row, a lower bound on the chance of the right answer."""
        floor = rule.floor(self.held.sum(axis=1), len(self.logits))
        if self.reached >= len(self.logits):
            return floor
        changed = self.reached + unsteady(self.logits, self.y, rule)
        return np.maximum(floor, rule.guaranteed_chance(self.logits, self.y, changed))


def unsteady(logits: np.ndarray, y: np.ndarray, rule: VoteRule) -> np.ndarray:
    """For each row, the members whose ballot rounding could change, as another batch or machine may."""
    is_near = np.abs(leads(logits)).min(axis=-1) < NEAR_TIE
    if rule.runoff:
        is_near |= (np.abs(logits - logits[:, np.arange(len(y)), y, None]) < NEAR_TIE).sum(axis=-1) > 1
    return is_near.sum(axis=0)


class PoolProver:
    """Proves a pool's members right, under a threat or any other budget of it."""

    def __init__(self, members: Sequence[keras.Model], readings: Sequence[Reading]) -> None:
        self._members, self._readings = members, readings
        self._provers: dict[int, MemberProver] = {}
        self.obstacles: dict[int, str] = {}
        """By member: why it has no bounds."""

    @property
    def has_bounds(self) -> bool:
        return bool(self._provers)

    def prove(self, threat: Threat, x: Inputs, y: np.ndarray, logits: np.ndarray, rule: VoteRule) -> Proof:
        """`logits` are those that the members vote with on the clean inputs."""
        n, lead = len(self._members), leads(logits)[:, np.arange(len(y)), y].T
        proof = Proof(y, logits, np.zeros((len(y), n), bool), threat.members_reached(self._members))
        if proof.reached < n:  # Bounds would add little to a split pool's margin.
            return proof
        is_open = (lead > 0) & threat.attackers(y)[:, None]
        for place in range(n):
            # A row is left once too few members remain to win any vote. The first is always traced, for its obstacle.
            may_win = proof.held.sum(axis=1) + is_open[:, place:].sum(axis=1) >= rule.fewest_to_win
            rows = np.flatnonzero(may_win & is_open[:, place])
            if place not in self.obstacles and (len(rows) or not self._provers):
                proof.held[rows, place] = self._holds(place, threat, x, rows, y, lead[:, place])
        return proof

    def _holds(
        self, place: int, threat: Threat, x: Inputs, rows: np.ndarray, y: np.ndarray, lead: np.ndarray
    ) -> np.ndarray:
        member, reading, held = self._members[place], self._readings[place], np.zeros(len(rows), bool)
        try:
            if place not in self._provers:
                self._provers[place] = MemberProver(threat.cover(member, inputs.take(x, slice(1))), reading)
            for batch in inputs.batches(len(rows), 4 * inputs.batch_size(x)):
                chosen = rows[batch]
                cover = threat.cover(member, inputs.take(x, chosen))
                held[batch] = self._provers[place].holds(cover, y[chosen], lead[chosen] / reading.scale)
                if not held.any():  # A network that was not trained for it, and may be large.
                    break
        except NoProof as obstacle:
            self._provers.pop(place, None)
            self.obstacles[place] = why_not(obstacle, member)
        return held
