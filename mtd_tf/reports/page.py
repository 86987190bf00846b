"""`report.html`: one page that needs no other file, no network and no script."""

import html
from functools import partial

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from mtd_tf.auditing.result import Report
from mtd_tf.reports import ecg, plots, verdict
from mtd_tf.reports.blocks import percent, percent_up
from mtd_tf.reports.ecg_paper import caption, on_paper
from mtd_tf.reports.edit_kinds import edit_table
from mtd_tf.reports.examples import examples


def template(name: str) -> Template:
    loader = PackageLoader("mtd_tf.reports", ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters |= {"percent": percent, "percent_up": percent_up}
    return environment.get_template(name)


def page(report: Report) -> str:
    return template("report.html.j2").render(
        r=report,
        ecg=ecg.section(report),
        strips=[(on_paper(strip, report.epsilon), caption(strip)) for strip in report.strips],
        headline=verdict.headline(report),
        findings=verdict.findings(report),
        edit_kinds=edit_table(report),
        knowledge=verdict.KNOWLEDGE,
        attackers=verdict.attackers(report),
        macro_counts=verdict.counted_in(report, "macro-recall"),
        compared=partial(verdict.comparison_table, report, attempts=["10", "100"]),
        examples=examples(report),
        budget_curve=plots.budget_curve(report),
        resend_curve=plots.resend_curve(report),
        detection_curve=plots.detection_curve(report),
        flags=verdict.flag_rows(report),
        feature_curve=plots.feature_curve(report),
        certificate_curve=plots.certificate_curve(report),
        loss_curves=plots.training_curves(report, "loss", "validation_loss"),
        accuracy_curves=plots.training_curves(report, "validation_accuracy", "validation_robust_accuracy"),
    )


def framed_page(report: Report) -> str:
    """The page inside another, such as a notebook. The empty sandbox keeps its styles in and lets nothing run."""
    style = "width: 100%; height: 44rem; border: 1px solid #8884; resize: vertical"
    return f'<iframe sandbox="" title="Audit report" style="{style}" srcdoc="{html.escape(page(report))}"></iframe>'
