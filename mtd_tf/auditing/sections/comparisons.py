"""The audited model beside other ways to answer, and how well attacks transfer between its members."""

from collections.abc import Sequence
from dataclasses import replace

from mtd_tf.auditing.comparing import compared, given_baseline, modality_baseline, ways_to_answer
from mtd_tf.auditing.detection import EqualAlarms
from mtd_tf.auditing.report import UNDEFENDED, Comparison, Report
from mtd_tf.auditing.task import AuditTask
from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.defense.classifiers import members_of, network_of
from mtd_tf.defense.masks import masked_vote
from mtd_tf.measuring.section import Audit, ReportSection
from mtd_tf.reports.blocks import (
    Block,
    Heading,
    HeatMap,
    Note,
    Table,
    needed_columns,
    percent,
    percent_up,
    remark,
)

_NOTICEABLE = 0.005
_MEMBERS, _PASSES = "members run", "network passes"


class Comparisons(ReportSection):
    name = "comparisons"

    def attack(self, audit: Audit[AuditTask]) -> list[Comparison]:
        if audit.task.undefended is None and audit.board.target.n > 1:
            audit.log.not_run[UNDEFENDED] = "none was given"
        alarms = EqualAlarms.of(audit.task, audit.board)
        rows = ways_to_answer(audit, alarms)
        return [*(modality_baseline(audit, alarms, usual) for usual in self.modality.baselines(audit)), *rows]

    def measure(self, audit: Audit[AuditTask]) -> list[Comparison] | None:
        """Adds the user's baselines, which start from the final examples, and the audited model's row."""
        task, board, others = audit.task, audit.board, audit.figures.get(self.name, [])
        if not audit.is_full or task.figure_only or not (task.baselines or others):
            return None
        given, alarms = [], EqualAlarms.of(task, board)
        for name in task.baselines:
            try:
                given.append(given_baseline(audit, alarms, name))
            except InputError as error:  # A server that goes down should not cost the whole audit.
                log.warning("The report leaves out %s. %s", name, error)
                audit.log.not_run[name] = str(error)
        row = compared("this pool" if board.target.n > 1 else "this model", board, alarms, audit.evading)
        if by_k := audit.figures.get("by_k"):
            by_k = sorted([*by_k, replace(row, name=f"k = {row.k}")], key=lambda one: one.k)
            audit.figures["by_k"] = [_with_passes(one, task) for one in by_k]
        return [_with_passes(one, task) for one in (*given, *others, row)]

    def headline(self, report: Report) -> list[str]:
        if (plain := _undefended(report)) is None:
            return []
        figures = [("keeps", plain.worst_case_accuracy, report.worst_case_accuracy)]
        if plain.detection is not None and report.detection is not None:
            rates = plain.detection["detection_rate"], report.detection["detection_rate"]
            figures.insert(0, ("detects", *rates))
        return [
            f"The defended model is worse under attack than the undefended one, which {verb} {percent(other)} "
            f"against {percent(ours)}{_at_threshold(plain)}."
            for verb, other, ours in figures
            if other > ours and percent(other) != percent(ours)
        ][:1]

    def blocks(self, report: Report) -> list[Block]:
        if not report.comparisons:
            return []
        note = (
            "Each is attacked in its own right, on the same inputs and with the same effort, by an attacker who "
            "holds its weights unless it is marked."
        )
        if report.detection is not None:
            note += " Each threshold is first moved to the same false alarms, where it can be."
        blocks = [Heading("Beside other ways to answer"), Note(note), *_tables(report, report.comparisons)]
        blocks += remark([*_cost_of_hardening(report), *_gain_from_randomness(report)])
        blocks += remark([*_queries_only(report), *_thresholds(report)])
        if report.by_k:
            blocks += [Heading("At every k", 3), *_tables(report, report.by_k)]
        return blocks


class TransferSection(ReportSection):
    """Shows the figures that `ways_to_answer` measures in order to choose the best member."""

    name = "transfer"
    place = 90

    def blocks(self, report: Report) -> list[Block]:
        if (found := report.transfer) is None:
            return []
        note = Note(
            f"Each row attacks one member alone, briefly, on {found['samples']} inputs; the cells are every "
            "member's accuracy on the result, in percent."
        )
        header = ["Attacked", *map(str, range(1, len(found["members"]) + 1))]
        rows = [
            (f"{place + 1} · {found['members'][place]}", [(str(int(100 * left)), 1 - left) for left in row])
            for place, row in enumerate(found["accuracy"])
        ]
        return [Heading("Transfer between members"), note, HeatMap("", header, rows, "orange")]


def _with_passes(row: Comparison, task: AuditTask) -> Comparison:
    subject = task.baselines[row.name][0] if row.name in task.baselines else task.subject
    model = task.undefended if row.name == task.undefended_name else subject.network
    votes = [masked_vote(network_of(member)) for member in members_of(model)]
    if all(vote is None for vote in votes):
        return row
    passes = sorted(1 if vote is None else len(vote.masks) for vote in votes)
    return replace(row, least_passes=sum(passes[: row.k]))


def _undefended(report: Report) -> Comparison | None:
    return next((row for row in report.comparisons if row.name == UNDEFENDED), None)


def _at_threshold(row: Comparison) -> str:
    """Follows a figure of a compared detector."""
    if row.detection is None or (rate := row.detection["false_alarm_rate"]) is None:
        return ""
    is_equal = row.detection["equal_false_alarms"]
    return " at equal false alarms" if is_equal else f" at {percent_up(rate)} false alarms"


def _cost_of_hardening(report: Report) -> list[str]:
    plain = _undefended(report)
    if plain is None or plain.clean_accuracy - report.clean_accuracy < 2 * _NOTICEABLE:
        return []
    return [
        f"The defense costs {100 * (plain.clean_accuracy - report.clean_accuracy):.1f} points without attack: the "
        f"undefended model has {percent(plain.clean_accuracy)}, and keeps {percent(plain.worst_case_accuracy)}"
        f"{_at_threshold(plain)}."
    ]


def _gain_from_randomness(report: Report) -> list[str]:
    fixed = [row for row in report.comparisons if row.name in ("best single member", "full vote")]
    if not fixed or report.k == report.n:
        return []
    best = max(fixed, key=lambda row: row.worst_case_accuracy)
    lead = report.worst_case_accuracy - best.worst_case_accuracy
    other = f"the {best.name}, which never moves, keeps {percent(best.worst_case_accuracy)}"
    if lead <= _NOTICEABLE:
        return [f"Drawing at random does not help against this attacker: {other}."]
    is_undone = report.resend["100"] <= best.worst_case_accuracy + _NOTICEABLE
    undone = " Resending undoes that gain." if is_undone else ""
    return [f"Drawing at random gains {100 * lead:.1f} points at one attempt: {other}.{undone}"]


def _queries_only(report: Report) -> list[str]:
    return [
        f"The figure for {row.name}, {percent(row.worst_case_accuracy)}, comes from queries alone. "
        "Its true worst case may be lower."
        for row in report.comparisons
        if row.basis == "queries"
    ]


def _thresholds(report: Report) -> list[str]:
    rows = [(row.name, row.detection) for row in report.comparisons[:-1] if row.detection is not None]
    if not rows:
        return []
    if (rate := report.false_alarm_rate) is None:
        return ["No benign input was given, so the compared models keep their own thresholds."]
    moved = f"Compared models are attacked at thresholds that give about the same {percent_up(rate)} of false alarms."
    said = [moved] if any(found["equal_false_alarms"] for _, found in rows) else []
    return said + [
        f"The threshold of {name} cannot be moved to {percent_up(rate)} of false alarms: it gives only labels, or too "
        f"few different scores. It is shown at its own {percent_up(kept)}, so its detection is not directly comparable."
        for name, found in rows
        if not found["equal_false_alarms"] and (kept := found["false_alarm_rate"]) is not None
    ]


def _tables(report: Report, rows: Sequence[Comparison]) -> list[Table]:
    """The terminal has less room than the page, so its table lacks the figure for 10 attempts."""
    names, minor = ("this pool", "this model", f"k = {report.k}"), ("10 attempts", _MEMBERS, _PASSES)
    audited = [place for place, row in enumerate(rows) if row.name in names]
    wide, narrow = _cells(report, rows, ["10", "100"]), _cells(report, rows, ["100"])
    page = Table("", *wide, only_in="page", highlighted=audited, minor_columns=minor)
    return [page, Table("", *narrow, only_in="terminal")]


def _cells(
    report: Report, rows: Sequence[Comparison], attempts: Sequence[str]
) -> tuple[list[str], list[list[str]]]:
    """The header and the rows. Detectors are compared by what they catch and by their false alarms."""
    resent = [f"{times} attempts" for times in attempts]
    # With one harmful class, which alone attacks, the accuracy is the detection rate.
    has_accuracy = report.exempt is None or len(report.classes) > 2

    def cells(row: Comparison) -> list[str]:
        if (found := row.detection) is None:
            shares = row.clean_accuracy, row.worst_case_accuracy, *(row.resend[times] for times in attempts)
            return [*map(percent, shares)]
        caught = (found["resend"][times] for times in attempts)
        shares = found["clean_detection_rate"], found["detection_rate"], *caught
        rate, mark = found["false_alarm_rate"], "" if found["equal_false_alarms"] else "its own: "
        alarms = "-" if rate is None else mark + percent_up(rate)
        accuracy = [percent(row.worst_case_accuracy)] if has_accuracy else []
        return [alarms, *map(percent, shares), *accuracy]

    header = ["clean", "worst case", *resent]
    if rows[0].detection is not None:
        header = ["false alarms", "detected", "under attack", *resent]
        if has_accuracy:
            header.append("accuracy left")
    costs = [f"{row.least_passes} or more" if row.least_passes else f"{row.members_run:g}" for row in rows]
    has_votes, has_masks = set(costs) != {"1"}, any(row.least_passes for row in rows)
    header.append(_PASSES if has_masks else _MEMBERS)
    body = [
        [row.title, *cells(row), cost if has_votes else ""] for row, cost in zip(rows, costs, strict=True)
    ]
    once = "worst case" if rows[0].detection is None else "under attack"
    return needed_columns(["Model", *header], body, dict.fromkeys(resent, once))
