"""Checks the tests: plants one bug at a time in a copy of the source, and expects a named test to fail.

`make mutations` plants them all, and `python -m tests.mutations odds` those with that word in their name.
Each bug would make a model look more robust than it is, or let a weak one through.
"""

import multiprocessing
import os
import re
import shutil
import sys
import tempfile
from multiprocessing.pool import ThreadPool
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
    """Part of the name of exactly one test: the cheapest that catches the bug."""


BUGS = [
    Bug(
        "proofs, trees: rounding in the sum of the leaves is ignored",
        "return largest * (len(self.roots) + 4)",
        "return 0 * largest * (len(self.roots) + 4)",
        "lead_that_the_models_own_rounding_loses",
    ),
    Bug(
        "proofs, trees: a gap is not followed",
        "np.where(has_gap, np.nan, low)",
        "low",
        "finds_and_proves_the_true_worst_case[xgboost-two columns]",
    ),
    Bug(
        "proofs, trees: a count of columns is one short",
        "self._groups + 1)[:, None] <= self.left",
        "self._groups + 1)[:, None] <= self.left - 1",
        "finds_and_proves_the_true_worst_case[histograms-l0]",
    ),
    Bug(
        "proofs: rounding is ignored", "ROUNDING = 2.0**-23", "ROUNDING = 2.0**-60", "rounding_is_allowed_for"
    ),
    Bug(
        "proofs: a line cuts through a kink",
        "for kink in kinks or []",
        "for kink in []",
        "allowed_input_goes_below_a_bound[rectifiers]",
    ),
    Bug(
        "proofs, CROWN: a hidden unit's bound takes the wrong plane",
        "passed - self._product(sizes, spread)",
        "passed + self._product(sizes, spread)",
        "no_input_on_a_fine_grid",
    ),
    Bug(
        "proofs, CROWN: max pooling forgets the runner-up",
        "np.maximum(highs.max(axis=1), least)",
        "least",
        "wherever_they_are_fitted[largest]",
    ),
    Bug(
        "proofs, CROWN: the matrices ignore rounding",
        "math.expm1(ROUNDING * terms) * size",
        "0 * size",
        "rounding_is_allowed_for",
    ),
    Bug(
        "proofs: a run-off's tie counts as a win",
        "prefer_right - len(logits) / 2",
        "prefer_right + 1 - len(logits) / 2",
        "the_radius_is_that_of_brute_force",
    ),
    Bug(
        "proofs: a changed feature reaches nobody",
        "changed = self.reached + ",
        "changed = ",
        "split_by_pixels",
    ),
    Bug(
        "vote: ties go to the lowest class",
        "votes * (k - turns)[:, :, None]",
        "votes * 0",
        "over_every_draw",
    ),
    Bug(
        "vote: a poll leaves out its last voter",
        "turns < self.k,",
        "turns < self.k - 1,",
        "first_k",
    ),
    Bug(
        "vote: attacks are told to fool a member too many",
        "fooled.sum(axis=1) + 1,",
        "fooled.sum(axis=1) + 2,",
        "fool_the_fewest",
    ),
    Bug(
        "odds: a tie counts as a win",
        "votes > min(rest, max(rivals))",
        "votes >= min(rest, max(rivals))",
        "odds_equal_brute_force",
    ),
    Bug(
        "odds: the guarantee counts a tie as a win",
        "drawn.pmf(k // 2) / 2",
        "drawn.pmf(k // 2)",
        "guarantee_holds",
    ),
    Bug(
        "odds: one backer passes the flag",
        "comb(count, k) / comb(labels.shape[1], k)",
        "count / labels.shape[1]",
        "those_over_every_subset",
    ),
    Bug(
        "vote: one sure voter lifts the flag",
        "tf.reduce_min(leads(logits), axis=0)",
        "tf.reduce_max(leads(logits), axis=0)",
        "draws_by_the_exact_odds",
    ),
    Bug(
        "odds: a tie is certified",
        "(right_votes - rival - 1) // 2",
        "(right_votes - rival) // 2",
        "certified_radius_is_exactly",
    ),
    Bug(
        "threat: a small L2 gradient takes no step",
        "tf.math.divide_no_nan(gradient, largest)",
        "gradient",
        "however_small_the_gradient",
    ),
    Bug(
        "threat: the edge of the budget is refused",
        "self._length(x, x_adv) <= self.reach",
        "self._length(x, x_adv) < self.reach",
        "whole_budget_and_no_more",
    ),
    Bug(
        "threat: a whole budget loses a pixel level",
        "math.floor(reach + 1e-6)",
        "math.floor(reach - 1e-6)",
        "whole_pixel_levels",
    ),
    Bug(
        "threat: the ascent drops the rows that still stand",
        "left = ~feedback.is_done",
        "left = feedback.is_done",
        "rows_that_are_done_leave",
    ),
    Bug(
        "scoring: the members' labels stay the clean ones",
        "= score.labels[allowed][better]",
        "= self.labels[rows[allowed][better]]",
        "figures_by_class",
    ),
    Bug(
        "scoring: an input is left alone once its chance has fallen at all",
        "(self.chance > 0) & self.may_change",
        "(self.chance == 1) & self.may_change",
        "until_no_draw_is_right",
    ),
    Bug(
        "scoring: the curve ignores larger budgets",
        "lowest = np.minimum(lowest, side.best.chance)",
        "lowest = np.minimum(lowest, side.best.chance + (epsilon > audited.epsilon))",
        "worst_case_at_every_budget",
    ),
    Bug(
        "gate: an inconclusive audit passes",
        ">= threshold and is_trusted",
        ">= threshold",
        "gate_opens",
    ),
    Bug(
        "gate: further attempts are ignored",
        "self.figure(metric, attempts, proved=proved) >=",
        "self.figure(metric, proved=proved) >=",
        "counts_every_attempt",
    ),
    Bug(
        "gate: a class may be missing from a mean",
        'metric.startswith("macro") and',
        "False and",
        "misses_one",
    ),
    Bug(
        "gate: a failed self-check is no doubt",
        "for check in audit.checks:\n        if not check.passed and",
        "for check in audit.checks[:1]:\n        if not check.passed and",
        "fault_of_the_attacks",
    ),
    Bug(
        "gate: refused proposals are no doubt",
        "if attack.bounded and not allowed.all():",
        "if not attack.bounded and not allowed.all():",
        "fault_of_the_attacks",
    ),
    Bug(
        "gate: a rotation looks at clean accuracy alone",
        '"worst case": report.worst_case_accuracy',
        '"worst case": report.clean_accuracy',
        "easier_to_fool",
    ),
    Bug(
        "gate: each rotation lowers the baseline",
        "standard = manifest.standard",
        "standard = None",
        "small_losses",
    ),
    Bug(
        "gate: force lifts every doubt",
        "or force:\n        return others",
        "or force:\n        return [] if force else others",
        "small_losses",
    ),
    Bug(
        "gate: a rotation ignores false alarms",
        "= 1 - report.false_alarm_rate",
        "= 1.0",
        "with_more_false_alarms",
    ),
    Bug(
        "scoring: the rows that never attack are counted",
        "values[self.counted].mean()",
        "values.mean()",
        "headline_counts_only",
    ),
    Bug(
        "scoring: an exact figure is no floor",
        "(self.proof or self.is_exact) and",
        "self.proof and",
        "exact_figure_that_rests_on_no_proof",
    ),
    Bug(
        "threat: any value ends at a million",
        "(LARGEST, MAX_MAGNITUDE, 9e18, 1e15, 2e9, 1e6,",
        "(1e6,",
        "near_the_end_of_float32",
    ),
    Bug(
        "threat: each part of a date counts as a column",
        "np.array([*map(self.sent, self.names)], object)",
        "np.array(self.names, object)",
        "may_be_the_whole_date",
    ),
    Bug(
        "vote: a poll stops once a majority agrees",
        "due = tf.unstack(turns < self.k, len(voters), axis=1)",
        "first = tf.unstack(turns <= self.k // 2, len(voters), axis=1); "
        "first = tf.stack([*map(_labels_where_due, voters, first)], axis=1); "
        "is_open = tf.reduce_max(tf.reduce_sum(tf.one_hot(first, classes), 1), 1) <= self.k // 2; "
        "due = tf.unstack((turns > self.k // 2) & (turns < self.k) & is_open[:, None], len(voters), axis=1); "
        "rest = tf.stack([*map(_labels_where_due, voters, due)], axis=1); "
        "return self._winners(tf.maximum(first, rest), turns, classes)",
        "k_members_run_on_every_row",
    ),
]


class Plan(NamedTuple):
    """Where a bug goes, and the id of the test that must then fail."""

    file: Path
    source: str
    test: str


def planned(bug: Bug) -> Plan:
    """Ends the program if the bug no longer fits the source or the tests."""
    sources = {file: file.read_text("utf-8") for file in (ROOT / "mtd_tf").rglob("*.py")}
    files = [file for file, source in sources.items() for _ in range(source.count(bug.right))]
    words, bracket, case = bug.test.partition("[")
    tests = [
        f"{file.relative_to(ROOT)}::{name}{bracket}{case}"
        for file in (ROOT / "tests").rglob("test_*.py")
        for name in re.findall(r"^def (test_\w+)", file.read_text("utf-8"), re.M)
        if words in name
    ]
    if len(files) != 1 or len(tests) != 1:
        sys.exit(f"Update {bug.name!r}: its text occurs {len(files)} times, and it names {len(tests)} tests.")
    source = sources[files[0]].replace(bug.right, bug.wrong)
    compile(source, files[0], "exec")
    return Plan(files[0].relative_to(ROOT), source, tests[0])


def _run_pytest(copy: Path, tests: list[str]) -> None:
    os.chdir(copy)
    sys.path.insert(0, str(copy))
    with (copy / "log.txt").open("w") as sys.stdout:
        sys.exit(pytest.main(["-x", "-q", "--tb=short", f"--basetemp={copy / 'temporary'}", *tests]))


def outcome(tests: list[str], changes: dict[Path, str]) -> tuple[int | None, str]:
    """The exit code and the output of pytest on a changed copy of the source."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        for part in ("mtd_tf", "tests"):
            shutil.copytree(ROOT / part, copy / part, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", copy)
        for file, source in changes.items():
            (copy / file).write_text(source, "utf-8")
        process = multiprocessing.get_context("forkserver").Process(target=_run_pytest, args=(copy, tests))
        process.start()
        process.join()
        return process.exitcode, (copy / "log.txt").read_text()


def main(word: str = "") -> int:
    bugs, survivors = [bug for bug in BUGS if word in bug.name], 0
    if not bugs:
        sys.exit(f"No bug has {word!r} in its name.")
    plans = [*map(planned, bugs)]
    # Each run starts with the slow libraries already imported.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    multiprocessing.set_forkserver_preload(["tensorflow", "keras", "sklearn.neural_network", "scipy.stats"])
    with ThreadPool(2) as threads:
        unchanged = threads.apply_async(outcome, (sorted({plan.test for plan in plans}), {}))
        outcomes = threads.imap(lambda plan: outcome([plan.test], {plan.file: plan.source}), plans)
        for bug, (code, log) in zip(bugs, outcomes, strict=True):
            is_caught = code == pytest.ExitCode.TESTS_FAILED
            survivors += not is_caught
            print(f"caught   {bug.name}" if is_caught else f"SURVIVED {bug.name}\n{log}", flush=True)
        code, log = unchanged.get()
    if code != pytest.ExitCode.OK:
        sys.exit(f"The tests fail without any bug:\n{log}")
    print(f"{len(bugs) - survivors} of {len(bugs)} bugs were caught.")
    return int(survivors > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
