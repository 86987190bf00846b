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
    """Figures over the counted inputs. The macro averages leave out the report's `exempt` and `rare_classes`. MAE,
    MSE and RMSE are taken between class numbers, as in HybridMTD."""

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
    """Clean figures on every test input, including those that were not sampled and those of an exempt class."""

    samples: int
    majority_baseline: float
    per_class: dict[str, ClassMetrics]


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


class ComparedDetection(TypedDict):
    """A compared model as a detector; see `Detection`. Its threshold is first moved to the false alarms of the audited
    model. Where its answers do not allow that, `equal_false_alarms` is false and it keeps its own."""

    clean_detection_rate: float
    detection_rate: float
    resend: Resend
    false_alarm_rate: float | None
    equal_false_alarms: bool


class OneNetwork(TypedDict):
    """A network that averages the logits of some `members`, with a margin that flags the pool's clean share.

    `cost` is its number of weights, as a multiple of an average draw's. It is not random, so resending gains nothing.
    """

    name: str
    members: list[str]
    cost: float
    clean_rate: float
    wrong_unflagged: float


class Review(TypedDict):
    """The review flag. `clean_rate` is the share of the whole clean test split that is flagged.

    `wrong_unflagged` is the share of the attacked inputs that get a wrong answer with no flag, at one attempt, and
    `resend` is that share by attempts. Lower is better, and a better attack would raise it.
    """

    clean_rate: float
    clean_wrong_unflagged: float
    wrong_unflagged: float
    confidence_interval: tuple[float, float]
    resend: Resend
    one_network: list[OneNetwork]


class EditKind(TypedDict):
    """The worst case under one kind of edit to a text. It is `exact` if every allowed text was covered.

    `detection_rate` is `None` unless there are two classes, one of them benign.
    """

    accuracy: float
    macro_recall: float
    detection_rate: float | None
    exact: bool


class BudgetCurve(TypedDict):
    """The `accuracy` at each `epsilon`, under short attacks on `samples` inputs; and if any is, what is `proved`."""

    samples: int
    points: list[dict[str, float]]


class FeatureRadius(TypedDict):
    """For a split pool, on all `samples` test inputs that may change: the "accuracy" that is proved against each
    number of changed "features", and the `median`, which is the most at which that is at least a half."""

    samples: int
    curve: list[dict[str, float]]
    median: int | None


class ProofFigures(TypedDict):
    """What `proved_accuracy` rests on: `"bounds"` on the members, the margin of a `"split"` pool, or an
    `"exhaustive"` search.

    `spot_checked` inputs were attacked although they are proved. `unbounded_members` says why some members have no
    bounds, and so count as wrong.
    """

    method: str
    resend: Resend
    spot_checked: int
    unbounded_members: str | None
    features: FeatureRadius | None


class MemberTransfer(TypedDict):
    """`accuracy[i][j]` is that of member j on `samples` inputs crafted against member i alone."""

    samples: int
    members: list[str]
    accuracy: list[list[float]]


class Certificate(TypedDict):
    """What a partitioned pool is certain to withstand of poisoned training data.

    For each number of `poisoned` units (samples or sources), `curve` has the certified accuracy of the
    `full_vote` and of the `random_vote`, on the `samples` inputs that are not exempt. `radius` is every input's
    `certified_radius`.
    """

    unit: str
    samples: int
    curve: list[dict[str, float]]
    radius: list[int]


class ColumnControl(TypedDict):
    """The accuracy that is left if one column alone changes. `within_threat` is `None` if the threat fixes it."""

    name: str
    within_threat: float | None
    any_value: float


class ColumnFigures(TypedDict):
    """On `samples` rows of a table that may change: its columns, the most useful to an attacker first, and the
    "accuracy" by the number of "columns" that the attacker may choose."""

    samples: int
    clean_accuracy: float
    ranking: list[ColumnControl]
    by_count: list[dict[str, float]]


class HeldOut(TypedDict):
    """How the audited rows were held out, in words, and how many of all those `rows` also occur in training."""

    method: str
    rows: int
    also_in_training: int
    may_be_known: bool
    """Whether members started from a network that may have been trained on them."""


class Backbone(TypedDict):
    """What all members share: the layers up to and with `layer`, which are that `share` of a member's weights."""

    layer: str
    share: float
