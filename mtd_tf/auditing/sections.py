"""The sections of a report that are indexed by key, in Python as in `report.json`."""

from typing import NotRequired, TypedDict

Resend = dict[str, float]
"""A figure by the number of times that the attacker may send each input: "1", "10" or "100"."""


class ClassMetrics(TypedDict):
    """Figures of one class, which has `support` inputs. Only `Report.per_class` has those under attack."""

    support: int
    precision: float
    recall: float
    f1: float
    worst_case_precision: NotRequired[float]
    worst_case_recall: NotRequired[float]
    worst_case_f1: NotRequired[float]


class Summary(TypedDict):
    """Figures over all classes. MAE, MSE and RMSE are taken between class numbers, as in HybridMTD."""

    accuracy: float
    macro_precision: float
    macro_recall: float
    macro_f1: float
    mae: float
    mse: float
    rmse: float


class Metrics(Summary, total=False):
    """A `Summary` with its confusion matrix of expected counts: a row per true class, a column per answer.

    For many classes `confusion` is `None`, and `confusion_cells` has the largest cells as [true class, answer,
    count]. Under attack, `resend` has a `Summary` for each number of attempts.
    """

    confusion: list[list[float]] | None
    confusion_cells: list[list[float]]
    resend: dict[str, Summary]


class WholeTestSet(Summary):
    """Clean figures on every test input, including those that were not attacked."""

    samples: int
    majority_baseline: float
    per_class: dict[str, ClassMetrics]


class Detection(TypedDict):
    """The model as a detector, where any answer but the `benign` class is an alarm.

    `detection_rate` and `resend` are under attack, and `false_alarm_rate` is on clean inputs. The false-alarm
    rates are `None` if no input is benign.
    """

    benign: str
    clean_detection_rate: float
    detection_rate: float
    resend: Resend
    false_alarm_rate: float | None
    attacked_false_alarm_rate: float | None


class BudgetCurve(TypedDict):
    """The `accuracy` at each `epsilon`, under short attacks on `samples` inputs."""

    samples: int
    points: list[dict[str, float]]


class MemberTransfer(TypedDict):
    """`accuracy[i][j]` is that of member j on `samples` inputs crafted against member i alone."""

    samples: int
    members: list[str]
    accuracy: list[list[float]]


class Certificate(TypedDict):
    """What a partitioned pool is certain to withstand of poisoned training data.

    For each number of `poisoned` units (samples or sources), `curve` has the certified accuracy of the
    `full_vote` and of the `random_vote`. `radius` is each input's `certified_radius`.
    """

    unit: str
    samples: int
    curve: list[dict[str, float]]
    radius: list[int]
