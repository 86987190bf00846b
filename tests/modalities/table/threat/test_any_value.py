"""Audits with a known answer, where the worst row lies far from the training rows or where a formula fails."""

import keras
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

import mtd_tf
from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.modalities.catalog import MODALITIES
from mtd_tf.modalities.table import TABLE
from mtd_tf.threats.settings import ThreatSettings, overridden

Y = np.arange(20) % 2
X = pd.DataFrame({"a": (2 * Y - 1) * np.linspace(1, 2, 20), "b": np.linspace(0, 1, 20)}, dtype="float32")
COLUMNS = {name: X[name].to_numpy() for name in X}
ONLY_B = {"norm": "l0", "epsilon": 1, "columns": {"b": {}}}


def audit(model, threat=ONLY_B, x=X, y=Y, **options):
    return mtd_tf.audit(model, x, y, threat=threat, effort="quick", **options)


def linear(weight_of_b):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    model.set_weights([np.float32([[-2, 2], [-weight_of_b, weight_of_b]]), np.zeros(2, "float32")])
    return model


def test_a_network_falls_to_a_number_near_the_end_of_float32_and_nothing_is_proved():
    report = audit(linear(1e-36))
    assert report.worst_case_accuracy == 0 and not report.proved_accuracy
    assert np.isfinite(np.asarray(report.examples)).all()


def test_a_column_with_bounds_keeps_its_proof():
    report = audit(linear(1e-3), ONLY_B | {"columns": {"b": {"min": -9, "max": 9}}})
    assert report.proved_accuracy == 1


def test_an_integer_input_goes_to_the_end_of_its_type():
    given = {"a": keras.Input((1,), name="a"), "b": keras.Input((1,), dtype="int32", name="b")}
    model = keras.Model(
        given, linear(1e-8)(keras.ops.hstack([given["a"], keras.ops.cast(given["b"], "float32")]))
    )
    assert audit(model, x=X.assign(b=np.arange(20))).worst_case_accuracy == 0


@pytest.mark.parametrize(
    "is_fooled",
    [np.isnan, np.isposinf, lambda b: (b > -1e7) & (b < -1e6), lambda b: np.isfinite(b) & (b > 1e35)],
    ids=["gap", "infinity", "millions", "largest"],
)
def test_a_function_falls_to_the_one_odd_value_that_fools_it(is_fooled):
    report = audit(lambda rows: ((rows.a > 0) != is_fooled(rows.b)).to_numpy(int))
    assert report.worst_case_accuracy == 0


def test_what_a_model_or_its_baseline_refuses_does_not_stop_the_audit():
    """The scaler refuses infinities, and the tree the largest numbers once they are scaled."""
    tree = make_pipeline(StandardScaler(), DecisionTreeClassifier(random_state=0)).fit(X, Y)
    report = audit(tree, baseline=LogisticRegression().fit(X, Y))
    assert report.exhaustive and report.worst_case_accuracy == 1
    assert sorted(row.worst_case_accuracy for row in report.comparisons) == [0, 1]


def test_numbers_that_overflow_only_together_are_not_sent():
    def score(rows):
        return (rows.a + rows.b).to_numpy() * 1.5 + 0.25

    assert audit(score, {"norm": "l0", "epsilon": 2}).worst_case_accuracy == 0


def test_the_list_has_a_value_for_each_stretch_and_what_is_not_finite():
    threat, row = TABLE.threat(ThreatSettings(**ONLY_B), COLUMNS), inputs.take(COLUMNS, slice(1))
    cuts = np.float32([-1e20, 0.5, 1e20])
    listed = inputs.join([*threat.every_change(row, [cuts[:0], cuts]).batches])
    finite = listed["b"][np.isfinite(listed["b"])]
    assert sorted(np.searchsorted(cuts, finite, "right")) == [0, 1, 2, 3]
    assert {*map(str, listed["b"])} > {"nan", "inf", "-inf"}
    assert threat.allows(inputs.take(row, np.zeros(7, int)), listed).all()
    assert threat.every_change(row) is None


@pytest.mark.parametrize(
    ("stated", "allowed"),
    [
        ({}, [True, True, True, True]),
        ({"columns": {"b": {"direction": "up"}}}, [True, False, True, False]),
        ({"relations": ["b >= -9"]}, [True, False, False, False]),
    ],
)
def test_rules_and_relations_limit_any_value(stated, allowed):
    threat, x = TABLE.threat(ThreatSettings(**ONLY_B | stated), COLUMNS), inputs.take(COLUMNS, slice(4))
    assert threat.allows(x, x | {"b": np.float32([3e38, -3e38, np.inf, np.nan])}).tolist() == allowed


def test_the_rows_that_are_tried_on_a_pool_can_be_read_again():
    threat, rng = TABLE.threat(ThreatSettings(**ONLY_B), COLUMNS), np.random.default_rng(0)
    tried = threat.edits(COLUMNS, threat.sample(COLUMNS, rng), most=50, rng=rng)[0]
    np.testing.assert_equal(TABLE.reader.convert(tried).x["b"], tried["b"])


def flows(rate_at_zero):
    """Half of the rows last no time."""
    sent, duration = np.arange(900.0, 960), np.resize([0, 1, 0, 2, 0, 3], 60)
    rate = np.where(duration, sent / duration.clip(1), rate_at_zero(sent))
    return pd.DataFrame({"sent": sent, "duration": duration, "rate": rate})


@pytest.mark.parametrize(
    ("rate_at_zero", "is_exact"),
    [
        (lambda sent: -1, True),
        (lambda sent: np.where(sent % 3, 0, np.nan), True),
        (lambda sent: -sent, False),
    ],
    ids=["one filler", "a filler or a gap", "various numbers"],
)
def test_the_attacker_divides_by_zero_as_real_rows_do(rate_at_zero, is_exact):
    x = flows(rate_at_zero)
    threat = {
        "epsilon": 1,
        "columns": {"duration": {"direction": "down"}},
        "relations": ["rate == sent / duration"],
    }

    def model(rows):
        return (rows.rate.isna() | (rows.rate < 0)).to_numpy(int)

    report = audit(model, threat, x, model(x))
    assert not report.chances[x.duration > 0].any()
    assert report.exhaustive == is_exact


def test_a_result_that_float32_rounds_to_a_whole_number_is_allowed():
    x = {"a": np.float32([3, 16_000_001, 8]), "b": np.float32([1, 1, 3])}
    x["c"] = x["a"] / x["b"]
    threat = TABLE.threat(ThreatSettings(epsilon=1, relations=["c == a / b"]), x)
    moved = x | {"a": np.float32([15_999_999] * 3), "b": np.float32([3, 2, 3])}
    assert threat.allows(x, moved | {"c": moved["a"] / moved["b"]}).all()


def test_a_column_that_was_constant_in_training_counts_toward_the_limit():
    threat = TABLE.threat(ThreatSettings(epsilon=1, max_columns=1), COLUMNS | {"b": np.zeros(20, "float32")})
    row = {"a": np.float32([1]), "b": np.float32([5])}
    assert not threat.allows(row, {"a": np.float32([-1]), "b": np.float32([0])}).any()


@pytest.mark.parametrize(
    ("stated", "left"),
    [
        ({"norm": "l0", "epsilon": 1}, 1),
        ({"norm": "l0", "epsilon": 2, "max_columns": 2}, 0),
        ({"epsilon": 1, "max_columns": 1}, 1),
        ({"norm": "l2", "epsilon": 1.2}, 1),
        ({"norm": "l2", "epsilon": 1.5}, 0),
    ],
    ids=str,
)
def test_a_function_is_held_to_every_shared_budget(stated, left):
    """It takes two changed flags to turn the majority of three."""
    x = pd.DataFrame(dict.fromkeys("abc", Y))
    report = audit(lambda rows: (rows.sum(axis=1) > 1.5).to_numpy(int), stated, x)
    assert report.exhaustive and report.worst_case_accuracy == left


def test_a_function_of_images_is_held_to_a_few_pixels():
    x = np.full((20, 5, 5, 3), 100, np.uint8) + Y[:, None, None, None].astype(np.uint8)
    report = audit(lambda images: images.mean(axis=(1, 2, 3)) - 100.5, {"norm": "l0", "epsilon": 1}, x)
    assert (
        report.worst_case_accuracy == 0 and ((report.examples != x).any(axis=3).sum(axis=(1, 2)) == 1).all()
    )


@pytest.mark.parametrize(
    ("kind", "x", "stated", "message"),
    [
        ("table", COLUMNS, ONLY_B | {"epsilon": 2, "max_columns": 1}, "threat.max_columns is 1"),
        ("table", COLUMNS, {"edits": ["spacing"]}, "threat.edits is for text"),
        ("signal", np.zeros((2, 9), "float32"), {"norm": "l0"}, "is for images and tables"),
        ("signal", np.zeros((2, 9), "float32"), {"benign_attacks": False}, "benign_attacks is for tables"),
        ("text", np.array(["a b"], object), {"benign_attacks": True}, "benign_attacks is for tables"),
        ("image", np.zeros((2, 3, 8, 8), "uint8"), {"norm": "l0"}, "channels must be the last axis"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused(kind, x, stated, message):
    threat = ThreatSettings(**{"epsilon": 1} | stated)
    with pytest.raises(InputError, match=message):
        MODALITIES[kind].check_new_threat(threat)
        MODALITIES[kind].threat(threat, x)


def test_kinds_of_edit_are_refused_for_token_ids():
    layers = [
        keras.Input((4,), dtype="int32"),
        keras.layers.Embedding(9, 2),
        keras.layers.GlobalMaxPooling1D(),
    ]
    with pytest.raises(InputError, match=r"Remove threat\.edits"):
        audit(
            keras.Sequential(layers), {"epsilon": 1, "edits": ["spacing"]}, np.arange(80).reshape(20, 4) % 9
        )


def test_a_stated_l0_replaces_a_stored_limit_on_columns():
    stated = overridden({"epsilon": 0.05, "max_columns": 1}, {"norm": "l0", "epsilon": 2})
    assert TABLE.threat(ThreatSettings(**stated), COLUMNS).describe().startswith("set any 2 of")
