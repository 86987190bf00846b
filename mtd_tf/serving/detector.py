"""Notices callers who search for the vote's boundaries.

The test on doubt is Page's CUSUM. Near-repeats follow Chen, Carlini and Wagner, "Stateful Detection of Black-Box
Adversarial Attacks", but only doubtful inputs count, and each is kept as one of Boufounos's universal embeddings.
"""

import hashlib
import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from mtd_tf.core.errors import InputError
from mtd_tf.core.saved_models import refuse_impure, saved_model_in
from mtd_tf.serving.saved_model import private_signatures
from mtd_tf.serving.watching import (
    DIGEST,
    FINGERPRINT,
    LEAD,
    MOST_COMPONENTS,
    WATCHED,
    Calibration,
    Seen,
    doubt_steps,
)

_MOST_CALLERS, _MOST_SKETCHES, _RETRIES_KEPT = 20_000, 4096, 16
_SECONDS_FLAGGED = 3600
# Two points at a distance of 1 differ in a quarter of their bits, and far ones in half.
_BITS, _NEAR_BITS, _CELL = 256, 64, 3.2
_OWN_NEIGHBOURS, _ALL_NEIGHBOURS = 3, 16
_BUDGET, _SHARED_BUDGET = 12, 24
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


@dataclass(slots=True)
class _Caller:
    doubt: float = 0.0
    spent: float = 0.0
    recent: tuple[int, ...] = ()
    """The digests of their last doubtful inputs, which other callers cannot push out."""
    flagged_until: float = -np.inf
    reason: str = ""


class ProbeDetector:
    """Notices callers who probe a published model, as `mtd-tf serve` does. Several threads may share one.

    An input is doubtful if the voters disagree on it, or one of them nearly does. A caller is flagged for an hour
    if too many of their inputs are doubtful, or if they use up a small budget, which easy inputs hardly refill. A
    doubtful input spends it if it nearly repeats their earlier ones, or is unlike any validation input.
    Exact repeats count once.

    It remembers the last 20,000 callers and 4,096 doubtful inputs. Of an input it keeps a keyed hash and a keyed
    sketch of 32 bytes, which tells only whether another input is near. The key never leaves memory.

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
        self._directions = rng.standard_normal((MOST_COMPONENTS, _BITS)) / _CELL
        self._offsets = rng.uniform(0, 2, _BITS)
        self._callers: OrderedDict[int, _Caller] = OrderedDict()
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
        return outputs, self.observe(caller, {name: outputs.pop(name) for name in WATCHED}, calibration)

    def is_flagged(self, caller: str) -> bool:
        """Whether the caller was found probing within the last hour."""
        with self._lock:
            # Asking keeps a refused caller in memory, however many others come.
            return self._clock() < self._caller(self._hash(caller.encode(errors="replace"))).flagged_until

    def observe(self, caller: str, seen: Seen, calibration: Calibration) -> Verdict:
        """Takes in a version's private outputs for one request."""
        owner, now = self._hash(caller.encode(errors="replace")), self._clock()
        points, strange = calibration.locate(seen[FINGERPRINT])
        cells = points @ self._directions[: points.shape[1]] + self._offsets
        sketches = np.packbits(cells % 2 < 1, axis=1).view(np.uint64)
        leads, steps = seen[LEAD].tolist(), doubt_steps(calibration.doubt_rate).tolist()
        is_new = is_spread = False
        for lead, sketch, raw, is_strange in zip(
            leads, sketches, seen[DIGEST], strange.tolist(), strict=True
        ):
            digest, is_doubtful = self._hash(raw.tobytes()), not lead >= calibration.least_lead
            # Every input is compared, or the time taken would show which are doubtful.
            with self._lock:
                state = self._caller(owner)
                is_retry, is_known, repeats, is_crowded = self._compare(
                    owner, sketch, digest, calibration.crowding
                )
                if is_retry or digest in state.recent:
                    continue
                is_counted = is_doubtful or calibration.shows_scores
                if is_counted:
                    self._store(state, owner, sketch, digest)
                # A popular input spends the shared budget once, whoever sends it.
                is_novel = is_counted and is_strange and not is_known
                self._spent = max(0.0, self._spent + is_novel - calibration.refund)
                is_spread |= (is_counted and is_crowded) or self._spent >= _SHARED_BUDGET
                self._spent %= _SHARED_BUDGET
                state.doubt = max(0.0, state.doubt + steps[is_doubtful])
                state.spent = max(
                    0.0, state.spent + (is_counted and (repeats or is_strange)) - calibration.refund
                )
                if state.doubt >= calibration.doubt_limit or state.spent >= _BUDGET:
                    is_new |= now >= state.flagged_until
                    state.reason = _OVER_BUDGET if state.spent >= _BUDGET else "too many doubtful inputs"
                    state.doubt, state.spent, state.flagged_until = 0.0, 0.0, now + _SECONDS_FLAGGED
        with self._lock:
            state = self._caller(owner)
            is_probing = is_new or now < state.flagged_until
        reason = state.reason if is_probing else f"{_OVER_BUDGET}, across callers" if is_spread else ""
        return Verdict(is_probing, is_new, is_spread, reason, sum(lead < 0 for lead in leads))

    def _hash(self, content: bytes) -> int:
        return int.from_bytes(hashlib.blake2b(content, digest_size=8, key=self._key).digest(), signed=True)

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
        return (
            digest in callers,
            digest in anyones,
            len(callers) >= _OWN_NEIGHBOURS + chance * int(np.count_nonzero(is_callers)),
            len(anyones) >= _ALL_NEIGHBOURS + chance * min(self._stored, _MOST_SKETCHES),
        )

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
