"""What a release stored must open whole in every later one. Never regenerate these folders; add new ones.

Commit 4356620 made each `format_1_*` folder from the data inside it. Only the data's path was then made relative.
`member_labels.json` holds what each member answered to every row of that data.

Commit b961696 made each `format_3_*` folder in the same way, with its built-in networks narrowed to a few units.
All three members vote, so that the answers are not random. `answers.json` holds what `predict` gave for the data, the
fitted decision, and for each split its classes, the members' labels and their mean lead for the second class.
"""

import json
import shutil

import keras
import numpy as np
import pytest

import mtd_tf
from mtd_tf.core import inputs
from mtd_tf.defense.calibration import Decision
from mtd_tf.defense.classifiers import as_tensors
from mtd_tf.modalities.guessing import for_model
from mtd_tf.modalities.model_files import load_model
from mtd_tf.runs.config.resolving import modality_of
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.runs.store.models import load_data
from tests.networks import STORED

pytestmark = pytest.mark.usefixtures("reused_models", "bare_reports", "one_signature")
KINDS = ["table", "text", "signal", "keyed", "partitioned"]
FORMAT_3 = [f"format_3_{kind}" for kind in ("text", "table", "split", "backbone", "context")]


def copy_of(name, tmp_path):
    return shutil.copytree(STORED / name, tmp_path / "run")


def data_of(run):
    return run / RunFolder(run).manifest().pool.source


def labels_then(run):
    return np.array(json.loads((run / "member_labels.json").read_text())).T


def raw_inputs(run):
    return modality_of(RunFolder(run).config()).reader.read(data_of(run), labelled=False).x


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


@pytest.mark.parametrize("kind", KINDS)
def test_stored_members_open_with_their_parts(kind, tmp_path):
    run = copy_of(f"format_1_{kind}", tmp_path)
    x = as_tensors(raw_inputs(run))
    for pool in (mtd_tf.load(run), *map(load_model, run.glob("pool.keras"))):
        labels = [np.argmax(member.body(member.encoder(x)), axis=1) for member in pool.members]
        assert (np.transpose(labels) == labels_then(run)).all()


@pytest.mark.parametrize("kind", ["table", "text", "signal", "keyed"])
def test_a_pool_carries_its_runs_threat_and_settings_into_a_keras_file(kind, tmp_path):
    run, file = copy_of(f"format_1_{kind}", tmp_path), tmp_path / "saved.keras"
    config = RunFolder(run).config()
    dataset = load_data(RunFolder(run), config)
    mtd_tf.load(run).save(file)
    pool = keras.models.load_model(file)
    assert type(config.threat)(**pool.threat) == config.threat
    assert for_model(pool).settings == modality_of(config).settings
    assert "seed" not in json.dumps([pool.threat, pool.modality])

    test, then = dataset.test, json.loads((run / "report.json").read_text())["whole_test_set"]
    in_memory = mtd_tf.audit(pool, test.x, np.array(dataset.classes)[test.y], attacks=["noise"]).to_dict()
    of_file = mtd_tf.evaluate(file, data=data_of(run), attacks=["noise"], out=tmp_path / "file").to_dict()
    threat = dataset.modality.threat(config.threat, dataset.train.x)
    assert in_memory["threat"] == of_file["threat"] == threat.describe()
    assert in_memory["whole_test_set"]["accuracy"] == pytest.approx(then["accuracy"], abs=0.003)


@pytest.mark.parametrize("name", FORMAT_3)
def test_a_format_3_run_keeps_its_splits_labels_and_decision(name, tmp_path):
    run = copy_of(name, tmp_path)
    then = json.loads((run / "answers.json").read_text())
    dataset = load_data(RunFolder(run), RunFolder(run).config())
    splits = [then[part] for part in ("train", "validation", "test")]
    rows = [split.loaded() for split in (dataset.train, dataset.validation, dataset.test)]
    assert [split.y.tolist() for split in rows] == [split["y"] for split in splits]
    x = inputs.join([split.x for split in rows])
    for pool in (mtd_tf.load(run), *map(load_model, run.glob("pool.keras"))):
        labels = np.hstack([split["member_labels"] for split in splits]).T
        assert (pool.member_labels(x) == labels).all()
        # Nearly every row has a lead of its own, so these show which rows each split holds.
        leads = np.diff(pool.member_logits(x)).mean(axis=0).ravel()
        assert leads == pytest.approx(np.hstack([split["leads"] for split in splits]), abs=0.002)
        assert Decision(**pool.decision) == Decision(**then["decision"])


@pytest.mark.parametrize("name", FORMAT_3)
def test_a_format_3_run_resumes_untouched_and_predicts_the_same(name, tmp_path):
    run = copy_of(name, tmp_path)
    then, pool = json.loads((run / "answers.json").read_text())["predict"], RunFolder(run).manifest().pool
    mtd_tf.train(run / "config.yaml", out=run)
    assert RunFolder(run).manifest().pool.records == pool.records
    now = mtd_tf.predict(run, data_of(run))
    assert now["label"].tolist() == then["label"]
    assert now["unsure"].tolist() == then["unsure"]
    assert now["score"].tolist() == pytest.approx(then["score"], abs=0.001)
    # A radius may shrink where it was overstated, and never grow.
    assert "radius" not in then or (now["radius"] <= then["radius"]).all()
