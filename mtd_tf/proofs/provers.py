"""Proves members right on every input of a cover, and from that a floor under the chance that the vote is right."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import keras
import numpy as np
import tensorflow as tf

from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs
from mtd_tf.core.progress import log
from mtd_tf.defense.calibration import NEAR_TIE, Reading
from mtd_tf.defense.classifiers import ancestors, final_op, logits_of
from mtd_tf.defense.masks import masked_vote
from mtd_tf.defense.vote_rule import VoteRule, leads
from mtd_tf.proofs.crown import Crown
from mtd_tf.proofs.masks import MaskProver
from mtd_tf.proofs.matrices import MatrixNetwork, Values, traced_values
from mtd_tf.proofs.propagation import Propagation, why_not
from mtd_tf.threats.base import Cover, NoProof, Threat

_HOPELESS = 40
"""Where intervals miss by this many times the clean lead, the linear pass is not worth its time."""
_MOST_CELLS = 2560
_PROOFS_WORTH_SAYING = 50
_USUAL_WORK, _LEAST_SHARE = 2e8, 0.25
_MATH_MODES = ("TF_SET_ONEDNN_FPMATH_MODE", "ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE")


class ProofEffort(NamedTuple):
    """How hard CROWN tries. These are counts, so that an audit repeats."""

    steps: int
    """Of tuning, for each rival class."""
    work: float
    """Multiplications for the hidden units of one input."""
    patience: float
    """How many inputs in a row may fail, beyond as many as were proved. One that fails widely counts as several,
    and one that was cheap as a fraction."""
    fewest_proofs: int
    """If a member is given up before there are this many, the rest of the pool is too."""


PROOF_EFFORTS = {
    "quick": ProofEffort(5, 1e9, 4, 4),
    "standard": ProofEffort(20, 2e9, 8, 4),
    "thorough": ProofEffort(60, 2e10, 64, 0),
}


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
        specs = *self._box, tf.TensorSpec([None], tf.int64)
        # One trace serves both. TensorFlow prunes what the second does not give.
        self._all_values = tf.function(self._trace_intervals, autograph=False).get_concrete_function(*specs)
        leads = tf.function(lambda *given: self._all_values(*given)[0], autograph=False)
        self._intervals = leads.get_concrete_function(*specs)

    @property
    def depth(self) -> int:
        """How many operations its bounds pass through."""
        return len(self._bounds.steps)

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

    def _trace_intervals(
        self, low: tf.Tensor, high: tf.Tensor, y: tf.Tensor
    ) -> tuple[tf.Tensor, list[Values]]:
        self._bounds = bounds = self._propagate(low, high)
        return tf.where(bounds.is_finite, bounds.least_leads(y), -np.inf), traced_values(bounds)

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

    def _by_intervals(self, cover: Cover, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The lead that `y` needs over each class, and how much of it intervals have to spare."""
        reading, every = self._reading, np.arange(self.classes)
        shift = reading.offset / reading.scale * (every == reading.benign)
        needed = NEAR_TIE * (1 + np.abs(shift).max()) + shift - shift[y, None]
        spare = np.where(every == y[:, None], np.inf, self.interval_leads(cover, y) - needed)
        return needed, np.where(np.isnan(spare), -np.inf, spare)

    def holds(self, cover: Cover, y: np.ndarray, clean_leads: np.ndarray) -> np.ndarray:
        """For each row, whether the member is certain to answer `y`. `clean_leads` only guides the effort."""
        needed, spare = self._by_intervals(cover, y)
        has_budget = cover.most is not None or cover.length is not None
        is_hopeful = has_budget | (spare.min(axis=1) > -_HOPELESS * clean_leads)
        # The most doubtful rival goes first, so a row that cannot be proved costs one pass.
        while len(rows := np.flatnonzero(is_hopeful & (spare.min(axis=1) <= 0))):
            rival = spare[rows].argmin(axis=1)
            is_hopeful[rows] = self.linear_leads(cover.take(rows), y[rows], rival) > needed[rows, rival]
            spare[rows, rival] = np.where(is_hopeful[rows], np.inf, -np.inf)
        return spare.min(axis=1) > 0

    def matrices(self, cover: Cover) -> MatrixNetwork | None:
        """The member as CROWN needs it, or `None` if it is too large."""
        if not self._all_values.structured_outputs[1]:
            return None
        network = MatrixNetwork(self._bounds, self._values, cover.take(slice(1)))
        return network if network.nodes else None

    def _values(self, cover: Cover) -> list[Values]:
        edges = (tf.constant(edge, tf.float32) for edge in (cover.low, cover.high))
        with without_tf32():
            return self._all_values(*edges, tf.zeros(1, tf.int64))[1]

    def crown_margins(
        self, batches: Iterable[tuple[Cover, np.ndarray]], effort: ProofEffort
    ) -> Iterator[tuple[float, float]]:
        """For each row of the covers and labels in turn, a margin that is above 0 only if the member is certain to
        answer right, and the work that it took. A member that is too large gives none."""
        network, every = None, np.eye(self.classes)
        for cover, y in batches:
            if (network := network or self.matrices(cover)) is None:
                return
            for row, (needed, spare) in enumerate(zip(*self._by_intervals(cover, y), strict=True)):
                rivals = np.flatnonzero(spare <= 0)
                if not -np.inf < spare.min() <= 0:  # Where intervals overflow, the model may too.
                    yield spare.min(), 0.0
                    continue
                crown = Crown(network, cover.take(slice(row, row + 1)), effort.work)
                yield crown.margin(every[y[row]] - every[rivals], needed[rivals], effort.steps), crown.work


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
    together: np.ndarray | int = 0
    """For each row, how many of the other members are right on any one input, though not always the same ones."""

    def only(self, places: Sequence[int]) -> Self:
        return replace(self, logits=self.logits[places], held=self.held[:, places], together=0)

    def floor(self, rule: VoteRule) -> np.ndarray:
        """For each row, a lower bound on the chance of the right answer."""
        floor = rule.floor(self.held.sum(axis=1) + self.together, len(self.logits))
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
        self.masked = {place: MaskProver(one) for place, one in enumerate(members) if masked_vote(one)}
        """The members that vote from behind masks, which need no bounds."""
        self.obstacles: dict[int, str] = {}
        """By member: why it has no bounds."""

    @property
    def has_bounds(self) -> bool:
        return bool(self._provers or self.masked.keys() - self.obstacles.keys())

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

    def tighten(
        self, proof: Proof, threat: Threat, x: Inputs, left: np.ndarray, rule: VoteRule, effort: ProofEffort
    ) -> Proof:
        """Adds what CROWN proves, which costs far more an input than `prove` does.

        Args:
            left: (rows, members): each member's lead on the worst input that attacks found, or 0 to skip a row.
        """
        held, is_open, n = proof.held.copy(), (left > 0) & ~proof.held, len(self._members)
        is_open[:, [*self.obstacles, *self.masked]] = False
        depths = {place: prover.depth for place, prover in self._provers.items()}
        # The likeliest go first: the shallowest member, and the inputs that are furthest from falling.
        for place in sorted(range(n), key=lambda place: depths.get(place, np.inf)):
            sure, possible = held.sum(axis=1) + proof.together, is_open.sum(axis=1)
            rows = np.flatnonzero(is_open[:, place] & (rule.floor(sure + possible, n) > rule.floor(sure, n)))
            rows, is_open[:, place] = rows[np.argsort(-left[rows, place], kind="stable")], False
            if not len(rows):
                continue
            lead = left[rows, place] / self._readings[place].scale
            held[rows, place], gave_up = self._holds_by_crown(place, threat, x, rows, proof.y, lead, effort)
            if gave_up and held.sum() - proof.held.sum() < effort.fewest_proofs:
                break
        return replace(proof, held=held)

    def _holds(
        self, place: int, threat: Threat, x: Inputs, rows: np.ndarray, y: np.ndarray, lead: np.ndarray
    ) -> np.ndarray:
        member, reading, held = self._members[place], self._readings[place], np.zeros(len(rows), bool)
        with self._noting_obstacle(place):
            if place in self.masked:
                return self._holds_behind_masks(place, threat, inputs.take(x, rows), y[rows])
            prover = self._prover(place, threat, x)
            for batch in inputs.batches(len(rows), 4 * inputs.batch_size(x)):
                chosen = rows[batch]
                cover = threat.cover(member, inputs.take(x, chosen))
                held[batch] = prover.holds(cover, y[chosen], lead[chosen] / reading.scale)
                if not held.any():  # A network that was not trained for it, and may be large.
                    break
        return held

    @without_tf32()
    def _holds_behind_masks(self, place: int, threat: Threat, x: Inputs, y: np.ndarray) -> np.ndarray:
        if self._readings[place].benign is not None:
            raise NoProof("its threshold may overrule the vote of its masks")
        refuse_lowered_precision()
        self.masked[place].check(threat)
        return self.masked[place].holds(inputs.loaded(x), y)

    def _holds_by_crown(
        self,
        place: int,
        threat: Threat,
        x: Inputs,
        rows: np.ndarray,
        y: np.ndarray,
        lead: np.ndarray,
        effort: ProofEffort,
    ) -> tuple[np.ndarray, bool]:
        """Also says whether it gave up."""
        held, failures = np.zeros(len(rows), bool), 0.0
        batches = (
            (threat.cover(self._members[place], inputs.take(x, rows[batch])), y[rows[batch]])
            for batch in inputs.batches(len(rows), inputs.batch_size(x, 8))
        )
        with self._noting_obstacle(place):
            for done, (margin, work) in enumerate(
                self._prover(place, threat, x).crown_margins(batches, effort)
            ):
                held[done], share = margin > 0, np.clip(work / _USUAL_WORK, _LEAST_SHARE, 1)
                failures = 0 if held[done] else failures + share * (1 - margin / np.median(lead))
                if held[done] and held.sum() == _PROOFS_WORTH_SAYING:
                    log.info("Proving more inputs with tighter bounds, which takes longer.")
                if failures >= effort.patience + held.sum():
                    return held, True
        return held, False

    def _prover(self, place: int, threat: Threat, x: Inputs) -> MemberProver:
        if place not in self._provers:
            cover = threat.cover(self._members[place], inputs.take(x, slice(1)))
            self._provers[place] = MemberProver(cover, self._readings[place])
        return self._provers[place]

    @contextmanager
    def _noting_obstacle(self, place: int) -> Iterator[None]:
        try:
            yield
        except NoProof as obstacle:
            self._provers.pop(place, None)
            self.obstacles[place] = why_not(obstacle, self._members[place])
