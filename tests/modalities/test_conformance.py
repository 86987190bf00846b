"""Every modality, from a user's file to a served label."""

import csv
import io
import json
from importlib import import_module

import keras
import numpy as np
import pytest

import mtd_tf
from mtd_tf.core import inputs
from mtd_tf.data.arrays import unpacked
from mtd_tf.defense.classifiers import as_tensors, input_spec
from mtd_tf.modalities.catalog import MODALITIES
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.runs.store.models import load_data
from tests.serving.c_loader import answers_from_cpp


@pytest.mark.parametrize("name", MODALITIES)
def test_the_names_that_configs_are_checked_against_are_the_real_architectures(name):
    assert set(MODALITIES[name].architectures) - {"trees"} == set(MODALITIES[name].builder.architectures)
    assert len(MODALITIES[name].architectures) >= 10


@pytest.mark.usefixtures("brief_audits", "reused_models")
@pytest.mark.parametrize("name", MODALITIES)
def test_train_save_load_audit_export_and_predict(name, cli, tmp_path):
    data, run = import_module(f"tests.modalities.{name}.sample").write_sample(tmp_path), tmp_path / "run"
    inferred = cli("init", "--data", data)
    assert f"modality: {name}" in inferred.stdout
    (tmp_path / "config.yaml").write_text(inferred.stdout)
    small = ["seed=1", "pool.n=2", "pool.k=1", "audit.effort=quick", "audit.samples=8"]
    small += ["training.attack_steps=1"]
    small.append(f"training.epochs={1 if name == 'text' else 12}")
    small.append(f"pool.architectures=[{'ngrams' if name == 'text' else 'mlp'}]")
    trained = cli(
        "train", tmp_path / "config.yaml", "--out", run, "--jobs", 1, *(f"--set={value}" for value in small)
    )
    assert trained.exit_code == 0, trained.output

    model, folder = mtd_tf.load(run), RunFolder(run)
    dataset = load_data(folder, folder.config())
    labels = model.member_labels(dataset.test.x)
    assert (labels == dataset.test.y[:, None]).mean() > 0.8
    model.save(tmp_path / "pool.keras")
    assert (keras.models.load_model(tmp_path / "pool.keras").member_labels(dataset.test.x) == labels).all()

    assert cli("evaluate", run, "--save-examples", tmp_path / "found.npz").exit_code == 0
    report, found = (
        json.loads((run / "report.json").read_text()),
        np.load(tmp_path / "found.npz", allow_pickle=False),
    )
    x, x_adv = (dataset.modality.reader.convert(unpacked(found[key])).x for key in ("x", "x_adv"))
    assert dataset.modality.threat(folder.config().threat, dataset.train.x).allows(x, x_adv).all()
    assert report["status"] == "ok", report["doubts"]
    rescored = mtd_tf.chance_right(model.member_labels(as_tensors(x_adv)), found["y"], model.k)
    assert report["worst_case_accuracy"] == pytest.approx(rescored.mean())

    assert cli("export", run).exit_code == 0
    signature = dataset.modality.serving.signatures(input_spec(model))["serving_default"]
    request = signature.request(dataset.test.x)
    if signature.arrange:  # A specimen, of which each row holds several inputs.
        labels = model.member_labels(signature.prepare(as_tensors(request)))
    served = answers_from_cpp(run / "serving" / "1", request)
    assert (labels == np.array(served["class_id"])[:, None]).any(axis=1).all()
    assert served["label"] == [dataset.classes[place] for place in served["class_id"]]

    table = list(csv.DictReader(io.StringIO(cli("predict", run, data).stdout)))
    rows = dataset.modality.reader.read(data, labelled=False)
    assert len(table) == inputs.count(rows.x)
    possible = np.array(dataset.classes)[model.member_labels(rows.x)]
    assert all(row["label"].removeprefix("'") in names for row, names in zip(table, possible, strict=True))
    assert not any(cell.startswith("=") for row in table for cell in row.values())
