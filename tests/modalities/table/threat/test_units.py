"""Threats in a column's own unit, against a plain reading of the manual."""

from itertools import product

import keras
import numpy as np
import pandas as pd
import pytest
import yaml

from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.modalities.table import TABLE
from mtd_tf.modalities.table.report import TableAudit
from mtd_tf.runs.config.loading import load_config
from mtd_tf.runs.config.writing import as_stated
from mtd_tf.runs.store.folder import RunFolder
from mtd_tf.threats.settings import ThreatSettings


def table(rows, seed):
    rng = np.random.default_rng(seed)
    level = rng.integers(3, size=rows)
    columns = {
        "sent ": rng.integers(0, 2, rows),
        "gappy": np.where(rng.random(rows) < 0.3, np.nan, rng.integers(0, 5, rows)),
        "term": rng.choice([12, 24, 36, 60], rows),
        "amount": rng.integers(0, 400, rows) / 4,
    } | {name: level == place for place, name in enumerate(["car", "home", "boat"])}
    return {name: column.astype("float32") for name, column in columns.items()}


TRAIN, ROWS = table(200, 0), table(8, 1)


def threat_for(columns, x=TRAIN, **settings):
    return TABLE.threat(ThreatSettings(**{"epsilon": 0.05, "columns": columns} | settings), x)


def changed(x, **cells):
    return x | {name: np.full(inputs.count(x), cell, "float32") for name, cell in cells.items()}


@pytest.mark.parametrize("whole", [True, False])
def test_by_covers_every_move_of_a_number_that_float32_rounds(whole):
    rng = np.random.default_rng(0)
    real = rng.choice([-1, 1], 3000) * 10 ** rng.uniform(0, 12, 3000)
    real = np.append(real, 2.0**24 + np.arange(-30, 30))
    real = real.round() if whole else real
    x = {"a": real.astype("float32")}
    threat = threat_for({"a": {"by": 21}}, x)
    span = threat._spans(x)["a"]
    assert (span.low <= real - 21).all()
    assert (span.high >= real + 21).all()
    for move in (-21, 21):
        assert threat.allows(x, {"a": (real + move).astype("float32")}).all()
    too_far = real + 22 + 4 * np.spacing(np.abs(x["a"]))
    assert not threat.allows(x, {"a": too_far.astype("float32")}).any()


def test_the_budget_curve_multiplies_by():
    threat = threat_for({"sent": {"by": 20, "direction": "up"}, "term": {"values": [12, 24]}})
    assert (threat.norm, threat.epsilon) == ("by", 1)
    assert threat.describe() == "move sent (up by at most 20), term (to 12 or 24)"
    row = changed(inputs.take(ROWS, [0]), **{"sent ": 1})
    for factor, furthest in ((0.25, 6), (1, 21), (2, 41)):
        allowed = [
            threat.scaled(factor).allows(row, changed(row, **{"sent ": to}))[0] for to in range(-3, 50)
        ]
        assert allowed == [1 <= to <= furthest for to in range(-3, 50)]
    assert threat.distortion(row, changed(row, **{"sent ": 11})) == 0.5
    mixed = threat_for({"sent": {"by": 20}, "amount": {}}, epsilon=0.8).scaled(2)
    assert (mixed.epsilon, mixed.rules["sent "].by) == (1, 25)


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"kind": {"by": 1}}, "holds categories"),
        ({"term": {"by": 0.2}}, "whole numbers"),
        ({"term": {"values": [12, "long"]}}, "include 'long'"),
        ({"term": {"values": []}}, "has no values"),
    ],
)
def test_a_limit_that_means_nothing_is_refused(columns, cause):
    with pytest.raises(InputError, match=cause):
        threat_for(columns, TRAIN | {"kind": np.array(["a", "b"] * 100, object)})


NUMBERS = {
    "sent ": [{"by": 2}, {"by": 2.5, "direction": "up"}, {"by": 3, "min": 0, "max": 2}],
    "gappy": [{"by": 1}, {"by": 2, "direction": "down"}, {"values": [0, 2.5, 6]}],
    "term": [{"values": [12, 36, 90]}, {"values": [12, 24, 36], "by": 12}, {"values": [24, 60], "direction": "up"}],
}  # fmt: skip
CANDIDATES = {"sent ": range(-3, 5), "gappy": [*range(-3, 8), 2.5, np.nan], "term": [12, 24, 25, 36, 60, 90]}


def drawn_case(seed):
    """Settings, and the columns of their one-hot group. Without "car", the first level is dropped."""
    rng = np.random.default_rng(seed)
    columns = {name: rules[rng.integers(3)] for name, rules in NUMBERS.items()} | {"purpose": {}}
    columns |= [{}, {"boat": {"direction": "down"}}, {"home": {"direction": "up"}}][rng.integers(3)]
    budget = [{}, {"max_columns": 2}, {"norm": "l0", "epsilon": 1}, {"norm": "l2", "epsilon": 1.7}][seed % 4]
    group = ["boat", "home", "car"][: 2 + seed // 4 % 2]
    return {"columns": columns, "one_hot": {"purpose": group}} | budget, group


def is_allowed(row, rows, settings, group):
    allowed, count, squares = np.ones(len(rows), bool), 0, 0
    for name in rows:
        rule, new = settings["columns"].get(name, {} if name in group else None), rows[name].to_numpy()
        stays = (new == row[name]) | (np.isnan(new) & np.isnan(row[name]))
        seen = np.sort(TRAIN[name][~np.isnan(TRAIN[name])])
        old = seen[(len(seen) - 1) // 2] if np.isnan(row[name]) else row[name]
        if rule is None:
            allowed &= stays
            continue
        fits = np.isin(new, rule["values"]) if "values" in rule else new % 1 == 0
        fits &= abs(new - old) <= rule.get("by", np.inf)
        fits &= (rule.get("min", -np.inf) <= new) & (new <= rule.get("max", np.inf))
        fits &= {"up": new >= old, "down": new <= old}.get(rule.get("direction"), True)
        allowed &= stays | fits
        count += ~stays * (name not in group)
        squares += np.where(stays, 0, ((new - old) / np.ptp(seen)) ** 2 + np.isnan(row[name]))
    allowed &= rows[group].isin([0, 1]).all(axis=1) & rows[group].sum(axis=1).isin([1, len(group) // 3])
    count += (rows[group] != row[group]).any(axis=1)
    most = settings["epsilon"] if settings.get("norm") == "l0" else settings.get("max_columns", 9)
    return np.asarray(allowed & (count <= most) & ((squares <= 1.7**2) | (settings.get("norm") != "l2")))


def as_columns(frame):
    return {name: frame[name].to_numpy("float32") for name in TRAIN}


def as_set(x):
    return {*map(tuple, np.nan_to_num(np.column_stack([x[name] for name in TRAIN]), nan=-99).tolist())}


@pytest.mark.parametrize("seed", range(16))
def test_the_judge_the_list_and_the_searches_agree_with_the_manual(seed):
    (settings, group), rng = drawn_case(seed), np.random.default_rng(seed)
    threat, x = threat_for(**settings), inputs.take(ROWS, [seed % 8])
    row = pd.DataFrame(x).iloc[0]
    options = CANDIDATES | {"amount": [row.amount]} | dict.fromkeys(["car", "home", "boat"], (0, 1))
    rows = pd.DataFrame(product(*options.values()), columns=[*options])
    expected = is_allowed(row, rows, settings, group)
    everything = as_set(as_columns(rows[expected]))

    def judged(others):
        return threat.allows(inputs.take(x, np.zeros(inputs.count(others), int)), others)

    assert len(everything) > 1
    assert (judged(as_columns(rows)) == expected).all()
    listed = inputs.join([*threat.every_change(x).batches])
    assert as_set(inputs.take(listed, judged(listed))) == everything
    many = inputs.take(x, np.zeros(200, int))
    region, samples = threat.region(many), threat.sample(many, rng)
    points = threat.realise(many, region.random_point(rng))
    edits = threat.edits(many, samples, most=3, rng=rng)[0]
    for found in (samples, points, edits):
        assert as_set(found) <= everything
    # Together they reach every value of every column.
    reached = np.array([*as_set(samples) | as_set(points) | as_set(edits)])
    for found, possible in zip(reached.T, np.array([*everything]).T, strict=True):
        assert set(found) == set(possible)


@pytest.mark.parametrize("seed", range(8))
def test_the_cover_holds_every_allowed_row(seed):
    settings, _ = drawn_case(seed)
    x = changed(inputs.take(ROWS, [seed]), gappy=seed % 5)
    threat, rng = threat_for(**settings), np.random.default_rng(seed)
    rows = inputs.join([*threat.every_change(x).batches])
    rows = inputs.take(rows, threat.allows(inputs.take(x, np.zeros(inputs.count(rows), int)), rows))
    cover = threat.cover(keras.Sequential([keras.Input((len(TRAIN),)), keras.layers.Identity()]), x)
    for slope in rng.normal(size=(20, 1, len(TRAIN))):
        assert cover.least(slope, 0 * slope) <= (threat.cells(rows) @ slope[0]).min() + 1e-9


@pytest.mark.parametrize(
    ("one_hot", "columns", "cause"),
    [
        ({"g": ["car", "term"]}, None, "0 or 1 in every row"),
        ({"g": ["car", "sent"]}, None, "several columns of 'g'"),
        ({"g": ["car"], "h": ["car"]}, None, "twice"),
        ({"Term": ["car", "home"]}, None, "name of a column"),
        ({"g": ["car", "home", "boat"]}, {"car": {}, "term": {}}, "Name the group"),
        ({"g": ["car", "home"]}, {"g": {"by": 1}}, "takes no limits"),
    ],
)
def test_a_group_that_cannot_be_meant_is_refused(one_hot, columns, cause):
    with pytest.raises(InputError, match=cause):
        threat_for(columns, one_hot=one_hot)


@pytest.mark.parametrize("power", ["** 2", "^2", "^ (4 / 2)"])
def test_a_power_derives_a_column(power):
    rng = np.random.default_rng(0)
    weight, height = rng.uniform(50, 120, 100), rng.uniform(1.5, 2, 100)
    x = {"weight": weight, "height": height, "bmi": 1 + weight / height**2}
    x = {name: column.astype("float32") for name, column in x.items()}
    threat = threat_for({"height": {"by": 0.1}}, x, relations=[f"bmi == weight / height {power} + 1"])
    moved = threat.sample(x, rng)
    np.testing.assert_allclose(abs(moved["height"] - height), 0.1, rtol=1e-4)
    np.testing.assert_allclose(moved["bmi"], 1 + weight / moved["height"] ** 2, rtol=1e-6)
    assert threat.allows(x, moved).all()
    assert not threat.allows(x, moved | {"bmi": moved["bmi"] * np.float32(1.0001)}).any()


def test_a_tower_of_powers_overflows_instead_of_being_computed():
    threat = threat_for({"term": {}}, relations=["term <= " + " ^ ".join(["9"] * 200)])
    assert threat.allows(ROWS, threat.sample(ROWS, np.random.default_rng(0))).all()


def test_init_writes_one_line_for_each_column():
    names = ["plain", "no", "12", " a: {b} #c", "two\nlines", "long " * 40, "größe"]
    columns = {name: {"direction": "up", "by": 20} for name in names}
    text = as_stated(load_config("kdd99", overrides={"threat.columns": columns}))
    assert yaml.safe_load(text)["threat"]["columns"].items() >= columns.items()
    assert text.count(": {direction: up, by: 20.0}\n") == len(names)


def test_a_config_takes_one_hot_groups():
    groups = {"purpose": ["car", "home"]}
    assert load_config("kdd99", overrides={"threat.one_hot": groups}).threat.one_hot == groups


def test_an_example_gives_each_move_in_the_columns_unit():
    clean = {"sent": 3.0, "amount": 0.3, "gappy": np.nan, "kind": "a", "same": 1.0}
    attacked = clean | {"sent": 23.0, "amount": float(np.float32(0.1)), "gappy": 2.0, "kind": "b"}
    changes = [change for _, change in TableAudit.example(None, None, clean, attacked).rows]
    assert changes == ["3 → 23 (+20)", "0.3 → 0.1 (-0.2)", "(empty) → 2", "a → b"]


def test_a_run_whose_stored_rules_lack_by_has_the_same_settings(tmp_path):
    def with_rule(**rule):
        return {"threat": ThreatSettings(columns={"a": rule}).model_dump(mode="json")}

    stored = {"threat": with_rule()["threat"] | {"columns": {"a": {"direction": "up", "min": None}}}}
    del stored["threat"]["one_hot"]
    RunFolder(tmp_path).check_same(with_rule(direction="up"), stored, "")
    with pytest.raises(InputError, match=r"threat\.columns"):
        RunFolder(tmp_path).check_same(with_rule(direction="up", by=2), stored, "")
