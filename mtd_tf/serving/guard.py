"""Who a server's callers are, and what it does about one that probes the model."""

import hashlib
import ipaddress
import re
import secrets
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from aiohttp import web

from mtd_tf.core.progress import log
from mtd_tf.serving.detector import STREAK, ProbeDetector, Verdict
from mtd_tf.serving.monitoring import Monitor
from mtd_tf.serving.rest import Arrays
from mtd_tf.serving.rotator import Rotator
from mtd_tf.serving.watching import LEAD, Calibration

_CREDENTIAL = re.compile(r"(?i)auth|key|token|secret|cookie|session|pass|jwt|credential|assertion|cert")
_WITH_PORT = re.compile(r"\[(.*)\](?::[0-9]+)?|([0-9.]+):[0-9]+")
_SHOWN_CHARACTERS = 64
_MOST_DELAY, _MOST_DELAYED = 16, 10_000
_SECONDS_BETWEEN_CROWDS = 60
_BATCH_ROWS, _MOST_WAITING_ROWS = 16, 64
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


class Guard:
    """Takes `action` on probing. It outlives versions, and several threads may call it.

    The input that sets off an alarm is likely one that the voters disagreed on. So that no refusal or metric
    points at that input, the guard acts a secret number of rows later.

    Up to 64 rows wait to be judged, so that a small request is answered first. Call `catch_up` after a reply if
    `has_batch`, and on a timer.
    """

    def __init__(self, action: str, header: str | None, monitor: Monitor, rotator: Rotator | None) -> None:
        self._action, self._header, self._monitor, self._rotator = action, header, monitor, rotator
        self._detector, self._lock = ProbeDetector(), threading.Lock()
        self._delays: dict[str, tuple[int, str]] = {}
        """For a caller that was just noticed: the rows that it is still answered, and the reason."""
        self._crowd_delay, self._crowd_quiet_until = secrets.randbelow(_MOST_DELAY), 0.0
        self._has_warned = False
        self._waiting: list[tuple[Caller, Arrays]] = []
        self._waiting_rows = 0
        self._calibration: Calibration | None = None
        """That of the version which answered the waiting rows."""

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

    def observe(self, caller: Caller, seen: Arrays, calibration: Calibration) -> None:
        """Takes in some rows of a request."""
        with self._lock:
            if calibration is not self._calibration:
                self._judge_waiting()
                self._calibration = calibration
            self._waiting.append((caller, seen))
            self._waiting_rows += len(seen[LEAD])
            if self._waiting_rows > _MOST_WAITING_ROWS:
                self._judge_waiting()

    @property
    def has_batch(self) -> bool:
        return self._waiting_rows >= _BATCH_ROWS

    def catch_up(self) -> None:
        with self._lock:
            self._judge_waiting()

    def _judge_waiting(self) -> None:
        waiting, self._waiting, self._waiting_rows = self._waiting, [], 0
        if waiting and self._calibration:
            requests = [(caller.key, seen) for caller, seen in waiting]
            verdicts = self._detector.observe_all(requests, self._calibration)
            for (caller, seen), verdict in zip(waiting, verdicts, strict=True):
                self._follow_up(caller, verdict, len(seen[LEAD]))

    def _follow_up(self, caller: Caller, verdict: Verdict, rows: int) -> None:
        if verdict.is_suspect:
            log.warning(
                "Possible probing by %s: %d inputs that are altered copies or strange. That alone is not refused.",
                caller.name,
                STREAK,
            )
            self._monitor.record_probing("copies")
        if verdict.is_new:
            self._delays[caller.key] = secrets.randbelow(_MOST_DELAY), verdict.reason
        if caller.key in self._delays:
            self._count_down(caller, rows)
        if verdict.is_spread and not verdict.is_probing and time.monotonic() >= self._crowd_quiet_until:
            self._count_down_crowd()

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
