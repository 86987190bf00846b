import json

import pytest

import mtd_tf
from mtd_tf.attacks.settings import PoisoningSettings
from mtd_tf.runs.commands import poison as poison_module
from mtd_tf.runs.store.folder import RunFolder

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
