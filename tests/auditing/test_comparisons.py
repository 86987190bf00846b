"""Compared models get the same false alarms and the same attacks, and the verdict says which is better."""

from dataclasses import replace
from types import SimpleNamespace

import keras
import numpy as np
import pytest

import mtd_tf
from mtd_tf.auditing.report import UNDEFENDED, Comparison
from mtd_tf.auditing.sections.comparisons import _tables, _with_passes
from mtd_tf.defense.masks import behind_masks
from mtd_tf.defense.member import build_member
from mtd_tf.modalities.image import IMAGE
from tests.networks import linear

EPSILON = 0.25
Y = np.arange(160) % 2
X = (np.random.default_rng(0).normal(size=(160, 2)) + np.outer(Y, [2.5, 1])).astype("float32")
WEAK, STRONG = np.array([0.3, 1.0]), np.array([1.0, 0.3])


def detector(weights, threshold):
    return linear(np.c_[np.zeros(2), weights], np.array([threshold, 0.0]))


def caught(weights, alarms, epsilon):
    """What a linear score catches at the threshold that `alarms` benign rows pass, midway to the next."""
    scores = X @ weights
    threshold = np.sort(scores[Y == 0])[::-1][alarms - 1 : alarms + 1].mean()
    return (scores[Y == 1] - epsilon * np.abs(weights).sum() > threshold).mean()


def audit(model, **options):
    return mtd_tf.audit(model, X, Y, epsilon=EPSILON, modality="signal", benign=0, effort="quick", **options)


@pytest.fixture(scope="module")
def report():
    """At its own threshold the undefended model catches almost nothing, and so would look the worse one."""

    def labels(rows):
        return (np.reshape(rows, (-1, 2)) @ STRONG > 0).astype(int)

    return audit(detector(WEAK, 1.2), undefended=detector(STRONG, 5.0), baseline=labels)


def test_a_compared_detector_is_attacked_at_equal_false_alarms(report):
    alarms = int((X[Y == 0] @ WEAK > 1.2).sum())
    plain, own = (row.detection for row in report.comparisons[1:])
    assert plain["equal_false_alarms"]
    assert plain["false_alarm_rate"] == own["false_alarm_rate"] == pytest.approx(alarms / 80)
    assert plain["clean_detection_rate"] == pytest.approx(caught(STRONG, alarms, 0))
    assert plain["detection_rate"] == pytest.approx(caught(STRONG, alarms, EPSILON))
    assert own["detection_rate"] == report.figure("detection-rate")


def test_a_model_that_gives_only_labels_shows_its_own_false_alarms(report):
    found = report.comparisons[0].detection
    assert not found["equal_false_alarms"]
    assert found["false_alarm_rate"] == pytest.approx((X[Y == 0] @ STRONG > 0).mean())
    for text in (" ".join(report.findings().text().split()), report.findings().html()):
        assert "your model cannot be moved" in text and "its own: " in text


def test_a_detectors_summary_is_short_and_keeps_every_doubt(report):
    points = report.findings().points
    starts = ["The attacker may", "Without attack", "The proof and"]
    assert "when they try to pass" in report.headline
    assert [point[: len(start)] for point, start in zip(points, starts, strict=True)] == starts
    assert replace(report, doubts=["One.", "Two."]).findings().points == ["One.", "Two.", *points]
    assert "Without attack the AUC" in " ".join(report.findings().text().split())


@pytest.mark.parametrize(("repeated", "is_in_summary"), [(2, False), (40, True)])
def test_repeats_of_training_rows_are_always_told_and_many_in_the_summary(report, repeated, is_in_summary):
    held_out = {"method": "drawn", "rows": 160, "also_in_training": repeated, "may_be_known": False}
    findings, said = replace(report, held_out=held_out).findings(), f"{repeated} of the 160 also occur"
    assert findings.text().count(said) == 1 and (said in " ".join(findings.points)) == is_in_summary


def test_a_baseline_with_scores_is_moved_too():
    def scores(rows):
        return 1 / (1 + np.exp(5.0 - np.reshape(rows, (-1, 2)) @ STRONG))

    alarms = int((X[Y == 0] @ WEAK > 1.2).sum())
    found = audit(detector(WEAK, 1.2), baseline=scores).comparisons[0].detection
    assert found["false_alarm_rate"] == pytest.approx(alarms / 80)
    assert found["detection_rate"] == pytest.approx(caught(STRONG, alarms, EPSILON))


def test_the_verdict_says_when_the_defense_makes_it_worse(report):
    assert "worse under attack than the undefended one, which detects" in report.headline
    plain, own = report.comparisons[1:]
    assert "worse" not in replace(report, comparisons=[replace(own, name=plain.name)]).headline
    as_classifiers = [replace(row, detection=None) for row in (plain, own)]
    assert "undefended one, which keeps" in replace(report, comparisons=as_classifiers).headline


def test_the_number_of_queries_stands_beside_the_attacker_who_sends_them(report):
    sent = sum(row.queries for row in report.attacks if row.name in ("label-only", "square"))
    assert report.to_dict()["queries"] == sent == 201
    for text in (report.findings().text(), report.findings().html()):
        assert "can query (up to 201 queries an input)" in text


def test_a_masked_member_costs_a_pass_for_each_mask(report):
    encoder = IMAGE.builder.encoder(np.zeros((2, 4, 4, 1), np.uint8), np.arange(2), keyed=False, shared=False)
    plain = build_member(encoder, keras.layers.Flatten(), 2, "plain")
    pool = mtd_tf.RandomSubsetVotingModel([behind_masks(plain, 1, 4) for _ in range(3)], k=2)
    subject = SimpleNamespace(network=pool)
    task = SimpleNamespace(baselines={}, subject=subject, undefended=plain, undefended_name=UNDEFENDED)
    ks = {UNDEFENDED: 1, "best single member": 1, "this pool": 2}
    rows = [_with_passes(Comparison(name, k, 1, 1, report.resend, k), task) for name, k in ks.items()]
    assert [row.least_passes for row in rows] == [None, 4, 8]
    for table in _tables(report, rows):
        assert [row[-1] for row in (table.header, *table.rows)] == [
            "network passes",
            "1",
            "4 or more",
            "8 or more",
        ]
