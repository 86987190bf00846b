"""The model as a detector: its rates at the threshold that it serves, and at all the others."""

from bisect import bisect_left
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from scipy.special import logsumexp, softmax
from sklearn.metrics import average_precision_score, roc_auc_score

from mtd_tf.attacks.base import Stage
from mtd_tf.attacks.classifier import Classifier
from mtd_tf.attacks.target import Target
from mtd_tf.auditing.report import ComparedDetection, Report
from mtd_tf.auditing.task import AuditTask
from mtd_tf.auditing.thresholds import Tried, alarm_counts, can_sweep, pushed, swept
from mtd_tf.core import inputs
from mtd_tf.core.inputs import Inputs
from mtd_tf.data.labels import class_number
from mtd_tf.defense.calibration import Reading, Threshold, shifted
from mtd_tf.measuring import metrics, plans
from mtd_tf.measuring.result import Detection
from mtd_tf.measuring.scoreboard import Scoreboard, attacked, toward_benign
from mtd_tf.measuring.section import Audit, ReportSection
from mtd_tf.reports import plots
from mtd_tf.reports.blocks import Block, Chart, Heading, Note, SideBySide, percent_up, remark
from mtd_tf.subjects.black_box import BlackBoxTarget
from mtd_tf.trees.forest import TreeModel

_NEARLY_EQUAL = 0.1
"""Two false-alarm rates count as equal within this share of one of them, or within one input."""
_FAR_ABOVE = 1.5


def benign_class(task: AuditTask) -> int | None:
    """The class that the settings name, or else the one that a pool's threshold is for."""
    if task.settings.benign is not None:
        return class_number(task.settings.benign, task.classes)
    return task.modality.benign


def evade(board: Scoreboard, benign: int, stages: list[Stage]) -> Scoreboard | None:
    """Attacks toward the benign class. The worst input for accuracy may just swap one alarm for another."""
    if (board.goal.y == benign).all():
        return None
    side, rows = toward_benign(board, benign)
    if can_sweep(board):
        side.best.is_settled |= _is_settled(board)[rows]
    board.submit_all(attacked(side, stages).best.x, rows)
    return side


def _at_other_thresholds(audit: Audit[AuditTask], evading: Scoreboard, benign: int) -> Tried:
    """Whatever these attacks find counts at the served threshold too."""
    board, harmful = audit.board, np.flatnonzero(audit.board.goal.y != benign)
    tried: Tried = []
    is_exact = np.zeros(len(harmful), bool)
    if can_sweep(board) and (is_harmless := audit.task.test.y == benign).any():
        threshold = Threshold(audit.test_outputs[1][:, is_harmless], benign, board.target.rule)
        tried, is_exact = swept(evading, threshold, benign, audit.effort)
    if len(rows := np.flatnonzero(~(is_exact & _is_settled(board)[harmful]))):
        tried.append((rows, pushed(evading, rows, audit.effort)))
    for rows, x in tried:
        evading.submit_all(x, rows)
        board.submit_all(x, harmful[rows])
    return tried


def _is_settled(board: Scoreboard) -> np.ndarray:
    return board.best.chance <= board.floor + 1e-9


def detection_figures(audit: Audit[AuditTask]) -> Detection | None:
    task, board, target, benign = audit.task, audit.board, audit.board.target, audit.benign
    evading, furthest = audit.evading, audit.furthest
    if benign is None or (board.goal.y == benign).all():
        return None

    alarm = partial(_alarms, target, benign)
    is_benign, worst = board.goal.y == benign, alarm(board.labels)
    detected = _detected(board, benign, evading)
    labels, logits = (board.clean.labels, None) if board.target.is_costly else audit.test_outputs
    may_attack = is_benign.any() and target.threat.exempt != benign
    is_harmless = is_benign if logits is None else task.test.y == benign
    found: Detection = {
        "benign": task.classes[benign],
        "clean_detection_rate": float(alarm(board.clean.labels)[~is_benign].mean()),
        "detection_rate": float(detected.mean()),
        "resend": metrics.resend(detected),
        "false_alarm_rate": float(alarm(labels[is_harmless]).mean()) if is_harmless.any() else None,
        "attacked_false_alarm_rate": float(worst[is_benign].mean()) if may_attack else None,
        "auc": None,
        "average_precision": None,
        "curve": None,
    }
    if logits is None or not target.has_scores or not is_harmless.any():
        return found
    scores = _alarm_scores(target, logits, benign)
    found["auc"] = float(roc_auc_score(~is_harmless, scores))
    found["average_precision"] = float(average_precision_score(~is_harmless, scores))
    if evading is not None and furthest is not None:
        found["curve"] = _curve(Threshold(logits[:, is_harmless], benign, target.rule), evading, furthest)
    return found


def _alarms(target: Target, benign: int, labels: np.ndarray) -> np.ndarray:
    """For each row, the exact chance of an alarm."""
    return 1 - target.rule.chance(labels, np.full(len(labels), benign))


def _detected(board: Scoreboard, benign: int, evading: Scoreboard | None) -> np.ndarray:
    """For each input that is not benign, the lowest chance of an alarm that was found."""
    worst = _alarms(board.target, benign, board.labels[board.goal.y != benign])
    return worst if evading is None else np.minimum(worst, evading.best.chance)


def _alarm_scores(target: Target, logits: np.ndarray, benign: int) -> np.ndarray:
    """The log-odds of the score that `predict` gives, from one draw for each row."""
    rule, scales = target.rule, np.array([member.scale for member in target.members] or [1.0])
    pooled = rule.pooled_at_random(logits / scales[:, None, None], np.random.default_rng(0))
    pooled = pooled if np.isnan(rule.slope) else rule.slope * pooled + np.array(rule.biases)
    return logsumexp(np.delete(pooled, benign, axis=1), axis=1) - pooled[:, benign]


def _curve(threshold: Threshold, evading: Scoreboard, furthest: Tried) -> list[dict[str, float]]:
    run_all, points = evading.target.run_all, []
    clean, tried = run_all(evading.x)[1], [(np.arange(len(evading.goal)), evading.best.x), *furthest]
    rows = np.concatenate([some for some, _ in tried])
    logits = run_all(inputs.join([x for _, x in tried]))[1]
    for alarms in alarm_counts(threshold):
        caught = threshold.alarm_rate(clean, alarms)
        point = {"false_alarm_rate": threshold.false_alarms(alarms), "clean": float(caught.mean())}
        np.minimum.at(caught, rows, threshold.alarm_rate(logits, alarms))
        points.append(point | {"attacked": float(caught.mean())})
    return points


@dataclass(frozen=True)
class EqualAlarms:
    """Holds compared models to the false alarms of the audited one: any model catches more if it may flag more."""

    benign: int
    board: Scoreboard
    """The audited model's."""
    harmless: Inputs
    """The benign test inputs. A model that is costly to ask gets only those of the sample."""
    rate: float | None = None
    rows: int = 0
    """How many inputs `rate` was measured on."""

    @classmethod
    def of(cls, task: AuditTask, board: Scoreboard) -> Self | None:
        """`None` unless the model is a detector, with something to detect."""
        if (benign := benign_class(task)) is None or (board.goal.y == benign).all():
            return None
        found = cls(benign, board, inputs.take(task.test.x, task.test.y == benign))
        alarms = found._false_alarms(board)
        return replace(found, rate=float(alarms.mean()), rows=len(alarms)) if len(alarms) else found

    def matched(self, target: Target) -> Target:
        """`target` at the threshold that gives the same false alarms, or as it is if there is none."""
        is_benign = self.board.goal.y == self.benign
        x = inputs.take(self.board.x, is_benign) if target.is_costly else self.harmless
        if (wanted := self.rate) is None or not target.has_scores or not (rows := inputs.count(x)):
            return target
        labels, logits = target.run_all(x)
        threshold = Threshold(logits, self.benign, target.rule)
        above = min(rows - 1, bisect_left(range(rows), wanted, key=threshold.false_alarms))
        misses = {count: abs(threshold.false_alarms(count) - wanted) for count in (above, max(0, above - 1))}
        nearest = min(misses, key=misses.__getitem__)
        present_miss = abs(_alarms(target, self.benign, labels).mean() - wanted)
        if present_miss <= misses[nearest] + 1e-9 or not self._is_equal(misses[nearest], rows):
            return target
        return _with_offsets(target, self.board.x, self.benign, threshold.offsets(nearest))

    def figures(self, board: Scoreboard, evading: Scoreboard | None) -> ComparedDetection:
        """Gives the rates of a model that has been attacked."""
        clean = _alarms(board.target, self.benign, board.clean.labels[board.goal.y != self.benign])
        detected, rate, rows = _detected(board, self.benign, evading), self.rate, self.rows
        if board is not self.board:
            alarms = self._false_alarms(board)
            rate, rows = float(alarms.mean()) if len(alarms) else None, len(alarms)
        is_equal = rate is not None and self.rate is not None and self._is_equal(abs(rate - self.rate), rows)
        return {
            "clean_detection_rate": float(clean.mean()),
            "detection_rate": float(detected.mean()),
            "resend": metrics.resend(detected),
            "false_alarm_rate": rate,
            "equal_false_alarms": is_equal,
        }

    def _is_equal(self, difference: float, rows: int) -> bool:
        return difference < max(1 / rows - 1e-9, _NEARLY_EQUAL * (self.rate or 0.0))

    def _false_alarms(self, board: Scoreboard) -> np.ndarray:
        labels = board.clean.labels[board.goal.y == self.benign]
        if not board.target.is_costly and inputs.count(self.harmless) > len(labels):
            labels = board.target.labels(self.harmless)
        return _alarms(board.target, self.benign, labels) if len(labels) else np.zeros(0)


def _with_offsets(target: Target, x: Inputs, benign: int, offsets: np.ndarray) -> Target:
    """Adds to each member's benign logit. `offsets` are in the unit of `target.run`."""
    if isinstance(target, BlackBoxTarget):
        same = {field.name: getattr(target, field.name) for field in fields(target)}
        return _OffsetBlackBox(**same, benign=benign, offsets=offsets)
    members = []
    for member, offset in zip(target.members, offsets, strict=True):
        old = member.reading
        if old.benign not in (None, benign):
            return target  # Its threshold is for another class, and a member has only one.
        takes_log, offset = old.takes_log or member.takes_log, old.offset + offset / member.scale
        reading = Reading(takes_log=takes_log, scale=old.scale, benign=benign, offset=offset)
        members.append(Classifier(member.model, target.threat, x, reading))
    return replace(target, members=members)


@dataclass(frozen=True, kw_only=True)
class _OffsetBlackBox(BlackBoxTarget):
    benign: int
    offsets: np.ndarray

    def run(self, x: Inputs) -> tuple[np.ndarray, np.ndarray]:
        logits = shifted(super().run(x)[1], self.benign, self.offsets)
        return np.tile(logits.argmax(axis=-1).T, self.draws), logits

    def ask(self, x: Inputs, rng: np.random.Generator) -> np.ndarray:
        return self.run(x)[0][:, 0]

    def trees(self, x: Inputs) -> dict[int, TreeModel]:
        if self.is_costly or self.box.doubts or (model := self.box.trees(x, thresholded=False)) is None:
            return {}
        # The offset is in the unit of the model's scores, which need not be that of its probabilities.
        scores = model.forests[0].scores(model.features(x))
        chances = softmax(scores, axis=1) if model.forests[0].link == "logit" else scores
        is_same_unit = np.allclose(chances, softmax(self.box.logits(x), axis=1), atol=1e-4)
        return {0: model.favouring(self.benign, float(self.offsets[0]))} if is_same_unit else {}


class ThresholdSection(ReportSection):
    """Says at which threshold a user's model was audited, and on which rows that was chosen."""

    name = "threshold"

    def measure(self, audit: Audit[AuditTask]) -> dict[str, Any] | None:
        return audit.task.subject.operating_point

    def sentences(self, report: Report) -> list[str]:
        if (point := report.sections.get(self.name)) is None:
            return []
        classes = " or ".join(map(repr, point["classes"]))
        said = f"The model answers {classes} from a probability of {point['threshold']:.6g}."
        if point["set_on"] is not None:
            said += (
                f" That threshold was set for {100 * point['false_alarms']:g}% false alarms on the {point['rows']:,} "
                f"benign {point['set_on']} rows"
            )
            said += ", so new rows may raise more." if point["set_on"] == "test" else "."
        return [said]


class DetectionSection(ReportSection):
    name = "detection"

    def attack(self, audit: Audit[AuditTask]) -> None:
        board, effort = audit.board, audit.effort
        if audit.benign is not None:
            audit.evading = evade(board, audit.benign, plans.evasion_attacks(board.target, effort))
            if audit.evading is not None:
                audit.furthest = _at_other_thresholds(audit, audit.evading, audit.benign)

    def measure(self, audit: Audit[AuditTask]) -> Detection | None:
        return detection_figures(audit) if audit.is_full else None

    def sentences(self, report: Report) -> list[str]:
        asked, rate = report.served.get("decision.false_alarms"), report.false_alarm_rate
        if report.detection is None or not asked or rate is None:
            return []
        harmless = report.whole_test_set["per_class"][report.detection["benign"]]["support"]
        if rate <= max(_FAR_ABOVE * asked, asked + 1 / harmless):
            return []
        return [
            f"The false alarms are well above the {100 * asked:g}% that the threshold was set for. It is fitted on "
            "the harmless validation inputs: give more of them (data.validation_share), or ask for a lower rate."
        ]

    def blocks(self, report: Report) -> list[Block]:
        if report.detection is None:
            return []
        said = [*_false_alarms(report), *_ranking(report.detection)]
        if (chart := _detection_curve(report)) is None:
            return [Heading("As a detector"), *remark(said)] if said else []
        note = Note(
            f"Any answer but {report.detection['benign']!r} is an alarm. False alarms, the AUC and the average "
            f"precision are measured on all {report.whole_test_set['samples']:,} clean inputs, and detection on the "
            "attacked sample. The attacks work hardest at the served threshold, so far from the dots the curve "
            "under attack may be too high."
        )
        return [Heading("As a detector"), *remark(said), SideBySide([chart, note])]


def _false_alarms(report: Report) -> list[str]:
    if report.detection is None or (rate := report.detection["false_alarm_rate"]) is None:
        return []
    asked = report.served.get("decision.false_alarms")
    threshold = f", at a threshold set for {100 * asked:g}%" if asked else ""
    return [f"The false-alarm rate is {percent_up(rate)}{threshold}."]


def _ranking(found: Detection) -> list[str]:
    if found["auc"] is None or found["average_precision"] is None:
        return []
    auc, precision = np.floor(1000 * np.array([found["auc"], found["average_precision"]])) / 1000
    return [f"Without attack the AUC is {auc:.3f}, and the average precision {precision:.3f}."]


def _detection_curve(report: Report) -> Chart | None:
    if (found := report.detection) is None or not (curve := found["curve"]):
        return None
    alarms = [point["false_alarm_rate"] for point in curve]
    served = {"clean": found["clean_detection_rate"], "attacked": found["detection_rate"]}

    def draw(axes: Axes) -> None:
        for (key, rate), colour in zip(served.items(), (plots.BLUE, plots.ORANGE), strict=True):
            axes.plot(alarms, [point[key] for point in curve], color=colour, label=key)
            axes.plot([found["false_alarm_rate"] or 0.0], [rate], "o", color=colour, clip_on=False)
        # Logarithmic, with room for a rate of zero.
        axes.set_xscale("symlog", linthresh=0.001, linscale=0.4)
        axes.set_xticks([0, 0.001, 0.01, 0.1, 1], ["0", "0.1%", "1%", "10%", "100%"])
        axes.set_xlim(0, 1)
        axes.set_ylabel("detected")
        plots.accuracy_by(axes, "false alarms")

    caption = "Detection against false alarms, as the threshold moves."
    return Chart(draw, f"{caption} The dots are the threshold that is served.")
