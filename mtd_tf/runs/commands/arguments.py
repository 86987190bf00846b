"""Checks of the commands' arguments. This module imports no TensorFlow, so that a mistake is reported at once."""

import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from mtd_tf.core.errors import InputError
from mtd_tf.core.saved_models import saved_model_in
from mtd_tf.modalities.catalog import check_source
from mtd_tf.reports.findings import check_replaceable
from mtd_tf.runs.config.loading import Overrides, load_config, read_threat, validated
from mtd_tf.runs.config.sections import Config, network_files
from mtd_tf.runs.store.folder import DEFAULT_PARENT, RunFolder
from mtd_tf.subjects.settings import EndpointLimits, is_url

_REPORT_FILES = ("report.json", "report.html")
_EXAMPLE_ARRAYS = {"x.npy", "y.npy", "x_adv.npy", "chance.npy"}


def check_model_exists(model: str) -> None:
    if not is_url(model) and not Path(model).exists():
        raise InputError(f"There is no model file {model}.")


def check_files_exist(config: Config) -> None:
    """Refuses a config whose data or networks are missing."""
    check_source(config.data.source)
    # A run's copy of data from memory includes the test rows.
    if config.data.test and Path(config.data.source).name != "data.npz":
        check_source(config.data.test)
    for file in network_files(config):
        check_model_exists(file)


def check_training(config: Config, out: str | Path | None) -> None:
    check_files_exist(config)
    RunFolder(out or DEFAULT_PARENT / config.name).check_usable()


def checked_limits(limits: Mapping[str, float] | None) -> EndpointLimits:
    return validated(EndpointLimits, dict(limits or {}), "these limits")


def check_threshold(threshold: float | None, false_alarms: float | None, benign: str | None) -> None:
    if threshold is not None and false_alarms is not None:
        raise InputError("Give a threshold or a share of false alarms, which sets one, and not both.")
    for name, share in (("The threshold", threshold), ("The share of false alarms", false_alarms)):
        if share is not None and not (isinstance(share, Real) and 0 < float(share) < 1):
            raise InputError(f"{name} must be a number between 0 and 1. Received: {share!r}")
    if false_alarms is not None and benign is None:
        raise InputError("A share of false alarms needs the class that raises no alarm: give `benign`.")


def is_run_folder(config: Any, *training_arguments: Any) -> bool:
    """Whether `config` names a run. If so, it refuses the arguments that only describe a new one."""
    is_run = isinstance(config, str | Path) and RunFolder(config).exists()
    if is_run and any(value is not None for value in training_arguments):
        raise InputError(f"{config} is a run folder, so it takes no --data, --label, --model or --out.")
    return is_run


@dataclass(frozen=True)
class AuditRequest:
    """What the arguments of `evaluate` come to."""

    name: str
    folder: RunFolder | None
    """`None` for a model."""
    config: Config
    """A run's config with the user's changes, or for a model just those."""
    destination: Path
    limits: EndpointLimits


def checked_audit(
    subject: str | Path | RunFolder,
    *,
    data: Any,
    label: str | None,
    threat: str | Path | None,
    overrides: Overrides,
    attacks: Sequence[Any],
    aim: str | None,
    targeted: bool,
    target_class: str | None,
    out: str | Path | None,
    save_examples: str | Path | None,
    output: str | int | None,
    baseline: Any,
    limits: Mapping[str, float] | None,
    threshold: float | None,
) -> AuditRequest:
    """Checks the arguments of `evaluate`, as far as that needs neither the model nor the data."""
    if not attacks and (aim or targeted or target_class):
        raise InputError("An aim or a target applies to chosen attacks. Add --attack NAME.")
    if attacks and baseline is not None:
        raise InputError("A baseline is compared in a full audit. Leave out --attack.")
    stated = None if threat is None else read_threat(Path(threat))
    path = _local_name(subject)
    is_model = path.suffix or path.is_file() or saved_model_in(path)
    if not is_url(subject) and (RunFolder(path).exists() or not is_model):
        folder = RunFolder.open(subject)
        if output is not None:
            raise InputError("--output is for a model file. A run's members have one output.")
        if threshold is not None:
            raise InputError(
                "--threshold is for a model file. Set a run's with --false-alarms: a baseline is held to the same."
            )
        config, destination = folder.config(overrides, stated), Path(out or path)
    else:
        # The default source holds images, and the model's data may be of any kind.
        values = {"data": {"source": "data.npz"}, "threat": stated or {}}
        folder, config = None, load_config(values, label=label, overrides=overrides)
        destination = Path(out or f"{path.absolute().stem}-audit")
        if "k" in config.pool.model_fields_set:
            raise InputError("pool.k can be changed for a run folder only.")
        if config.served().keys() - {"audit.benign", "decision.false_alarms"}:
            raise InputError("A flag and outputs can be set for a run folder only.")
        check_threshold(threshold, config.decision.false_alarms, config.audit.benign)
        if data is None:
            raise InputError("A model comes without data. Give labelled test data with --data.")
    if folder is None or out is not None:
        check_replaceable(destination / "report")
    if save_examples is not None:
        check_examples_file(Path(save_examples), [data, folder and config.data.source], destination)
    return AuditRequest(path.name, folder, config, destination, checked_limits(limits))


def _local_name(subject: str | Path | RunFolder) -> Path:
    """A path as it is. For a URL, a name after its model that holds none of its secrets."""
    if not is_url(subject):
        return Path(subject)
    found = re.search(r"/models/([\w-]+)", re.split("[?#]", str(subject))[0])
    return Path(f"{found[1] if found else 'model'}.url")


def check_examples_file(path: Path, sources: Iterable[Any], report_folder: Path) -> None:
    """Refuses a `path` that is the report, one of the data `sources`, or any other file but earlier examples."""
    advice = "Give --save-examples another name."
    if path.resolve() in [(report_folder / name).resolve() for name in _REPORT_FILES]:
        raise InputError(f"{path} is where the report goes. {advice}")
    if not path.exists():
        return
    if any(isinstance(s, str | Path) and Path(s).exists() and path.samefile(s) for s in sources):
        raise InputError(f"{path} is the audit's data, so it is kept. {advice}")
    with suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if set(archive.namelist()) == _EXAMPLE_ARRAYS:
            return
    raise InputError(f"{path} does not hold saved examples, so it is kept. {advice}")
