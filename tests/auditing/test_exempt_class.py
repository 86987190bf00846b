"""A common class that never attacks must neither flatter the headline nor sway the self-checks."""

from dataclasses import replace

import keras
import numpy as np
import pandas as pd
import pytest

import mtd_tf
from mtd_tf.attacks.base import EFFORTS
from mtd_tf.auditing import self_checks as checks
from mtd_tf.auditing.attacking import open_board
from mtd_tf.auditing.detection import DetectionSection
from mtd_tf.auditing.report import UNDEFENDED, Comparison
from mtd_tf.auditing.sections.next_step import _gained_nothing
from mtd_tf.measuring.settings import AuditSettings
from mtd_tf.runs.commands.rotate import _gated_figures
from mtd_tf.threats.settings import ThreatSettings
from tests.networks import linear, task_for, vote_by_brute_force

TEXTS = np.array(["see you at lunch"] * 90 + ["claim the prize"] * 10, object)
Y = np.repeat([0, 1], [90, 10])


def prize_detector():
    words = keras.layers.TextVectorization(vocabulary=["prize"], output_mode="multi_hot")
    model = keras.Sequential([keras.Input((1,), dtype="string"), words, keras.layers.Dense(2)])
    model.layers[-1].set_weights([np.array([[0, 0], [0, 2]]), np.array([1, 0])])
    return model


def test_the_headline_counts_only_the_inputs_that_attack():
    def label(texts):
        return np.array(["prize" in text for text in texts], int)

    threat = {"epsilon": 0, "edits": ["spacing", "append"]}
    report = mtd_tf.audit(label, TEXTS, Y, threat=threat, benign=0, effort="quick")
    assert (report.exempt, report.worst_case_accuracy) == ("0", 0)
    said = replace(report, status="ok").headline
    assert said.startswith("Broken: under attack only 0.0%")
    assert "0.0% raise a false alarm" in said and (report.samples, report.sampled) == (10, 100)
    assert report.figure() == 0 and not replace(report, status="ok").passes(0.5)


def test_an_unbounded_attack_is_not_blamed_for_the_texts_that_it_may_not_change():
    threat = ThreatSettings(epsilon=1, edits=["character", "append"])
    board = open_board(task_for(prize_detector(), (TEXTS, Y), threat, AuditSettings(benign="0")))
    assert board.best.may_change.sum() == 10
    assert checks._unbounded(board, EFFORTS["quick"])[0].passed


def test_a_pool_with_a_threshold_faces_appended_text_without_being_told_its_benign_class():
    pool = mtd_tf.RandomSubsetVotingModel([prize_detector()], k=1)
    pool = pool.calibrated(TEXTS, Y, benign=0, false_alarms=0.1)
    assert "append" in task_for(pool, (TEXTS, Y), ThreatSettings(epsilon=1), AuditSettings()).threat.kinds


def test_a_runs_pool_carries_its_benign_class():
    stored = {"name": "text", "settings": {}, "benign": "0"}
    pool = mtd_tf.RandomSubsetVotingModel([prize_detector()], k=1, modality=stored)
    threat = ThreatSettings(epsilon=0, edits=["append"])
    assert task_for(pool, (TEXTS, Y), threat, AuditSettings()).threat.exempt == 0


FRAUDS_ONLY = {"epsilon": 1, "columns": {"late": {}}, "benign_attacks": False}
SLOPES = np.array([0.2, 0.3, 0.4])


def payments():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"amount": rng.normal(size=140), "late": rng.uniform(0, 5, 140)}, dtype="float32")
    return x, (2 * x.amount + 0.3 * x.late > 2).to_numpy(int)


def test_every_figure_of_a_pool_counts_the_frauds_alone():
    x, y = payments()
    members = [linear(np.array([[0, 2], [0, slope]]), np.array([2.0, 0])) for slope in SLOPES]
    pool = mtd_tf.RandomSubsetVotingModel(members, 1).calibrated(x.to_numpy(), y, review=0.1)
    report = mtd_tf.audit(pool, x, y, benign=0, threat=FRAUDS_ONLY, effort="quick", all_k=True)
    frauds = x[y == 1]

    def chances(late, k):
        labels = 2 * frauds.amount.to_numpy()[:, None] + SLOPES * np.reshape(late, (-1, 1)) > 2
        return np.array([vote_by_brute_force(row.astype(int), 1, k) for row in labels])

    clean, worst = chances(frauds.late, 1).mean(), chances(x.late.min(), 1).mean()
    assert 0.3 < worst < clean < 1 and report.samples == len(frauds) == report.counted.sum()
    cleans = [
        report.clean_accuracy,
        report.metrics["clean"]["accuracy"],
        report.curve["points"][0]["accuracy"],
    ]
    cleans += [report.columns["clean_accuracy"], report.comparisons[-1].clean_accuracy]
    assert cleans == pytest.approx([clean] * 5)
    worsts = [report.worst_case_accuracy, report.resend["1"], report.by_knowledge["everything"]]
    worsts += [report.metrics["attacked"]["accuracy"], report.figure("macro-recall"), report.figure()]
    worsts += [[row for row in report.attacks if row.cumulative][-1].accuracy]
    worsts += [report.by_k[0].worst_case_accuracy, report.detection["detection_rate"]]
    assert worsts == pytest.approx([worst] * 9)
    assert report.resend["100"] == pytest.approx((chances(x.late.min(), 1) ** 100).mean())
    assert report.confidence_interval[0] < worst < report.confidence_interval[1] < worst + 0.15
    assert report.proved_accuracy == report.proof["resend"]["1"] == report.figure(proved=True) <= worst + 1e-9
    assert report.curve["samples"] == report.transfer["samples"] == len(frauds)
    assert report.review["clean_wrong_unflagged"] <= 1 - clean + 1e-9
    assert report.review["wrong_unflagged"] == pytest.approx(1 - worst, abs=0.15)
    assert f"{len(frauds)} test inputs that are not '0'" in " ".join(report.findings().text().split())


@pytest.mark.parametrize("least", [-9, -1])
def test_a_model_that_flags_most_harmless_rows_passes_no_gate(least):
    x, y = payments()

    def flags(rows):
        return (rows["amount"] > least).to_numpy(int)

    report = mtd_tf.audit(flags, x, y, benign=0, threat=FRAUDS_ONLY, effort="quick")
    alarms = flags(x[y == 0]).mean()
    assert report.worst_case_accuracy == 1 and report.to_dict()["false_alarm_rate"] == pytest.approx(alarms)
    assert not report.is_useful and report.status == "inconclusive" and "false alarm" in report.headline
    assert min(_gated_figures(report, by_class=True, left_out=[]).values()) == pytest.approx(1 - alarms)


def test_a_sample_with_nothing_to_attack_is_refused():
    x, y = payments()
    with pytest.raises(mtd_tf.InputError, match="nothing to attack"):
        mtd_tf.audit(
            lambda rows: np.zeros(len(rows), int), x[y == 0], y[y == 0], benign=0, threat=FRAUDS_ONLY
        )


@pytest.fixture(scope="module")
def everyone_attacks():
    def label(texts):
        return np.array(["prize" in text for text in texts], int)

    report = mtd_tf.audit(
        label, TEXTS, Y, threat={"epsilon": 0, "edits": ["spacing"]}, benign=0, effort="quick"
    )
    return replace(report, status="ok")


def test_harmless_inputs_that_hold_do_not_hide_a_detector_that_catches_nothing(everyone_attacks):
    assert (everyone_attacks.exempt, everyone_attacks.worst_case_accuracy) == (None, 0.9)
    assert everyone_attacks.headline.startswith("Weak")
    assert "100.0% are detected, and 0.0% when they try to pass" in everyone_attacks.headline


@pytest.mark.parametrize(("rate", "is_said"), [(0.1, True), (0.06, False)])
def test_false_alarms_far_above_the_aim_get_a_remedy(everyone_attacks, rate, is_said):
    report = replace(everyone_attacks, false_alarm_rate=rate, served={"decision.false_alarms": 0.05})
    assert bool(DetectionSection(None).sentences(report)) == is_said


@pytest.mark.parametrize(("clean", "worst", "is_said"), [(1, 0.9, True), (0.95, 0.9, False), (1, 0.8, False)])
def test_a_defense_that_only_costs_accuracy_is_advised_against(everyone_attacks, clean, worst, is_said):
    plain = Comparison(UNDEFENDED, 1, clean, worst, {}, 1)
    assert _gained_nothing(replace(everyone_attacks, clean_accuracy=0.95, comparisons=[plain])) == is_said
