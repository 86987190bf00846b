"""The run folder: private, locked while it changes, and whole at every moment."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from filelock import FileLock, Timeout

from mtd_tf.core.errors import InputError
from mtd_tf.core.files import PARTIAL, read_json, write_atomically
from mtd_tf.core.progress import log
from mtd_tf.core.threads import interruptible
from mtd_tf.modalities.catalog import MODALITIES
from mtd_tf.reports.signed_png import STICKER, is_signed
from mtd_tf.runs.config.loading import Overrides, merged, nested, read_yaml, validated
from mtd_tf.runs.config.sections import Config
from mtd_tf.runs.store.manifest import FORMAT, Manifest, MemberRecord, earlier_settings
from mtd_tf.threats.settings import overridden

if TYPE_CHECKING:
    import keras

    from mtd_tf.modalities.loading import Dataset

DEFAULT_PARENT = Path("saved_models")
NETWORK_COPY = "network.keras"
"""The run's copy of a network from memory. Its files name it so, without a path, so that the folder can move."""
_REPORTS = {"report": "", "poisoning": "poisoning-"}
"""Each kind of report, and what starts its name in `earlier_reports`."""
_REPORT_FILES = (STICKER, ".html", ".json")
_BEFORE_MANIFEST = {".lock", ".gitignore", "config.yaml", "data.npz", NETWORK_COPY}


class RunFolder:
    """A run on disk. It keeps what was loaded from it, so that the steps of one command load nothing twice."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.datasets: dict[str, Dataset] = {}
        """By fingerprint."""
        self.models: dict[tuple[str, str], keras.Model] = {}
        """By file and hash."""

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    @classmethod
    def open(cls, path: str | Path | RunFolder) -> RunFolder:
        folder = path if isinstance(path, RunFolder) else cls(path)
        if not folder.exists():
            named = DEFAULT_PARENT / Path(path).name
            hint = f"Did you mean {named}?" if cls(named).exists() else "Make one with `mtd-tf train`."
            raise InputError(f"{path} is not a run folder: it has no manifest.json. {hint}")
        return folder

    @property
    def network_copy(self) -> Path:
        return self.path.absolute() / NETWORK_COPY

    def _as_stored(self, values: dict[str, Any]) -> dict[str, Any]:
        return _with_network_renamed(values, str(self.network_copy), NETWORK_COPY)

    def _as_used(self, values: dict[str, Any]) -> dict[str, Any]:
        return _with_network_renamed(values, NETWORK_COPY, str(self.network_copy))

    def exists(self) -> bool:
        return (self.path / "manifest.json").is_file()

    def check_usable(self) -> None:
        """Refuses a folder that holds anything but a run."""
        if self.exists():
            self.manifest()  # Another program's manifest.json is refused before anything is touched.
        elif self.path.exists():
            names = {entry.name for entry in self.path.iterdir()} if self.path.is_dir() else {self.path.name}
            # Our lock file is made first, so without it even a config.yaml is someone else's.
            ours = _BEFORE_MANIFEST if ".lock" in names else set()
            if any(name not in ours and not name.startswith(PARTIAL) for name in names):
                raise InputError(f"{self.path} exists and is not a run folder. Choose another with --out.")

    def claim(self) -> None:
        """Makes the folder, unless it holds something else."""
        self.check_usable()
        if not self.exists():
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.path.chmod(0o700)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when its process dies, so a killed command leaves none behind."""
        lock = FileLock(self.path / ".lock", mode=0o600, is_singleton=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise InputError(
                f"Another command is working on {self.path}. Try again when it has ended."
            ) from None
        try:
            for inside in ("", "members/", "poisoned/"):
                for leftover in list(self.path.glob(f"{inside}{PARTIAL}*")):
                    leftover.unlink()
            if self.report() is None and (self.path / "report.json").exists():
                log.warning("The run's report.json is damaged, and was moved to earlier_reports/.")
                self._retire("report", "")
            with interruptible():
                yield
        finally:
            lock.release()

    def manifest(self) -> Manifest:
        path = self.path / "manifest.json"
        try:
            values = json.loads(path.read_bytes())
            is_newer = (number := values["format"]) > FORMAT
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{path} is damaged. Restore it from a backup, or train into a new folder."
            ) from None
        if is_newer:
            raise InputError(f"{self.path} has format {number}, from a newer mtd-tf. Upgrade to open it.")
        return validated(Manifest, self._as_used(values), str(path))

    def commit(self, manifest: Manifest, **changes: Any) -> Manifest:
        manifest = manifest.model_copy(update=changes)
        before = self.manifest() if self.exists() else manifest
        unused = {*changes.get("unused", before.unused), *before.files} - manifest.files
        trained_with = manifest.trained_with | {"audit": {"benign": self.trained_benign(manifest)}}
        manifest = manifest.with_values(format=FORMAT, unused=sorted(unused), trained_with=trained_with)
        names = self._as_stored({"trained_with": trained_with, "networks": manifest.networks})
        write_atomically(self.path / "manifest.json", manifest.with_values(**names).model_dump_json(indent=1))
        return manifest

    def trained_benign(self, manifest: Manifest) -> str | None:
        """`audit.benign` when training began. The first commit copies it from the config, where it may change."""
        if "audit" in manifest.trained_with:
            return manifest.trained_with["audit"]["benign"]
        return (read_yaml(self.path / "config.yaml").get("audit") or {}).get("benign")

    def config(self, overrides: Overrides = (), threat: dict[str, Any] | None = None) -> Config:
        """The stored config. Overrides may change what the members do not depend on, and the threat.

        A given `threat` replaces the stored one whole, apart from `epsilon` and `benign_attacks` if it lacks them.
        """
        path = self.path / "config.yaml"
        values = self.with_earlier_settings(self._as_used(read_yaml(path)))
        stored = validated(Config, values, str(path))
        self.check_same(stored.trained_with(), self.manifest().trained_with, f"Undo the edit to {path}.")
        stated = nested(overrides)
        if threat is not None:
            kept = {"benign_attacks": False} if stored.threat.benign_attacks is False else {}
            values["threat"] = {"epsilon": stored.threat.epsilon, **kept, **threat}
        elif isinstance(stated.get("threat"), dict):
            stated = stated | {"threat": overridden(stored.threat.physical, stated["threat"])}
        config = validated(Config, merged(values, stated))
        new, old = config.threat, stored.threat
        if config.modality and (new.edits, new.benign_attacks) != (old.edits, old.benign_attacks):
            MODALITIES[config.modality].check_new_threat(config.threat)
        as_trained = config.with_values(threat=stored.threat).trained_with()
        advice = "To change that, train into a new folder with --out."
        self.check_same(as_trained, stored.trained_with(), advice)
        return config

    def with_earlier_settings(self, values: dict[str, Any]) -> dict[str, Any]:
        """`values`, over what this run did in place of the settings that are newer than it."""
        earlier = earlier_settings(self.manifest().trained_with) if self.exists() else {}
        return merged(nested(earlier), values)

    def check_same(self, wanted: dict[str, Any], trained: dict[str, Any], advice: str) -> None:
        # A setting that is missing from the record is newer than the run, and had its earlier value then.
        sections = {name: modality.settings for name, modality in MODALITIES.items()}
        defaults = merged(Config(**sections).model_dump(mode="json"), nested(earlier_settings(trained)))
        changed = [
            f"{section}.{key} ({_short(was)}, not {_short(value)})"
            for section, values in wanted.items()
            for key, value in values.items()
            if _stated(was := trained.get(section, {}).get(key, defaults[section][key])) != _stated(value)
        ]
        if changed:
            listed = ", ".join(changed[:5])
            raise InputError(f"{self.path} was trained with other settings: {listed}. {advice}")

    def hide_from_git(self) -> None:
        if not (self.path / ".gitignore").exists():
            write_atomically(self.path / ".gitignore", "# This folder holds keys and a seed.\n*\n")

    def write_config(self, config: Config) -> None:
        self.hide_from_git()
        values = self._as_stored(config.model_dump(mode="json", exclude=config.unused_sections))
        text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
        write_atomically(self.path / "config.yaml", text)

    def store(self, name: str, content: bytes, **facts: Any) -> MemberRecord:
        """Writes a model. It belongs to the run only once a manifest with its record is committed."""
        (self.path / "members").mkdir(mode=0o700, exist_ok=True)
        file = f"members/{name}.keras"
        write_atomically(self.path / file, content)
        return MemberRecord(file=file, sha256=hashlib.sha256(content).hexdigest(), **facts)

    def report(self) -> dict[str, Any] | None:
        """What the run's `report.json` holds, unless it is missing or damaged."""
        report = read_json(self.path / "report.json") or {}
        return report if isinstance(report.get("k"), int) and "metrics" in report else None

    def retire_report(self, subject: str | None = None) -> None:
        """Moves a report aside once it no longer describes the pool, so that nobody quotes it.

        Args:
            subject: Names all that the report describes, so that `restore_report` can find it.
        """
        for stem, prefix in _REPORTS.items():
            self._retire(stem, prefix, subject)

    def restore_report(self, subject: str) -> None:
        """Brings back the report that was retired under that name, unless the run has one."""
        for stem, prefix in _REPORTS.items():
            for mark in (self.path / "earlier_reports").glob(f"{prefix}[0-9]*.pool"):
                moves = {mark.with_suffix(kind): self.path / f"{stem}{kind}" for kind in _REPORT_FILES}
                if mark.read_bytes() == subject.encode() and not (self.path / f"{stem}.json").exists():
                    for earlier in filter(Path.exists, moves):
                        if earlier.suffix != ".png" or not moves[earlier].exists():
                            earlier.rename(moves[earlier])
                    mark.unlink()

    def _retire(self, stem: str, prefix: str, subject: str | None = None) -> None:
        """The JSON file, its page and its sticker get the same number, which no earlier report has."""
        earlier = self.path / "earlier_reports"
        taken = (re.fullmatch(rf"{prefix}([0-9]+)", path.stem) for path in earlier.glob("*"))
        number = 1 + max((int(found[1]) for found in taken if found), default=0)
        for kind in _REPORT_FILES:
            report = self.path / f"{stem}{kind}"
            if is_signed(report) if kind == STICKER else report.exists():
                earlier.mkdir(exist_ok=True)
                report.rename(earlier / f"{prefix}{number}{kind}")
        if subject and (earlier / f"{prefix}{number}.json").exists():
            write_atomically(earlier / f"{prefix}{number}.pool", subject)

    def is_intact(self, record: MemberRecord) -> bool:
        path = self.path / record.file
        return path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == record.sha256


def _with_network_renamed(values: dict[str, Any], old: str, new: str) -> dict[str, Any]:
    """A config's or a manifest's values, with the file `old` called `new` wherever they name networks."""

    def renamed(value: Any) -> Any:
        if isinstance(value, dict):
            return {renamed(key): renamed(item) for key, item in value.items()}
        return [*map(renamed, value)] if isinstance(value, list) else new if value == old else value

    return values | {
        key: renamed(values[key]) for key in ("pool", "trained_with", "networks") if key in values
    }


def _stated(value: Any) -> Any:
    """Without the nested keys that are unset, such as those of a column's rule, which an older record lacks."""
    if not isinstance(value, dict):
        return value
    return {key: _stated(inner) for key, inner in value.items() if inner is not None}


def _short(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 40 else f"{text[:37]}..."
