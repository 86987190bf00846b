"""The report that users get: a `Result`, with a typed attribute for each of our sections."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from mtd_tf.measuring.metrics import Resend
from mtd_tf.measuring.result import Result
from mtd_tf.reports.findings import REPORT_FORMAT, Findings

if TYPE_CHECKING:
    from mtd_tf.measuring.section import ReportSection
    from mtd_tf.modalities.signal.ecg.figures import ExampleStrip, RecordFigures
    from mtd_tf.modalities.table.report import ColumnFigures
    from mtd_tf.modalities.text.report.by_edit import EditKind

UNDEFENDED = "undefended model"
YOUR_MODEL = "your model"
YOUR_HARDENED = "your hardened network"
"""The name of a user's baseline among the comparisons."""
ONLY_CHOSEN = "only_chosen_attacks"
"""The code of the doubt that marks a partial audit."""
SEEN_TEST_ROWS = (
    "The test rows were drawn from your data, so the network that the members start from may have been trained on "
    "them, which would flatter every figure. If so, train with --test-data and rows that it has never seen."
)


class ComparedDetection(TypedDict):
    """A compared model as a detector; see `Detection`. Its threshold is first moved to the false alarms of the audited
    model. Where its answers do not allow that, `equal_false_alarms` is false and it keeps its own."""

    clean_detection_rate: float
    detection_rate: float
    resend: Resend
    false_alarm_rate: float | None
    equal_false_alarms: bool


@dataclass(frozen=True)
class Comparison:
    """The accuracy of one model or voting rule, under attacks aimed at it."""

    name: str
    k: int
    clean_accuracy: float
    worst_case_accuracy: float
    resend: Resend
    members_run: float
    """How many members run for each input. For one with masks, see `least_passes`."""
    basis: str = "weights"
    """What the worst case rests on: attacks on the `"weights"`, such attacks `"in doubt"`, `"queries"` alone, or an
    `"exhaustive"` search."""
    detection: ComparedDetection | None = None
    """For a detector. The accuracies are then at the same threshold."""
    least_passes: int | None = None
    """If a member votes from behind masks: the fewest passes through a network that an answer takes. It takes more
    where the masks disagree."""

    @property
    def title(self) -> str:
        """The name, with a mark where the worst case has another basis than the pool's."""
        marks = {"in doubt": " (self-checks failed)", "queries": " (queries only)", "exhaustive": " (exact)"}
        return self.name + marks.get(self.basis, "")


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


@dataclass(frozen=True, kw_only=True, repr=False)
class Report(Result):
    """The result of `audit` or `evaluate`. Every accuracy is a mean of exact chances, from 0 to 1.

    Every accuracy counts the same inputs. Where only frauds or spam attack, those are the inputs that are not
    `exempt`, so read `false_alarm_rate` too.

    Attributes:
        status: `"ok"`, or `"inconclusive"` for the reasons in `doubts`.
        doubt_codes: For each of the `doubts`, a code that programs can rely on, such as `"only_queries"`.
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
        sections: The figures of each section by its name, including those from `register_section`.
        brief_threat: The `threat` in short, where its exact rules are long.
        folder: Where `evaluate` wrote the report.

    Example:

    >>> report = mtd_tf.evaluate("saved_models/digits", attacks=["fgsm"])
    >>> report.status, report.passes(0.0)
    ('inconclusive', False)
    >>> report.figure("accuracy", attempts=100) == report.resend["100"]
    True
    """

    comparisons: list[Comparison] = field(default_factory=list)
    by_k: list[Comparison] = field(default_factory=list)
    transfer: MemberTransfer | None = None
    review: Review | None = None
    certificate: Certificate | None = None
    held_out: HeldOut | None = None
    backbone: Backbone | None = None
    training: dict[str, list[dict[str, float]]] = field(default_factory=dict)
    by_edit: dict[str, EditKind] = field(default_factory=dict)
    columns: ColumnFigures | None = None
    records: RecordFigures | None = None
    strips: list[ExampleStrip] = field(default_factory=list, repr=False)
    brief_threat: str = field(default="", repr=False)
    folder: Path | None = field(default=None, repr=False)
    _shown: Sequence[ReportSection] = field(repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """Gives what `report.json` holds: every figure, and no input."""

        def plain(value: Any) -> Any:
            is_rows = isinstance(value, list) and value and is_dataclass(value[0])
            return [asdict(row) for row in value] if is_rows else value

        figures = {entry.name: getattr(self, entry.name) for entry in fields(self) if entry.repr}
        figures |= {name: value for name, value in self.sections.items() if name not in figures}
        return {"format": REPORT_FORMAT} | {name: plain(value) for name, value in figures.items()}

    @property
    def headline(self) -> str:
        """The result in a sentence or two."""
        return " ".join(line for section in self._shown for line in section.headline(self))

    @property
    def is_random(self) -> bool:
        """Whether an input can get different answers, so that resending it may help an attacker."""
        return self.k < self.n or self.repeat_disagreement > 0 or self.resend["100"] < self.resend["1"]

    def findings(self) -> Findings:
        """Gives the report in words, tables and charts. Its `text()` is what the terminal shows."""
        voters = f"{self.k} of {self.n}{' keyed' if self.keyed else ''} members vote"
        return Findings(
            f"Audit of {self.name}: {voters if self.n > 1 else 'one model'}, {self.effort} effort",
            self.headline,
            [line for section in self._shown for line in section.sentences(self)],
            [block for section in self._shown for block in section.blocks(self)],
            self.to_dict(),
            advice=" ".join(line for section in self._shown for line in section.advice(self)),
            is_inconclusive=self.status != "ok",
            sticker=self.attachments.get("sticker"),
        )

    def save(self, folder: str | Path) -> None:
        """Writes `report.json` and `report.html` into `folder`, and `report.sticker.png` if the audit made a
        sticker. Only an earlier audit's files are replaced."""
        self.findings().saved(Path(folder) / "report")

    def __repr__(self) -> str:
        clean, worst = self.clean_accuracy, self.worst_case_accuracy
        figures = f"clean_accuracy={clean:.4f}, worst_case_accuracy={worst:.4f}"
        if (alarms := self.false_alarm_rate) is not None:
            figures += f", false_alarm_rate={alarms:.4f}"
        return f"Report({figures}, samples={self.samples}, status={self.status!r})"

    def _repr_html_(self) -> str:
        """What Jupyter shows."""
        return self.findings().framed_html()


def is_partial(stored: Mapping[str, Any]) -> bool:
    """Says whether a `report.json` is of chosen attacks only. An older one has no codes, and says so in words."""
    if "doubt_codes" in stored:
        return ONLY_CHOSEN in stored["doubt_codes"]
    return "Only the chosen attacks ran, and others may do better." in stored.get("doubts", [])
