"""A certificate is worth nothing if one training row can reach two members."""

import json
import shutil
from importlib import import_module

import joblib
import numpy as np
import pandas as pd
import pytest
import yaml
from PIL import Image

import mtd_tf
from mtd_tf.defense.classifiers import as_tensors
from mtd_tf.modalities.catalog import MODALITIES
from mtd_tf.runs.commands.member_jobs import job_for
from mtd_tf.runs.config.loading import load_config
from mtd_tf.runs.config.resolving import resolve
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.runs.store.models import load_data
from tests.modalities.signal.sample import write_record
from tests.modalities.table.sample import sample_frame
from tests.networks import STORED

pytestmark = pytest.mark.usefixtures("bare_reports", "reused_models")
SMALL = {
    "seed": 5,
    "pool.n": 2,
    "pool.k": 1,
    "training.epochs": 6,
    "training.batch_size": 16,
    "audit.effort": "quick",
    "audit.samples": 8,
}
BY_SAMPLE = {"data.partition": "sample"}


def written_down(data, overrides, **given):
    return yaml.safe_load(mtd_tf.init(data=data, overrides=overrides, **given))


def add_poison(name, data):
    """One row, or one patient, that would move anything fitted on it. It comes first in the data."""
    if name == "image":
        Image.fromarray(np.full((10, 12, 3), 254, np.uint8)).save(data / "-1" / "0.png")
    elif name == "signal":
        write_record(data, "a", "VVVVVVVVVVVVVVVVVVVNN", seed=77)
    else:
        frame = pd.read_csv(data)
        row = {"length": 2e6, "knots": 0.5, "mill": "new"} if name == "table" else {"text": "zebra " * 90}
        pd.concat([frame[:1].assign(**row), frame]).to_csv(data, index=False)


def sample_run(name, folder, settings):
    """A modality's sample data, and the config of a partitioned pool on it."""
    data = import_module(f"tests.modalities.{name}.sample").write_sample(folder)
    by = {"data.partition": "source", "data.partition_column": "patient"} if name == "signal" else BY_SAMPLE
    architecture = {"pool.architectures": ["bag" if name == "text" else "mlp"]}
    return data, written_down(data, SMALL | by | architecture | settings) | {"seed": 5}


@pytest.mark.parametrize("name", MODALITIES)
def test_one_added_sample_changes_one_members_job_only(name, tmp_path):
    """A job holds all that a member is trained from, with the threat that it is hardened against."""
    data, config = sample_run(name, tmp_path, {"training.method": "pgd", "pool.n": 3})

    def digests():
        resolved, dataset = resolve(load_config(config))
        jobs = (job_for(resolved, dataset, slot=slot, serial=slot, seed=5, imports=()) for slot in range(3))
        return [*map(joblib.hash, jobs)]

    before = digests()
    add_poison(name, data)
    assert sum(one != other for one, other in zip(before, digests(), strict=True)) == 1


def collided(run):
    collision = {"attacks": ["collision"], "targets": 1, "poisons": 1, "steps": 10}
    found = mtd_tf.poison(run, overrides={"poisoning": collision}, jobs=1).figures
    assert found["attacks"]["collision"]["distance_left"] < 0.9
    assert found["certificate"]["curve"][0]["full_vote"] > 0.6
    return list((run / "poisoned").iterdir())


def test_one_added_or_collided_row_changes_one_trained_member_only(tmp_path):
    data, config = sample_run("table", tmp_path, {"training.method": "pgd", "training.attack_steps": 1})
    clean = mtd_tf.train(config, out=tmp_path / "clean", jobs=1)
    assert len(collided(clean)) == 1

    x = as_tensors(load_data(RunFolder(clean), RunFolder(clean).config()).test.x)
    add_poison("table", data)
    poisoned = mtd_tf.train(config, out=tmp_path / "poisoned", jobs=1)
    same = [
        np.array_equal(before(x), after(x))
        for before, after in zip(mtd_tf.load(clean).members, mtd_tf.load(poisoned).members, strict=True)
    ]
    assert sorted(same) == [False, True]


@pytest.mark.parametrize("name", [name for name in MODALITIES if name != "table"])
def test_collisions_run_on_the_other_kinds_of_data(name, tmp_path):
    _, config = sample_run(name, tmp_path, {"training.method": "plain", "pool.n": 1})
    assert collided(mtd_tf.train(config, out=tmp_path / "run", jobs=1))


def partitions(config, frame):
    resolved, dataset = resolve(load_config(config), frame)
    orders = [job_for(resolved, dataset, slot=slot, serial=slot, seed=0, imports=()) for slot in range(5)]
    assert sum(len(job.train) for job in orders) == len(dataset.train)
    assert all(job.validation is job.train for job in orders)
    return [job.train.fingerprint for job in orders]


def test_reordering_moves_nothing_and_a_removed_or_relabelled_row_at_most_one_partition():
    frame = sample_frame()
    config = written_down(frame, BY_SAMPLE)
    before = partitions(config, frame)
    assert partitions(config, frame[::-1]) == before
    moved = [
        np.not_equal(np.array(partitions(config, other), object), np.array(before, object)).sum()
        for row in range(12)
        for other in (
            frame.drop(index=row),
            frame.assign(label=frame["label"].mask(frame.index == row, "oak")),
        )
    ]
    assert max(moved) == 1


def test_all_that_one_source_sends_stays_with_one_member_and_the_source_is_no_input():
    frame = sample_frame().assign(Sender=[f"site {row % 5}" for row in range(300)])
    config = written_down(frame, {"data.partition": "source", "data.partition_column": "sender"})
    assert config["table"]["columns"]["Sender"] == "ignore"
    before = partitions(config, frame)
    for sender in (" SITE 3", "a stranger"):
        flood = sample_frame(100).assign(Sender=sender, label="ash", length=np.arange(100) + 0.5)
        after = partitions(config, pd.concat([flood, frame], ignore_index=True))
        assert sum(one != other for one, other in zip(before, after, strict=True)) == 1


@pytest.mark.parametrize(("mark", "cell"), [(".", "1,5"), (",", "1.5")])
def test_one_cell_cannot_change_how_the_others_are_read(mark, cell, tmp_path):
    frame, path = sample_frame(), tmp_path / "data.tsv"
    frame["length"] = [f"{value:.3f}".replace(".", mark) for value in frame["length"]]
    frame.to_csv(path, sep="\t", decimal=mark, index=False)
    config = written_down(path, BY_SAMPLE)
    assert config["table"]["decimal"] == mark
    frame.loc[7, "length"] = cell
    frame.to_csv(path, sep="\t", decimal=mark, index=False)
    with pytest.raises(mtd_tf.InputError, match=f"row 9, column 'length': '{cell}'"):
        resolve(load_config(config))


def test_a_new_validation_row_moves_no_training_row(digits, tmp_path):
    (x, y), (x_test, y_test) = digits
    prints = []
    for extra in ({}, {"x_val": x_test[:1], "y_val": y_test[:1]}):
        np.savez(tmp_path / "data.npz", x_train=x, y_train=y, x_test=x_test, y_test=y_test, **extra)
        prints.append(
            resolve(load_config(data=tmp_path / "data.npz", overrides=BY_SAMPLE))[1].train.fingerprint
        )
    assert prints[0] == prints[1]


@pytest.fixture(scope="module")
def by_source(tmp_path_factory, digits):
    (x, y), folder = digits[0], tmp_path_factory.mktemp("sources")
    np.savez(folder / "data.npz", x=x, y=y, camera=np.arange(len(y)) % 7)
    settings = {"data.partition": "source", "data.partition_column": "camera", "pool.n": 5, "pool.k": 3}
    plain = {"pool.architectures": ["mlp"], "training.method": "plain"}
    return mtd_tf.train(
        written_down(folder / "data.npz", SMALL | settings | plain), out=folder / "run", jobs=1
    )


def test_the_report_certifies_each_test_input(by_source, cli, one_attack):
    assert "the full vote is certain to be right" in " ".join(cli("evaluate", by_source).stdout.split())
    found = json.loads((by_source / "report.json").read_text())["certificate"]
    test = load_data(RunFolder(by_source), RunFolder(by_source).config()).test
    labels = mtd_tf.load(by_source).member_labels(test.x)
    right = (labels == test.y[:, None]).sum(axis=1)
    radius = np.array(found["radius"])
    assert ((radius == 2) == (right == 5)).all() and (radius[right < 2] == -1).all()
    assert [point["full_vote"] for point in found["curve"]] == [(radius >= r).mean() for r in range(4)]
    assert list(mtd_tf.predict(by_source, test.x)["radius"] == 2) == [len(set(row)) == 1 for row in labels]
    assert "Certificate against poisoning" in (by_source / "report.html").read_text()


def test_a_pool_that_shares_data_has_no_certificate_and_cannot_be_given_one(small_run):
    assert mtd_tf.evaluate(small_run, attacks=["noise"]).certificate is None
    with pytest.raises(mtd_tf.InputError, match=r"data\.partition"):
        mtd_tf.evaluate(small_run, overrides=BY_SAMPLE)


def test_nor_can_a_run_from_before_that_setting(tmp_path):
    run = shutil.copytree(STORED / "format_1", tmp_path / "run")
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["data"]["partition"] = "sample"
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(mtd_tf.InputError, match=r"data\.partition"):
        mtd_tf.evaluate(run)


def test_nothing_is_chosen_on_shared_data_afterwards(by_source):
    with pytest.raises(mtd_tf.InputError, match="void"):
        mtd_tf.rotate(by_source)
    with pytest.raises(mtd_tf.InputError, match=r"pool\.k"):
        mtd_tf.evaluate(by_source, overrides={"pool.k": 5})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({}, r"data\.classes.*image\.size.*mtd-tf init"),
        ({"pool.shared_encoder": True}, "share nothing"),
        ({"pool.architectures": ["mine.keras"]}, "share nothing"),
        ({"data.limit": 100}, "limit"),
        ({"data.partition": "source"}, "partition_column"),
        ({"data.partition": "source", "data.partition_column": "who"}, "no column 'who'"),
    ],
)
def test_whatever_would_couple_the_members_is_refused(overrides, message, tmp_path):
    with pytest.raises(mtd_tf.InputError, match=message):
        mtd_tf.train("digits", overrides=BY_SAMPLE | overrides, out=tmp_path / "run")


def test_a_poisoned_row_cannot_add_a_class_or_leave_a_member_without_rows(tmp_path):
    frame = sample_frame()
    with pytest.raises(mtd_tf.InputError, match="no class 'elm'"):
        mtd_tf.train(
            written_down(frame, BY_SAMPLE), data=frame.replace({"label": {"ash": "elm"}}), out=tmp_path / "a"
        )
    few = written_down(frame, {"data.partition": "source", "data.partition_column": "mill"})
    with pytest.raises(mtd_tf.InputError, match="Partition 3 of 5 has no training rows"):
        mtd_tf.train(few, data=frame, out=tmp_path / "b")
