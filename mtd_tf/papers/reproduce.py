"""`mtd-tf reproduce`: a paper's experiments, beside its published figures and an adaptive attacker's.

Each cell of a paper's table is cached in its pool's run folder, so that work resumes.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from mtd_tf.core.errors import InputError
from mtd_tf.core.files import json_text, read_json, write_atomically
from mtd_tf.core.progress import log
from mtd_tf.papers import hybridmtd, hybridmtd_page, xor, xor_page
from mtd_tf.papers.published import PAPERS, checked_scope
from mtd_tf.reports.findings import Findings, check_replaceable
from mtd_tf.runs.commands.train import train_run
from mtd_tf.runs.config.loading import Overrides, load_config, merged, nested
from mtd_tf.runs.store.folder import DEFAULT_PARENT, RunFolder
from mtd_tf.training.parallel import Workers

_FILE = "reproduction.json"
_PROTOCOLS: dict[str, Any] = {"hybridmtd": hybridmtd, "xor": xor}
_PAGES = {"hybridmtd": hybridmtd_page.findings, "xor": xor_page.findings}


def _stored(folder: RunFolder) -> dict[str, Any]:
    """The stored measurements, or none if the members have changed since or the file is damaged."""
    members = [record.sha256 for record in folder.manifest().pool.records]
    path = folder.path / _FILE
    stored = read_json(path) or {}
    return stored if stored.get("members") == members else {"members": members, "cells": {}, "conditions": {}}


def measured(folder: RunFolder) -> dict[str, Any]:
    """The cells that were measured under the same conditions as the last "setup" cell."""
    if not folder.exists():
        return {}
    stored = _stored(folder)
    latest = stored["conditions"].get("setup")
    return {name: cell for name, cell in stored["cells"].items() if stored["conditions"][name] == latest}


def measure_once(folder: RunFolder, name: str, conditions: Any, measure: Callable[[], Any]) -> None:
    """Measures a cell, unless it was measured under the same conditions. The caller holds the folder's lock."""
    stored, conditions = _stored(folder), json.loads(json.dumps(conditions))
    if stored["conditions"].get(name) != conditions:
        log.info("Measuring %s on %s", name, folder.path.name)
        stored["cells"][name], stored["conditions"][name] = measure(), conditions
        write_atomically(folder.path / _FILE, json_text(stored))


def reproduce(
    paper: str,
    *,
    quick: bool = False,
    datasets: Sequence[str] = (),
    attacks: Sequence[str] = (),
    samples: int | None = None,
    out: str | Path | None = None,
    overrides: Overrides = (),
    jobs: int | None = None,
    scheduler: str | None = None,
) -> Findings:
    """Repeats a paper's experiments, and sets the results beside its figures. Finished parts are reused.

    Args:
        paper: `"hybridmtd"` or `"xor"`.
        quick: Little data and short training, to try the command out.
        datasets: Only these data sets. By default, all of the paper's.
        attacks: Only these attacks.
        samples: How many test inputs to attack.
        out: Holds a run folder for each data set, and the report. `None`: `saved_models/reproduce-<paper>`.
        overrides: Config values for the pools. The other arguments are those of `train`.

    Returns:
        The `figures` of `report.json`, and the path of the `page` beside it.

    Example, which downloads MNIST:

    >>> mtd_tf.reproduce("xor", quick=True, attacks=["pgd"])  # doctest: +SKIP
    """
    scope, paper = checked_scope(paper, datasets, attacks), paper.lower()
    protocol = _PROTOCOLS[paper]
    place = Path(out or DEFAULT_PARENT / f"reproduce-{paper}{'-quick' * quick}")
    if RunFolder(place).exists():
        raise InputError(f"{place} is a run folder, and has a report of its own. Choose another with --out.")
    check_replaceable(place / "report", paper)
    size, given = protocol.size_of(quick, samples), nested(overrides)
    changed = [f"{name}.{key}" for name, keys in given.items() if isinstance(keys, dict) for key in keys]
    for name, preset in scope.presets.items():
        values = merged(nested(protocol.pool_settings(name, quick)), given)
        folder = train_run(load_config(preset, overrides=values), place / name, Workers(jobs, scheduler))
        with folder.locked():
            study = protocol.Study(name, folder, size, Workers(jobs, scheduler))
            settings = study.config.model_dump(mode="json", include={"pool", "threat", "poisoning"})
            conditions = [asdict(size), settings]
            setup = {"quick": quick, "changed": changed, "size": asdict(size), **settings}
            measure_once(folder, "setup", conditions, setup.copy)
            for cell in study.cells(scope.attacks):
                measure_once(folder, cell, conditions, partial(study.measure, cell))
        findings = _findings(paper, place).saved(place / "report")
    return findings


def _findings(paper: str, place: Path) -> Findings:
    by_dataset = {name: measured(RunFolder(place / name)) for name in PAPERS[paper].presets}
    by_dataset = {name: cells for name, cells in by_dataset.items() if "clean" in cells}
    found, setups = _PAGES[paper](by_dataset), {name: cells["setup"] for name, cells in by_dataset.items()}
    warnings = [
        f"For {name} you changed {', '.join(setup['changed'])}. The text below describes the usual settings."
        for name, setup in setups.items()
        if setup["changed"]
    ]
    is_trial = any(setup["quick"] for setup in setups.values())
    trial = "Trial run, too small to compare with the paper. " if is_trial else ""
    figures = found.figures | {"setup": setups}
    return replace(found, headline=trial + found.headline, points=[*warnings, *found.points], figures=figures)
