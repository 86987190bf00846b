"""What a release stored must open whole in every later one. Never regenerate these folders; add new ones.

Commit 4356620 made each `format_1_*` folder from the data inside it. Only the data's path was then made relative.
`member_labels.json` holds what each member answered to every row of that data.
"""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

import mtd_tf
from mtd_tf.runs.folder import RunFolder
from mtd_tf.runs.resolving import modality_of

KINDS = ["table", "text", "signal", "keyed", "partitioned"]


def copy_of(name, tmp_path):
    return shutil.copytree(Path(__file__).parent / name, tmp_path / "run")


def data_of(run):
    return run / RunFolder(run).manifest().pool.source


def labels_then(run):
    return np.array(json.loads((run / "member_labels.json").read_text())).T


def raw_inputs(run):
    return modality_of(RunFolder(run).config()).read(data_of(run), labelled=False).x


@pytest.mark.parametrize("name", ["format_1", *(f"format_1_{kind}" for kind in KINDS)])
def test_a_stored_run_resumes_and_gives_its_own_figures_on_its_own_split(name, tmp_path):
    run = copy_of(name, tmp_path)
    members = {path.name: path.read_bytes() for path in (run / "members").iterdir()}
    then = json.loads((run / "report.json").read_text())["whole_test_set"]
    now = mtd_tf.evaluate(run, attacks=["noise"], out=tmp_path / "audit").to_dict()["whole_test_set"]
    assert now["samples"] == then["samples"]
    assert now["accuracy"] == pytest.approx(then["accuracy"], abs=0.003)
    mtd_tf.train(run / "config.yaml", out=run)
    assert members == {path.name: path.read_bytes() for path in (run / "members").iterdir()}


@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_run_gives_the_same_labels_and_exports(kind, tmp_path):
    run = copy_of(f"format_1_{kind}", tmp_path)
    model, then = mtd_tf.load(run), labels_then(run)
    assert (model.member_labels(raw_inputs(run)) == then).all()
    predicted = mtd_tf.predict(run, data_of(run))["label"].to_numpy()
    assert (np.array(model.class_names)[then] == predicted[:, None]).any(axis=1).all()
    assert mtd_tf.publish(run) == run / "serving" / "2"


@pytest.mark.parametrize("kind", ["table", "text", "signal"])
def test_a_stored_keras_pool_gives_the_same_labels(kind, tmp_path):
    run = copy_of(f"format_1_{kind}", tmp_path)
    pool = keras.models.load_model(run / "pool.keras")
    assert (pool.member_labels(raw_inputs(run)) == labels_then(run)).all()
