import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import mtd_tf
from mtd_tf import InputError
from mtd_tf.runs.store.folder import RunFolder
from tests.networks import SMALL_RUN, STORED, blobs

pytestmark = pytest.mark.usefixtures("bare_reports", "reused_models")
SETTINGS = [f"--set={key}={value}" for key, value in SMALL_RUN.items()]
ONE = SMALL_RUN | {"pool.n": 1, "pool.k": 1}


def contents(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def weights(run):
    return [np.concatenate([w.ravel() for w in member.get_weights()]) for member in mtd_tf.load(run).members]


def test_a_run_folder_is_private_and_ignored_by_git(_small_run):
    assert all(path.stat().st_mode & 0o077 == 0 for path in [_small_run, *_small_run.rglob("*")])
    assert "*" in (_small_run / ".gitignore").read_text().splitlines()


def test_killed_it_resumes_and_the_seed_gives_the_same_members(_small_run, tmp_path):
    run = tmp_path / "run"
    with subprocess.Popen(
        [sys.executable, "-m", "mtd_tf", "train", "--out", run, "--jobs", "2", *SETTINGS]
    ) as process:
        while not (RunFolder(run).exists() and RunFolder(run).manifest().pool.members):
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(InputError, match="Another command is working"):
            mtd_tf.train("digits", out=run, overrides=SMALL_RUN)
        process.kill()
    finished = RunFolder(run).manifest().pool.members
    if len(finished) < 3:
        with pytest.raises(InputError, match="of its 3 members"):
            mtd_tf.load(run)
    mtd_tf.train("digits", out=run, overrides=SMALL_RUN, jobs=1)
    assert all(record in RunFolder(run).manifest().pool.members for record in finished)
    for resumed, straight in zip(weights(run), weights(_small_run), strict=True):
        assert resumed == pytest.approx(straight, abs=1e-4)


def test_without_a_seed_no_two_runs_are_alike(tmp_path):
    """The first is trained by workers that start from nothing, as a program's are by default."""
    first, second = (
        mtd_tf.train("digits", out=tmp_path / f"{jobs}", overrides=ONE | {"seed": None}, jobs=jobs)
        for jobs in (2, 1)
    )
    assert not np.allclose(weights(first), weights(second), atol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"training.epochs": 7}, r"training.epochs \(6, not 7\)"),
        ({"seed": 1}, "another seed"),
        ({"data.limit": 500}, "data.limit"),
    ],
)
def test_other_settings_leave_a_run_untouched(small_run, change, message):
    before = contents(small_run)
    with pytest.raises(InputError, match=message):
        mtd_tf.train("digits", out=small_run, overrides=SMALL_RUN | change)
    assert contents(small_run) == before


def test_k_changes_without_retraining_and_retires_the_old_report(small_run):
    before = contents(small_run / "members")
    (small_run / "report.json").write_text("old")
    mtd_tf.train("digits", out=small_run, overrides=SMALL_RUN | {"pool.k": 3, "audit.samples": 9})
    assert mtd_tf.load(small_run).k == 3 and contents(small_run / "members") == before
    assert (
        not (small_run / "report.json").exists()
        and (small_run / "earlier_reports" / "1.json").read_text() == "old"
    )


def test_changed_data_is_neither_mixed_in_nor_audited(tmp_path):
    (x, y), path = blobs((5, 5, 1)), tmp_path / "data.npz"
    np.savez(path, x=x, y=y)
    run = mtd_tf.train(data=path, out=tmp_path / "run", overrides=ONE)
    np.savez(path, x=x[::-1], y=y[::-1])
    with pytest.raises(InputError, match="on other data"):
        mtd_tf.train(data=path, out=run, overrides=ONE)
    with pytest.raises(InputError, match="has changed since"):
        mtd_tf.evaluate(run)


def test_someone_elses_folder_is_left_alone(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(InputError, match="not a run folder"):
        mtd_tf.train("digits", out=tmp_path, overrides=SMALL_RUN)
    assert contents(tmp_path) == {tmp_path / "config.yaml": b"mine"}


def test_a_damaged_member_is_named_and_the_advice_mends_it(small_run, cli):
    before = weights(small_run)
    next((small_run / "members").glob("001*")).write_bytes(b"broken")
    refused = cli("export", small_run)
    assert refused.exit_code == 2 and "001_mlp.keras is missing or damaged" in refused.stderr
    assert cli(*refused.stderr.split("run: mtd-tf ")[1].split()).exit_code == 0
    assert weights(small_run)[1] == pytest.approx(before[1], abs=1e-4)


def test_a_newer_format_is_refused(small_run):
    manifest = json.loads((small_run / "manifest.json").read_text())
    (small_run / "manifest.json").write_text(json.dumps(manifest | {"format": 99}))
    with pytest.raises(InputError, match="newer mtd-tf"):
        mtd_tf.load(small_run)


@pytest.mark.parametrize("form", ["arrays", "dataset", "frame"])
def test_data_from_memory_stays_with_the_run(form, tmp_path):
    x, y = blobs((5, 5, 1))
    frame = pd.DataFrame(x.reshape(len(x), -1)[:, :6] / 3, columns=list("abcdef")).assign(
        kind=np.array(["NA", "b", "c"])[y]
    )
    data = {
        "arrays": (x / 255, y),
        "dataset": tf.data.Dataset.from_tensor_slices((x, y)).batch(7),
        "frame": frame,
    }[form]
    label = "kind" if form == "frame" else None
    run = mtd_tf.train(data=data, label=label, out=tmp_path / "run", overrides=ONE | {"training.epochs": 30})
    assert mtd_tf.evaluate(shutil.move(run, tmp_path / "moved"), attacks=["noise"]).clean_accuracy > 0.8


@pytest.mark.usefixtures("brief_audits")
def test_a_users_network_is_retrained_and_shown_beside_the_pool(digits, plain_members, tmp_path):
    (x, y), layers = (
        digits[0],
        [keras.layers.Flatten(), keras.layers.Dense(32, "relu"), keras.layers.Dense(10, "softmax")],
    )
    network = keras.Sequential([keras.Input((8, 8)), *layers])
    network.set_weights(plain_members[0].get_weights())
    network.save(tmp_path / "mine.keras")
    np.savez(
        tmp_path / "digits.npz",
        x_train=x[..., 0],
        y_train=y,
        x_test=digits[1][0][..., 0],
        y_test=digits[1][1],
    )
    settings = {
        "seed": 1,
        "pool.n": 2,
        "training.epochs": 20,
        "training.learning_rate": 0.02,
        "audit.effort": "quick",
        "audit.samples": 60,
    }
    run = mtd_tf.train(
        data=tmp_path / "digits.npz",
        model=tmp_path / "mine.keras",
        out=tmp_path / "run",
        overrides=settings,
        jobs=1,
    )
    report = mtd_tf.evaluate(run)
    before = report.comparisons[0]
    assert before.clean_accuracy == (np.argmax(network(report.x[..., 0] / 255), axis=1) == report.y).mean()
    assert report.worst_case_accuracy > before.worst_case_accuracy + 0.1
    assert not np.allclose(*weights(run), atol=1e-2)


def test_ready_members_join_as_they_are(plain_members, digits, tmp_path):
    files = [str(tmp_path / f"{place}.keras") for place in range(3)]
    for member, file in zip(plain_members, files, strict=False):
        member.save(file)
    model = mtd_tf.load(mtd_tf.train({"pool": {"members": files, "k": 2}}, out=tmp_path / "run"))
    x = digits[1][0]
    assert (
        model.member_labels(x) == np.stack([np.argmax(m(x), axis=1) for m in plain_members[:3]], axis=1)
    ).all()
    Path(files[0]).write_bytes(Path(files[1]).read_bytes())
    with pytest.raises(InputError, match="another version of your"):
        mtd_tf.train({"pool": {"members": files, "k": 2}}, out=tmp_path / "run")


def test_a_users_keyed_network_gets_fresh_keys_and_real_hardening(keyed_members, tmp_path):
    keyed_members[0].save(tmp_path / "keyed.keras")
    settings = {
        "seed": 1,
        "pool.n": 2,
        "pool.k": 1,
        "training.epochs": 25,
        "training.learning_rate": 0.02,
        "threat.epsilon": 0.05,
    }
    run = mtd_tf.train(model=tmp_path / "keyed.keras", out=tmp_path / "run", overrides=settings, jobs=1)
    keys = [
        next(w for w in m.get_weights() if w.dtype == np.uint8)
        for m in (*mtd_tf.load(run).members, keyed_members[0])
    ]
    assert len({key.tobytes() for key in keys}) == 3
    last = RunFolder(run).manifest().pool.members[0].history[-1]
    assert last["validation_robust_accuracy"] < last["validation_accuracy"] - 0.1


BRIEF = {
    "pool.n": 1,
    "training.epochs": 4,
    "training.batch_size": 16,
    "training.learning_rate": 0.02,
    "seed": 1,
}


def test_a_benign_class_that_members_were_not_hardened_for_is_refused(tmp_path, caplog):
    data, benign, settings = "format_3_table/rows.csv", "fair", BRIEF | {"pool.architectures": ["mlp"]}
    run = mtd_tf.train(data=STORED / data, out=tmp_path / "run", overrides=settings, jobs=1)
    before = contents(run)
    caplog.clear()
    with pytest.raises(InputError, match=r"hardened with no benign class.*new folder with --out"):
        mtd_tf.train(data=STORED / data, out=run, overrides=settings | {"audit.benign": benign})
    assert contents(run) == before
    assert "hardened" not in caplog.text

    config = run / "config.yaml"
    config.write_text(config.read_text().replace("benign: null", f"benign: {benign}"))
    with pytest.raises(InputError, match="hardened with no benign class"):
        mtd_tf.train(config, out=run)
    with pytest.raises(InputError, match="hardened with no benign class"):
        mtd_tf.rotate(run)


@pytest.mark.parametrize("benign", [None, "spam"])
def test_an_earlier_run_keeps_its_benign_class_too(benign, tmp_path):
    run = shutil.copytree(STORED / "format_3_text", tmp_path / "run")
    with pytest.raises(InputError, match="hardened with the benign class 'ham'"):
        mtd_tf.train(run / "config.yaml", out=run, overrides={"audit.benign": benign})


def test_a_threshold_needs_no_retraining_and_claims_no_hardening(tmp_path, empty_exports, caplog):
    run = shutil.copytree(STORED / "format_3_text", tmp_path / "run")
    members = RunFolder(run).manifest().pool.records
    mtd_tf.publish(run, overrides={"audit.benign": "spam", "decision.false_alarms": 0.4}, force=True)
    mtd_tf.train(run / "config.yaml", out=run, overrides={"decision.review": 0.3})
    assert "hardened with the benign class 'ham', and is not hardened for" in caplog.text
    assert RunFolder(run).manifest().pool.records == members
    assert mtd_tf.load(run).decision["review"] == 0.3


def test_plain_members_take_any_benign_class(tmp_path):
    run = shutil.copytree(STORED / "format_3_table", tmp_path / "run")
    mtd_tf.train(run / "config.yaml", out=run, overrides={"audit.benign": "fraud"})
    assert RunFolder(run).config().audit.benign == "fraud"


def test_ready_members_are_not_announced_as_hardened(caplog):
    files = [str(path) for path in (STORED / "format_3_text/members").glob("0*.keras")]
    with caplog.at_level("INFO", "mtd_tf"):
        mtd_tf.init(data=STORED / "format_3_text/messages.csv", overrides={"pool.members": files})
    assert "as they are" in caplog.text
    assert "hardened" not in caplog.text
