import errno
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mtd_tf
from mtd_tf import InputError
from mtd_tf.auditing.engine import run_audit
from mtd_tf.core.saved_models import version_numbers
from mtd_tf.runs.commands import rotate as rotating
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.subjects.network import Network
from tests.networks import linear_on_images, linear_weights, linear_worst_case

pytestmark = pytest.mark.usefixtures("empty_exports")
OPTIONS = {
    "jobs": 1,
    "overrides": {"rotation.tolerance": 1, "rotation.replace": 1, "rotation.keep": 2, "audit.samples": 20},
}


def serials(run):
    return [record.serial for record in RunFolder(run).manifest().pool.members]


@pytest.mark.usefixtures("reused_training", "reused_models", "brief_audits", "blank_charts")
def test_a_rotation_reports_what_the_move_bought(small_run, cli):
    rotated = cli("rotate", small_run, "--leaked", "--jobs", 1, "--set", "rotation.tolerance=1")
    assert rotated.exit_code == 0 and "of their effect" in rotated.stdout
    assert serials(small_run) == [3, 4, 5] and version_numbers(small_run / "serving") == [1]


def test_the_oldest_go_first_old_versions_are_pruned_and_rollback_goes_back(small_run, tmp_path, quickly):
    base = mtd_tf.publish(small_run, to=tmp_path / "live").parent
    for _ in range(2):
        mtd_tf.rotate(small_run, **OPTIONS)
    assert serials(small_run) == [3, 4, 2] and version_numbers(base) == [2, 3]
    assert sorted(path.name[:3] for path in (small_run / "members").iterdir()) == ["001", "002", "003", "004"]
    assert mtd_tf.rollback(small_run) == base / "4"
    assert serials(small_run) == [3, 1, 2]
    with pytest.raises(InputError, match="no earlier pool"):
        mtd_tf.rollback(small_run)


def test_a_leak_bars_every_earlier_version_even_if_the_rotation_dies(small_run, quickly, monkeypatch):
    mtd_tf.publish(small_run)
    mtd_tf.rotate(small_run, **OPTIONS)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(rotating, "_judge", lambda *_: 1 / 0)
        mtd_tf.rotate(small_run, leaked=True, **OPTIONS)
    made = RunFolder(small_run).manifest().candidate.pool.members
    for command, message in ((mtd_tf.rollback, "no earlier pool"), (mtd_tf.publish, "has leaked")):
        with pytest.raises(InputError, match=message):
            command(small_run)
    mtd_tf.rotate(small_run, **OPTIONS)
    assert RunFolder(small_run).manifest().pool.members == made and min(serials(small_run)) == 4
    assert version_numbers(small_run / "serving") == [3]
    assert len(list((small_run / "members").iterdir())) == 3


def test_a_worse_candidate_is_dropped_and_new_data_replaces_every_member(small_run, digits, quickly):
    mtd_tf.publish(small_run)
    (x, y), rng = digits[0], np.random.default_rng(0)
    noisy = np.where(rng.random(len(y)) < 0.5, rng.permutation(y), y)
    options = {"jobs": 1, "overrides": {"rotation.tolerance": 0.15}}
    dropped = mtd_tf.rotate(small_run, data=(x, noisy), **options)
    assert dropped.version is None and "below the baseline" in dropped.faults[0]
    assert serials(small_run) == [0, 1, 2] and version_numbers(small_run / "serving") == [1]
    kept = mtd_tf.rotate(small_run, data=(x, y), **options)
    assert kept.baseline == dropped.baseline and serials(small_run) == [3, 4, 5]
    assert mtd_tf.evaluate(small_run, attacks=["noise"]).whole_test_set["samples"] == pytest.approx(
        280, abs=5
    )


@pytest.mark.parametrize("failing", [2, 6, 7])
def test_a_disk_that_fills_at_any_write_loses_nothing(small_run, quickly, monkeypatch, failing):
    mtd_tf.publish(small_run)
    writes, rename = [], Path.replace

    def until_full(self, target):
        writes.append(target)
        if len(writes) >= failing:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return rename(self, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "replace", until_full)
        mtd_tf.rotate(small_run, **OPTIONS)
    assert len(mtd_tf.load(small_run).members) == 3
    published = version_numbers(small_run / "serving")
    mtd_tf.publish(small_run)
    assert serials(small_run) == {1: [0, 1, 2], 2: [3, 1, 2]}[published[-1]]
    assert not list(small_run.rglob(".partial-*"))


def test_a_leak_reaches_every_folder_even_one_that_was_emptied_by_hand(small_run, tmp_path, quickly):
    first = mtd_tf.publish(small_run, to=tmp_path / "live", overrides={"pool.k": 3}).parent
    shutil.rmtree(mtd_tf.publish(small_run))
    mtd_tf.rotate(small_run, leaked=True, **OPTIONS)
    assert version_numbers(first) == version_numbers(small_run / "serving") == [2]
    assert mtd_tf.load(small_run).k == 3


def test_data_that_cannot_be_learned_does_not_block_later_rotations(small_run, digits, quickly, monkeypatch):
    monkeypatch.setattr("mtd_tf.training.member._TRIES", 1)
    blank = np.zeros_like(digits[0][0][:300])
    with pytest.raises(InputError, match="collapsed"):
        mtd_tf.rotate(small_run, data=(blank, digits[0][1][:300]), **OPTIONS)
    assert RunFolder(small_run).manifest().candidate is None and serials(small_run) == [0, 1, 2]


@pytest.fixture
def gate(small_run, monkeypatch, bare_reports):
    """A rotation that trains nothing, and is told what the audits of the old pool and the candidate find."""
    monkeypatch.setattr(rotating, "make_members", lambda *_: [])
    monkeypatch.setattr(rotating, "rotation_effect", lambda *_: {})
    monkeypatch.setattr("mtd_tf.runs.store.ownership._SECONDS_TO_SWITCH", 0)

    def rotate(old, new, tolerance=0.05, **options):
        audits = iter([old, new])
        monkeypatch.setattr(rotating, "run_audit", lambda task: next(audits)(task))
        return mtd_tf.rotate(small_run, jobs=1, overrides={"rotation.tolerance": tolerance}, **options)

    return rotate


def test_the_gate_drops_a_candidate_that_is_as_accurate_but_easier_to_fool(gate, digits):
    kernel, bias = linear_weights(*digits[0])
    fragile = kernel.copy()
    fragile[0] = np.arange(10) * 3  # The first pixel is black in every digit.
    exact = []

    def audit_of(kernel):
        def audit(task):
            report = run_audit(replace(task, subject=Network(linear_on_images(kernel, bias))))
            exact.append(linear_worst_case(kernel, bias, report.x, report.y, 25))
            return report

        return audit

    rotation = gate(audit_of(kernel), audit_of(fragile))
    assert rotation.candidate["clean accuracy"] == rotation.baseline["clean accuracy"]
    assert [rotation.baseline["worst case"], rotation.candidate["worst case"]] == pytest.approx(exact)
    assert rotation.version is None and ["worst case" in fault for fault in rotation.faults] == [True]


def test_small_losses_cannot_add_up_and_force_lifts_no_doubt_about_the_attacks(gate, small_run):
    report = mtd_tf.evaluate(small_run, attacks=["noise"])

    def finding(worst_case, *doubts):
        codes = ["failed_check"] * len(doubts)
        return lambda task: replace(
            report, worst_case_accuracy=worst_case, doubts=[*doubts], doubt_codes=codes
        )

    assert gate(finding(0.5), finding(0.451)).version is not None
    assert gate(finding(0.451), finding(0.449)).version is None
    doubted = gate(finding(0.451), finding(0.9, "Self-check failed."), force=True)
    assert doubted.faults == ["Self-check failed."] and version_numbers(small_run / "serving") == [1]


@pytest.mark.parametrize(("alarms", "is_published"), [(0, True), (15, False)])
def test_the_gate_drops_a_candidate_that_catches_as_much_with_more_false_alarms(
    alarms, is_published, gate, small_run
):
    """Only frauds attack, so no figure but the false alarms counts the 60 harmless rows."""
    y = np.repeat([0, 1], [60, 30])
    x = pd.DataFrame({"amount": np.arange(90.0), "late": np.arange(90) % 3})
    threat = {"epsilon": 1, "columns": {"late": {}}, "benign_attacks": False}

    def flagging_from(least):
        def flags(rows):
            return (rows["amount"] >= least).to_numpy(int)

        return lambda task: mtd_tf.audit(flags, x, y, benign=0, threat=threat, effort="quick")

    rotation = gate(flagging_from(60), flagging_from(60 - alarms))
    assert rotation.candidate["worst case"] == rotation.baseline["worst case"] == 1
    assert rotation.candidate["share of benign inputs with no alarm"] == pytest.approx(1 - alarms / 60)
    assert ["no alarm is 75.0%" in fault for fault in rotation.faults] == ([] if is_published else [True])
    assert version_numbers(small_run / "serving") == ([1] if is_published else [])


@pytest.mark.parametrize(
    ("least", "within_reach", "fault"),
    [(980, 0, None), (980, 4, "detection rate under attack is 80.0%"), (968, 0, "no alarm is 98.8%")],
)
def test_the_gate_sees_what_a_detectors_accuracy_hides(
    least, within_reach, fault, gate, small_run, monkeypatch
):
    """Benign rows attack too, so 4 of the 20 frauds, or 12 false alarms, cost about a point of accuracy."""
    y = np.repeat([0, 1], [980, 20])
    x = pd.DataFrame({"amount": np.arange(1000) + 0.5 * y, "late": np.arange(1000) % 2})
    threat = {"epsilon": 1, "columns": {"late": {}}, "benign_attacks": True}
    x.loc[y == 1, "late"] = 0

    def flagging_from(least, within_reach):
        def flags(rows):
            return (rows["amount"] >= least + within_reach * rows["late"]).to_numpy(int)

        return lambda task: mtd_tf.audit(flags, x, y, benign=0, threat=threat, effort="quick")

    rotation = gate(flagging_from(980, 0), flagging_from(least, within_reach), tolerance=None)
    assert [fault in found for found in rotation.faults] == [True] * bool(fault)


def test_a_rollback_brings_back_the_report_of_that_pool(small_run, quickly):
    def write_report(mark):
        (small_run / "report.json").write_text(json.dumps({"k": k, "metrics": mark}))
        (small_run / "report.html").write_text(mark)

    k = RunFolder(small_run).config().pool.k
    write_report("first")
    mtd_tf.publish(small_run)
    for mark in ("second", "third"):
        mtd_tf.rotate(small_run, jobs=1, overrides=OPTIONS["overrides"] | {"rotation.keep": 3})
        assert RunFolder(small_run).report() is None
        write_report(mark)
    for mark in ("second", "first"):
        mtd_tf.rollback(small_run)
        assert RunFolder(small_run).report()["metrics"] == (small_run / "report.html").read_text() == mark
    assert {path.read_text() for path in (small_run / "earlier_reports").glob("*.html")} >= {"third"}
