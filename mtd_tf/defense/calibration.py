"""What is fitted on validation data after training: the threshold, the flag's margin and the calibration.

Logits have the shape (members, rows, classes).
"""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf
from scipy.special import log_softmax

from mtd_tf.core.errors import InputError
from mtd_tf.core.section import Section
from mtd_tf.defense.classifiers import labels_of, logits_of
from mtd_tf.defense.vote_rule import VoteRule, leads

NEAR_TIE = 1e-4
"""Logits that are closer than this may swap places in another batch or on another machine."""
_BIAS_DEVIATION = 2.0


class Reading(Section):
    """How one member's output becomes the logits that it votes with."""

    takes_log: bool = False
    """Whether the output is probabilities that no softmax at its end accounts for."""
    scale: float = 1.0
    """The inverse of its temperature."""
    benign: int | None = None
    offset: float = 0.0
    """Added to the scaled logit of the `benign` class."""

    def logits(self, scores: tf.Tensor) -> tf.Tensor:
        logits = logits_of(scores)
        logits = self.scale * (tf.math.log(logits + 1e-30) if self.takes_log else logits)
        return logits + np.float32(self.offset) * (np.arange(logits.shape[-1]) == self.benign)

    def labels(self, scores: tf.Tensor) -> tf.Tensor:
        """Without a threshold nothing fitted touches the label, which a partitioned pool's certificate needs."""
        return labels_of(scores if self.benign is None else self.logits(scores))


class Decision(Section):
    """The fitted values, and what they were fitted for."""

    k: int
    false_alarms: float | None = None
    review: float | None = None
    readings: tuple[Reading, ...]
    margin: float | None = None
    slope: float
    biases: tuple[float, ...]

    @property
    def rule(self) -> VoteRule:
        return VoteRule(self.k, self.margin, self.slope, self.biases)


def fit_decision(
    outputs: np.ndarray,
    y: np.ndarray,
    k: int,
    *,
    benign: int | None = None,
    false_alarms: float | None = None,
    review: float | None = None,
) -> Decision:
    """Each step works on what the one before gives: temperatures, offsets, the margin, the calibration."""
    check_enough(y, benign, false_alarms, review)
    rule, logits = VoteRule(k), finite(outputs.astype(float))
    takes_log = [*map(are_probabilities, logits)]
    logits[takes_log] = np.log(logits[takes_log] + 1e-30)
    scales = np.array([_inverse_temperature(member_logits, y) for member_logits in logits])
    logits *= scales[:, None, None]
    offsets, shift = np.zeros(len(logits)), np.zeros(logits.shape[-1])
    if false_alarms is None:
        benign = None
    else:
        assert benign is not None
        offsets = Threshold(logits[:, y == benign], benign, rule).offsets_within(false_alarms)
        logits, shift[benign] = shifted(logits, benign, offsets), offsets.mean()
    readings = tuple(
        Reading(takes_log=log, scale=scale, benign=benign, offset=offset)
        for log, scale, offset in zip(takes_log, scales, offsets, strict=True)
    )
    slope, biases = _calibration(rule.pooled_at_random(logits, np.random.default_rng(0)) - shift, y)
    return Decision(
        k=k,
        false_alarms=false_alarms,
        review=review,
        readings=readings,
        margin=None if review is None else margin_for(logits, rule, review),
        slope=slope,
        biases=tuple(biases - slope * shift),
    )


def are_probabilities(scores: np.ndarray) -> bool:
    return bool((scores >= 0).all() and np.allclose(scores.sum(axis=1), 1, atol=1e-3))


def finite(scores: Any) -> np.ndarray:
    """Infinities become numbers that can still be added up, and NaN becomes 0."""
    scores = np.asarray(scores)
    return scores if np.isfinite(scores).all() else np.nan_to_num(scores, posinf=1e30, neginf=-1e30)


def check_enough(y: np.ndarray, benign: int | None, false_alarms: float | None, review: float | None) -> None:
    """A share of less than one input cannot be measured, so a threshold for it would be a guess."""
    for name, share, count, kind in (
        ("false_alarms", false_alarms, (y == benign).sum(), "benign "),
        ("review", review, len(y), ""),
    ):
        if share is not None and share * count < 1 - 1e-9:
            least = (
                f"Allow a share of {math.ceil(1000 / count) / 1000:g} or more, or give" if count else "Give"
            )
            raise InputError(
                f"decision.{name} is {share:g}, which takes at least {math.ceil(1 / share - 1e-9):,} {kind}"
                f"validation inputs to measure, and there are {count:,}. {least} more data."
            )


def shifted(logits: np.ndarray, benign: int, offsets: np.ndarray) -> np.ndarray:
    return logits + offsets[:, None, None] * (np.arange(logits.shape[-1]) == benign)


class Threshold:
    """The thresholds at which every member raises an alarm on the same number of benign inputs."""

    def __init__(self, logits: np.ndarray, benign: int, rule: VoteRule) -> None:
        self._logits, self._benign, self._rule, self.rows = logits, benign, rule, logits.shape[1]
        self._against = np.sort(-leads(logits)[..., benign], axis=1)

    def offsets(self, alarms: int) -> np.ndarray:
        return np.array([_cut(against, alarms) for against in self._against])

    def offsets_within(self, false_alarms: float) -> np.ndarray:
        """The most sensitive offsets at which the vote raises at most that share of false alarms."""
        return self.offsets(_last_within(self.false_alarms, self.rows, false_alarms))

    def alarm_rate(self, logits: np.ndarray, alarms: int) -> np.ndarray:
        """For each row of any `logits`, the exact chance that the vote raises an alarm."""
        labels = shifted(logits, self._benign, self.offsets(alarms)).argmax(axis=-1).T
        return 1 - self._rule.chance(labels, np.full(len(labels), self._benign))

    def false_alarms(self, alarms: int) -> float:
        return float(self.alarm_rate(self._logits, alarms).mean())


def margin_for(logits: np.ndarray, rule: VoteRule, share: float) -> float:
    """The highest margin at which the vote flags at most `share` of these inputs."""
    labels, lead = logits.argmax(axis=-1).T, leads(logits)
    # Only a class that some member gives can be the answer.
    shortfalls = np.sort(-lead[:, (lead >= 0).any(axis=0)].ravel())

    def flagged(doubters: int) -> float:
        odds = replace(rule, margin=-_cut(shortfalls, doubters)).unflagged_odds(labels, lead)
        return float(1 - odds.sum(axis=1).mean())

    return -_cut(shortfalls, _last_within(flagged, len(shortfalls), share))


def _last_within(rate: Callable[[int], float], steps: int, most: float) -> int:
    return max(0, bisect_right(range(steps), most + 1e-12, key=rate) - 1)


def _cut(rising: np.ndarray, above: int) -> float:
    """A value that at most `above` of the sorted values pass. It lies midway in a gap, since real data repeats
    itself, and rounding would send all the copies of a value on the cut to either side."""
    below = rising[-above - 1]
    higher = rising[np.searchsorted(rising, below + NEAR_TIE) :]
    return float(below + higher[0]) / 2 if len(higher) else float(below + 100 * NEAR_TIE)


def _entropy(logits: np.ndarray, y: np.ndarray) -> tuple[float, np.ndarray]:
    """Cross-entropy and its gradient, against Platt's targets: data without a mistake does not prove certainty."""
    rows, classes = logits.shape
    doubt = 1 / (np.bincount(y)[y] + 2)
    targets = np.repeat(doubt[:, None] / (classes - 1), classes, axis=1)
    targets[np.arange(rows), y] = 1 - doubt
    log_chances = log_softmax(logits, axis=1)
    return float(-(targets * log_chances).sum()), np.exp(log_chances) - targets


def _unit(logits: np.ndarray) -> float:
    return float(np.median(np.ptp(logits, axis=1))) or 1.0


def _inverse_temperature(logits: np.ndarray, y: np.ndarray) -> float:
    """Guo et al., "On Calibration of Modern Neural Networks". It puts all members' leads on one scale."""
    from scipy.optimize import minimize_scalar

    unit = _unit(logits)
    best = minimize_scalar(lambda power: _entropy(np.exp(power) / unit * logits, y)[0], bounds=(-2, 5))
    return float(np.exp(best.x) / unit)


def _calibration(pooled: np.ndarray, y: np.ndarray) -> tuple[float, np.ndarray]:
    """One slope, and a bias for each class, which undoes a balanced training's shift of the priors."""
    from scipy.optimize import minimize

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        slope, biases = values[0], values[1:]
        entropy, gradient = _entropy(slope * pooled + biases, y)
        pull = biases / _BIAS_DEVIATION**2
        return entropy + pull @ biases / 2, np.r_[(gradient * pooled).sum(), gradient.sum(axis=0) + pull]

    classes = pooled.shape[1]
    bounds = [(1e-3, None), *[(None, None)] * classes]
    values = minimize(loss, np.r_[1.0, np.zeros(classes)], jac=True, bounds=bounds).x
    return float(values[0]), values[1:]
