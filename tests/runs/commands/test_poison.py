import json

import pytest

import mtd_tf
from mtd_tf.attacks.settings import PoisoningSettings
from mtd_tf.runs.commands import poison as poison_module
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.runs.store.models import load_data, load_pool
from mtd_tf.training.parallel import Workers

pytestmark = pytest.mark.usefixtures("bare_reports", "reused_models")


def test_flipping_harms_more_with_each_member_and_resumes_and_leaves_the_pool_alone(
    small_run, cli, monkeypatch
):
    manifest = (small_run / "manifest.json").read_bytes()
    done = cli("poison", small_run, "--attack", "flip", "--jobs", 1)
    assert done.exit_code == 0 and "no certificate" in " ".join(done.stdout.split())
    result = json.loads((small_run / "poisoning.json").read_text())
    flip = result["attacks"]["flip"]
    accuracies = [point["pool"] for point in flip["accuracy"]]
    assert [point["poisoned"] for point in flip["accuracy"]] == [0, 1, 2, 3]
    assert accuracies == sorted(accuracies, reverse=True) and accuracies[0] > 0.9 and accuracies[-1] < 0.6
    assert flip["poisoned_rows"] == round(result["training_rows"] / 2) and result["certificate"] is None
    assert (small_run / "manifest.json").read_bytes() == manifest

    monkeypatch.setattr(
        poison_module, "train_all", lambda jobs, _: [pytest.fail("Trained again") for _ in jobs]
    )
    assert (
        mtd_tf.poison(small_run, overrides={"poisoning.attacks": ["flip"]}).figures["attacks"]["flip"] == flip
    )


def test_the_attacks_of_one_command_do_not_stay_in_the_run(small_run):
    weak = {"poisoning.attacks": ["flip-random"], "poisoning.share": 0.01}
    found = mtd_tf.poison(small_run / "config.yaml", out=small_run, overrides=weak, jobs=1)
    assert list(found.figures["attacks"]) == ["flip-random"]
    assert RunFolder(small_run).config().poisoning == PoisoningSettings()


def test_members_and_twins_answer_at_the_threshold_of_the_run(small_run):
    threshold = {"audit.benign": "3", "decision.false_alarms": 0.4}
    folder = RunFolder(small_run)
    config = folder.config(threshold)
    data = load_data(folder, config)
    benign = data.validation.take(data.validation.y == 3)
    twins = poison_module.Twins(folder, config, data, benign, Workers(1, None, ()))
    assert (twins.clean == load_pool(folder, config).member_labels(benign.x)).all()
    poisoned = twins.poisoned_logits(data.train.sample(300), data.validation, warm=True).argmax(axis=-1).T
    for labels in (twins.clean, poisoned):
        assert 0.25 < 1 - mtd_tf.chance_right(labels, benign.y, config.pool.k).mean() <= 0.4 + 1e-9
    weak = {"poisoning.attacks": ["flip"], "poisoning.share": 1e-6}
    found = mtd_tf.poison(small_run, overrides=threshold | weak, jobs=1).figures["attacks"]["flip"]
    served = mtd_tf.chance_right(twins.pool.member_labels(data.test.x), data.test.y, config.pool.k).mean()
    assert [point["pool"] for point in found["accuracy"]] == pytest.approx([served] * 4, abs=0.005)


def test_a_collision_wins_its_targets_while_accuracy_hides_it(small_run):
    settings = {"attacks": ["collision"], "targets": 3, "poisons": 60, "budget": 5}
    found = mtd_tf.poison(small_run, overrides={"poisoning": settings}, jobs=1).figures["attacks"][
        "collision"
    ]
    assert found["distance_left"] < 0.3
    assert found["success"][0]["pool"] < 0.2 and found["success"][-1]["pool"] > 0.6
    assert found["accuracy"][-1]["pool"] > 0.8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--share", 1.5], "poisoning.share"),
        (["--attack", "backdoor"], "flip-random"),
        (["--out", "x"], "run folder"),
    ],
)
def test_bad_arguments_are_named(small_run, cli, arguments, message):
    done = cli("poison", small_run, *arguments)
    assert done.exit_code == 2 and message in done.stderr
