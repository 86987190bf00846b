import keras
import numpy as np
import pytest

import mtd_tf
from mtd_tf import InputError
from mtd_tf.data.splits import Split
from mtd_tf.runs.commands.evaluate import run_task
from mtd_tf.runs.commands.train import training_config
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.training.model_files import holds_hardened
from tests.networks import blobs, linear

DATA = blobs((4,), dtype="float32")
TINY = {
    "pool.n": 2,
    "training.method": "plain",
    "training.learning_rate": 0.1,
    "training.epochs": 15,
    "rotation.replace": 1,
}


def network(bias=0.0):
    return linear([[0.1, 0, 0], [0, 0.1, 0], [0, 0, 0.1], [0, 0, 0]], [bias, 0, 0])


@pytest.mark.usefixtures("quickly", "empty_exports")
def test_a_run_from_a_network_in_memory_moves_resumes_rotates_and_audits_without_it(tmp_path, cli):
    options = {"data": DATA, "out": tmp_path / "run", "overrides": TINY}
    run = mtd_tf.train(model=(model := network()), **options)
    assert all((a == b).all() for a, b in zip(model.get_weights(), network().get_weights(), strict=True))
    before = RunFolder(run).manifest()
    mtd_tf.train(model=network(), **options)
    with pytest.raises(InputError, match="from another network"):
        mtd_tf.train(model=network(bias=1.0), **options)
    assert RunFolder(run).manifest() == before

    moved = run.rename(tmp_path / "moved")
    (moved / before.pool.members[0].file).unlink()
    for command in (["train", moved / "config.yaml", "--out", moved], ["evaluate", moved]):
        done = cli(*command)
        assert (done.exit_code, done.stderr.count("Device   ")) == (0, 1), done.stderr
    mtd_tf.publish(moved, force=True)
    mtd_tf.rotate(moved, force=True)
    assert max(record.serial for record in RunFolder(moved).manifest().pool.members) == 2


@pytest.mark.parametrize(("overrides", "epsilon"), [({}, 0.125), ({"threat.epsilon": 0.25}, 0.25)])
def test_a_hardened_network_brings_its_threat_unless_the_config_has_one(overrides, epsilon, tmp_path):
    inner = linear([[1, 0]] * 4, [0, 0], keras.layers.Flatten(), shape=(2, 2, 1))
    given = {"label": None, "out": tmp_path / "run", "overrides": overrides}
    config, _ = training_config(None, blobs((2, 2, 1)), model=mtd_tf.Hardened(inner, epsilon=0.125), **given)
    assert config.threat.epsilon == epsilon


@pytest.mark.usefixtures("quickly")
def test_a_report_does_not_call_a_hardened_network_undefended(tmp_path):
    model = mtd_tf.Hardened(linear(np.eye(4, 3), [0, 0, 0]), epsilon=0.1)
    run = mtd_tf.train(model=model, data=DATA, out=tmp_path / "run", overrides=TINY | {"pool.n": 1})
    folder = RunFolder(run)
    task = run_task(folder, folder.config(), None, Split(*DATA))
    assert task.undefended is not None and task.undefended_name == "your hardened network"


@pytest.mark.parametrize(("method", "expected"), [("trades", True), ("plain", False), (None, False)])
def test_a_file_counts_as_hardened_only_if_it_trains_against_an_attacker(method, expected, tmp_path):
    model = mtd_tf.Hardened(network(), epsilon=0.1, method=method) if method else network()
    model.save(tmp_path / "model.keras")
    assert holds_hardened(tmp_path / "model.keras") == expected


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (object, "must be a Keras model"),
        (lambda: keras.Sequential([keras.layers.Dense(3)]), "no weights yet"),
        (lambda: mtd_tf.RandomSubsetVotingModel([network()]), "whole pool"),
        (lambda: linear([[1, 0]], [0, 0], keras.layers.Lambda(lambda x: x)), "Lambda layer"),
    ],
)
def test_a_network_that_cannot_be_stored_is_refused_before_a_folder_is_made(make, message, tmp_path):
    with pytest.raises(InputError, match=message):
        mtd_tf.train(data=DATA, model=make(), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("command", [mtd_tf.train, mtd_tf.run])
def test_transforms_are_refused_wherever_they_are_given_and_point_to_hardened(command, tmp_path):
    inner = linear([[1, 0]] * 4, [0, 0], keras.layers.Flatten(), shape=(2, 2, 1))
    for given in (
        {"transforms": [np.sqrt]},
        {"overrides": {"threat.transforms": [np.sqrt]}},
        {"model": mtd_tf.Hardened(inner, transforms=[np.sqrt])},
    ):
        with pytest.raises(InputError, match=r"Train with mtd_tf.Hardened\(network, transforms="):
            command(data=blobs((2, 2, 1)), out=tmp_path / "run", **given)
    assert not (tmp_path / "run").exists()
