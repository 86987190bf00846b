"""Notices callers who search for the vote's boundaries.

The test on doubt is Page's CUSUM. Near-repeats follow Chen, Carlini and Wagner, "Stateful Detection of Black-Box
Adversarial Attacks", but only those at a boundary count, and each is kept as one of Boufounos's universal embeddings.
"""

import hashlib
import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from mtd_tf.core.errors import InputError
from mtd_tf.core.saved_models import refuse_impure, saved_model_in
from mtd_tf.serving.saved_model import private_signatures
from mtd_tf.serving.watching import (
    ANSWER,
    DIGEST,
    FINGERPRINT,
    LEAD,
    MOST_COMPONENTS,
    Calibration,
    Seen,
    doubt_steps,
    pop_seen,
)

_MOST_CALLERS, _MOST_FLAGGED, _MOST_SKETCHES = 20_000, 20_000, 4096
_RETRIES_KEPT, _LATEST_KEPT = 16, 12
_MOST_DIGEST_BYTES = 256
_SECONDS_FLAGGED = 3600
# Two points at a distance of 1 differ in a quarter of their bits, and far ones in half.
_BITS, _NEAR_BITS, _CELL = 256, 64, 3.2
_OWN_NEIGHBOURS, _ALL_NEIGHBOURS, _BURST = 3, 16, 128
_BUDGET, _SHARED_BUDGET = 12, 24
STREAK = 50
_OVER_BUDGET = "too many doubtful inputs that are near-repeats or strange"


class Verdict(NamedTuple):
    """What the detector makes of one request. None of it is for the caller."""

    is_probing: bool
    """Whether the caller is flagged, which only their own inputs can bring about."""
    is_new: bool
    """Whether this request got them flagged."""
    is_spread: bool
    """Whether it holds one of many probes, from any callers. That is no ground to refuse this caller."""
    reason: str
    dissent: int
    """On how many of its inputs the voters disagreed."""
    is_suspect: bool
    """Whether it completes a streak of 50 near-repeats or strange inputs, however easy. A fixed camera sends
    those too, so that is ground for a warning only."""


class _Row(NamedTuple):
    sketch: int
    digest: int
    answer: int
    lead: float
    is_strange: bool


@dataclass(slots=True)
class _Caller:
    doubt: float = 0.0
    spent: float = 0.0
    recent: tuple[int, ...] = ()
    """The digests of their last doubtful inputs, which other callers cannot push out."""
    sketches: tuple[int, ...] = ()
    digests: tuple[int, ...] = ()
    answers: tuple[int, ...] = ()
    """These three describe their latest inputs, doubtful or not, the newest first."""
    streak: int = 0
    is_suspect: bool = False

    def follow(self, row: _Row) -> bool:
        """Takes in their next input. Says whether it got another answer than the last one that it nearly repeats."""
        if row.digest in self.digests:
            return False
        nearness = [(row.sketch ^ sketch).bit_count() < _NEAR_BITS for sketch in self.sketches]
        is_near = any(nearness)
        # The newest, not the nearest: that may date from before a change of answer that is already counted.
        is_flipped = is_near and self.answers[nearness.index(True)] != row.answer
        self.sketches = (row.sketch, *self.sketches[: _LATEST_KEPT - 1])
        self.digests = (row.digest, *self.digests[: _LATEST_KEPT - 1])
        self.answers = (row.answer, *self.answers[: _LATEST_KEPT - 1])
        if is_near or row.is_strange:
            self.streak = min(self.streak + 1, STREAK)
            self.is_suspect |= self.streak == STREAK
        elif self.streak:
            self.streak -= 1
            self.is_suspect &= self.streak > 0
        return is_flipped


class ProbeDetector:
    """Notices callers who probe a published model, as `mtd-tf serve` does. Several threads may share one.

    An input is doubtful if the voters disagree on it, or one of them nearly does. A caller is flagged for an hour
    if too many of their inputs are doubtful, or if they use up a small budget, which easy inputs hardly refill. A
    doubtful input spends it if it nearly repeats their earlier ones, or is unlike any validation input.
    So does a near-repeat that gets another answer, however sure the voters are. Exact repeats count once.

    It remembers the last 20,000 callers with 12 inputs each, as many flagged callers, and 4,096 doubtful inputs. Of
    an input it keeps the answer, a keyed hash and a keyed sketch of 32 bytes, which tells only whether another input
    is near. The key never leaves memory.

    Args:
        version: The version that `predict` answers with, or a folder of versions for the newest.
        clock: Gives the time in seconds.

    Example:

    >>> detector = mtd_tf.ProbeDetector(mtd_tf.publish("saved_models/digits"))
    >>> outputs, verdict = detector.predict("alice", {"inputs": x_test[:5]})
    >>> sorted(outputs), verdict.is_probing
    (['class_id', 'label'], False)
    """

    def __init__(
        self, version: str | Path | None = None, *, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._clock, self._lock, self._key = clock, threading.Lock(), secrets.token_bytes(32)
        rng = np.random.default_rng(secrets.randbits(128))
        self._directions = rng.standard_normal((MOST_COMPONENTS, _BITS), np.float32) / (2 * _CELL)
        self._offsets = rng.random(_BITS, np.float32)
        self._digest_key = rng.integers(-(2**63), 2**63, _MOST_DIGEST_BYTES)
        self._callers: OrderedDict[int, _Caller] = OrderedDict()
        # Until when, and why. They are kept apart, so that a flood of new callers frees none of them.
        self._flagged: OrderedDict[int, tuple[float, str]] = OrderedDict()
        # A ring of the doubtful inputs. Its empty places hold random bits, which are near nothing.
        self._sketches = rng.integers(2**64, size=(_BITS // 64, _MOST_SKETCHES), dtype=np.uint64)
        self._owners, self._digests = np.zeros((2, _MOST_SKETCHES), np.int64)
        self._stored, self._spent = 0, 0.0
        self._loaded: tuple[Any, dict[str, Any], Calibration] | None = None
        if version is not None:
            self.load(version)

    def load(self, version: str | Path) -> None:
        """Has `predict` answer with another version, such as a rotation's. What is known of callers stays."""
        path = saved_model_in(Path(version))
        if path is None or (calibration := Calibration.read(path)) is None:
            raise InputError(
                f"{version} is not a version that can be watched. Publish a run, or give `validation` to "
                "mtd_tf.export."
            )
        refuse_impure(path)
        session = tf.compat.v1.Session(graph=tf.Graph())
        tf.compat.v1.saved_model.load(session, ["serve"], str(path))
        self._loaded = session, private_signatures(path), calibration

    def predict(
        self, caller: str, inputs: Mapping[str, Any], signature: str = "serving_default"
    ) -> tuple[dict[str, np.ndarray], Verdict]:
        """Gives the version's usual outputs for a batch, and the verdict on it.

        Args:
            caller: Who asks, such as an account or an address.
            inputs: The signature's inputs by name, as TF Serving takes them.
            signature: The name of the signature.
        """
        if self._loaded is None:
            raise InputError("The detector has no version to answer with. Give one to `load`.")
        session, signatures, calibration = self._loaded
        if signature not in signatures:
            raise InputError(f"`signature` must be one of {sorted(signatures)}. Received: {signature!r}")
        called = signatures[signature]
        if set(inputs) != set(called.inputs):
            raise InputError(f"`inputs` must hold {sorted(called.inputs)}. Received: {sorted(inputs)}")
        feeds = {info.name: _unwrapped(name, inputs[name], info) for name, info in called.inputs.items()}
        outputs = session.run({name: info.name for name, info in called.outputs.items()}, feeds)
        return outputs, self.observe(caller, pop_seen(outputs), calibration)

    def is_flagged(self, caller: str) -> bool:
        """Whether the caller was found probing within the last hour."""
        with self._lock:
            return bool(self._reason(self._owner(caller)))

    def observe(self, caller: str, seen: Seen, calibration: Calibration) -> Verdict:
        """Takes in a version's private outputs and answers for one request."""
        return self._observe([(caller, seen)], calibration, hides_time=True)[0]

    def observe_all(self, requests: Sequence[tuple[str, Seen]], calibration: Calibration) -> list[Verdict]:
        """As `observe` for each caller and request in turn, but faster. Doubtful inputs take some microseconds
        longer than others, so call it where a caller cannot time a single input."""
        return self._observe(requests, calibration, hides_time=False)

    def _observe(
        self, requests: Sequence[tuple[str, Seen]], calibration: Calibration, *, hides_time: bool
    ) -> list[Verdict]:
        rows = self._rows([seen for _, seen in requests], calibration)
        steps = doubt_steps(calibration.doubt_rate).tolist()
        with self._lock:
            return [
                self._judge(
                    self._owner(caller), islice(rows, len(seen[LEAD])), calibration, steps, hides_time
                )
                for caller, seen in requests
            ]

    def _rows(self, requests: Sequence[Seen], calibration: Calibration) -> Iterator[_Row]:
        fingerprints, digests, answers, leads = (
            np.concatenate([seen[name] for seen in requests]) for name in (FINGERPRINT, DIGEST, ANSWER, LEAD)
        )
        points, strange = calibration.locate(fingerprints)
        phases = points @ self._directions[: points.shape[1]] + self._offsets
        sketches = np.packbits(phases - np.floor(phases) < 0.5, axis=1).view(f"V{_BITS // 8}").ravel()
        digests = digests @ self._digest_key[: digests.shape[1]]
        columns = (column.tolist() for column in (digests, answers, leads, strange))
        return map(_Row._make, zip(map(int.from_bytes, sketches.tolist()), *columns, strict=True))

    def _judge(
        self, owner: int, rows: Iterator[_Row], calibration: Calibration, steps: list[float], hides_time: bool
    ) -> Verdict:
        state, was_flagged = self._caller(owner), bool(self._reason(owner))
        dissent, is_spread, is_suspect = 0, False, False
        for row in rows:
            was_suspect, is_doubtful = state.is_suspect, not row.lead >= calibration.least_lead
            is_counted = state.follow(row) or is_doubtful or calibration.shows_scores
            is_suspect |= state.is_suspect and not was_suspect
            dissent += row.lead < 0
            is_retry, spends, is_novel = row.digest in state.recent, False, False
            if hides_time or (is_counted and not is_retry):
                sketch = np.frombuffer(row.sketch.to_bytes(_BITS // 8), np.uint64)
                is_stored, is_known, repeats, is_crowded = self._compare(
                    owner, sketch, row.digest, calibration.crowding
                )
                is_retry |= is_counted and is_stored
            if is_retry:
                continue
            if is_counted:
                self._store(state, owner, sketch, row.digest)
                # A popular input spends the shared budget once, whoever sends it.
                spends, is_novel = repeats or row.is_strange, row.is_strange and not is_known
                is_spread |= is_crowded
            self._spent = max(0.0, self._spent + is_novel - calibration.refund)
            if self._spent >= _SHARED_BUDGET:
                is_spread, self._spent = True, 0.0
            state.doubt = max(0.0, state.doubt + steps[is_doubtful])
            state.spent = max(0.0, state.spent + spends - calibration.refund)
            if state.doubt >= calibration.doubt_limit or state.spent >= _BUDGET:
                self._flag(owner, _OVER_BUDGET if state.spent >= _BUDGET else "too many doubtful inputs")
                state.doubt = state.spent = 0.0
        is_probing = bool(reason := self._reason(owner))
        if is_spread and not is_probing:
            reason = f"{_OVER_BUDGET}, across callers"
        return Verdict(is_probing, is_probing and not was_flagged, is_spread, reason, dissent, is_suspect)

    def _owner(self, caller: str) -> int:
        digest = hashlib.blake2b(caller.encode(errors="replace"), digest_size=8, key=self._key).digest()
        return int.from_bytes(digest, signed=True)

    def _flag(self, owner: int, reason: str) -> None:
        self._flagged[owner] = self._clock() + _SECONDS_FLAGGED, reason
        self._flagged.move_to_end(owner)
        if len(self._flagged) > _MOST_FLAGGED:
            self._flagged.popitem(last=False)

    def _reason(self, owner: int) -> str:
        """Why the caller is flagged, or nothing."""
        until, reason = self._flagged.get(owner, (-np.inf, ""))
        return reason if self._clock() < until else ""

    def _caller(self, owner: int) -> _Caller:
        state = self._callers.setdefault(owner, _Caller())
        self._callers.move_to_end(owner)
        if len(self._callers) > _MOST_CALLERS:
            self._callers.popitem(last=False)
        return state

    def _compare(
        self, owner: int, sketch: np.ndarray, digest: int, crowding: float
    ) -> tuple[bool, bool, bool, bool]:
        """Whether this input is stored for the caller, and for anyone; and then the same for many near it."""
        differences = np.bitwise_count(self._sketches ^ sketch[:, None]).sum(axis=0, dtype=np.uint16)
        near, is_callers = (differences < _NEAR_BITS).nonzero()[0], self._owners == owner
        stored = self._digests[near]
        callers, anyones = stored[is_callers[near]].tolist(), set(stored.tolist())
        # The more inputs are stored, the more of them are near an honest one by chance.
        chance = 3 * crowding + 0.002
        newest = set(stored[(self._stored - 1 - near) % _MOST_SKETCHES < _BURST].tolist())
        is_crowded = any(
            len(found) >= _ALL_NEIGHBOURS + chance * min(self._stored, among)
            for found, among in ((anyones, _MOST_SKETCHES), (newest, _BURST))
        )
        repeats = len(callers) >= _OWN_NEIGHBOURS + chance * int(np.count_nonzero(is_callers))
        return digest in callers, digest in anyones, repeats, is_crowded

    def _store(self, state: _Caller, owner: int, sketch: np.ndarray, digest: int) -> None:
        place = self._stored % _MOST_SKETCHES
        self._sketches[:, place], self._owners[place], self._digests[place] = sketch, owner, digest
        self._stored += 1
        state.recent = (digest, *state.recent[: _RETRIES_KEPT - 1])


def _unwrapped(name: str, values: Any, info: Any) -> Any:
    """A session would turn 300 into 44, and 0.5 into 0, where the input is of bytes."""
    dtype = tf.as_dtype(info.dtype)
    if dtype.is_integer and (np.asarray(values).astype(dtype.as_numpy_dtype) != values).any():
        raise InputError(f"`{name}` must hold whole numbers from {dtype.min} to {dtype.max}.")
    return values
