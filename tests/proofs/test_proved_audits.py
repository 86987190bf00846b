"""Proofs in audits and runs, from the user's side."""

import itertools
import json

import keras
import numpy as np
import pandas as pd
import pytest

import mtd_tf
from mtd_tf.measuring.scoreboard import ProofBroken
from mtd_tf.proofs.provers import MemberProver
from tests.networks import exact_accuracy, trained

QUICK = {"seed": 1, "audit.effort": "quick", "audit.samples": 40}


@pytest.fixture(scope="module")
def tiny():
    """A pool on images of three pixels, so that every allowed input can be tried."""
    rng = np.random.default_rng(0)
    x = rng.integers(256, size=(400, 1, 3, 1), dtype=np.uint8)
    y = x.reshape(-1, 3).argmax(axis=1)
    return mtd_tf.RandomSubsetVotingModel([trained(x, y, seed=seed) for seed in range(3)], 2), x[:60], y[:60]


@pytest.mark.usefixtures("brief_audits", "no_comparisons")
def test_the_truth_lies_between_what_is_proved_and_what_is_found(tiny):
    pool, x, y = tiny
    report = mtd_tf.audit(pool, x, y, epsilon="4/255", effort="quick")
    moves = np.reshape([*itertools.product(range(-4, 5), repeat=3)], (-1, 1, 1, 3, 1))
    every = (x + moves).clip(0, 255).astype(np.uint8).reshape(-1, 1, 3, 1)
    truth = (
        mtd_tf.chance_right(pool.member_labels(every), np.tile(y, len(moves)), 2).reshape(-1, 60).min(axis=0)
    )
    assert (report.floors <= truth + 1e-9).all() and (truth <= report.chances + 1e-9).all()
    assert 0.5 < truth.mean() - 0.03 < report.proved_accuracy < report.clean_accuracy
    assert report.figure(attempts=100, proved=True) == pytest.approx((report.floors**100).mean())
    assert max(row.inputs for row in report.attacks if row.cumulative) <= 60 - (report.floors == 1).sum() + 24
    assert all(point["proved"] <= point["accuracy"] + 1e-9 for point in report.curve["points"])
    assert "are proved to" in report._repr_html_()


def test_an_attack_that_beats_a_proof_is_an_error(tiny, monkeypatch):
    monkeypatch.setattr(MemberProver, "holds", lambda self, cover, y, leads: np.ones(len(y), bool))
    with pytest.raises(ProofBroken, match="below the proved"):
        mtd_tf.audit(*tiny, epsilon=0.2, attacks=["pgd"])


def test_a_layer_without_bounds_is_named_and_fails_the_gate(tiny):
    pool, x, y = tiny
    model = keras.Sequential(
        [keras.Input((1, 3, 1), dtype="uint8"), pool.members[0], keras.layers.Softmax(name="inner")]
    )
    model.add(keras.layers.Rescaling(2))
    report = mtd_tf.audit(model, x, y, epsilon="1/255", attacks=["fgsm"])
    assert report.proved_accuracy is None and not report.passes(0, proved=True)
    assert "the layer 'inner' (Softmax)" in report.not_run["proofs"]


@pytest.mark.usefixtures("blank_charts", "reused_models")
def test_interval_training_proves_much_and_the_gate_goes_by_it(cli, tmp_path):
    settings = QUICK | {
        "pool.n": 1,
        "pool.k": 1,
        "training.method": "interval",
        "training.epochs": 15,
        "threat.epsilon": 0.05,
    }
    run = mtd_tf.train(
        "digits", out=tmp_path / "run", overrides=settings | {"pool.architectures": ["mlp"]}, jobs=1
    )
    gate = ("evaluate", run, "--attack", "pgd", "--out", tmp_path / "audit", "--proved", "--fail-under")
    assert cli(*gate, 0.6).exit_code == 0
    proved = json.loads((tmp_path / "audit/report.json").read_text())["proved_accuracy"]
    failed = cli(*gate, 1, "--epsilon", 0.3)
    assert proved >= 0.6 and failed.exit_code == 1 and "the proved accuracy is" in failed.output
    assert "Bounds prove nothing" in failed.output and "training.method" not in failed.output


@pytest.fixture(scope="module")
def symptoms():
    """Six noisy hints of the label: whole numbers, yes/no columns with gaps, and a category."""
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=900)
    hints = y[:, None] ^ (rng.random((900, 6)) < 0.12)
    table = pd.DataFrame(hints, columns=[*"abcdef"]).assign(label=y)
    table["a"] += rng.integers(2, size=900)
    table["b"] = table["b"].where(rng.random(900) > 0.1)
    return table.assign(f=np.array(["no", "yes"])[table["f"]])


@pytest.mark.usefixtures("blank_charts", "reused_models")
@pytest.mark.parametrize(
    ("settings", "method"),
    [
        ({"pool.split": "features", "pool.n": 3}, "split"),
        ({"pool.n": 1, "training.method": "interval", "threat.columns": {"b": {}, "f": {}}}, "bounds"),
    ],
)
def test_no_allowed_row_of_a_table_goes_below_the_proof(symptoms, tmp_path, settings, method):
    settings = QUICK | settings | {"training.epochs": 8, "pool.architectures": ["mlp"]}
    run = mtd_tf.train(data=symptoms, out=tmp_path / "run", overrides=settings, jobs=1)
    report, pool = mtd_tf.evaluate(run, attacks=["columns"]), mtd_tf.load(run)
    values = {name: [0, 1] for name in "cde"} | {
        "a": [-5, 0, 1, 2, 9],
        "b": [0, 1, np.nan],
        "f": ["no", "yes", "?"],
    }
    changes = [{name: value} for name in values for value in values[name]]
    if method == "bounds":
        changes = [{"b": b, "f": f} for b in values["b"] for f in values["f"]]
    rows = pd.concat([pd.DataFrame(report.x).assign(**change) for change in changes])
    chances = mtd_tf.chance_right(pool.member_labels(rows), np.tile(report.y, len(changes)), pool.k)
    truth = chances.reshape(len(changes), -1).min(axis=0)
    assert report.proof["method"] == method and (report.floors <= truth + 1e-9).all()
    assert report.proved_accuracy >= max(0.5, truth.mean() - 0.1)
    assert report.worst_case_accuracy == pytest.approx(truth.mean())


@pytest.mark.usefixtures("blank_charts", "reused_models")
def test_a_pool_split_by_pixels_holds_in_a_run_off_and_is_served(digits, tmp_path):
    settings = {
        "pool.split": "features",
        "pool.n": 5,
        "pool.runoff": True,
        "threat.epsilon": 1,
        "pool.architectures": ["mlp"],
        "training.epochs": 5,
    }
    run = mtd_tf.train(data=digits[0], out=tmp_path / "run", overrides=QUICK | settings, jobs=1)
    report, pool = mtd_tf.evaluate(run, attacks=["few-pixels"]), mtd_tf.load(run)
    shares = np.concatenate([member.body.layers[1].places for member in pool.members])
    assert sorted(shares) == [*range(64)]
    assert 0.3 < report.proved_accuracy <= report.worst_case_accuracy < report.clean_accuracy
    every = np.tile(report.x.reshape(1, 1, 40, 64), (64, 2, 1, 1))
    every[np.arange(64), :, :, np.arange(64)] = np.array([0, 255])[:, None]
    chances = mtd_tf.chance_right(pool.member_labels(every.reshape(-1, 8, 8, 1)), np.tile(report.y, 128), 5)
    assert (report.floors <= chances.reshape(128, 40).min(axis=0)).all()
    assert report.worst_case_accuracy <= chances.reshape(128, 40).min(axis=0).mean() + 0.03
    found = mtd_tf.predict(run, report.x)
    is_sure = (found["radius"] >= 1) & (found["label"].astype(int) == report.y)
    assert is_sure.tolist() == (report.floors == 1).tolist()
    assert mtd_tf.publish(run).is_dir()


@pytest.mark.usefixtures("no_comparisons")
def test_the_search_for_a_few_pixels_matches_brute_force(digits, plain_members):
    model, (x, y) = plain_members[0], (part[:20] for part in digits[1])
    report = mtd_tf.audit(model, x, y, threat={"norm": "l0", "epsilon": 2}, effort="quick")
    pairs = np.array([*itertools.combinations(range(64), 2)]).repeat(4, axis=0)
    every = np.tile(x.reshape(1, 20, 64), (len(pairs), 1, 1))
    for side, ends in enumerate(([0, 0, 255, 255], [0, 255, 0, 255])):
        every[np.arange(len(pairs)), :, pairs[:, side]] = np.resize(ends, len(pairs))[:, None]
    answers = np.argmax(model(every.reshape(-1, 8, 8, 1)), axis=1).reshape(-1, 20)
    assert report.status == "ok" and report.worst_case_accuracy <= (answers == y).all(axis=0).mean() + 0.03
    assert ((report.examples != x).sum(axis=(1, 2, 3)) <= 2).all()
    assert exact_accuracy(model, report.examples, y).mean() == report.worst_case_accuracy


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"threat.norm": "l0", "threat.epsilon": 0.5}, "a number of pixels"),
        ({"pool.split": "features", "pool.n": 90, "threat.epsilon": 1}, "and only 6. vary"),
        ({"pool.split": "features", "training.method": "pgd"}, "needs training.method: plain"),
        ({"pool.runoff": True}, "needs all members to vote"),
        (
            {"training.method": "interval", "threat.norm": "l2", "threat.epsilon": 1},
            "far wider than the norm l2",
        ),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, settings, cause):
    with pytest.raises(mtd_tf.InputError, match=cause):
        mtd_tf.train("digits", out=tmp_path / "run", overrides=settings, jobs=1)


@pytest.mark.parametrize("activation", ["sigmoid", "softmax"])
def test_a_proof_under_a_threshold_is_the_true_worst_case_of_a_linear_member(activation):
    member = keras.Sequential(
        [keras.Input((1, 1)), keras.layers.Flatten(), keras.layers.Dense(2, activation)]
    )
    member.set_weights([np.float32([[-1, 1]]), np.zeros(2)])
    y = np.arange(400) % 2
    x = np.float32(np.random.default_rng(0).normal(2 * y - 1))[:, None, None]
    pool = mtd_tf.RandomSubsetVotingModel([member], 1).calibrated(x, y, benign=0, false_alarms=0.01)
    report = mtd_tf.audit(pool, x, y, epsilon=0.5, modality="signal", attacks=["noise"])
    holds = pool.member_labels(x - np.float32(y - 0.5)[:, None, None])[:, 0] == y
    assert (report.floors <= holds).all() and report.proved_accuracy > holds.mean() - 0.01
