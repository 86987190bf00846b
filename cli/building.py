"""The commands that train: init, train, run, poison and reproduce."""

from typing import Any

import click

import mtd_tf
from mtd_tf.attacks.settings import POISONING_ATTACKS
from mtd_tf.cli import options
from mtd_tf.cli.auditing import show_report
from mtd_tf.cli.help import Command, CommandWithPresets
from mtd_tf.cli.output import say, tensorflow_with_workers, write_whole
from mtd_tf.cli.serving import show_export
from mtd_tf.papers.published import PAPERS, checked_scope
from mtd_tf.reports.findings import Findings
from mtd_tf.runs.commands.arguments import check_files_exist, check_training, is_run_folder
from mtd_tf.runs.config.loading import load_config
from mtd_tf.runs.config.sections import Config
from mtd_tf.runs.config.writing import as_stated
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.training.workers import start_tensorflow


@click.command(cls=CommandWithPresets)
@options.source
@click.option("--all", "all_settings", is_flag=True, help="Print every setting, not only the common ones.")
@options.settings
def init(config: str | None, data: str | None, label: str | None, all_settings: bool, **rest: Any) -> None:
    """Print a commented config to start from.

    It holds the settings that are commonly changed. With --data, their values are inferred from that data.
    """
    loaded = load_config(config, data=data, label=label, overrides=options.overrides(rest))
    if data is None and not loaded.data.partition:
        write_whole(as_stated(loaded, all_settings=all_settings))
    else:
        check_files_exist(loaded)
        start_tensorflow()
        write_whole(mtd_tf.init(loaded, data=data, all_settings=all_settings))


def _checked_config(given: dict[str, Any]) -> Config:
    """Takes the config out of a command's options."""
    source = {name: given.pop(name) for name in ("data", "label", "model")}
    config = load_config(given.pop("config"), overrides=options.overrides(given), **source)
    check_training(config, given["out"])
    return config


@click.command(cls=CommandWithPresets)
@options.training
def train(**given: Any) -> None:
    """Train the pool. Run again, it resumes."""
    config = _checked_config(given)
    with tensorflow_with_workers(given):
        say(str(mtd_tf.train(config, **given)))


@click.command(cls=CommandWithPresets)
@options.training
@options.audit_size
@options.baseline
@options.force
def run(**given: Any) -> None:
    """Train, audit and export: the main job.

    With no argument it uses the bundled digits, and needs no network.
    """
    limits, config = options.limits(given), _checked_config(given)
    with tensorflow_with_workers(given):
        show_export(mtd_tf.run(config, limits=limits, on_report=show_report, **given).export)


def _show(findings: Findings) -> None:
    say(f"\n{findings.text()}\n\nReport: {findings.page}")


@click.command(cls=CommandWithPresets)
@click.option(
    "--attack",
    "poisonings",
    type=click.Choice(POISONING_ATTACKS),
    multiple=True,
    help="Run only this attack. Default: all.",
)
@click.option("--share", type=float, metavar="S", help="The share of labels to flip. Default: 0.5.")
@click.option("--targets", type=int, metavar="N", help="Test inputs for a collision to aim at. Default: 10.")
@options.training
def poison(config: str | None, **given: Any) -> None:
    """Measure what poisoned training data does to a pool.

    CONFIG is a preset, a YAML file or a run folder. Each attack trains the pool once more. Run again, it resumes.
    """
    given["poisonings"] = list(given["poisonings"]) or None
    overrides = options.overrides(given)
    source = {name: given[name] for name in ("data", "label", "model")}
    if config is not None and is_run_folder(config, *source.values(), given["out"]):
        RunFolder(config).config(overrides)
    else:
        check_training(load_config(config, overrides=overrides, **source), given["out"])
    with tensorflow_with_workers(given):
        _show(mtd_tf.poison(config, overrides=overrides, **given))


@click.command(
    cls=Command,
    epilog="\n\n".join(
        f"{name}: --dataset {', '.join(paper.presets)}; --attack {', '.join(paper.attacks)}."
        for name, paper in PAPERS.items()
    ),
)
@click.argument("paper", type=click.Choice(PAPERS, case_sensitive=False))
@click.option("--quick", is_flag=True, help="Little data and short training: a trial run, not a result.")
@options.names("--dataset", "datasets", help="Run only this data set.")
@options.names("--attack", "attacks", help="Run only this attack.")
@click.option("--samples", type=click.IntRange(min=10), metavar="N", help="Attack this many test inputs.")
@click.option(
    "--out",
    type=options.PATH,
    metavar="DIR",
    help="The output folder. Default: saved_models/reproduce-<paper>.",
)
@options.settings
@options.workers
def reproduce(paper: str, settings: tuple[str, ...], **given: Any) -> None:
    """Rerun a paper's experiments, beside an adaptive attacker.

    Run again, it resumes, and the page shows everything measured so far.
    """
    for preset in checked_scope(paper, given["datasets"], given["attacks"]).presets.values():
        load_config(preset, overrides=settings)
    with tensorflow_with_workers(given):
        _show(mtd_tf.reproduce(paper, overrides=settings, **given))
