"""The options that several commands share."""

import os
import sys
from collections.abc import Callable
from functools import partial, reduce
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from mtd_tf.core.errors import InputError
from mtd_tf.measuring.settings import EFFORTS
from mtd_tf.modalities.image.settings import PREPROCESSING
from mtd_tf.runs.commands.arguments import check_model_exists, checked_limits
from mtd_tf.runs.config.loading import nested
from mtd_tf.subjects.settings import EndpointLimits

Decorator = Callable[[Any], Any]
PATH = click.Path(path_type=Path)
COUNT = click.IntRange(min=1)
_CONFIG_KEYS = {
    "test_data": "data.test",
    "epsilon": "threat.epsilon",
    "norm": "threat.norm",
    "value_range": "threat.range",
    "preprocess": "image.preprocess",
    "train_effort": "training.effort",
    "false_alarms": "decision.false_alarms",
    "poisonings": "poisoning.attacks",
    **{name: f"poisoning.{name}" for name in ("share", "targets")},
    **{name: f"audit.{name}" for name in ("effort", "samples", "queries", "benign", "all_k", "balanced")},
}


def together(*decorators: Decorator) -> Decorator:
    return lambda command: reduce(lambda inner, decorator: decorator(inner), reversed(decorators), command)


def checked_by(check: Callable[[Any], Any]) -> Callable[[click.Context, click.Parameter, Any], Any]:
    """A click callback that runs `check` on a value that was given."""

    def callback(context: click.Context, parameter: click.Parameter, value: Any) -> Any:
        if value:
            check(value)
        return value

    return callback


def _find_modules(modules: tuple[str, ...]) -> None:
    """Lets this process and its workers import from the working folder, as `python -m` would."""
    sys.path.append(str(Path.cwd()))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path.cwd())]))
    for name in modules:
        package = name.partition(".")[0]
        if not package or name.endswith(".py") or not (package in sys.modules or find_spec(package)):
            raise InputError(
                f"Cannot import {name!r}: there is no such module. Give a module's name, without .py."
            )


names = partial(click.option, multiple=True, metavar="NAME")
settings = names("--set", "settings", metavar="KEY=VALUE", help="Set a config value, such as pool.k=3.")
imports = click.option(
    "--import",
    "imports",
    multiple=True,
    metavar="MODULE",
    callback=checked_by(_find_modules),
    help="Import a trusted module of custom layers.",
)
force = click.option(
    "--force",
    is_flag=True,
    help="Publish even a pool no better than the majority class, or over another model's version.",
)
baseline = together(
    click.option(
        "--baseline",
        metavar="MODEL",
        callback=checked_by(check_model_exists),
        help="A model to compare with: a file of Keras, XGBoost or LightGBM, a SavedModel or a URL.",
    ),
    click.option("--max-queries", type=COUNT, metavar="N", help="The most inputs to send. Default: 100000."),
    click.option("--rate", type=float, metavar="R", help="Requests a second. Default: 20."),
    click.option("--timeout", type=float, metavar="S", help="Seconds to wait for an answer. Default: 30."),
    click.option("--retries", type=int, metavar="N", help="Further tries of a failed request. Default: 3."),
)
label = click.option("--label", metavar="COLUMN", help="The column that holds the class.")
epsilon = click.option("--epsilon", metavar="E", help="The attacker's budget, such as 0.3 or 8/255.")
preprocess = click.option(
    "--preprocess",
    type=click.Choice([*PREPROCESSING]),
    help="The scaling that your image network expects. It becomes part of the model.",
)
detector = together(
    click.option("--benign", metavar="CLASS", help="The class that raises no alarm."),
    click.option(
        "--false-alarms",
        type=float,
        metavar="SHARE",
        help="Set the threshold: the share of that class that may raise one.",
    ),
)
audit_size = together(
    click.option("--effort", type=click.Choice(EFFORTS), help="How hard to attack. Default: standard."),
    click.option("--samples", type=COUNT, metavar="N", help="Attack a fixed random subset of this size."),
)
source = together(
    click.argument("config", required=False),
    click.option("--data", metavar="PATH", help="Your data: a folder, .zip, .npz, .csv, .tsv or .parquet."),
    click.option("--test-data", metavar="PATH", help="Your test rows, in the same form. Default: held out."),
    label,
    detector,
)
workers = together(
    click.option("--jobs", type=COUNT, metavar="N", help="Members to train at once. Default: one per core."),
    click.option("--scheduler", metavar="ADDRESS", help="Train on a running Dask cluster."),
)
training = together(
    source,
    click.option(
        "--model",
        type=click.Path(exists=True, dir_okay=False),
        metavar="FILE.keras",
        help="Build the pool from your network.",
    ),
    preprocess,
    click.option("--out", type=PATH, metavar="RUN", help="The run folder. Default: saved_models/<name>."),
    epsilon,
    click.option("--train-effort", type=float, metavar="X", help="Train X times as long. Default: 1."),
    settings,
    workers,
    imports,
)


def overrides(given: dict[str, Any]) -> dict[str, Any]:
    """Takes the config values out of a command's options: those of `--set`, then the flags that were given."""
    flags = {key: given.pop(name, None) for name, key in _CONFIG_KEYS.items()}
    stated = {key: value for key, value in flags.items() if value is not None and value is not False}
    return nested(given.pop("settings")) | stated


def limits(given: dict[str, Any]) -> dict[str, Any]:
    """Takes the limits on a URL out of a command's options."""
    stated = {name: given.pop(name) for name in EndpointLimits.model_fields}
    return checked_limits({name: value for name, value in stated.items() if value is not None}).model_dump()
