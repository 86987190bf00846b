"""The evaluate command."""

import sys
from pathlib import Path
from typing import Any

import click

import mtd_tf
from mtd_tf.attacks.settings import AIMS, check_attack_names
from mtd_tf.auditing.report import Report
from mtd_tf.cli import options
from mtd_tf.cli.help import Command
from mtd_tf.cli.output import say
from mtd_tf.core.errors import InputError
from mtd_tf.measuring.settings import ATTEMPTS, METRICS
from mtd_tf.modalities.catalog import check_source
from mtd_tf.reports.blocks import percent
from mtd_tf.runs.commands.arguments import check_model_exists, checked_audit
from mtd_tf.training.workers import start_tensorflow


def show_report(report: Report) -> None:
    say(f"\n{report.findings().text()}\n\nReport: {Path(report.folder or '', 'report.html')}")


@click.command(cls=Command)
@click.argument("subject", metavar="RUN_OR_MODEL")
@click.option(
    "--data",
    metavar="PATH",
    callback=options.checked_by(check_source),
    help="Labelled data to attack. Default: a run's test split.",
)
@options.label
@click.option(
    "--split",
    type=click.Choice(["test", "validation"]),
    default="test",
    help="Use validation to choose settings.",
)
@options.epsilon
@click.option("--norm", type=click.Choice(["linf", "l2", "l0"]), help="How a change is measured.")
@click.option(
    "--range", "value_range", type=(float, float), metavar="LOW HIGH", help="The range of a float input."
)
@click.option("--threat", type=options.PATH, metavar="FILE", help="YAML with the keys of the threat section.")
@options.audit_size
@options.names("--attack", "attacks", help="Run only this attack, such as pgd, jsma or cw.")
@click.option("--aim", type=click.Choice(AIMS), help="Which members a chosen attack aims at. Default: pool.")
@click.option("--targeted", is_flag=True, help="A chosen attack aims for a random wrong class.")
@click.option("--target-class", metavar="CLASS", help="A chosen attack aims for this class.")
@click.option(
    "--queries",
    type=options.COUNT,
    metavar="N",
    help="Attack as a caller who may send N queries for each input.",
)
@options.detector
@click.option(
    "--threshold",
    type=float,
    metavar="P",
    help="For boosted trees: the probability at which you raise an alarm. Default: the likeliest class wins.",
)
@click.option("--all-k", is_flag=True, help="Also show what each k from 1 to n would give.")
@click.option(
    "--out", type=options.PATH, metavar="DIR", help="Where the report goes. Default: in the run folder."
)
@click.option(
    "--save-examples", type=options.PATH, metavar="FILE.npz", help="Save the worst input found for each."
)
@click.option(
    "--fail-under",
    type=click.FloatRange(0, 1),
    metavar="A",
    help="Exit 1 if below A (0 to 1), or inconclusive.",
)
@click.option(
    "--proved", is_flag=True, help="--fail-under gates on what is proved, not on what attacks left."
)
@click.option("--metric", type=click.Choice(METRICS), default="accuracy", help="What --fail-under gates on.")
@click.option(
    "--attempts", type=click.Choice(ATTEMPTS), default=1, help="How often --fail-under's attacker may resend."
)
@click.option("--output", metavar="NAME", help="Which of a model's outputs holds the class scores.")
@options.preprocess
@options.baseline
@options.settings
@options.imports
def evaluate(subject: str, split: str, imports: tuple[str, ...], **given: Any) -> None:
    """Attack a pool or a model, and report the worst case.

    RUN_OR_MODEL is a run folder, a .keras file, a SavedModel, XGBoost's .json or .ubj, LightGBM's .txt, or a URL
    such as http://localhost:8501/v1/models/NAME.
    """
    fail_under, metric, attempts, proved = map(given.pop, ("fail_under", "metric", "attempts", "proved"))
    given["balanced"] = metric == "macro-recall"
    given |= {"overrides": options.overrides(given), "limits": options.limits(given)}
    if Path(subject).suffix:
        check_model_exists(subject)
    if not imports and "tensorflow" not in sys.modules:  # Otherwise more attacks may be registered.
        check_attack_names(given["attacks"])
    config = checked_audit(subject, **given).config
    if metric == "detection-rate" and config.audit.benign is None:
        raise InputError("--metric detection-rate needs --benign CLASS.")
    if proved and (fail_under is None or metric == "macro-f1"):
        raise InputError("--proved goes with --fail-under, and any --metric but macro-f1.")
    start_tensorflow()
    report = mtd_tf.evaluate(subject, split=split, imports=imports, **given)
    show_report(report)
    if fail_under is not None and not report.passes(fail_under, metric, attempts, proved=proved):
        click.echo(f"Failed: {_cause(report, fail_under, metric, attempts, proved)}.", err=True)
        raise SystemExit(1)


def _cause(report: Report, least: float, metric: str, attempts: int, proved: bool) -> str:
    if proved and report.proof is None:
        return f"there is no proof, because {report.not_run['proofs']}"
    if (figure := report.figure(metric, attempts, proved=proved)) < least:
        name = ("proved " if proved else "") + metric + report.left_out(metric)
        return f"the {name} is {percent(figure)}, under {percent(least)}"
    is_in_doubt = not report.is_useful if proved else report.doubts
    return "the audit is inconclusive" if is_in_doubt else "the sample misses a class; raise --samples"
