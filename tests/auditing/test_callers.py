import base64
import re

import numpy as np
import pytest

import mtd_tf
from benchmarks.callers import accuracies
from mtd_tf.attacks.target import Target
from mtd_tf.auditing.sections.callers import times_more_queries
from mtd_tf.modalities.image.threat import PixelThreat


def test_label_only_leaves_no_more_than_plain_averaging(plain_members, digits):
    x, y = (part[:150] for part in digits[1])
    pool = Target.of(mtd_tf.RandomSubsetVotingModel(plain_members, 1), PixelThreat(0.1), x)
    for target in (pool, pool.only([0])):
        left = accuracies(target, x, y, 150, ["averaging"])
        assert left["label-only"] <= left["averaging"] < left["clean"]


@pytest.mark.parametrize(("inputs", "times"), [(200, 10), (4, 1)])
def test_a_slower_fall_counts_only_beyond_noise(inputs, times):
    spent, is_hard = np.array([0, 10, 100, 1000]), np.arange(inputs) % 2
    pool, other = (1.0 * (spent[:, None] < np.where(is_hard, fall, 10)) for fall in (1000, 100))
    assert times_more_queries(pool, other, spent.tolist()) == times
    assert times_more_queries(other, pool, spent.tolist()) == 1


@pytest.mark.usefixtures("brief_audits")
def test_what_a_caller_finds_counts_in_the_report(plain_members, digits):
    pool = mtd_tf.RandomSubsetVotingModel(plain_members[:2], 1)
    report = mtd_tf.audit(pool, *digits[1], epsilon=0.1, effort="quick", samples=30, queries=120)
    found = report.to_dict()["callers"]
    curve = found["accuracy"]["this pool"]
    assert [*found["accuracy"]] == ["this pool", "full vote", "one network"]
    assert found["queries"][-1] == 120
    assert report.worst_case_accuracy <= report.by_knowledge["queries"] <= curve[-1] < curve[0]
    assert curve[0] == pytest.approx(report.clean_accuracy)
    assert (np.array(found["never_wrong"]["this pool"]) <= curve).all()
    page = report.findings().html()
    charts = b"".join(map(base64.b64decode, re.findall(r'svg\+xml;base64,([^"]+)', page)))
    assert "Against a caller" in page and b"queries for each input" in charts and b"mathdefault" not in charts


def test_noise_on_the_scores_does_not_hide_a_linear_model():
    rng = np.random.default_rng(0)
    weights, x = rng.choice([-1.0, 1.0], 40), rng.normal(0, 0.3, (40, 40)).astype(np.float32)

    def noisy(rows):
        return 1 / (1 + np.exp(rng.normal(0, 0.2, len(rows)) - np.asarray(rows) @ weights / 4))

    y = (x @ weights > 0).astype(int)
    report = mtd_tf.audit(noisy, x, y, epsilon=0.25, effort="quick", modality="signal")
    assert np.abs(x @ weights).max() < 0.25 * 40 - 2  # So every input can be moved well past the boundary.
    assert next(row.accuracy for row in report.attacks if row.name == "averaged-scores") < 0.05


def test_more_queries_on_a_black_box_add_to_its_summary():
    x = np.random.default_rng(0).normal(size=(30, 6)).astype(np.float32)

    def model(rows):
        return (np.asarray(rows).sum(axis=1) > 0).astype(int)

    report = mtd_tf.audit(model, x, model(x), epsilon=0.2, effort="quick", modality="signal", queries=50)
    text = " ".join(report.findings().text().split())
    assert "A caller with 50 queries" in text
    assert "can query" in text
    assert report.by_knowledge["queries"] == report.worst_case_accuracy
