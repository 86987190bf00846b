"""The commands that make a pool: init, train and run."""

from pathlib import Path
from typing import Any

import click

import mtd_tf
from mtd_tf.cli import options
from mtd_tf.cli.auditing import show_report
from mtd_tf.cli.output import say, write_whole
from mtd_tf.cli.serving import show_export
from mtd_tf.cli.startup import start_tensorflow, tensorflow_with_workers
from mtd_tf.runs.config.loading import load_config, preset_names, validated
from mtd_tf.runs.config.text import commented
from mtd_tf.subjects.settings import EndpointLimits

_CONFIG = "\n  ".join(["\b\nCONFIG is a YAML file, or one of these presets:", *preset_names()])


@click.command(epilog=_CONFIG)
@options.source
@options.settings
def init(config: str | None, data: str | None, label: str | None, **rest: Any) -> None:
    """Print a commented config to start from.

    With --data it holds what was inferred from that data.
    """
    loaded = load_config(config, data=data, label=label, overrides=options.overrides(rest))
    if data is None and not loaded.data.partition:
        write_whole(commented(loaded))
    else:
        start_tensorflow()
        write_whole(mtd_tf.init(loaded, data=data))


def _trained(config: str | None, data: str | None, label: str | None, model: str | None, **rest: Any) -> Path:
    loaded = load_config(config, data=data, label=label, model=model, overrides=options.overrides(rest))
    with tensorflow_with_workers(rest):
        return mtd_tf.train(loaded, **rest)


@click.command(epilog=_CONFIG)
@options.training
def train(**given: Any) -> None:
    """Train the pool. Run again, it resumes."""
    say(str(_trained(**given)))


@click.command(epilog=_CONFIG)
@options.training
@options.baseline
@options.force
def run(force: bool, baseline: str | None, **given: Any) -> None:
    """Train, audit and export: the main job.

    With no argument it uses the bundled digits, and needs no network.
    """
    limits, beside = validated(EndpointLimits, options.limits(given), "these limits"), None
    if baseline is not None:  # A wrong path should not cost a training.
        start_tensorflow(given["imports"])
        from mtd_tf.subjects.catalog import open_subject

        beside = open_subject(baseline, limits)
    folder = _trained(**given)
    show_report(mtd_tf.evaluate(folder, baseline=beside))
    show_export(mtd_tf.publish(folder, force=force))
