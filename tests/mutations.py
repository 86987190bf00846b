"""Checks the tests: plants one bug at a time in a copy of the source, and expects a named test to fail.

`make mutations` plants them all, and `python -m tests.mutations odds` those with that word in their name.
Each bug would make a model look more robust than it is, or let a weak one through.
"""

import multiprocessing
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).parents[1]


class Bug(NamedTuple):
    name: str
    right: str
    """Text that occurs exactly once in the source."""
    wrong: str
    test: str
    """A file under tests/, then optionally a space and part of a test's name."""


VOTE, ODDS, GEOMETRY = "defense/test_vote_rule.py", "defense/test_odds.py", "threats/test_geometry.py"
AUDIT, ROTATE = "auditing/test_audit.py", "runs/test_rotate.py"
BOUNDS = "proofs/test_bounds.py"
BUGS = [
    Bug("proofs: rounding is ignored", "ROUNDING = 2.0**-23", "ROUNDING = 2.0**-60", f"{BOUNDS} rounding"),
    Bug(
        "proofs: a line cuts through a kink",
        "for kink in kinks or []",
        "for kink in []",
        f"{BOUNDS} rectifiers",
    ),
    Bug(
        "proofs: a run-off's tie counts as a win",
        "prefer_right - len(logits) / 2",
        "prefer_right + 1 - len(logits) / 2",
        "defense/test_runoff.py brute",
    ),
    Bug(
        "proofs: a changed feature reaches nobody",
        "changed = self.reached + ",
        "changed = ",
        "proofs/test_proved_audits.py split_by_pixels",
    ),
    Bug(
        "vote: ties go to the lowest class",
        "votes * (k - turns)[:, :, None]",
        "votes * 0",
        f"{VOTE} over_every_draw",
    ),
    Bug(
        "vote: a poll leaves out its last voter",
        "turns < self.k,",
        "turns < self.k - 1,",
        f"{VOTE} first_k",
    ),
    Bug(
        "vote: attacks are told to fool a member too many",
        "fooled.sum(axis=1) + 1,",
        "fooled.sum(axis=1) + 2,",
        f"{VOTE} fewest",
    ),
    Bug(
        "odds: a tie counts as a win",
        "votes > min(rest, max(rivals))",
        "votes >= min(rest, max(rivals))",
        ODDS,
    ),
    Bug(
        "odds: the guarantee counts a tie as a win",
        "drawn.pmf(k // 2) / 2",
        "drawn.pmf(k // 2)",
        f"{VOTE} guarantee",
    ),
    Bug(
        "odds: one backer passes the flag",
        "comb(count, k) / comb(labels.shape[1], k)",
        "count / labels.shape[1]",
        "defense/test_decision.py every_subset",
    ),
    Bug(
        "vote: one sure voter lifts the flag",
        "tf.reduce_min(leads(logits), axis=0)",
        "tf.reduce_max(leads(logits), axis=0)",
        "defense/test_decision.py exact_odds",
    ),
    Bug(
        "odds: a tie is certified",
        "(right_votes - rival - 1) // 2",
        "(right_votes - rival) // 2",
        f"{VOTE} certified",
    ),
    Bug(
        "threat: a small L2 gradient takes no step",
        "tf.math.divide_no_nan(gradient, largest)",
        "gradient",
        GEOMETRY,
    ),
    Bug(
        "threat: the edge of the budget is refused",
        "self._length(x, x_adv) <= self.reach",
        "self._length(x, x_adv) < self.reach",
        GEOMETRY,
    ),
    Bug(
        "threat: a whole budget loses a pixel level",
        "math.floor(reach + 1e-6)",
        "math.floor(reach - 1e-6)",
        f"{GEOMETRY} pixel_levels",
    ),
    Bug(
        "threat: the ascent drops the rows that still stand",
        "left = ~feedback.is_done",
        "left = feedback.is_done",
        "threats/test_ascent.py",
    ),
    Bug(
        "scoring: the members' labels stay the clean ones",
        "= score.labels[allowed][better]",
        "= self.labels[rows[allowed][better]]",
        f"{AUDIT} by_class",
    ),
    Bug(
        "scoring: an input is left alone once its chance has fallen at all",
        "(self.chance > 0) & self.may_change",
        "(self.chance == 1) & self.may_change",
        f"{AUDIT} every_allowed_input",
    ),
    Bug(
        "scoring: the curve ignores larger budgets",
        "lowest = np.minimum(lowest, side.best.chance)",
        "lowest = np.minimum(lowest, side.best.chance + (epsilon > own.epsilon))",
        f"{AUDIT} every_budget",
    ),
    Bug(
        "gate: an inconclusive audit passes",
        ">= threshold and is_trusted",
        ">= threshold",
        f"{AUDIT} gate_opens",
    ),
    Bug(
        "gate: further attempts are ignored",
        "self.figure(metric, attempts, proved=proved) >=",
        "self.figure(metric, proved=proved) >=",
        f"{AUDIT} every_attempt",
    ),
    Bug(
        "gate: a class may be missing from a mean",
        'metric.startswith("macro") and',
        "False and",
        f"{AUDIT} misses_one",
    ),
    Bug(
        "gate: a failed self-check is no doubt",
        "for check in report.checks:\n        if not check.passed:\n            yield",
        "for check in report.checks[:1]:\n        if not check.passed:\n            yield",
        f"{AUDIT} fault_of_the_attacks",
    ),
    Bug(
        "gate: refused proposals are no doubt",
        "if attack.bounded and not allowed.all():",
        "if not attack.bounded and not allowed.all():",
        f"{AUDIT} fault_of_the_attacks",
    ),
    Bug(
        "gate: a rotation looks at clean accuracy alone",
        '"worst case": report.worst_case_accuracy',
        '"worst case": report.clean_accuracy',
        f"{ROTATE} easier_to_fool",
    ),
    Bug(
        "gate: each rotation lowers the baseline",
        "standard.conditions != conditions or reset",
        "standard.conditions == conditions or reset",
        f"{ROTATE} small_losses",
    ),
    Bug(
        "gate: force lifts every doubt",
        "or force:\n        return others",
        "or force:\n        return [] if force else others",
        f"{ROTATE} small_losses",
    ),
]


def places(bug: Bug, root: Path = ROOT) -> list[Path]:
    """A file for each time that the bug's text occurs."""
    files = (root / "mtd_tf").rglob("*.py")
    return [file for file in files for _ in range(file.read_text("utf-8").count(bug.right))]


def _run_pytest(copy: Path, tests: list[str]) -> None:
    os.chdir(copy)
    sys.path.insert(0, str(copy))
    # A cached module could outlive a bug that leaves its file's size and time as they were.
    sys.dont_write_bytecode = True
    chosen = " or ".join(f"({' and '.join(Path(test).name.split())})" for test in tests)
    files = sorted({f"tests/{test.split()[0]}" for test in tests})
    with (copy / "log.txt").open("w") as sys.stdout:
        sys.exit(pytest.main(["-x", "-q", "--tb=short", "-k", chosen, *files]))


def outcome(copy: Path, tests: list[str]) -> int | None:
    """The exit code of pytest, in a fresh process that starts with the slow libraries already imported."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tensorflow", "keras", "sklearn.neural_network", "scipy.stats"])
    process = context.Process(target=_run_pytest, args=(copy, tests))
    process.start()
    process.join()
    return process.exitcode


def main(word: str = "") -> int:
    bugs, survivors = [bug for bug in BUGS if word in bug.name], 0
    if not bugs:
        sys.exit(f"No bug has {word!r} in its name.")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        for part in ("mtd_tf", "tests"):
            shutil.copytree(ROOT / part, copy / part, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", copy)
        if outcome(copy, [bug.test for bug in bugs]) != pytest.ExitCode.OK:
            sys.exit(f"The tests fail without any bug:\n{(copy / 'log.txt').read_text()}")
        for bug in bugs:
            (file,) = places(bug, copy)
            source = file.read_text("utf-8")
            file.write_text(source.replace(bug.right, bug.wrong), "utf-8")
            is_caught = outcome(copy, [bug.test]) == pytest.ExitCode.TESTS_FAILED
            file.write_text(source, "utf-8")
            survivors += not is_caught
            print(f"{'caught' if is_caught else 'SURVIVED':9}{bug.name}", flush=True)
    print(f"{len(bugs) - survivors} of {len(bugs)} bugs were caught.")
    return int(survivors > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
