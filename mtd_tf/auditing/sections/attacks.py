"""The attacks themselves: what each kind of attacker achieves, what each attack did, and the self-checks."""

from itertools import groupby
from operator import itemgetter

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from mtd_tf.auditing.report import UNDEFENDED, Report
from mtd_tf.auditing.sections.attack_names import ABOUT_NAMES, meaning
from mtd_tf.auditing.task import AuditTask
from mtd_tf.measuring import plans
from mtd_tf.measuring.result import AttackRow
from mtd_tf.measuring.section import Audit, ReportSection
from mtd_tf.reports import plots
from mtd_tf.reports.blocks import (
    Block,
    Bullets,
    Chart,
    Heading,
    Note,
    SideBySide,
    Table,
    needed_columns,
    percent,
)
from mtd_tf.threats.box import BoxThreat, in_255ths

_WHAT = "what it does"


def _attackers(report: Report) -> dict[str, str]:
    weights = "holds the weights and keys" if report.keyed else "holds the weights"
    return {"data": "knows the data only", "queries": "can query", "everything": weights}


class UnboundedAttacks(ReportSection):
    """Runs the papers' attacks that know no budget. Their rows go into the list of attacks."""

    name = "unbounded_attacks"
    place = 20

    def attack(self, audit: Audit[AuditTask]) -> None:
        task, log, effort = audit.task, audit.log, audit.effort
        for attack in plans.unbounded_attacks(effort, log.board.x):
            is_too_slow = attack.name == "generator" and task.settings.effort != "thorough"
            if (is_too_slow or not effort.unbounded_rows) and not attack.obstacle(log.board.target):
                advice = f"ask for it with --attack {attack.name}"
                log.not_run[attack.name] = f"it is left out at this effort and size; {advice}"
            else:
                log.alone(attack, effort.unbounded_rows)
        if not isinstance(task.threat, BoxThreat):
            log.in_feature_space(effort)


class Attackers(ReportSection):
    name = "attackers"
    place = 60

    def blocks(self, report: Report) -> list[Block]:
        attackers = _attackers(report)
        if report.queries is not None:
            uncounted = (row.name for row in report.attacks if row.knowledge == "queries" and not row.queries)
            counted = [f"up to {report.queries:,} queries an input"] if report.queries else []
            if means := ", plus ".join([*counted, *dict.fromkeys(uncounted)]):
                attackers["queries"] += f" ({means})"
        levels = [(attackers[level], percent(figure)) for level, figure in report.by_knowledge.items()]
        is_full = report.checks or any(row.cumulative for row in report.attacks)
        feature = self.modality.feature_name
        charts = _budget_curve(report), _resend_curve(report), _feature_curve(report, feature)
        blocks: list[Block] = [
            Heading("By what the attacker has"),
            Table("", ("The attacker", "accuracy"), levels, only_in=None if is_full else "page"),
            Note("An attacker with more time than the audit could lower the first two. Plan on the lowest."),
            SideBySide([*filter(None, charts)]),
        ]
        if not is_full:
            alone = [
                (_explained(row.name), percent(row.accuracy), percent(row.within_budget))
                for row in report.attacks
            ]
            blocks.append(Table("", ("Attack", "accuracy", "in budget"), alone, only_in="terminal"))
        return blocks


class AttackList(ReportSection):
    name = "attack_list"
    place = 90

    def blocks(self, report: Report) -> list[Block]:
        blocks: list[Block] = [Heading("Attacks")]
        if cumulative := [row for row in report.attacks if row.cumulative]:
            blocks.append(_cumulative_table(cumulative, _attackers(report)))
        if alone := [row for row in report.attacks if not row.cumulative]:
            blocks.append(_table_of_each(alone))
        if report.not_run:
            reasons = groupby(sorted(report.not_run.items(), key=itemgetter(1)), itemgetter(1))
            lines = [f"{', '.join(_explained(name) for name, _ in group)}: {why}." for why, group in reasons]
            blocks += [Heading("Not run", 3), Bullets(lines)]
        if report.checks:
            blocks += [Heading("Can the figure be trusted?"), _table_of_checks(report)]
        return blocks


def _explained(title: str) -> str:
    return f"{title} ({meaning(title)})" if meaning(title) else title


def _cumulative_table(attacks: list[AttackRow], attackers: dict[str, str]) -> Table:
    header = ("Attack", _WHAT, "accuracy left", "the attacker", "inputs tried", "queries each")
    rows = [
        (
            row.name,
            meaning(row.name),
            percent(row.accuracy),
            attackers[row.knowledge],
            str(row.inputs),
            str(row.queries or ""),
        )
        for row in attacks
    ]
    note = f"In the order run: each row is what is left after that attack and all above it. {ABOUT_NAMES}"
    return Table(
        "", *needed_columns(header, rows), note, only_in="page", text_columns=[_WHAT, "the attacker"]
    )


def _table_of_each(attacks: list[AttackRow]) -> Table:
    header = ("Attack", _WHAT, "accuracy", "within budget", "target reached", "inputs", "distortion")
    rows = [
        (
            row.name,
            meaning(row.name),
            percent(row.accuracy),
            percent(row.within_budget) if row.realisable else "not realisable",
            "" if row.target_success is None else percent(row.target_success),
            str(row.inputs),
            ", ".join(f"{name}\N{NO-BREAK SPACE}{size:.3g}" for name, size in (row.distortion or {}).items()),
        )
        for row in attacks
    ]
    note = "Only the proposals within the budget count toward the worst case."
    note += " Distortion is the median size of a change that worked: l0 counts the values changed, l2 is the"
    note += " change's length, and linf its largest step."
    columns = needed_columns(header, rows)
    return Table("Each on its own", *columns, note, only_in="page", text_columns=[_WHAT, "distortion"])


def _table_of_checks(report: Report) -> Table:
    rows = [(check.name, check.detail, "passed" if check.passed else "failed") for check in report.checks]
    failed = [place for place, check in enumerate(report.checks) if not check.passed]
    note = "A check fired, so the audit attacked harder and checked again." if report.escalated else ""
    if failed and "failed_check" not in report.doubt_codes:
        note += (
            " The worst case is within a point of its proof, or of zero, so a failed check can hide no more."
        )
    header = ("Check", "finding", "result")
    return Table("", header, rows, note, only_in="page", failed=failed, text_columns=["finding"])


def _budget_curve(report: Report) -> Chart | None:
    if report.curve is None:
        return None
    points, unit = report.curve["points"], report.curve.get("unit", "budget (epsilon)")
    budgets, accuracies = ([point[key] for point in points] for key in ("epsilon", "accuracy"))

    def draw(axes: Axes) -> None:
        axes.axvline(report.epsilon, color=plots.ORANGE, linestyle="--", label="audited budget")
        axes.plot(budgets, accuracies, "o-", color=plots.BLUE, clip_on=False, label="found")
        if "proved" in points[0]:
            floors = [point["proved"] for point in points]
            axes.plot(budgets, floors, "s-", color=plots.GREEN, markersize=4, clip_on=False, label="proved")
            axes.fill_between(budgets, floors, accuracies, color=plots.GREY, alpha=0.15, linewidth=0)
        if report.modality == "image" and in_255ths(report.epsilon):
            ticks = [budget for budget in budgets if budget >= report.epsilon / 2]
            axes.set_xticks([0, *ticks], ["0", *(f"{255 * budget:.4g}/255" for budget in ticks)])
        else:
            axes.xaxis.set_major_locator(MaxNLocator(5))
        plots.accuracy_by(axes, unit)

    samples = report.curve["samples"]
    return Chart(draw, f"Accuracy against the budget, under a short attack on {samples} inputs.")


def _resend_curve(report: Report) -> Chart | None:
    if report.k == report.n:
        return None
    attempts = np.geomspace(1, 100, 30)
    accuracies = [(report.chances[report.counted] ** times).mean() for times in attempts]
    fixed = [row for row in report.comparisons if row.k == report.n > 1 or row.name == UNDEFENDED]

    def draw(axes: Axes) -> None:
        axes.semilogx(attempts, accuracies, color=plots.BLUE, label="this pool")
        for row, colour in zip(fixed, (plots.GREY, plots.ORANGE), strict=False):
            axes.axhline(row.worst_case_accuracy, color=colour, linestyle="--", label=row.name)
        axes.set_xticks([1, 10, 100], ["1", "10", "100"])
        plots.accuracy_by(axes, "attempts per input")

    return Chart(draw, "Worst case when the attacker may resend an input until one answer is wrong.")


def _feature_curve(report: Report, feature_name: str) -> Chart | None:
    if report.proof is None or (found := report.proof["features"]) is None:
        return None

    def draw(axes: Axes) -> None:
        accuracies = [point["accuracy"] for point in found["curve"]]
        axes.plot(accuracies, ".-", color=plots.GREEN, label="proved", clip_on=False)
        plots.accuracy_by_count(axes, f"changed {feature_name}s")

    return Chart(draw, "What the margin of the vote proves, on every test input.")
