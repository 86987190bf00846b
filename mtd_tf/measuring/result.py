"""The figures that every audit has, and the gates on them. Every accuracy is a mean of exact chances."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

import numpy as np

from mtd_tf.core.errors import InputError, suggest
from mtd_tf.core.inputs import Inputs
from mtd_tf.measuring.metrics import ClassMetrics, Metrics, Resend, WholeTestSet
from mtd_tf.measuring.settings import ATTEMPTS, METRICS


@dataclass(frozen=True)
class AttackRow:
    """The result of one attack."""

    name: str
    knowledge: str
    accuracy: float
    cumulative: bool
    """Whether `accuracy` is what is left after this attack and all before it, or this attack's alone."""
    inputs: int
    """How many inputs it was tried on."""
    seconds: float
    queries: int | None = None
    """Per input, at most."""
    target_success: float | None = None
    within_budget: float | None = None
    """The share of its proposals that the threat allows. Only those count toward the worst case."""
    distortion: dict[str, float] | None = None
    """Medians over the inputs that it broke."""
    realisable: bool = True


@dataclass(frozen=True)
class Check:
    """A sanity check of the attacks. If one fails, the audit is inconclusive."""

    name: str
    passed: bool
    detail: str


class Detection(TypedDict):
    """The model as a detector, where any answer but the `benign` class is an alarm.

    `detection_rate` and `resend` are under attack. `false_alarm_rate`, `auc` and `average_precision` are on the whole
    clean test split. For other thresholds, `curve` has the `false_alarm_rate` and the `clean` and `attacked` detection
    rates. A figure is `None` if it needs benign inputs or scores, and there are none.
    """

    benign: str
    clean_detection_rate: float
    detection_rate: float
    resend: Resend
    false_alarm_rate: float | None
    attacked_false_alarm_rate: float | None
    auc: float | None
    average_precision: float | None
    curve: list[dict[str, float]] | None


class BudgetCurve(TypedDict):
    """The `accuracy` at each `epsilon`, under short attacks on `samples` inputs; and if any is, what is `proved`."""

    samples: int
    points: list[dict[str, float]]
    unit: NotRequired[str]
    """What `epsilon` stands for."""


class FeatureRadius(TypedDict):
    """For a split pool, on all `samples` test inputs that may change: the "accuracy" that is proved against each
    number of changed "features", and the `median`, which is the most at which that is at least a half."""

    samples: int
    curve: list[dict[str, float]]
    median: int | None


class ProofFigures(TypedDict):
    """What `proved_accuracy` rests on: `"bounds"` on the members, the margin of a `"split"` pool, every
    pair of `"masks"`, or an `"exhaustive"` search.

    `spot_checked` inputs were attacked although they are proved. `unbounded_members` says why some members have no
    bounds, and so count as wrong. `advice` says how to train for a proof under this threat, if there is a way.
    """

    method: str
    resend: Resend
    spot_checked: int
    unbounded_members: str | None
    advice: str | None
    features: FeatureRadius | None


def flags_most(exempt: str | None, false_alarm_rate: float | None) -> bool:
    """Says whether most inputs of the exempt class, which no accuracy counts, raise an alarm."""
    return exempt is not None and (false_alarm_rate or 0.0) > 0.5


@dataclass(frozen=True, kw_only=True, repr=False)
class Result:
    """What a report section may read when it is shown. Users get its subclass `Report`, which explains the fields."""

    name: str
    status: str
    doubts: list[str]
    doubt_codes: list[str]
    clean_accuracy: float
    worst_case_accuracy: float
    confidence_interval: tuple[float, float]
    resend: Resend
    by_knowledge: dict[str, float | None]
    queries: int | None
    samples: int
    sampled: int
    split: str
    balanced: bool
    epsilon: float
    norm: str
    threat: str
    modality: str
    effort: str
    n: int
    k: int
    keyed: bool
    classes: list[str]
    majority_baseline: float
    beats_majority: bool
    repeat_disagreement: float
    per_class: dict[str, ClassMetrics]
    metrics: dict[str, Metrics]
    whole_test_set: WholeTestSet
    attacks: list[AttackRow]
    not_run: dict[str, str]
    x: Inputs = field(repr=False)
    y: np.ndarray = field(repr=False)
    examples: Inputs = field(repr=False)
    chances: np.ndarray = field(repr=False)
    odds: tuple[np.ndarray, np.ndarray] = field(repr=False)
    attacked_form: tuple[Inputs, Inputs] = field(repr=False)
    """`x` and `examples` as the attacks saw them."""
    proved_accuracy: float | None
    proof: ProofFigures | None
    floors: np.ndarray | None = field(repr=False)
    checks: list[Check]
    escalated: bool
    exhaustive: bool
    exempt: str | None
    false_alarm_rate: float | None
    rare_classes: list[str]
    curve: BudgetCurve | None
    detection: Detection | None = None
    served: dict[str, Any]
    seconds: float
    sections: dict[str, Any] = field(repr=False)
    """The figures of each section, by its name."""
    attachments: dict[str, Any] = field(repr=False)
    """What sections keep for the page alone, such as pictures."""

    @property
    def counted(self) -> np.ndarray:
        """For each row of `x`, whether the accuracies count it."""
        return np.array(self.classes)[self.y] != self.exempt

    @property
    def is_useful(self) -> bool:
        """Whether it beats the commonest class, and lets most `exempt` inputs pass. Every gate needs that."""
        return self.beats_majority and not flags_most(self.exempt, self.false_alarm_rate)

    def figure(self, metric: str = "accuracy", attempts: int = 1, *, proved: bool = False) -> float:
        """Gives one worst-case figure.

        Args:
            metric: `"accuracy"`, `"macro-recall"`, `"macro-f1"` or `"detection-rate"`.
            attempts: How often the attacker may send each input: 1, 10 or 100.
            proved: Give the proved floor under that figure, which is 0 without a proof. Macro-F1 has none.
        """
        if metric not in METRICS or attempts not in ATTEMPTS:
            raise InputError(f"Unknown metric, or attempts other than {ATTEMPTS}. {suggest(metric, METRICS)}")
        if proved and (self.floors is None or not self.exhaustive):
            return self._floor(metric, attempts)
        if metric == "accuracy":
            return self.resend[str(attempts)]
        if metric != "detection-rate":
            summary: Mapping[str, Any] = self.metrics["attacked"]["resend"][str(attempts)]
            return summary[metric.replace("-", "_")]
        if self.detection is None:
            raise InputError("The detection rate needs --benign CLASS, and test inputs of another class.")
        return self.detection["resend"][str(attempts)]

    def _floor(self, metric: str, attempts: int) -> float:
        if metric == "macro-f1":
            raise InputError("There is no proved macro-F1. Choose another metric.")
        floors = np.zeros(len(self.y)) if self.floors is None else self.floors**attempts
        names, counted = np.array(self.classes)[self.y], self.counted
        if metric == "macro-recall":
            present = set(names[counted])
            judged = sorted(present - set(self.rare_classes) or present)
            return float(np.mean([floors[names == name].mean() for name in judged]))
        if metric == "detection-rate":  # A right answer is one way to raise the alarm.
            self.figure(metric)
            counted = names != (self.detection["benign"] if self.detection else None)
        return float(floors[counted].mean())

    def passes(
        self, threshold: float, metric: str = "accuracy", attempts: int = 1, *, proved: bool = False
    ) -> bool:
        """Says whether `figure(metric, attempts)` is at least `threshold`, as `--fail-under` does.

        An inconclusive audit never passes, nor does a macro average if the sample misses a class that it counts.
        A `proved` figure does not rest on the attacks, so doubts about those do not fail it.
        """
        missed = set(self.whole_test_set["per_class"]) - {*self.per_class, *self.rare_classes, self.exempt}
        if metric.startswith("macro") and missed:
            return False
        is_trusted = self.is_useful and self.proof is not None if proved else self.status == "ok"
        return self.figure(metric, attempts, proved=proved) >= threshold and is_trusted

    def left_out(self, metric: str = "accuracy") -> str:
        """Gives words such as " without 'ham'", to follow the name of a figure that leaves out some classes."""
        rare = self.rare_classes if metric.startswith("macro") else []
        names = rare if self.exempt is None else [self.exempt, *rare]
        return f" without {' and '.join(map(repr, names))}" if names else ""
