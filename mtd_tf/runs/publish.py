"""`mtd-tf export`: publishes a run's pool, and keeps the record of its versions."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mtd_tf.defense.classifiers import input_spec
from mtd_tf.defense.voting import RandomSubsetVotingModel
from mtd_tf.errors import InputError
from mtd_tf.inputs import Inputs
from mtd_tf.progress import log
from mtd_tf.runs.config import Config
from mtd_tf.runs.folder import RunFolder
from mtd_tf.runs.loading import Overrides
from mtd_tf.runs.manifest import Manifest, Pool, Version
from mtd_tf.runs.models import load_pool
from mtd_tf.runs.resolving import modality_of
from mtd_tf.serving.export import publish_model
from mtd_tf.serving.instructions import write_request
from mtd_tf.training.model_files import import_modules

_DEFAULT_BASE = "serving"


def publish(
    run: str | Path, *, to: str | Path | None = None, overrides: Overrides = (), imports: Sequence[str] = ()
) -> Path:
    """Exports a run's pool as the next version under `to`, by default `serving` in the run folder."""
    import_modules(imports)
    folder = RunFolder.open(run)
    with folder.locked():
        manifest, config = settled(folder), folder.config(overrides)
        if manifest.leaked:
            raise InputError(
                f"This pool has leaked, so it is not exported. Replace it: mtd-tf rotate {run} --leaked"
            )
        chosen = to or config.export.to
        base = _DEFAULT_BASE if chosen is None else str(Path(chosen).resolve())
        if chosen is not None and Path(base).resolve() == (folder.path / _DEFAULT_BASE).resolve():
            base = _DEFAULT_BASE
        return publish_pool(folder, config, manifest.pool, load_pool(folder, config), base)


def last_base(manifest: Manifest, config: Config) -> str:
    return manifest.versions[-1].base if manifest.versions else config.export.to or _DEFAULT_BASE


def publish_pool(
    folder: RunFolder,
    config: Config,
    pool: Pool,
    model: RandomSubsetVotingModel,
    base: str,
    real_inputs: Inputs = None,
) -> Path:
    """Publishes `model` and makes `pool` the run's own. The rename of the export decides both."""
    modality, spec = modality_of(config), input_spec(model)

    used = max((version.number for version in folder.manifest().versions if version.base == base), default=0)

    def announce(number: int) -> None:
        write_request(
            folder.path / base, modality.signatures(spec)["serving_default"].request(modality.specimen(spec))
        )
        folder.commit(folder.manifest(), publishing=Version(base=base, number=number, k=model.k, pool=pool))

    version = publish_model(
        model,
        folder.path / base,
        None,
        modality=modality,
        real_inputs=real_inputs,
        announce=announce,
        after=used,
    )
    settled(folder)
    return version


def settled(folder: RunFolder) -> Manifest:
    """The manifest, after recording or forgetting an export that was under way. Call it under the lock."""
    manifest = folder.manifest()
    version = manifest.publishing
    if version is None:
        return manifest
    if not (folder.path / version.base / str(version.number)).is_dir():
        return folder.commit(manifest, publishing=None)
    changes: dict[str, Any] = {"publishing": None, "versions": [*manifest.versions, version]}
    # What `load`, `predict` and `evaluate` use must be what is served.
    if version.k != folder.config().pool.k:
        folder.write_config(folder.config({"pool.k": version.k}))
    report = folder.path / "report.json"
    if report.is_file() and (audited := json.loads(report.read_bytes())["k"]) != version.k:
        log.warning("The run's report was for k = %d. Audit it again at k = %d.", audited, version.k)
        folder.retire_report()
    if version.pool.members != manifest.pool.members:
        folder.retire_report()
        changes |= {"pool": version.pool, "candidate": None, "leaked": False}
    return folder.commit(manifest, **changes)
