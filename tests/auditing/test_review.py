"""Linear members on two values, so that every allowed input can be tried."""

from itertools import product

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

import mtd_tf
from mtd_tf.core.confusion import beats_majority
from mtd_tf.defense.calibration import Threshold
from mtd_tf.defense.vote_rule import leads
from tests.networks import linear, read
from tests.shortcuts import without_comparisons

EPSILON = 0.04


@pytest.fixture(scope="module")
def audited():
    rng = np.random.default_rng(0)
    corners = np.array([[1, 0], [-0.5, 0.87], [-0.5, -0.87]])
    y = rng.integers(3, size=450)
    x = np.float32(0.5 + 0.1 * corners[y] + 0.045 * rng.standard_normal((450, 2)))
    kernels = [scale * (corners.T + 0.2 * rng.standard_normal((2, 3))) for scale in (1, 10, 100, 30)]
    model = mtd_tf.RandomSubsetVotingModel([linear(own, -0.5 * own.sum(axis=0)) for own in kernels], 3)
    model = model.calibrated(x[:300], y[:300], benign=0, false_alarms=0.02, review=0.2)
    threat = {"epsilon": EPSILON, "range": (0, 1)}
    with without_comparisons():
        report = mtd_tf.audit(model, x[300:], y[300:], threat=threat, effort="quick")
    moves = np.float32([*product(np.linspace(-EPSILON, EPSILON, 21), repeat=2)])
    allowed = (report.x[:, None] + moves).reshape(-1, 2)
    return model, report, read(model._decision, np.stack([member(allowed) for member in model.members]))


def test_wrong_and_unflagged_is_what_trying_every_allowed_input_finds(audited):
    model, report, logits = audited
    odds = model.rule.unflagged_odds(logits.argmax(axis=-1).T, leads(logits)).reshape(report.samples, -1, 3)
    worst = (odds * (np.arange(3) != report.y[:, None, None])).sum(axis=2).max(axis=1)
    assert 0.05 < worst.mean() < 1 - report.worst_case_accuracy - 0.05
    assert report.review["wrong_unflagged"] == pytest.approx(worst.mean(), abs=0.01)
    assert report.review["resend"]["100"] == pytest.approx((worst > 0).mean(), abs=0.015)


def test_one_network_is_attacked_at_the_margin_that_flags_the_same_share(audited):
    model, report, logits = audited
    names = [member.name for member in model.members]
    clean = read(model._decision, np.stack([member(report.x) for member in model.members]))
    assert [len(row["members"]) for row in report.review["one_network"]] == [3, 1]
    for row in report.review["one_network"]:
        assert row["clean_rate"] == pytest.approx(report.review["clean_rate"], abs=1 / report.samples)
        places, flagged = [*map(names.index, row["members"])], round(row["clean_rate"] * report.samples)
        margin = np.sort(leads(clean[places].mean(axis=0)).max(axis=1))[flagged - 1 : flagged + 1].mean()
        passes = leads(logits[places].mean(axis=0)).reshape(report.samples, -1, 3) >= margin
        is_fooled = (passes & (np.arange(3) != report.y[:, None, None])).any(axis=(1, 2))
        assert row["wrong_unflagged"] == pytest.approx(is_fooled.mean(), abs=0.01)
    assert report.review["one_network"][0]["cost"] == 1


def test_detection_is_attacked_at_the_threshold_and_ranked_by_the_served_score(audited):
    model, report, logits = audited
    is_harmful, labels = report.y != 0, logits.argmax(axis=-1).T
    passes = model.rule.chance(labels, np.zeros(len(labels), int)).reshape(report.samples, -1).max(axis=1)
    assert report.detection["detection_rate"] == pytest.approx(1 - passes[is_harmful].mean(), abs=0.01)
    scores = 1 - model.decide(report.x).scores.numpy()[:, 0]
    assert report.detection["auc"] == pytest.approx(roc_auc_score(is_harmful, scores), abs=0.01)
    precision = average_precision_score(is_harmful, scores)
    assert report.detection["average_precision"] == pytest.approx(precision, abs=0.01)


def test_the_curve_is_attacked_at_stricter_thresholds_too(audited):
    model, report, logits = audited
    clean = read(model._decision, np.stack([member(report.x[report.y == 0]) for member in model.members]))
    threshold, curve = Threshold(clean, 0, model.rule), report.detection["curve"]
    alarms = threshold.rows // 8
    point = min(curve, key=lambda point: abs(point["false_alarm_rate"] - threshold.false_alarms(alarms)))
    alarms = min(
        range(threshold.rows), key=lambda n: abs(threshold.false_alarms(n) - point["false_alarm_rate"])
    )
    caught = threshold.alarm_rate(logits, alarms).reshape(report.samples, -1).min(axis=1)[report.y != 0]
    assert caught.mean() < point["clean"] - 0.02
    assert point["attacked"] == pytest.approx(caught.mean(), abs=0.015)


def test_the_page_and_the_summary_show_the_flag_and_the_curve(audited, tmp_path):
    report = audited[1]
    report.save(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "Detection against false alarms" in page
    for shown in (page, " ".join(report.findings().text().split())):
        assert all(words in shown for words in ("wrong and unflagged", "3 members merged", "AUC"))


def test_a_detector_of_a_rare_class_is_useful_though_less_accurate_than_the_majority():
    assert beats_majority(np.array([[9880, 100], [2, 18]]))
    assert not beats_majority(np.array([[9880, 100], [19.8, 0.2]]))
