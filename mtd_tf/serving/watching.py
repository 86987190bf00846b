"""What a version privately tells a watcher of each input, and what of that is normal on validation data."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import tensorflow as tf
from scipy.spatial.distance import pdist, squareform
from scipy.special import betaincinv

CALIBRATION_FILE = "assets.extra/probe_calibration.npz"
WATCHED = LEAD, FINGERPRINT, DIGEST = "watched_lead", "watched_fingerprint", "watched_digest"
"""The private outputs. The lead is the least that any voter gave the answer, so below 0 the voters disagreed."""
ANSWER = "class_id"
"""The public output that a watcher sees with them."""

Fingerprint = Callable[[Any], tf.Tensor]
Seen = Mapping[str, np.ndarray]

MOST_COMPONENTS = 64
_MOST_NUMBERS, _STRING_BUCKETS = 256, 64
_NARROW_SHARE = 0.04
_NEAR_SHARE, _DAMPING, _HORIZON = 0.0003, 0.1, 0.2
# A few hundred rows miss the most ordinary inputs, which have the most neighbours.
_LEAST_CROWDING = 0.025
# The CUSUM test's bound: an honest caller goes at least this many inputs, on average, to a false alarm.
_INPUTS_PER_FALSE_ALARM = 100_000


def by_dtype(x: Any) -> dict[tf.DType, tf.Tensor]:
    """In a graph: all values of raw inputs, as one matrix for each dtype."""
    groups: dict[tf.DType, list[tf.Tensor]] = {}
    for column in tf.nest.flatten(x):
        groups.setdefault(column.dtype, []).append(tf.reshape(column, (-1, column.shape[1:].num_elements())))
    return {dtype: tf.concat(columns, 1) for dtype, columns in groups.items()}


def plain_fingerprint(x: Any, scale: Callable[[tf.Tensor], tf.Tensor] = lambda numbers: numbers) -> tf.Tensor:
    """In a graph: the numbers of each input, averaged in runs where they are many, and its hashed strings."""
    parts = []
    for dtype, values in by_dtype(x).items():
        if dtype == tf.string:
            buckets = tf.strings.to_hash_bucket_fast(values, 2**31) * (2 * np.arange(values.shape[1]) + 1)
            parts.append(tf.reduce_sum(tf.one_hot(buckets % _STRING_BUCKETS, _STRING_BUCKETS), axis=1))
            continue
        numbers, width = tf.cast(values, tf.float32), values.shape[1]
        numbers = scale(tf.where(tf.math.is_finite(numbers), numbers, 0.0))
        if (run := math.ceil(width / _MOST_NUMBERS)) > 1:
            padded = tf.pad(numbers, [(0, 0), (0, -width % run)])
            numbers = tf.reduce_mean(tf.reshape(padded, (-1, math.ceil(width / run), run)), axis=2)
        parts.append(numbers)
    return tf.concat(parts, 1)


def describe(x: Any, fingerprint: Fingerprint) -> dict[str, tf.Tensor]:
    """In a graph: each input's fingerprint, and a digest that only an exact repeat shares."""
    digests = [tf.fingerprint(values) for values in by_dtype(x).values()]
    return {FINGERPRINT: fingerprint(x), DIGEST: tf.concat(digests, 1)}


def pop_seen(outputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """What a watcher sees of a private signature's outputs. Only the public ones stay in `outputs`."""
    answers = outputs[ANSWER]  # A signature that answers for positions in a row pads them with -1.
    return {ANSWER: answers[answers >= 0], **{name: outputs.pop(name) for name in WATCHED}}


@dataclass(frozen=True)
class Calibration:
    """What honest inputs look like to one version. It holds averages over validation rows, and no row."""

    least_lead: float
    """An input with a lower lead is doubtful. That covers all dissent, and the narrowest margins."""
    doubt_rate: float
    """An upper bound on the share of honest inputs that are doubtful."""
    doubt_limit: float
    """Where the CUSUM test on doubt raises its alarm."""
    centre: np.ndarray
    axes: np.ndarray
    """The mean and the leading principal components of the fingerprints."""
    scales: np.ndarray
    """Whitens those components, so that near-repeats end up less than 1 apart."""
    most_residual: float
    """An input is strange if more of its fingerprint than this lies outside the components."""
    refund: float
    """What any input gives back to a caller's budget: about twice the share of honest inputs that spend it."""
    crowding: float
    """The largest share of the honest inputs, or of the doubtful ones, that are near any one of them."""
    shows_scores: bool
    """Whether callers get scores. They can then learn from any input, and not only from a doubtful one."""
    horizon: float = math.inf
    """Points are drawn in to less than this length, so that mostly their direction counts. Probes of one input
    can lie as far apart as two dull inputs, but they point the same way."""

    @classmethod
    def fit(cls, seen: Seen, *, shows_scores: bool = False) -> Self:
        """`seen` holds the private outputs for validation rows, in the order in which they were recorded."""
        first = np.sort(np.unique(seen[DIGEST], axis=0, return_index=True)[1])
        leads, fingerprints = np.nan_to_num(seen[LEAD][first]), np.nan_to_num(seen[FINGERPRINT][first])
        agreed = leads[leads > 0]
        least_lead = float(np.quantile(agreed, _NARROW_SHARE, method="lower")) if len(agreed) else 0.0
        is_doubtful = leads < least_lead
        count = is_doubtful.sum()
        rate = min(float(betaincinv(count + 1, max(len(leads) - count, 1e-3), 0.95)), 0.99)
        # Honest doubt may come in runs, such as one patient's beats. The limit is well above the worst of them.
        sums = np.cumsum([0, *doubt_steps(rate)[is_doubtful.astype(int)]])
        limit = max(math.log(_INPUTS_PER_FALSE_ALARM), 1.5 * (sums - np.minimum.accumulate(sums)).max())

        # The first half gives the components, so that the second shows how far new inputs stray from them.
        half = (len(leads) + 1) // 2
        centre, axes, variances = _principal_components(fingerprints[:half].astype(float))
        points, residuals = _split(fingerprints - centre, axes)
        most_residual, refund = 1.1 * float(residuals[half:].max(initial=0)) + 1e-3, min(4 / len(leads), 0.1)
        scales = 1 / np.sqrt(variances + _DAMPING * variances.mean() + 1e-12)
        horizon = _HORIZON * float(np.median(np.linalg.norm(points * scales, axis=1))) or 1.0
        pairs = pdist(_drawn_in(points * scales, horizon))
        apart = pairs[pairs > 1e-6]
        radius = float(np.quantile(apart, _NEAR_SHARE)) if len(apart) else 1e-3
        is_near, counted = squareform(pairs < radius), is_doubtful | shows_scores
        shares = (among.sum(axis=1) / len(among) for among in (is_near, is_near[counted][:, counted]))
        crowding = max(float(share.max(initial=_LEAST_CROWDING)) for share in shares)
        centre, axes, scales = (array.astype(np.float32) for array in (centre, axes, scales / radius))
        return cls(
            least_lead,
            rate,
            float(limit),
            centre,
            axes,
            scales,
            most_residual,
            refund,
            crowding,
            shows_scores,
            horizon / radius,
        )

    def locate(self, fingerprints: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each input's point, and whether it is strange."""
        points, residuals = _split(fingerprints - self.centre, self.axes)
        return _drawn_in(points * self.scales, self.horizon), residuals > self.most_residual

    def write(self, version: Path) -> None:
        np.savez(version / CALIBRATION_FILE, **asdict(self))

    @classmethod
    def read(cls, version: Path) -> Self | None:
        """A version's calibration, or `None` if it was published without one."""
        if not (version / CALIBRATION_FILE).is_file():
            return None
        with np.load(version / CALIBRATION_FILE) as file:
            return cls(**{name: value if value.ndim else value.item() for name, value in file.items()})


def doubt_steps(rate: float) -> np.ndarray:
    """The log-likelihood ratios of an easy and of a doubtful input: a prober's against an honest caller's."""
    probing = (1 + rate) / 2
    return np.log([(1 - probing) / (1 - rate), probing / rate])


def _principal_components(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean, axes and variances. The axes are far fewer than the rows, which cannot be read from them."""
    centre = rows.mean(axis=0)
    variances, axes = np.linalg.eigh((rows - centre).T @ (rows - centre) / len(rows))
    kept = max(1, min(MOST_COMPONENTS, len(rows) // 3, rows.shape[1] // 2))
    return centre, axes[:, -kept:], variances[-kept:].clip(0)


def _drawn_in(points: np.ndarray, horizon: float) -> np.ndarray:
    return points / np.sqrt(1 + np.square(points / horizon).sum(axis=1, keepdims=True))


def _split(centred: np.ndarray, axes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's coordinates along the axes, and the length of the rest."""
    points = centred @ axes
    return points, np.sqrt(np.square(centred - points @ axes.T).sum(axis=1))
