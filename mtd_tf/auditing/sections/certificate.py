"""The poisoning certificate of a partitioned pool."""

import numpy as np
from matplotlib.axes import Axes

from mtd_tf.auditing.report import Certificate, Report
from mtd_tf.auditing.task import AuditTask
from mtd_tf.defense.vote_rule import VoteRule
from mtd_tf.measuring.section import Audit, ReportSection
from mtd_tf.reports import plots
from mtd_tf.reports.blocks import Block, Chart, Heading, Note, SideBySide, Table, percent


class CertificateSection(ReportSection):
    name = "certificate"
    place = 60

    def measure(self, audit: Audit[AuditTask]) -> Certificate | None:
        task, y = audit.task, audit.task.test.y
        if not task.partition:
            return None
        return certificate(
            audit.test_outputs[1], y, audit.board.target.rule, task.partition, task.threat.attackers(y)
        )

    def sentences(self, report: Report) -> list[str]:
        return [] if report.certificate is None else [certified(report.certificate, report.k, report.n)]

    def blocks(self, report: Report) -> list[Block]:
        if (found := report.certificate) is None:
            return []
        unit, curve = found["unit"], found["curve"]
        votes = {"full vote": "full_vote"}
        if report.k < report.n:
            votes[f"{report.k} random members"] = "random_vote"

        def draw(axes: Axes) -> None:
            for (label, key), colour in zip(votes.items(), (plots.BLUE, plots.ORANGE), strict=False):
                axes.plot([point[key] for point in curve], ".-", color=colour, label=label, clip_on=False)
            plots.accuracy_by_count(axes, f"poisoned {unit}s")

        rows = [
            [str(point["poisoned"]), *(percent(point[key]) for key in votes.values())]
            for point in curve
            if point["poisoned"] < 4 or point["poisoned"] % 5 == 0
        ]
        note = Note(
            f"Each training {unit} shaped one member alone. So these are proved lower bounds, on "
            f"{found['samples']:,} clean inputs, whatever the poison holds, as long as the config was fixed without "
            "it. They say nothing of changed inputs. report.json has each test input's number, and mtd-tf predict "
            "gives it for new ones."
        )
        table = Table("", [f"Poisoned {unit}s", *votes], rows, only_in="page")
        return [
            Heading("Certificate against poisoning"),
            note,
            SideBySide([Chart(draw, "Certified accuracy."), table]),
        ]


def certificate(
    logits: np.ndarray, y: np.ndarray, rule: VoteRule, unit: str, counted: np.ndarray
) -> Certificate:
    """Certifies clean inputs from every member's logits. `unit` is what a partition holds: sample or source.

    Every input gets a radius, and the curve is for the `counted` ones.
    """
    radius = rule.radius(logits, y)
    return {
        "unit": unit,
        "samples": int(counted.sum()),
        "curve": [
            {
                "poisoned": poisoned,
                "full_vote": float((radius >= poisoned)[counted].mean()),
                "random_vote": float(rule.guaranteed_chance(logits, y, poisoned)[counted].mean()),
            }
            for poisoned in range((len(logits) + 1) // 2 + 1)
        ],
        "radius": radius.tolist(),
    }


def certified(certificate: Certificate, k: int, n: int) -> str:
    """Gives a sentence on the most poisoned units (one at least) that keep 90% of the certified accuracy."""
    clean, *poisoned = certificate["curve"]
    holding = [point for point in poisoned if point["full_vote"] >= 0.9 * clean["full_vote"] > 0]
    point = (holding or poisoned[:1])[-1]
    count = point["poisoned"]
    which = " that are not benign" if certificate["samples"] < len(certificate["radius"]) else ""
    drawn = f" A draw of {k} is right on at least {percent(point['random_vote'])}." if k < n else ""
    return (
        f"With any {count} training {certificate['unit']}{'s' if count > 1 else ''} added or removed, the full vote is "
        f"certain to be right on {percent(point['full_vote'])} of {certificate['samples']:,} clean inputs"
        f"{which}.{drawn}"
    )
