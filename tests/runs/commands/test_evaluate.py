"""An audit loses nothing, and says what to do with a file that it cannot use."""

import json
import zipfile

import h5py
import numpy as np
import pytest

import mtd_tf
from mtd_tf import InputError
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.runs.store.models import load_data
from mtd_tf.training.workers import start_tensorflow

pytestmark = pytest.mark.usefixtures("one_attack", "reused_models")


def test_only_a_full_audit_that_is_no_weaker_replaces_the_report(small_run):
    assert mtd_tf.evaluate(small_run).folder == small_run
    kept = (small_run / "report.json").read_bytes()
    changes = [{"threat.epsilon": 0.01}, {"pool.k": 1}, {"audit.samples": 5}]
    others = [{"attacks": ["noise"]}, {"split": "validation"}, *({"overrides": c} for c in changes)]
    for number, options in enumerate(others, 1):
        assert mtd_tf.evaluate(small_run, **options).folder == small_run / "audits" / str(number)
        assert (small_run / "audits" / str(number) / "report.html").is_file()
    assert (small_run / "report.json").read_bytes() == kept
    assert mtd_tf.evaluate(small_run, overrides={"audit.effort": "thorough"}).folder == small_run


def test_examples_and_reports_replace_only_their_own_kind(small_run, tmp_path):
    examples, mine = tmp_path / "examples.npz", tmp_path / "mine.npz"
    np.savez(mine, x=[1], y=[1])
    (tmp_path / "report.json").write_text("{}")
    for _ in range(2):
        mtd_tf.evaluate(small_run, save_examples=examples)
    for options in (
        {"save_examples": mine},
        {"save_examples": examples, "data": examples},
        {"out": tmp_path},
    ):
        with pytest.raises(InputError, match=r"so it is (kept|not overwritten)"):
            mtd_tf.evaluate(small_run, **options)


def test_rows_that_the_run_validated_on_are_left_out(small_run):
    folder = RunFolder.open(small_run)
    data = load_data(folder, folder.config())
    both = [np.concatenate([getattr(part, name) for part in (data.validation, data.test)]) for name in "xy"]
    report = mtd_tf.evaluate(small_run, data=tuple(both), attacks=["noise"])
    assert report.whole_test_set["samples"] == len(data.test)


def test_files_of_other_formats_get_advice_that_fits(tmp_path):
    for name in ("a.h5", "a.weights.h5", "hdf5.keras"):
        h5py.File(tmp_path / name, "w").close()
    with zipfile.ZipFile(tmp_path / "two.keras", "w") as archive:
        archive.writestr("metadata.json", json.dumps({"keras_version": "2.15.0"}))
    advice = {
        "a.h5": "load_model",
        "a.weights.h5": "load_weights",
        "hdf5.keras": "HDF5",
        "two.keras": "TFSMLayer",
    }
    for name, words in advice.items():
        with pytest.raises(InputError, match=words):
            mtd_tf.evaluate(tmp_path / name, data="digits")


def test_another_backend_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    with pytest.raises(InputError, match="KERAS_BACKEND=tensorflow"):
        start_tensorflow()
