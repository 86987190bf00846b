"""Each feature on generated data: which cases there are, and how a version runs one."""

import json
import shutil
from itertools import product
from pathlib import Path
from typing import NamedTuple

from benchmarks.sample_data import KINDS, written
from benchmarks.versions import Cost, Version

WORKS = ("train", "evaluate", "predict", "export", "rotate", "poison")
INTERFACES = ("python", "cli", "export")
SIZES = {"small": 1, "large": 10}

_TRAINING_ROWS, _AUDITED_ROWS = 600, 12
_PREDICTED_ROWS = {"image": 1000, "table": 30_000, "text": 10_000, "signal": 3000}
_RECIPE = {
    "seed": 0,
    "pool.n": 3,
    "pool.k": 3,
    "training.epochs": 8,
    "audit.effort": "quick",
    "audit.samples": 12,
}
_SETTINGS = {
    "rotate": {"rotation.replace": 1, "rotation.tolerance": 1},
    "poison": {"poisoning.attacks": ["flip"]},
}


class Case(NamedTuple):
    kind: str
    work: str
    interface: str
    size: str

    @property
    def is_usual(self) -> bool:
        """Whether it is in the default pass, which has every kind, work, interface and size, but not every mix."""
        if self.work == "predict":
            return self.interface != "cli" or self.kind == "table"
        is_for_all = self.work in ("train", "evaluate", "export") and self.size == "small"
        is_for_one = self.kind == "table" and (self.size == "small" or self.work in ("train", "evaluate"))
        return self.interface == "python" and (is_for_all or is_for_one)


CASES = [
    case
    for case in map(Case._make, product(KINDS, WORKS, INTERFACES, SIZES))
    if case.interface != "export" or case.work == "predict"
]


def cost_of(case: Case, version: Version, data: Path) -> Cost:
    """Runs `case`. The run folder that it needs is trained first, if no earlier case has left one."""
    scale = SIZES[case.size]
    learnt_from = scale if case.work in ("train", "rotate", "poison") else 1
    trained = version.folder / f"{case.kind}-{learnt_from}"
    if case.work == "train" or not trained.exists():
        shutil.rmtree(trained, ignore_errors=True)
        source = written(case.kind, _TRAINING_ROWS * learnt_from, data)
        cost = _do(version, case.interface, "train", [], _RECIPE, data=source, out=trained)
        if case.work == "train":
            return cost
    run = shutil.copytree(trained, version.folder / "-".join(case))
    if case.work == "evaluate":
        return _do(version, case.interface, "evaluate", [run], {"audit.samples": _AUDITED_ROWS * scale})
    if case.work != "predict":
        return _do(version, case.interface, case.work, [run], _SETTINGS.get(case.work, {}))
    rows = written(case.kind, _PREDICTED_ROWS[case.kind] * scale, data)
    if case.interface != "export":
        return _do(version, case.interface, "predict", [run, rows], {})
    base = version.folder / f"{case.kind}-served"
    if not base.exists():
        version.call("publish", run, to=base)
    return version.call("ask_export", base / "1", rows.with_suffix(".npz"))


def _do(
    version: Version, interface: str, work: str, paths: list[Path], settings: dict, **options: Path
) -> Cost:
    if interface != "cli":
        return version.call("publish" if work == "export" else work, *paths, overrides=settings, **options)
    overrides = (f"--set={key}={json.dumps(value)}" for key, value in settings.items())
    return version.command(work, *paths, *overrides, *(f"--{name}={path}" for name, path in options.items()))
