"""The result of an audit. Every accuracy is a mean of exact chances, from 0 to 1."""

from dataclasses import asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mtd_tf.auditing.settings import ATTEMPTS, METRICS
from mtd_tf.core.errors import InputError, suggest
from mtd_tf.core.inputs import Inputs

REPORT_FORMAT = 1


@dataclass(frozen=True)
class AttackRow:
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
    """One way to answer, under attacks aimed at it."""

    name: str
    k: int
    clean_accuracy: float
    worst_case_accuracy: float
    resend: dict[str, float]
    members_run: float
    """Per clean input, on average."""


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class Report:
    """See docs/audit.md for what each figure means."""

    name: str
    status: str
    doubts: list[str]
    """Why the status is "inconclusive"."""
    clean_accuracy: float
    worst_case_accuracy: float
    confidence_interval: tuple[float, float]
    resend: dict[str, float]
    by_knowledge: dict[str, float | None]
    samples: int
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
    """Whether the clean answers on the whole test set are better than always giving the commonest class."""
    repeat_disagreement: float
    per_class: dict[str, dict[str, Any]]
    metrics: dict[str, dict[str, Any]]
    whole_test_set: dict[str, Any]
    attacks: list[AttackRow]
    not_run: dict[str, str]
    x: Inputs = field(repr=False)
    y: np.ndarray = field(repr=False)
    examples: Inputs = field(repr=False)
    """For each row of `x`, the worst input found, in the model's raw form."""
    chances: np.ndarray = field(repr=False)
    """For each example, the exact chance of a right answer."""
    odds: tuple[np.ndarray, np.ndarray] = field(repr=False)
    """The chance of every answer, on `x` and on `examples`."""
    checks: list[Check] = field(default_factory=list)
    escalated: bool = False
    comparisons: list[Comparison] = field(default_factory=list)
    by_k: list[Comparison] = field(default_factory=list)
    curve: dict[str, Any] | None = None
    transfer: dict[str, Any] | None = None
    detection: dict[str, Any] | None = None
    certificate: dict[str, Any] | None = None
    """Against poisoned training data. Only a partitioned pool has one."""
    training: dict[str, list[dict[str, float]]] = field(default_factory=dict)
    seconds: float = 0.0

    def figure(self, metric: str = "accuracy", attempts: int = 1) -> float:
        """A worst-case figure, against an attacker who may send each input `attempts` times."""
        if metric not in METRICS or attempts not in ATTEMPTS:
            raise InputError(f"Unknown metric, or attempts other than {ATTEMPTS}. {suggest(metric, METRICS)}")
        if metric == "accuracy":
            return self.resend[str(attempts)]
        if metric != "detection-rate":
            return self.metrics["attacked"]["resend"][str(attempts)][metric.replace("-", "_")]
        if self.detection is None:
            raise InputError("The detection rate needs --benign CLASS, and test inputs of another class.")
        return self.detection["resend"][str(attempts)]

    def passes(self, threshold: float, metric: str = "accuracy", attempts: int = 1) -> bool:
        """An inconclusive audit never passes, nor does a mean over classes that the sample misses some of."""
        if metric.startswith("macro") and len(self.per_class) < len(self.whole_test_set["per_class"]):
            return False
        return self.figure(metric, attempts) >= threshold and self.status == "ok"

    def to_dict(self) -> dict[str, Any]:
        """What `report.json` holds: everything but the inputs themselves."""

        def plain(value: Any) -> Any:
            is_rows = isinstance(value, list) and value and is_dataclass(value[0])
            return [asdict(row) for row in value] if is_rows else value

        shown = {entry.name: plain(getattr(self, entry.name)) for entry in fields(self) if entry.repr}
        return {"format": REPORT_FORMAT, **shown}

    def __repr__(self) -> str:
        figures = (
            f"clean_accuracy={self.clean_accuracy:.4f}, worst_case_accuracy={self.worst_case_accuracy:.4f}"
        )
        return f"Report({figures}, samples={self.samples}, status={self.status!r})"

    def save(self, folder: str | Path) -> None:
        """Writes `report.json` and `report.html`."""
        from mtd_tf.reports.files import write_report

        write_report(self, Path(folder))
