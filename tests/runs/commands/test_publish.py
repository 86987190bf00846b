"""Nothing unsafe is published."""

import shlex
import shutil
import signal
from contextlib import suppress

import numpy as np
import pytest

import mtd_tf
from mtd_tf import InputError
from mtd_tf.attacks.catalog import Noise
from mtd_tf.core.saved_models import version_numbers
from mtd_tf.runs.commands import rotate as rotating
from mtd_tf.runs.store.folder import RunFolder
from tests.networks import SMALL_RUN, STORED, blobs

pytestmark = pytest.mark.usefixtures("empty_exports", "bare_reports")


def test_a_pool_no_better_than_the_majority_class_goes_live_only_by_force(tmp_path, cli):
    x, y = blobs((4, 4, 1))
    data, run = tmp_path / "data.npz", tmp_path / "run"
    np.savez(data, x_train=x[:150], y_train=y[:150], x_test=x[150:], y_test=(y[150:] + 1) % 3)
    settings = SMALL_RUN | {"pool.n": 1, "pool.k": 1, "training.epochs": 20, "threat.epsilon": 0.01}
    options = ["--data", data, "--out", run, "--jobs", 1, *(f"--set={k}={v}" for k, v in settings.items())]
    assert cli("train", *options).exit_code == 0
    with pytest.raises(InputError, match="commonest class"):
        mtd_tf.publish(run)
    done = cli("run", *options)
    assert done.exit_code == 1 and "--force" in done.stderr
    assert done.stdout.split("Report:")[0].strip().startswith("Not measurably better than always")
    data.unlink()
    assert cli("export", run).exit_code == 1
    (run / "report.json").unlink()
    assert "needs its data or a report" in cli("export", run).stderr
    assert version_numbers(run / "serving") == []
    assert mtd_tf.publish(run, force=True) == run / "serving" / "1"


def test_so_does_a_rotations_candidate(small_run, monkeypatch, reused_training):
    audit = rotating.run_audit
    monkeypatch.setattr(rotating, "run_audit", lambda task: audit(task, [Noise()]))
    monkeypatch.setattr(rotating, "rotation_effect", lambda *_: {})
    monkeypatch.setattr("mtd_tf.auditing.engine.beats_majority", lambda matrix: False)
    options = {"jobs": 1, "overrides": {"rotation.tolerance": 1, "rotation.replace": 1}}
    dropped = mtd_tf.rotate(small_run, **options)
    assert dropped.version is None and "commonest class" in dropped.faults[0]
    forced = mtd_tf.rotate(small_run, force=True, **options)
    assert len(forced.faults) == len(dropped.faults) - 1 and "commonest" not in " ".join(forced.faults)


@pytest.mark.parametrize("content", [b"", b'{"format": 1, "k', b"[1]", b"{}", b"\xff\x00"])
def test_a_damaged_report_is_moved_aside(small_run, content, caplog):
    (small_run / "report.json").write_bytes(content)
    assert mtd_tf.publish(small_run).is_dir() and "damaged" in caplog.text
    assert (small_run / "earlier_reports" / "1.json").read_bytes() == content


def test_a_swallowed_ctrl_c_still_stops_an_export(small_run, cli, monkeypatch):
    def swallow(*_):
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch:
        patch.setattr("mtd_tf.serving.export.check_saved_model", swallow)
        assert cli("export", small_run).exit_code == 130
        with pytest.raises(KeyboardInterrupt):
            mtd_tf.export(mtd_tf.load(small_run), small_run / "serving")
    assert version_numbers(small_run / "serving") == []
    assert mtd_tf.publish(small_run).name == "1"
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def test_a_leaked_partitioned_pool_is_barred_and_the_advice_replaces_it(tmp_path, cli):
    run = shutil.copytree(STORED / "format_1_partitioned", tmp_path / "my run")
    base, seed = mtd_tf.publish(run).parent, RunFolder(run).config().seed
    advice = cli("rotate", run, "--leaked").stderr
    assert {version.state for version in RunFolder(run).manifest().versions} == {"barred"}
    assert RunFolder(run).config().seed != seed
    with pytest.raises(InputError, match="has leaked"):
        mtd_tf.publish(run)
    train, export = (shlex.split(line)[1:] for line in advice.splitlines() if line.startswith("  mtd-tf"))
    assert cli(*train, "--jobs", 1).exit_code == cli(*export).exit_code == 0
    assert RunFolder(tmp_path / "my run-new").config().seed != seed
    assert version_numbers(base) == [2, 3]
