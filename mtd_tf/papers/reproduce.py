"""`mtd-tf reproduce`: a paper's experiments, beside its published figures and an adaptive attacker's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from mtd_tf.papers import hybridmtd, hybridmtd_page, xor, xor_page
from mtd_tf.papers.ledger import measure_once, measured
from mtd_tf.papers.scope import PAPERS, checked_scope
from mtd_tf.reports.findings import Findings
from mtd_tf.runs.folder import DEFAULT_PARENT, RunFolder
from mtd_tf.runs.loading import Overrides, merged, nested
from mtd_tf.runs.train import train
from mtd_tf.training.parallel import Workers

_PARTS = {"hybridmtd": (hybridmtd, hybridmtd_page), "xor": (xor, xor_page)}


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
    """Trains and measures what is missing, and writes `report.json` and `report.html` with all that is there.

    Args:
        paper: `"hybridmtd"` or `"xor"`.
        quick: Little data and short training, to try the command out.
        datasets: Only these. None: all of the paper's.
        attacks: Only these.
        samples: How many test inputs to attack.
        out: Holds a run folder for each data set, and the report. `None`: `saved_models/reproduce-<paper>`.
        overrides: Config values for the pools. The other arguments are those of `train`.
    """
    scope, paper = checked_scope(paper, datasets, attacks), paper.lower()
    protocol, page = _PARTS[paper]
    place = Path(out or DEFAULT_PARENT / f"reproduce-{paper}{'-quick' * quick}")
    size = protocol.size_of(quick, samples)
    for name, preset in scope.presets.items():
        values = merged(nested(protocol.pool_settings(name, quick)), nested(overrides))
        folder = RunFolder(train(preset, out=place / name, overrides=values, jobs=jobs, scheduler=scheduler))
        with folder.locked():
            study = protocol.Study(name, folder, size, Workers(jobs, scheduler))
            conditions = [
                asdict(size),
                study.config.model_dump(mode="json", include={"pool", "threat", "poisoning"}),
            ]
            for cell in study.cells(scope.attacks):
                measure_once(folder, cell, conditions, partial(study.measure, cell))
    cells = {name: measured(RunFolder(place / name)) for name in PAPERS[paper].presets}
    return page.findings({name: found for name, found in cells.items() if "clean" in found}).saved(
        place / "report"
    )
