"""Runs of commit b961696 whose data a new run would read otherwise, or refuse.

Each is trained here with that commit's reading, since only the reading matters. It took a folder for a split only
under a plain name such as `train`, kept labels that no training row has, and kept columns that count the rows.
"""

import json

import numpy as np
import pandas as pd
import pytest
import yaml
from PIL import Image

import mtd_tf
from mtd_tf.modalities.image.reading.files import image_files, label_by_folder
from mtd_tf.modalities.table.settings import TableSettings
from mtd_tf.runs.store.folder import RunFolder
from tests.networks import SMALL_RUN

TINY = SMALL_RUN | {"pool.n": 1, "pool.k": 1, "training.epochs": 15, "training.batch_size": 16}


def check_opens_whole(run, data, **arguments):
    pool = RunFolder(run).manifest().pool
    assert set(mtd_tf.predict(run, data)["label"]) <= set(mtd_tf.load(run).class_names)
    assert mtd_tf.evaluate(run).clean_accuracy > 0.7
    assert mtd_tf.publish(run).name == "1"
    mtd_tf.train(run / "config.yaml", out=run)
    mtd_tf.train(data=data, out=run, **arguments)
    assert RunFolder(run).manifest().pool == pool


def test_folders_that_were_taken_for_classes_stay_classes(tmp_path, monkeypatch, quickly, empty_exports):
    data, rng = tmp_path / "pictures", np.random.default_rng(0)
    for top, half in (("training_set", slice(4)), ("test_set", slice(4, 8))):
        for number in range(60):
            pixels = rng.integers(0, 50, (8, 8), np.uint8)
            pixels[half] += 200
            (folder := data / top / ("cat", "dog")[number % 2]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / f"{number}.png")
    with monkeypatch.context() as then:
        then.setattr("mtd_tf.modalities.image.reading.files._split_folders", lambda *_: {})
        run = mtd_tf.train(data=data, out=tmp_path / "run", overrides=TINY)
    assert RunFolder(run).manifest().classes == ["test_set", "training_set"]
    check_opens_whole(run, data, overrides=TINY)


@pytest.mark.parametrize(
    ("folders", "classes", "labels", "parts"),
    [
        ("test train", "test train", "test train", None),
        ("test/test train/train", "test train", "test train", "test train"),
        ("test/bus train/train/a", "bus train", "bus train", "test train"),
        ("test_set/cat training_set/dog", "cat dog", "cat dog", "test train"),
    ],
)
def test_a_runs_classes_tell_class_folders_from_splits(folders, classes, labels, parts, tmp_path):
    for folder in folders.split():
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "1.png").touch()
    _, found, splits = label_by_folder(tmp_path, image_files(tmp_path), classes.split())
    assert (" ".join(found), None if splits is None else " ".join(splits)) == (labels, parts)


def test_a_table_keeps_its_classes_and_columns(tmp_path, monkeypatch, quickly, empty_exports):
    a = np.random.default_rng(0).normal(size=300)
    frame = pd.DataFrame({"a": a, "b": a[::-1], "label": np.where(a > 0, "yes", "no")})
    frame.loc[295:, "label"] = "maybe"
    frame[:220].to_csv(data := tmp_path / "train.csv", index=False)
    frame[220:].to_csv(tmp_path / "test.csv", index=False)
    settings = TINY | {"data.test": str(tmp_path / "test.csv")}
    with pytest.raises(mtd_tf.InputError, match="in no training row"):
        mtd_tf.train(data=data, out=tmp_path / "run", overrides=settings)
    with monkeypatch.context() as then:
        then.setattr("mtd_tf.modalities.loading._refuse_untrained", lambda *_: None)
        run = mtd_tf.train(data=data, out=tmp_path / "run", overrides=settings)
    manifest, config = (
        json.loads((run / "manifest.json").read_text()),
        yaml.safe_load((run / "config.yaml").read_text()),
    )
    for table in (manifest["trained_with"]["table"], config["table"]):
        del table["date_order"], table["infer_dates"]
        table["infer_mixed"] = True
    (run / "manifest.json").write_text(json.dumps(manifest))
    (run / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    monkeypatch.setattr("mtd_tf.modalities.table.parts.counts_rows", lambda name, *_: name == "b")
    check_opens_whole(run, data, overrides=settings)


def test_the_retired_key_is_dropped_only_where_it_changes_nothing():
    assert TableSettings(infer_mixed=True) == TableSettings()
    assert TableSettings(infer_mixed=False, other_columns="ignore") == TableSettings(other_columns="ignore")
    with pytest.raises(mtd_tf.InputError, match="unknown key"):
        mtd_tf.load_config(data="rows.csv", overrides={"table.infer_mixed": False})
