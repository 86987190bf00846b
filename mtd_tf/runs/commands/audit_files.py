"""An audit's config, and where its files go. They never replace a user's file or a stronger report."""

import itertools
import re
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from mtd_tf.auditing.result import ONLY_CHOSEN, YOUR_MODEL, Report
from mtd_tf.core.errors import InputError
from mtd_tf.core.files import read_json
from mtd_tf.core.progress import log
from mtd_tf.measuring.settings import EFFORTS
from mtd_tf.runs.config.loading import Overrides, load_config
from mtd_tf.runs.config.sections import Config
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.subjects.settings import is_url

_REPORT_FILES = ("report.json", "report.html")
_EXAMPLE_ARRAYS = {"x.npy", "y.npy", "x_adv.npy", "chance.npy"}


def local_name(subject: str | Path) -> Path:
    """A path as it is. For a URL, a name after its model that holds none of its secrets."""
    if not is_url(subject):
        return Path(subject)
    found = re.search(r"/models/([\w-]+)", re.split("[?#]", str(subject))[0])
    return Path(f"{found[1] if found else 'model'}.url")


def audit_config(
    subject: Path, overrides: Overrides, threat: dict[str, Any] | None, label: str | None = None
) -> Config:
    """A run's config with the user's changes, or for a model file just those."""
    if RunFolder(subject).exists():
        return RunFolder(subject).config(overrides, threat)
    # The default source holds images, and the model's data may be of any kind.
    values = {"data": {"source": "data.npz"}, "threat": threat or {}}
    return load_config(values, label=label, overrides=overrides)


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


def folder_in_run(run: RunFolder, config: Config, report: Report, *, is_standard: bool) -> Path:
    """The run itself if `report` should become the run's report, and otherwise a new folder inside it.

    Args:
        is_standard: Whether every attack ran, on the run's own test split.
    """
    own = run.config()
    is_own = is_standard and (config.threat, config.pool.k, config.served()) == (
        own.threat,
        own.pool.k,
        own.served(),
    )
    if config.audit.benign != own.audit.benign:  # The benign class can decide which inputs attack.
        is_own &= own.audit.benign is None and report.exempt is None
    if is_own and not _is_stronger(read_json(run.path / "report.json") or {}, report):
        return run.path
    places = (run.path / "audits" / str(number) for number in itertools.count(1))
    place = next(place for place in places if not place.exists())
    log.info("This is not the run's own full audit, or is weaker than the one it has. It goes to %s", place)
    return place


def _is_stronger(stored: dict[str, Any], report: Report) -> bool:
    """Whether a stored audit of the same pool and threat has more effort, samples or sections than `report`."""
    is_partial = ONLY_CHOSEN in stored.get("doubts", [])
    if is_partial or stored.get("served", {}) != report.served:
        return False
    if any(stored.get(key) != getattr(report, key) for key in ("threat", "k", "split")):
        return False
    return (
        stored.get("effort") in EFFORTS[EFFORTS.index(report.effort) + 1 :]
        or YOUR_MODEL
        in {row["name"] for row in stored.get("comparisons", [])} - {row.name for row in report.comparisons}
        or stored.get("sampled", stored.get("samples", 0)) > report.sampled
        or any(stored.get(key) and not getattr(report, key) for key in ("by_k", "detection"))
    )
