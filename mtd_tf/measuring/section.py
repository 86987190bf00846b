"""The seam for new parts of a report: what a section is given, what it gives, and what a modality adds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from matplotlib.axes import Axes

from mtd_tf.attacks.base import Effort, Stage
from mtd_tf.core.confusion import confusion, rare_classes
from mtd_tf.core.inputs import Inputs
from mtd_tf.measuring import metrics
from mtd_tf.measuring.attack_log import AttackLog
from mtd_tf.measuring.result import BudgetCurve, Check, Result
from mtd_tf.measuring.scoreboard import Scoreboard
from mtd_tf.reports import plots
from mtd_tf.reports.blocks import Block, Chart
from mtd_tf.trees.forest import TreeModel

Task = TypeVar("Task")


@dataclass
class Audit(Generic[Task]):
    """An audit in progress: what it was given, and all that it has found so far."""

    task: Task
    """An `auditing.task.AuditTask`: the subject, modality, threat, classes, data and settings."""
    log: AttackLog
    effort: Effort
    benign: int | None
    """The number of the class that raises no alarm."""
    is_full: bool = True
    """False if only the attacks that the user chose are run."""
    checks: list[Check] = field(default_factory=list)
    curve: BudgetCurve | None = None
    escalated: bool = False
    is_exact: bool = False
    evading: Scoreboard | None = None
    """Holds the attacks that aimed at the benign class, if any ran."""
    furthest: list[tuple[np.ndarray, Inputs]] | None = None
    """Rows of `evading`, and inputs for them that were aimed at other thresholds."""
    figures: dict[str, Any] = field(default_factory=dict)
    """What each section has given, by its name. It goes into `report.json`."""
    attachments: dict[str, Any] = field(default_factory=dict)
    """Whatever a section needs for the page and is not JSON, such as pictures."""

    @property
    def board(self) -> Scoreboard:
        return self.log.board

    @cached_property
    def test_outputs(self) -> tuple[np.ndarray, np.ndarray]:
        """Every member's labels and logits on the whole clean test split; see `Target.run`."""
        return self.board.target.run_all(self._test.x)

    @cached_property
    def test_labels(self) -> np.ndarray:
        """The labels of `test_outputs`. Where no section needs the logits, which can be large, none are kept."""
        if len(self._test) == len(self.board.goal):
            return self.board.clean.labels
        return (
            self.test_outputs[0] if "test_outputs" in vars(self) else self.board.target.labels(self._test.x)
        )

    @cached_property
    def rare_classes(self) -> list[int]:
        """Judged by the whole test split, so that the draw of a sample cannot drop a class from a gate."""
        return rare_classes(np.bincount(self._test.y), self.board.target.threat.exempt)

    @property
    def _test(self) -> Any:
        task: Any = self.task
        return task.test

    def macro_recall(self, board: Scoreboard) -> float:
        """Gives a scoreboard's worst-case macro-recall, over the classes that the report counts."""
        count = board.target.classes
        matrix = confusion(board.target.rule.odds(board.labels, count), board.goal.y)
        exempt, names = self.board.target.threat.exempt, [*map(str, range(count))]
        return metrics.summary(matrix, names, exempt, self.rare_classes)["macro_recall"]


class ReportSection:
    """A part of a report. A subclass sets `name`, and overrides only the methods that it needs.

    What `attack` or `measure` returns, unless `None`, becomes `report.sections[name]` and that key of `report.json`.
    """

    name: ClassVar[str]
    place: ClassVar[int] = 50
    """Sections run and are shown from the lowest place to the highest. The details at the end have 90."""
    needs_weights: ClassVar[bool] = True
    """Whether `attack` is left out for a model that can only be queried."""

    def __init__(self, modality: "ModalityAudit") -> None:
        self.modality = modality

    def attack(self, audit: Audit[Any]) -> Any:
        """In a full audit, runs further attacks. What it submits to `audit.board` counts toward the worst case."""

    def measure(self, audit: Audit[Any]) -> Any:
        """In every audit, once the worst case is final, gives figures. It must submit nothing to `audit.board`."""

    def headline(self, report: Any) -> list[str]:
        """Gives sentences that nobody may miss."""
        return []

    def advice(self, report: Any) -> list[str]:
        """Gives sentences on what to do next, which follow the headline."""
        return []

    def sentences(self, report: Any) -> list[str]:
        """Gives points for the summary: only what a decision may turn on. The rest goes in a `Remark` block."""
        return []

    def blocks(self, report: Any) -> list[Block]:
        """Gives headings, notes, tables, charts and pictures; see `reports.blocks`."""
        return []


@dataclass(frozen=True)
class Baseline:
    """A model that a kind of data would usually get, to attack by queries beside the audited one."""

    name: str
    chances: Callable[[Inputs], np.ndarray]
    """From inputs to the chance of each class."""
    stages: list[Stage]
    trees: TreeModel | None = None
    """What it is made of, if it is made of trees."""


class ModalityAudit:
    """What a kind of data adds to an audit. `Modality.audit` names a subclass."""

    sections: ClassVar[Sequence[type[ReportSection]]] = ()
    feature_name: ClassVar[str] = "feature"
    """What a report calls one value of an input."""
    always_states_split: ClassVar[bool] = False
    """Whether the report says how the test rows were held out even if none of them occurs in training."""

    def make_exact(self, board: Scoreboard, effort: Effort, *, may_search: bool = True) -> bool:
        """Says whether every allowed input is covered, on a scoreboard that has had the attacks on the weights."""
        return False

    def baselines(self, audit: Audit[Any]) -> list[Baseline]:
        return []

    def recalls_in_words(self, report: Result) -> str | None:
        """Ends the headline with each class's worst case, where a mean would hide the class that falls."""
        return None

    def examples_note(self, report: Result) -> str | None:
        return None

    def example(self, report: Result, clean: Any, attacked: Any) -> Block | None:
        """Shows one input beside its attacked form. By default, draws an array's first channel as a line."""
        if isinstance(clean, dict) or clean.dtype.kind not in "biuf":
            return None

        def draw(axes: Axes) -> None:
            for values, colour, label in ((clean, plots.GREY, "clean"), (attacked, plots.ORANGE, "attacked")):
                axes.plot(values.reshape(len(values), -1)[:, 0], color=colour, linewidth=0.8, label=label)
            axes.legend(frameon=False, ncols=2, loc="lower left", bbox_to_anchor=(0, 1))

        return Chart(draw, "", (4.2, 2.0))
