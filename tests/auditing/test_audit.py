import json

import keras
import numpy as np
import pytest
from sklearn import metrics as sk

import mtd_tf
from mtd_tf import InputError
from mtd_tf.auditing import metrics
from tests.networks import exact_accuracy


@pytest.fixture(scope="module")
def audited(plain_members, digits):
    model, (x, y) = mtd_tf.RandomSubsetVotingModel(plain_members, 3), digits[1]
    options = {"effort": "quick", "samples": 90, "all_k": True, "benign": 0, "undefended": plain_members[0]}
    return model, mtd_tf.audit(model, x, y, epsilon=0.1, **options)


def test_the_worst_case_is_what_the_examples_really_do(audited):
    model, report = audited
    chances = exact_accuracy(model, report.examples, report.y)
    assert np.abs(report.examples.astype(int) - report.x).max() == 25
    assert report.status == "ok"
    assert report.clean_accuracy == pytest.approx(exact_accuracy(model, report.x, report.y).mean())
    assert 0.05 < report.worst_case_accuracy == pytest.approx(chances.mean())
    assert report.resend == pytest.approx({str(n): (chances**n).mean() for n in (1, 10, 100)})
    assert report.confidence_interval[0] < report.worst_case_accuracy < report.confidence_interval[1]


def test_more_knowledge_never_leaves_more(audited):
    report = audited[1]
    left = [row.accuracy for row in report.attacks if row.cumulative]
    assert left == sorted(left, reverse=True)
    assert left[-1] == report.worst_case_accuracy == report.by_knowledge["everything"]
    assert report.by_knowledge["queries"] > report.worst_case_accuracy
    curve = [point["accuracy"] for point in report.curve["points"]]
    assert curve == sorted(curve, reverse=True)


def test_what_cannot_run_has_no_figure(audited):
    report = audited[1]
    assert "no training data" in report.not_run["transfer"]
    assert report.by_knowledge["data"] is None
    assert "transfer" not in [row.name for row in report.attacks]


def test_every_other_k_is_attacked_at_least_as_hard_as_by_the_pools_examples(audited):
    model, report = audited
    assert [row.k for row in report.by_k] == [1, 2, 3, 4, 5]
    for row in report.by_k:
        other = mtd_tf.RandomSubsetVotingModel(model.members, row.k)
        assert row.worst_case_accuracy <= exact_accuracy(other, report.examples, report.y).mean() + 1e-9
        assert (row.k + 1) // 2 <= row.members_run <= row.k
    assert len(report.comparisons) == 5


def test_detection_is_attacked_toward_the_benign_class(audited):
    model, report = audited
    attacks = report.y != 0
    by_accuracys_examples = (
        1 - exact_accuracy(model, report.examples[attacks], np.zeros(attacks.sum(), int)).mean()
    )
    assert report.detection["detection_rate"] <= by_accuracys_examples
    assert report.figure("detection-rate") < report.detection["clean_detection_rate"]


def test_the_saved_report_stands_alone_and_keeps_text_as_text(plain_members, digits, tmp_path):
    names = [f"<script>{place}</script>$x^$" for place in range(10)]
    report = mtd_tf.audit(
        plain_members[0], *digits[1], epsilon=0.3, attacks=["pgd"], samples=30, class_names=names
    )
    report.save(tmp_path)
    page, saved = (tmp_path / "report.html").read_text(), json.loads((tmp_path / "report.json").read_text())
    assert "<script" not in page and "&lt;script&gt;" in page and "http" not in page.replace("http-equiv", "")
    assert {
        "clean_accuracy",
        "worst_case_accuracy",
        "samples",
        "epsilon",
        "status",
        "resend",
        "per_class",
    } <= set(saved)
    assert saved["attacks"][0]["knowledge"] == "everything"


def test_a_chosen_attack_alone_never_passes_for_an_audit(plain_members, digits):
    report = mtd_tf.audit(plain_members[0], *digits[1], epsilon=0.1, attacks=["noise"])
    assert report.worst_case_accuracy > 0.8
    assert report.status == "inconclusive" and not report.passes(0.1)


def test_attacks_beyond_the_budget_count_only_inside_it(plain_members, digits):
    report = mtd_tf.audit(plain_members[0], *digits[1], epsilon="2/255", attacks=["jsma"], samples=40)
    assert report.attacks[0].accuracy < 0.5 and report.attacks[0].distortion["linf"] > 0.5
    assert report.worst_case_accuracy == report.clean_accuracy


def test_a_keyed_pool_falls_and_is_met_with_the_attackers_own_keys(keyed_members, digits):
    model = mtd_tf.RandomSubsetVotingModel(keyed_members, 1)
    report = mtd_tf.audit(model, *digits[1], epsilon=0.3, effort="quick", samples=40, train=digits[0])
    assert report.keyed and report.worst_case_accuracy < 0.01
    assert {"transfer", "transfer-own-keys"} <= {row.name for row in report.attacks}


def test_a_constant_answer_is_not_called_robust(digits):
    model = keras.Sequential(
        [keras.Input((8, 8, 1)), keras.layers.Flatten(), keras.layers.Dense(10, kernel_initializer="zeros")]
    )
    report = mtd_tf.audit(model, *digits[1], epsilon=0.1, effort="quick", samples=40)
    assert report.escalated and report.status == "inconclusive"
    assert not report.checks[0].passed and not report.passes(0)


def test_the_metrics_equal_scikit_learns():
    y, answers = np.random.default_rng(0).integers(4, size=(2, 200))
    found = metrics.summary(metrics.confusion(np.eye(4)[answers], y), "abcd")
    precision, recall, f1, _ = sk.precision_recall_fscore_support(y, answers, average="macro")
    errors = [
        score(y, answers)
        for score in (sk.mean_absolute_error, sk.mean_squared_error, sk.root_mean_squared_error)
    ]
    assert list(found.values()) == pytest.approx(
        [sk.accuracy_score(y, answers), precision, recall, f1, *errors]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give an epsilon"),
        ({"epsilon": 8}, "write 8/255"),
        ({"epsilon": 0.001}, "less than one pixel level"),
        ({"epsilon": -1}, "greater than 0"),
        ({"epsilon": 0.1, "effort": "hard"}, "quick"),
        ({"epsilon": 0.1, "attacks": ["pdg"]}, "Did you mean 'pgd'"),
        ({"threat": {"epsilon": 0.1, "columns": {"a": {}}}}, "is for tables"),
    ],
)
def test_bad_options_are_named(plain_members, digits, options, message):
    with pytest.raises(InputError, match=message):
        mtd_tf.audit(plain_members[0], *digits[1], **options)
