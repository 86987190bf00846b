"""Who a server's callers are, and what it does about one that probes the model."""

import hashlib
import ipaddress
import re
import secrets
import threading
import time
from collections import OrderedDict
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from aiohttp import web

from mtd_tf.core.progress import log
from mtd_tf.serving.detector import ProbeDetector
from mtd_tf.serving.monitoring import Monitor
from mtd_tf.serving.rest import Arrays
from mtd_tf.serving.rotator import Rotator
from mtd_tf.serving.watching import DIGEST, FINGERPRINT, MOST_COMPONENTS, Calibration

_CREDENTIAL = re.compile(r"(?i)auth|key|token|secret|cookie|session|pass|jwt|credential|assertion|cert")
_WITH_PORT = re.compile(r"\[(.*)\](?::[0-9]+)?|([0-9.]+):[0-9]+")
_SHOWN_CHARACTERS = 64
_MOST_DELAY, _MOST_DELAYED = 16, 10_000
_SECONDS_BETWEEN_CROWDS = 60
_COPIES, _MOST_STREAKS = 50, 20_000
# Points at a distance of 1 differ in a fifth of their bits, and far ones in half.
_BITS, _NEAR_BITS, _CELL = 128, 32, 4
_CONSEQUENCES = {
    "log": "It is still answered; --on-probing refuse would stop it.",
    "refuse": "It is refused for an hour.",
    "rotate": "It is refused for an hour, and a rotation is due.",
}


class Caller(NamedTuple):
    key: str
    """Tells callers apart. It is short however long the header was."""
    name: str
    """Safe in a log."""


def caller_at(address: str | None) -> Caller:
    name = _network(address or "") or "an unknown address"
    return Caller(name, name)


def caller_in(header: str, value: str) -> Caller:
    """The caller that a header names. Its key is no address's, so no header can put the blame on a direct caller."""
    if header.lower().endswith("forwarded-for"):
        # Each proxy adds an entry at the end. The caller may have written all the others.
        value = value.rpartition(",")[2].strip()
    network = _network(value)
    digest = hashlib.sha256((network or value).encode(errors="backslashreplace")).hexdigest()
    if _CREDENTIAL.search(header):
        return Caller(digest, f"sha256:{digest[:12]}")
    return Caller(digest, network or ascii(value[:_SHOWN_CHARACTERS]))


def _network(text: str) -> str | None:
    """An address without its port. One IPv6 user holds a whole /64."""
    if found := _WITH_PORT.fullmatch(text):
        text = found[1] or found[2] or ""
    if text.count(".") == 3 or ":" in text:  # Parsing what is no address is slow.
        with suppress(ValueError):
            address = ipaddress.ip_address(text)
            if isinstance(address, ipaddress.IPv6Address):
                return str(address.ipv4_mapped or ipaddress.IPv6Network((int(address), 64), strict=False))
            return str(address)
    return None


class Streaks:
    """Finds callers who mostly send altered copies of one input, however sure the voters are of it.

    It keeps one keyed sketch for each caller, by Boyer and Moore's majority vote.
    """

    def __init__(self) -> None:
        rng = np.random.default_rng(secrets.randbits(128))
        self._directions = rng.standard_normal((MOST_COMPONENTS, _BITS)) / _CELL
        self._offsets = rng.uniform(0, 2, _BITS)
        self._streaks: OrderedDict[str, tuple[int, int, int, int]] = OrderedDict()

    def reaches_limit(self, key: str, seen: Arrays, calibration: Calibration) -> bool:
        """True once in a streak. Exact repeats do not lengthen it."""
        points, _ = calibration.locate(seen[FINGERPRINT])
        cells = np.floor(points @ self._directions[: points.shape[1]] + self._offsets)
        sketches = np.packbits(cells / 2 == np.floor(cells / 2), axis=1)
        first, last, lead, longest = self._streaks.pop(key, (0, 0, 0, 0))
        is_reached = False
        for bits, raw in zip(sketches, seen[DIGEST], strict=True):
            sketch, digest = int.from_bytes(bits.tobytes()), hash(raw.tobytes())
            if lead == 0:
                first, lead, longest = sketch, 1, 1
            elif digest != last:
                lead = min(lead + 1, _COPIES) if (first ^ sketch).bit_count() < _NEAR_BITS else lead - 1
                is_reached |= longest < lead == _COPIES
                longest = max(longest, lead)
            last = digest
        self._streaks[key] = first, last, lead, longest
        if len(self._streaks) > _MOST_STREAKS:
            self._streaks.popitem(last=False)
        return is_reached


class Guard:
    """Takes `action` on probing. It outlives versions, and several threads may call it.

    The input that sets off an alarm is likely one that the voters disagreed on. So that no refusal or metric
    points at that input, the guard acts a secret number of rows later.
    """

    def __init__(self, action: str, header: str | None, monitor: Monitor, rotator: Rotator | None) -> None:
        self._action, self._header, self._monitor, self._rotator = action, header, monitor, rotator
        self._detector, self._lock = ProbeDetector(), threading.Lock()
        self._delays: dict[str, tuple[int, str]] = {}
        """For a caller that was just noticed: the rows that it is still answered, and the reason."""
        self._crowd_delay, self._crowd_quiet_until = secrets.randbelow(_MOST_DELAY), 0.0
        self._streaks, self._has_warned = Streaks(), False

    def identify(self, request: web.BaseRequest) -> Caller:
        if self._header is None:
            if "X-Forwarded-For" in request.headers:
                self._warn_once(
                    "A request came through a proxy, whose callers count as one without --caller-header."
                )
        elif self._header.lower() == "forwarded":
            if request.forwarded and (value := request.forwarded[-1].get("for")):
                return caller_in(self._header, value)
        elif value := request.headers.getall(self._header, [""])[-1].strip():
            return caller_in(self._header, value)
        if self._header and request.method == "POST":
            self._warn_once(
                f"A request has no {self._header} header. Such callers are known by their address."
            )
        return caller_at(request.remote)

    def refuses(self, caller: Caller) -> bool:
        with self._lock:
            is_due = self._action != "log" and caller.key not in self._delays
            return is_due and self._detector.is_flagged(caller.key)

    def observe(self, caller: Caller, seen: Arrays, calibration: Calibration) -> int:
        """Takes in some rows of a request, and gives on how many the voters disagreed."""
        rows = len(next(iter(seen.values())))
        verdict = self._detector.observe(caller.key, seen, calibration)
        with self._lock:
            if self._streaks.reaches_limit(caller.key, seen, calibration):
                # A fixed camera does the same, and sure answers teach an attacker little.
                log.warning(
                    "Possible probing by %s: %d altered copies of one input. That alone is not refused.",
                    caller.name,
                    _COPIES,
                )
                self._monitor.record_probing("copies")
            if verdict.is_new:
                self._delays[caller.key] = secrets.randbelow(_MOST_DELAY), verdict.reason
            if caller.key in self._delays:
                self._count_down(caller, rows)
            if verdict.is_spread and not verdict.is_probing and time.monotonic() >= self._crowd_quiet_until:
                self._count_down_crowd()
        return verdict.dissent

    def _count_down(self, caller: Caller, rows: int) -> None:
        left, reason = self._delays.pop(caller.key)
        if rows <= left and len(self._delays) < _MOST_DELAYED:
            self._delays[caller.key] = left - rows, reason
        else:
            self._act("caller", f"Probing by {caller.name}: {reason}. {_CONSEQUENCES[self._action]}")

    def _count_down_crowd(self) -> None:
        """Anyone can copy another's input, so likeness across callers refuses nobody."""
        self._crowd_delay -= 1
        if self._crowd_delay < 0:
            self._crowd_delay = secrets.randbelow(_MOST_DELAY)
            self._crowd_quiet_until = time.monotonic() + _SECONDS_BETWEEN_CROWDS
            self._act(
                "crowd",
                "Probing across callers: many doubtful inputs are near-repeats or strange. Nobody is refused.",
            )

    def _act(self, by: str, message: str) -> None:
        log.warning("%s", message)
        self._monitor.record_probing(by)
        if self._rotator:
            self._rotator.request()

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("%s", message)
