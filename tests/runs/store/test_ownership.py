"""A command deletes or overwrites only what its run made."""

import shutil

import numpy as np
import pytest

import mtd_tf
from mtd_tf import InputError
from mtd_tf.core.saved_models import version_numbers
from mtd_tf.reports.signed_png import signed_png
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.runs.store.ownership import prune
from mtd_tf.serving.instructions import instructions
from mtd_tf.serving.versions import MARK_FILE

pytestmark = pytest.mark.usefixtures("quickly", "empty_exports")
OPTIONS = {"jobs": 1, "overrides": {"rotation.tolerance": 1, "rotation.keep": 2, "audit.samples": 20}}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_rotation_deletes_its_own_old_files_and_no_others(small_run, digits, monkeypatch):
    weights = mtd_tf.load(small_run).members[0].get_weights()
    history = RunFolder(small_run).manifest().pool.members[0].history

    def fit(member, *_):
        member.set_weights(weights)
        return history

    monkeypatch.setattr("mtd_tf.training.member.fit", fit)
    base = mtd_tf.publish(small_run).parent
    names = ["data-2024.npz", "data-0123456789ab.npz", "members/001_backup.keras", ".partial-notes"]
    theirs = [*(small_run / name for name in names), base / ".partial-upload", base / ".lock"]
    for path in theirs:
        path.write_text("mine")
    x, y = digits[0]
    for rows in (700, 800):
        assert mtd_tf.rotate(small_run, data=(x[:rows], y[:rows]), **OPTIONS).version
    prune(RunFolder(small_run), keep=1)
    assert [path.read_text() for path in theirs] == ["mine"] * len(theirs)
    left = {*small_run.glob("data-*"), *small_run.glob("members/*")} - set(theirs)
    pool = RunFolder(small_run).manifest().pool
    assert left == {small_run / name for name in (pool.source, *(member.file for member in pool.members))}


def test_a_copy_leaves_the_originals_versions_alone(small_run, tmp_path):
    base = mtd_tf.publish(small_run, to=tmp_path / "live").parent
    copy, before = shutil.copytree(small_run, tmp_path / "copy"), contents(base)
    with pytest.raises(InputError, match="copied from"):
        mtd_tf.publish(copy, to=base)
    assert mtd_tf.rotate(copy, leaked=True, **OPTIONS).version == copy / "serving" / "1"
    assert contents(base) == before


def test_a_renamed_run_keeps_its_versions_and_its_copy_must_ask(small_run, tmp_path):
    base = mtd_tf.publish(small_run, to=tmp_path / "live").parent
    copy, moved = shutil.copytree(small_run, tmp_path / "copy"), small_run.rename(tmp_path / "moved")
    with pytest.raises(InputError, match="--force"):
        mtd_tf.rotate(copy, leaked=True, **OPTIONS)
    assert mtd_tf.rotate(moved, leaked=True, **OPTIONS).version == base / "2"
    assert version_numbers(base) == [2]


def test_a_version_from_before_the_mark_is_the_originals_and_not_a_copys(small_run, tmp_path):
    first = mtd_tf.publish(small_run, to=tmp_path / "live")
    (first / MARK_FILE).unlink()
    copy = shutil.copytree(small_run, tmp_path / "copy")
    with pytest.raises(InputError, match="copied from"):
        mtd_tf.rotate(copy, leaked=True, **OPTIONS)
    mtd_tf.publish(small_run, to=first.parent)
    prune(RunFolder(small_run), keep=1)
    assert version_numbers(first.parent) == [2]


@pytest.mark.parametrize("name", ["7", "00007"])
def test_another_model_is_superseded_only_by_force_and_never_deleted(small_run, tmp_path, cli, name):
    base = tmp_path / "live"
    (base / name).mkdir(parents=True)
    for file in (base / name / "saved_model.pb", base / "request.json"):
        file.write_text("theirs")
    before = contents(base)
    refused = cli("export", small_run, "--to", base)
    assert refused.exit_code == 2 and "another run or program" in refused.stderr
    with pytest.raises(InputError, match="force=True"):
        mtd_tf.export(mtd_tf.load(small_run), base)
    assert contents(base) == before
    assert cli("export", small_run, "--to", base, "--force").exit_code == 0
    newest = mtd_tf.publish(small_run, to=base)
    prune(RunFolder(small_run), keep=1)
    assert version_numbers(base) == [7, 9] and before.items() <= contents(base).items()
    assert f"@{newest}/assets.extra/request.json" in instructions(newest)


def test_a_run_that_was_superseded_neither_rotates_nor_rolls_back_over_its_successor(small_run, tmp_path):
    successor = shutil.copytree(small_run, tmp_path / "successor")
    base = mtd_tf.publish(small_run, to=tmp_path / "live").parent
    mtd_tf.publish(small_run, to=base, overrides={"pool.k": 3})
    mtd_tf.publish(successor, to=base, force=True)
    for command in (mtd_tf.rotate, mtd_tf.rollback):
        with pytest.raises(InputError, match="another run"):
            command(small_run)
    assert mtd_tf.rollback(small_run, force=True) == base / "4"


def test_training_leaves_another_programs_folder_as_it_is(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "my web app"}')
    tmp_path.chmod(0o755)
    with pytest.raises(InputError, match="manifest"):
        mtd_tf.train("digits", out=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["manifest.json"]
    assert tmp_path.stat().st_mode & 0o777 == 0o755


def test_a_retired_report_overwrites_no_earlier_one_and_keeps_its_page(tmp_path):
    (tmp_path / "earlier_reports").mkdir()
    for name in ("earlier_reports/2.json", "report.json", "report.html"):
        (tmp_path / name).write_text(name)
    RunFolder(tmp_path).retire_report()
    assert {path.name: path.read_text() for path in (tmp_path / "earlier_reports").iterdir()} == {
        "2.json": "earlier_reports/2.json",
        "3.json": "report.json",
        "3.html": "report.html",
    }


def test_a_sticker_goes_and_comes_back_with_its_report_unless_it_is_the_users(tmp_path):
    folder, sticker, ours = (
        RunFolder(tmp_path),
        tmp_path / "report.sticker.png",
        signed_png(np.eye(2, dtype="uint8")),
    )
    (tmp_path / "report.json").write_text("{}")
    sticker.write_bytes(ours)
    folder.retire_report("pool")
    assert not sticker.exists() and (tmp_path / "earlier_reports/1.sticker.png").read_bytes() == ours
    folder.restore_report("pool")
    assert sticker.read_bytes() == ours
    folder.retire_report("pool")
    sticker.write_text("mine")
    folder.restore_report("pool")
    folder.retire_report()
    assert sticker.read_text() == "mine"
