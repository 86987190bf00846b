import json
import re
from dataclasses import replace
from itertools import product

import keras
import numpy as np
import pytest
from sklearn import metrics as sk

import mtd_tf
from mtd_tf import InputError
from mtd_tf.attacks.catalog import all_attacks
from mtd_tf.auditing.sections.attack_names import meaning
from mtd_tf.core.confusion import beats_majority, confusion, rare_classes
from mtd_tf.measuring import metrics
from tests.networks import (
    exact_accuracy,
    linear,
    linear_on_images,
    linear_weights,
    linear_worst_case,
    vote_by_brute_force,
)
from tests.shortcuts import briefly


@pytest.fixture(scope="module")
def audited(plain_members, digits):
    model, (x, y) = mtd_tf.RandomSubsetVotingModel(plain_members, 3), digits[1]
    options = {"effort": "quick", "samples": 50, "all_k": True, "benign": 0, "undefended": plain_members[0]}
    with briefly():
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


def test_the_figures_by_class_are_those_of_the_examples(audited):
    model, report = audited
    chances = exact_accuracy(model, report.examples, report.y)
    recalls = [chances[report.y == label].mean() for label in range(10)]
    assert report.figure("macro-recall") == pytest.approx(np.mean(recalls))


def test_the_last_attack_leaves_the_worst_case_and_queries_alone_leave_more(audited):
    report = audited[1]
    last = [row for row in report.attacks if row.cumulative][-1]
    assert last.accuracy == report.worst_case_accuracy == report.by_knowledge["everything"]
    assert report.by_knowledge["queries"] > report.worst_case_accuracy


@pytest.fixture(scope="module")
def linear_audit(digits):
    weights, (x, y) = linear_weights(*digits[0]), digits[1]
    return weights, mtd_tf.audit(linear_on_images(*weights), x[:24], y[:24], epsilon="32/255", effort="quick")


def test_a_linear_model_gets_its_exact_worst_case_at_every_budget(linear_audit):
    weights, report = linear_audit
    curve = {round(255 * point["epsilon"]): point["accuracy"] for point in report.curve["points"]}
    exact = {
        levels: linear_worst_case(*weights, report.x, report.y, levels) for levels in (0, 8, 16, 32, 48, 64)
    }
    assert len(set(exact.values())) >= 4
    assert curve == pytest.approx(exact)
    assert report.worst_case_accuracy == pytest.approx(exact[32])


def test_the_gate_opens_up_to_the_exact_worst_case_and_only_without_doubts(linear_audit):
    weights, report = linear_audit
    exact = linear_worst_case(*weights, report.x, report.y, 32)
    assert report.passes(exact - 0.001) and not report.passes(exact + 0.001)
    assert not replace(report, status="inconclusive").passes(0)


def test_the_gate_counts_every_attempt(audited):
    model, report = audited
    left = (exact_accuracy(model, report.examples, report.y) ** 100).mean()
    assert report.passes(left + 0.001) and report.passes(left - 0.001, attempts=100)
    assert not report.passes(left + 0.001, attempts=100)


def test_a_mean_over_classes_never_passes_if_the_sample_misses_one(linear_audit, digits):
    model = linear_on_images(*linear_audit[0])
    report = replace(mtd_tf.audit(model, *digits[1], epsilon=0.1, attacks=["noise"], samples=5), status="ok")
    assert report.passes(0) and not report.passes(0, "macro-recall")


def test_a_class_of_seven_rows_sets_no_gate_and_the_report_says_so():
    y = np.repeat([0, 1, 2], [60, 60, 7])
    x, never_2 = np.eye(3, dtype="float32")[y], linear(np.diag([1.0, 1, 0]), np.array([0.1, 0, 0]))
    report = mtd_tf.audit(never_2, x, y, epsilon=0.1, modality="signal", effort="quick")
    assert report.rare_classes == ["2"] and report.per_class["2"]["worst_case_recall"] == 0
    assert report.passes(1, "macro-recall") and report.passes(1, "macro-recall", proved=True)
    assert report.figure("macro-f1") == pytest.approx((120 / 127 + 1) / 2)
    assert report.worst_case_accuracy == pytest.approx(120 / 127)
    assert any(
        "leave out" in line and "'2', which keeps 0.0% of its 7" in line for line in report.findings().points
    )


@pytest.mark.parametrize(
    ("support", "exempt", "rare"),
    [
        ([44259, 1837, 3221, 388, 7], None, [4]),
        ([980, 7], None, []),
        ([980, 7], 0, []),
        ([980, 7, 7], 0, []),
        ([980, 90, 7], 0, [2]),
        ([27, 31, 25, 0, 33], None, []),
    ],
)
def test_only_classes_that_are_small_beside_the_others_are_rare(support, exempt, rare):
    assert rare_classes(np.array(support), exempt) == rare


def test_a_lucky_rare_class_does_not_make_a_constant_model_useful():
    assert not beats_majority(np.array([[500.0, 0, 0], [400, 0, 0], [4, 0, 3]]))
    assert beats_majority(np.array([[450.0, 50, 0], [5, 45, 0], [7, 0, 0]]))


@pytest.mark.usefixtures("no_comparisons")
def test_a_pool_gets_the_worst_case_of_a_search_through_every_allowed_input():
    """Inputs of two whole numbers, which may each move by 3."""
    rng = np.random.default_rng(0)
    angles = 2 * np.pi * np.arange(3) / 3
    truth = np.stack([np.cos(angles), np.sin(angles)])
    kernels = truth + 0.35 * rng.standard_normal((5, 2, 3))
    biases = rng.standard_normal((5, 3)) - 128 * kernels.sum(axis=1)
    members = [
        linear(kernel, bias, keras.layers.Rescaling(1.0), dtype="uint8")
        for kernel, bias in zip(kernels, biases, strict=True)
    ]
    x = rng.integers(113, 144, (40, 2))
    y = np.argmax((x - 128) @ truth, axis=1)

    def chance(point, answer):
        return vote_by_brute_force(np.argmax(point @ kernels + biases, axis=1), answer, 3)

    moves = list(product(range(-3, 4), repeat=2))
    exact = np.array([min(chance(x[row] + move, y[row]) for move in moves) for row in range(len(x))])
    model = mtd_tf.RandomSubsetVotingModel(members, 3)
    report = mtd_tf.audit(model, x.astype(np.uint8), y, epsilon="3/255", effort="quick", modality="image")
    assert 0 == exact.min() < exact[exact < 1].max() < exact.max() == 1
    assert report.chances == pytest.approx(exact)


@pytest.mark.parametrize("fault", ["a failed self-check", "proposals outside the threat"])
@pytest.mark.usefixtures("brief_audits")
def test_a_fault_of_the_attacks_leaves_the_audit_inconclusive(fault, linear_audit, monkeypatch):
    weights, sound = linear_audit
    if fault == "a failed self-check":
        monkeypatch.setattr("mtd_tf.auditing.self_checks._MOST_UNBOUNDED_ACCURACY", -1)
        monkeypatch.setattr("mtd_tf.auditing.proving._obstacle", lambda target: "it is switched off")
    else:
        monkeypatch.setattr(
            "mtd_tf.attacks.query.random_search.Noise.propose", lambda self, target, batch, rng: ~batch.x
        )
    report = mtd_tf.audit(linear_on_images(*weights), sound.x, sound.y, epsilon="32/255", effort="quick")
    assert (sound.status, report.status) == ("ok", "inconclusive")
    assert report.worst_case_accuracy == sound.worst_case_accuracy


@pytest.mark.usefixtures("brief_audits")
def test_a_figure_that_meets_its_proof_needs_no_self_check(linear_audit, monkeypatch):
    weights, sound = linear_audit
    monkeypatch.setattr("mtd_tf.auditing.self_checks._MOST_UNBOUNDED_ACCURACY", -1)
    report = mtd_tf.audit(linear_on_images(*weights), sound.x, sound.y, epsilon="32/255", effort="quick")
    assert not all(check.passed for check in report.checks)
    assert report.status == "ok" and report.proved_accuracy == report.worst_case_accuracy > 0.1


@pytest.mark.usefixtures("blank_charts")
def test_the_page_leaves_out_what_does_not_apply_and_explains_the_rest(linear_audit):
    page = linear_audit[1].findings().html()
    assert [words for words in ("100 attempts", "keys", "RMSE", "sent twice") if words in page] == []
    assert "by up to 32/255 of" in page and "gradient steps that tune their own size" in page
    assert re.search(r"an? \d, read as \d<", page)


def test_every_built_in_attack_is_explained():
    built_in = [kind.name for kind in all_attacks().values() if kind.__module__.startswith("mtd_tf.")]
    assert len({meaning(f"{name}-10 (escalated)") for name in built_in} - {""}) == len(built_in)


@pytest.mark.parametrize(
    ("left", "codes", "words"),
    [
        (0.3, [], "Do not rely on this model"),
        (0.3, ["only_queries"], "Do not rely on this model"),
        (0.9, ["only_queries"], "audit its file"),
        (0.9, ["only_chosen_attacks"], "Run the whole audit"),
        (0.9, [], "--effort standard"),
    ],
)
def test_the_next_step_follows_from_the_verdict(linear_audit, left, codes, words):
    sound = linear_audit[1]
    report = replace(
        sound,
        clean_accuracy=1.0,
        worst_case_accuracy=left,
        metrics={"clean": sound.metrics["clean"], "attacked": sound.metrics["clean"]},
        status="inconclusive" if codes else "ok",
        doubt_codes=codes,
        proof=None,
        not_run={"proofs": "it is switched off"},
    )
    assert words in " ".join(report.findings().text().split("\n\n")[1].split())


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
    assert all(row.detection["equal_false_alarms"] for row in report.comparisons)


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


@pytest.mark.usefixtures("no_comparisons", "brief_audits")
def test_a_keyed_pool_falls_and_is_met_with_the_attackers_own_keys(keyed_members, digits):
    model = mtd_tf.RandomSubsetVotingModel(keyed_members, 1)
    report = mtd_tf.audit(model, *digits[1], epsilon=0.3, effort="quick", samples=16, train=digits[0])
    assert report.keyed and report.worst_case_accuracy < 0.01
    assert {"transfer", "transfer-own-keys"} <= {row.name for row in report.attacks}


@pytest.mark.usefixtures("brief_audits")
def test_a_constant_answer_is_not_called_robust(digits):
    model = keras.Sequential(
        [keras.Input((8, 8, 1)), keras.layers.Flatten(), keras.layers.Dense(10, kernel_initializer="zeros")]
    )
    report = mtd_tf.audit(model, *digits[1], epsilon=0.1, effort="quick", samples=20)
    assert report.escalated and report.status == "inconclusive"
    assert not report.checks[0].passed and not report.passes(0)


def test_the_metrics_equal_scikit_learns():
    y, answers = np.random.default_rng(0).integers(4, size=(2, 200))
    found = metrics.summary(confusion(np.eye(4)[answers], y), "abcd")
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
        ({"epsilon": -1}, "greater than or equal to 0"),
        ({"epsilon": 0}, "greater than 0"),
        ({"epsilon": 0.1, "effort": "hard"}, "quick"),
        ({"epsilon": 0.1, "attacks": ["pdg"]}, "Did you mean 'pgd'"),
        ({"threat": {"epsilon": 0.1, "columns": {"a": {}}}}, "is for tables"),
    ],
)
def test_bad_options_are_named(plain_members, digits, options, message):
    with pytest.raises(InputError, match=message):
        mtd_tf.audit(plain_members[0], *digits[1], **options)
