"""Gives a config to start from, with what was inferred from the data."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mtd_tf.core.errors import InputError
from mtd_tf.core.progress import log
from mtd_tf.runs.config.loading import Overrides, load_config
from mtd_tf.runs.config.resolving import announce, config_for, resolve
from mtd_tf.runs.config.sections import Config
from mtd_tf.runs.config.writing import as_stated, by_dotted_key, commented, common_keys


def init(
    config: Any = None,
    *,
    data: Any = None,
    label: str | None = None,
    overrides: Overrides = (),
    all_settings: bool = False,
) -> str:
    """Gives a commented config to start from.

    It holds the settings that are commonly changed, those that were given, and any other that is needed to
    train the same run. With `data` or partitions, their values are inferred from the data.

    Args:
        config: A preset's name, a YAML file or a mapping.
        data: A file, a folder, a named set or data in memory.
        label: The column that holds the class.
        overrides: Single values, such as `{"pool.k": 3}`.
        all_settings: Write every setting. Both forms train the same run.

    Returns:
        YAML text.

    Example:

    >>> "epsilon:" in mtd_tf.init("digits")
    True
    """
    given, in_memory = config_for(config, data, label=label, overrides=overrides)
    if data is None and not given.data.partition:
        return as_stated(given, all_settings=all_settings)
    resolved, dataset = resolve(given, in_memory)
    announce(resolved, dataset)
    del dataset  # The short form reads the data again.
    return commented(
        resolved, by_dotted_key(resolved) if all_settings else _short_form(given, resolved, in_memory)
    )


def _short_form(given: Config, resolved: Config, in_memory: Any) -> set[str]:
    """The common and the stated keys, and each other that training would not infer alike from those.

    Stating one setting changes how others are inferred, so the only sure check is to infer them again.
    """
    wanted = by_dotted_key(resolved)
    keys = common_keys(resolved) | by_dotted_key(given, stated_only=True).keys()
    try:
        while missing := _missing(wanted, keys, in_memory):
            keys |= missing
    except InputError:  # A setting that is shown makes no sense without one that is not.
        return set(wanted)
    return keys


def _missing(wanted: dict[str, Any], keys: set[str], in_memory: Any) -> set[str]:
    """The other keys whose values differ from those `wanted` when only `keys` are stated."""
    short = load_config({}, overrides={key: value for key, value in wanted.items() if key in keys})
    # A partitioned pool may infer nothing, so for it the bare defaults must be right too.
    if short.data.partition and (missing := _differing(wanted, short) - keys):
        return missing
    with _without_notes():
        return _differing(wanted, resolve(short, in_memory)[0]) - keys


def _differing(wanted: dict[str, Any], config: Config) -> set[str]:
    found = by_dotted_key(config)
    return {key for key, value in wanted.items() if found.get(key) != value}


@contextmanager
def _without_notes() -> Iterator[None]:
    """The first reading of the data has already given its notes."""
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled
