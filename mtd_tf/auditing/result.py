"""The result of an audit. Every accuracy is a mean of exact chances, from 0 to 1."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mtd_tf.auditing import sections
from mtd_tf.auditing.record_sections import ExampleStrip, RecordFigures
from mtd_tf.core.errors import InputError, suggest
from mtd_tf.core.inputs import Inputs
from mtd_tf.measuring.settings import ATTEMPTS, METRICS

REPORT_FORMAT = 2
"""In format 1, the accuracies also counted the inputs of an exempt class."""
UNDEFENDED = "undefended model"
YOUR_MODEL = "your model"
"""The name of a user's baseline among the comparisons."""
ONLY_CHOSEN = "Only the chosen attacks ran, and others may do better."
"""The doubt that marks a partial audit, also in stored reports."""
SEEN_TEST_ROWS = (
    "The test rows were drawn from your data, so the network that the members start from may have been trained on "
    "them, which would flatter every figure. If so, train with --test-data and rows that it has never seen."
)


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
class Comparison:
    """The accuracy of one model or voting rule, under attacks aimed at it."""

    name: str
    k: int
    clean_accuracy: float
    worst_case_accuracy: float
    resend: sections.Resend
    members_run: float
    """How many members run for each input."""
    basis: str = "weights"
    """What the worst case rests on: attacks on the `"weights"`, such attacks `"in doubt"`, `"queries"` alone, or an
    `"exhaustive"` search."""
    detection: sections.ComparedDetection | None = None
    """For a detector. The accuracies are then at the same threshold."""

    @property
    def title(self) -> str:
        """The name, with a mark where the worst case has another basis than the pool's."""
        marks = {"in doubt": " (self-checks failed)", "queries": " (queries only)", "exhaustive": " (exact)"}
        return self.name + marks.get(self.basis, "")


@dataclass(frozen=True)
class Check:
    """A sanity check of the attacks. If one fails, the audit is inconclusive."""

    name: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class Report:
    """The result of `audit` or `evaluate`. Every accuracy is a mean of exact chances, from 0 to 1.

    Every accuracy counts the same inputs. Where only frauds or spam attack, those are the inputs that are not
    `exempt`, so read `false_alarm_rate` too.

    Attributes:
        status: `"ok"`, or `"inconclusive"` for the reasons in `doubts`.
        samples: How many inputs were attacked and counted. `counted` marks them among the `sampled` rows of `x`.
        clean_accuracy: Accuracy without attack, on those inputs.
        worst_case_accuracy: Accuracy on the most harmful change found for each input, sent once.
        confidence_interval: Wilson's 95% interval for the worst case.
        proved_accuracy: A floor under the worst case on the same inputs, which no attack can pass. `None` if there
            is no proof; `not_run["proofs"]` says why. `proof` has the details, and `floors` each input's own.
        resend: The worst case if each input may be sent `"1"`, `"10"` or `"100"` times.
        by_knowledge: The worst case for an attacker who has the `"data"`, `"queries"` or `"everything"`.
        queries: The most queries that the second of those attackers sent for one input.
        beats_majority: Whether the model is clearly better than always answering the commonest class.
        repeat_disagreement: How often a clean input that is sent twice gets two labels.
        metrics: The `"clean"` and the `"attacked"` `Metrics`.
        attacks: An `AttackRow` for each attack, in the order run. `not_run` says why others were left out.
        comparisons: A `Comparison` for each alternative to this pool. `by_k` has one for each k, if asked.
        exhaustive: Whether every allowed input was covered, so that the worst case is exact.
        exempt: The class whose inputs the threat leaves unchanged, if any. No accuracy counts them.
        false_alarm_rate: The share of clean test inputs of the benign class that raise an alarm, if it has any.
        rare_classes: The classes with too few test inputs to judge by. No macro average counts them.
        by_edit: For text, an `EditKind` for each kind of edit alone.
        records: For a run on ECG records, the figures by class and by record, with annotated and detected beats.
        review: What an attacker can make wrong and unflagged, if the pool has a review flag.
        served: The run's settings for its threshold, flag and outputs that the audit was made under.
        examples: For each row of `x`, the most harmful change found. The model takes both as they are.
        chances: For each example, the exact chance of the right answer `y`.
        odds: The chance of every answer, on `x` and on `examples`.
        folder: Where `evaluate` wrote the report.

    Example:

    >>> report = mtd_tf.evaluate("saved_models/digits", attacks=["fgsm"])
    >>> report.status, report.passes(0.0)
    ('inconclusive', False)
    >>> report.figure("accuracy", attempts=100) == report.resend["100"]
    True
    """

    name: str
    status: str
    doubts: list[str]
    clean_accuracy: float
    worst_case_accuracy: float
    confidence_interval: tuple[float, float]
    resend: sections.Resend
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
    per_class: dict[str, sections.ClassMetrics]
    metrics: dict[str, sections.Metrics]
    whole_test_set: sections.WholeTestSet
    attacks: list[AttackRow]
    not_run: dict[str, str]
    x: Inputs = field(repr=False)
    y: np.ndarray = field(repr=False)
    examples: Inputs = field(repr=False)
    chances: np.ndarray = field(repr=False)
    odds: tuple[np.ndarray, np.ndarray] = field(repr=False)
    proved_accuracy: float | None = None
    proof: sections.ProofFigures | None = None
    floors: np.ndarray | None = field(default=None, repr=False)
    checks: list[Check] = field(default_factory=list)
    escalated: bool = False
    exhaustive: bool = False
    exempt: str | None = None
    rare_classes: list[str] = field(default_factory=list)
    by_edit: dict[str, sections.EditKind] = field(default_factory=dict)
    comparisons: list[Comparison] = field(default_factory=list)
    by_k: list[Comparison] = field(default_factory=list)
    curve: sections.BudgetCurve | None = None
    transfer: sections.MemberTransfer | None = None
    detection: sections.Detection | None = None
    review: sections.Review | None = None
    served: dict[str, Any] = field(default_factory=dict)
    certificate: sections.Certificate | None = None
    columns: sections.ColumnFigures | None = None
    records: RecordFigures | None = None
    strips: list[ExampleStrip] = field(default_factory=list, repr=False)
    held_out: sections.HeldOut | None = None
    backbone: sections.Backbone | None = None
    training: dict[str, list[dict[str, float]]] = field(default_factory=dict)
    seconds: float = 0.0
    folder: Path | None = field(default=None, repr=False)
    # Set by `reports.files.for_user`, since pages are drawn a layer above this one.
    _write: Callable[[Path], None] | None = field(default=None, repr=False, compare=False)
    _draw: Callable[[], str] | None = field(default=None, repr=False, compare=False)

    @property
    def counted(self) -> np.ndarray:
        """For each row of `x`, whether the accuracies count it."""
        return np.array(self.classes)[self.y] != self.exempt

    @property
    def false_alarm_rate(self) -> float | None:
        """What the benign class pays, without attack. `None` if there is none, or no test input of it."""
        if self.detection is not None:
            return self.detection["false_alarm_rate"]
        per_class = self.whole_test_set["per_class"]
        return 1 - per_class[self.exempt]["recall"] if self.exempt in per_class else None

    @property
    def is_useful(self) -> bool:
        """Whether it beats the commonest class, and lets most `exempt` inputs pass. Every gate needs that."""
        return self.beats_majority and (self.exempt is None or (self.false_alarm_rate or 0.0) <= 0.5)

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

    def to_dict(self) -> dict[str, Any]:
        """Gives what `report.json` holds: every figure, and no input."""

        def plain(value: Any) -> Any:
            is_rows = isinstance(value, list) and value and is_dataclass(value[0])
            return [asdict(row) for row in value] if is_rows else value

        shown = {entry.name: plain(getattr(self, entry.name)) for entry in fields(self) if entry.repr}
        return {"format": REPORT_FORMAT, **shown, "false_alarm_rate": self.false_alarm_rate}

    def __repr__(self) -> str:
        clean, worst = self.clean_accuracy, self.worst_case_accuracy
        figures = f"clean_accuracy={clean:.4f}, worst_case_accuracy={worst:.4f}"
        if (alarms := self.false_alarm_rate) is not None:
            figures += f", false_alarm_rate={alarms:.4f}"
        return f"Report({figures}, samples={self.samples}, status={self.status!r})"

    def _repr_html_(self) -> str | None:
        """What Jupyter shows."""
        return self._draw() if self._draw else None

    def save(self, folder: str | Path) -> None:
        """Writes `report.json` and `report.html` into `folder`. Only an earlier audit's files are replaced."""
        if self._write is None:
            raise RuntimeError("Only a report from `mtd_tf.audit` or `mtd_tf.evaluate` can be saved.")
        self._write(Path(folder))
