"""Budgets that columns share, and relations between them, against oracles written by hand."""

from itertools import product

import keras
import numpy as np
import pandas as pd
import pytest

import mtd_tf
from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.modalities.table import TABLE
from mtd_tf.threats.settings import ThreatSettings

RELATIONS = ["a + 2 * b <= `c (all)` + 6", "a > 0 implies d > 0", "ratio == a / (b + 1)"]
FREE = ["a", "b", "c (all)", "d"]


def every_valid_row():
    rows = pd.DataFrame(product(range(6), repeat=4), columns=FREE)
    rows = rows[(rows.a + 2 * rows.b <= rows["c (all)"] + 6) & ((rows.a == 0) | (rows.d > 0))]
    return rows.assign(ratio=rows.a / (rows.b + 1)).astype("float32").reset_index(drop=True)


VALID = every_valid_row()
TRAIN = {name: VALID[name].to_numpy() for name in VALID}
ROWS = inputs.take(TRAIN, np.random.default_rng(0).permutation(len(VALID))[:60])
THREATS = {
    "relations": {"epsilon": 0.01, "relations": RELATIONS},
    "two columns": {"epsilon": 1, "max_columns": 2},
    "two columns with relations": {"epsilon": 1, "max_columns": 2, "relations": RELATIONS},
    "l2": {"epsilon": 0.45, "norm": "l2", "relations": RELATIONS},
}


def reachable(name, row):
    """Every row that the threat of that name lets `row` become."""
    rows = VALID
    if name == "two columns":
        rows = pd.DataFrame(product(range(6), repeat=4), columns=FREE).assign(ratio=row["ratio"])
    moves = (rows - pd.Series(row)).astype(float)
    if name == "l2":
        return rows[np.linalg.norm(moves / 5, axis=1) <= 0.45]
    is_near = (
        moves[FREE].abs().max(axis=1) <= 1 if name == "relations" else (moves[FREE] != 0).sum(axis=1) <= 2
    )
    return rows[is_near]


def settings_of(name):
    return THREATS[name] | {"columns": {column: {} for column in FREE}}


def each_row(x):
    return pd.DataFrame(x).to_dict("records")


def is_reachable(name, x, x_adv):
    pairs = zip(each_row(x), each_row(x_adv), strict=True)
    return [
        np.isclose(reachable(name, old), pd.Series(new)[list(VALID)]).all(axis=1).any() for old, new in pairs
    ]


@pytest.mark.parametrize("name", THREATS)
def test_the_judge_and_every_kind_of_proposal_agree_with_a_list_of_rows(name):
    threat, rng = TABLE.threat(ThreatSettings(**settings_of(name)), TRAIN), np.random.default_rng(0)
    x = inputs.take(ROWS, slice(20))
    region, drawn = threat.region(x), threat.sample(x, rng)
    edited, owners = threat.edits(x, drawn, most=1, rng=rng)
    assert owners.tolist() == list(range(20))
    for x_adv in (drawn, edited, threat.realise(x, region.random_point(rng)), threat.realise(x, region.high)):
        assert all(is_reachable(name, x, x_adv)) and threat.allows(x, x_adv).all()
        assert (pd.DataFrame(x_adv) != pd.DataFrame(x)).any(axis=1).mean() > 0.5
    tried = x | {
        column: (x[column] + rng.integers(-1, 2, 20)).clip(0, 5).astype("float32") for column in FREE
    }
    for x_adv in (tried, tried | {"ratio": tried["a"] / (tried["b"] + 1)}):
        assert threat.allows(x, x_adv).tolist() == is_reachable(name, x, x_adv)


@pytest.fixture(scope="module")
def bumpy():
    """A network with many local optima, whose gradients do not lead to the worst case."""
    rng = np.random.default_rng(1)
    model = keras.Sequential([keras.Input((5,)), keras.layers.Dense(24, "tanh"), keras.layers.Dense(2)])
    kernel = rng.normal(size=(5, 24))
    model.set_weights(
        [kernel, -2 * kernel.sum(axis=0) + rng.normal(size=24), rng.normal(size=(24, 2)), np.zeros(2)]
    )
    lead = np.diff(model(VALID.to_numpy()))
    model.layers[-1].bias.assign([np.quantile(lead, 0.97), 0])
    return model


@pytest.mark.parametrize("name", THREATS)
def test_the_search_agrees_with_brute_force(name, bumpy):
    x = pd.DataFrame(ROWS)
    y = np.argmax(bumpy(x.to_numpy()), axis=1)
    truth = [
        (np.argmax(bumpy(reachable(name, row).to_numpy("float32")), axis=1) == label).all()
        for row, label in zip(each_row(ROWS), y, strict=True)
    ]
    assert 0.05 < np.mean(truth) < 0.95
    outcome = mtd_tf.attack(
        bumpy, x, y, "columns", threat=settings_of(name), train=(VALID, (VALID.a > 2).astype(int))
    )
    assert outcome.within_budget.all()
    assert outcome.chance.tolist() == truth


@pytest.mark.usefixtures("brief_audits", "no_comparisons")
def test_benign_rows_are_left_alone_and_the_whole_audit_is_exact(bumpy):
    name, x = "two columns with relations", pd.DataFrame(ROWS)[:30]
    y = np.argmax(bumpy(x.to_numpy()), axis=1)
    threat = settings_of(name) | {"benign_attacks": False}
    report = mtd_tf.audit(bumpy, x, y, threat=threat, benign=1, effort="quick")
    truth = [
        label == 1 or not np.argmax(bumpy(reachable(name, row).to_numpy()), axis=1).any()
        for row, label in zip(each_row(x), y, strict=True)
    ]
    assert report.chances.tolist() == truth and {*np.array(truth)[y == 0]} == {False, True}
    np.testing.assert_array_equal(np.asarray(report.examples)[y == 1], x[y == 1])
    assert all(is_reachable(name, x, pd.DataFrame(np.asarray(report.examples), columns=x.columns)))


@pytest.mark.parametrize("name", THREATS)
def test_the_list_of_every_change_holds_exactly_the_reachable_rows(name):
    threat = TABLE.threat(ThreatSettings(**settings_of(name)), TRAIN)
    row = inputs.take(ROWS, slice(1))
    listed = inputs.join(list(threat.every_change(row).batches))
    allowed = threat.allows(inputs.take(row, np.zeros(inputs.count(listed), int)), listed)
    found, truth = pd.DataFrame(listed)[allowed], reachable(name, each_row(row)[0])
    assert sorted(found[FREE].to_numpy().tolist()) == sorted(truth[FREE].to_numpy().tolist())


def threat_with(relation, x=TRAIN):
    return TABLE.threat(ThreatSettings(epsilon=1, relations=[relation]), x)


def test_a_rounded_column_a_division_by_zero_and_a_category_are_understood():
    a, b = np.float32([[1, 2, 7, 5, np.nan], [3, 0, 9, 7, 2]])
    x = {"a": a, "b": b, "c": np.float32([0.33, 0, 0.78, 0.71, np.nan]), "kind": np.array([*"xxyyx"], object)}
    threat = threat_with("a / b == c", x)
    moved = x | {"a": np.float32([2, 5, 1, 5, 1]), "c": np.float32([0.67, 0, 0.5, 0.72, 0.5])}
    assert threat.allows(x, moved).tolist() == [True, True, False, False, True]
    threat = threat_with("kind == 'X' implies 0 <= b < 4", x)
    assert threat.allows(x, x | {"b": b * 0 + 7}).tolist() == [False, False, True, True, False]


def test_a_test_row_that_breaks_a_relation_can_still_be_attacked():
    x = inputs.take(ROWS, slice(1)) | {"a": np.float32([3]), "d": np.float32([0])}
    assert threat_with(RELATIONS[1]).allows(x, x | {"a": np.float32([4])}).all()


@pytest.mark.parametrize(
    ("relation", "message"),
    [
        ("a <= b", r"fails on \d+ of the \d+ training rows, such as one with a = 1, b = 0"),
        ("ratoi <= 9", "Did you mean 'ratio'"),
        ("print(a) <= 1", "only columns, numbers"),
        ("a.real <= 9", "only columns, numbers"),
        ("a % 9 >= 0", "only columns, numbers"),
        ("a + b", "must compare"),
        ("a = b", "cannot be read"),
        ("(" * 900 + "a" + ")" * 900 + " <= 9", "cannot be read"),
        ("a <= 9 # and b <= 0", "outside backticks"),
        ("a > 0 or b > 0", "there is no `or`"),
        ("1 < 2", "names no column"),
        ("a == 'x'", "column of categories"),
        ("a > 0 implies b > 0 implies d > 0", "more than one"),
    ],
    ids=lambda text: text[:20],
)
def test_a_relation_that_cannot_be_meant_is_refused(relation, message):
    with pytest.raises(InputError, match=message):
        threat_with(relation)
