import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.modalities.table import TABLE
from mtd_tf.modalities.table.schema import Scale
from mtd_tf.threats.settings import ThreatSettings

RULES = {
    "bytes": {"direction": "up", "max": 5e8},
    "rare": {"direction": "down"},
    "rate": {"min": 0.25, "max": 0.75},
    "gappy": {},
    "service": {"values": ["ftp", "dns"]},
}


def table(rows, seed):
    rng = np.random.default_rng(seed)
    numbers = {
        "bytes": np.floor(10 ** rng.uniform(0, 9, rows)),
        "rare": (rng.random(rows) < 0.02) * rng.integers(1, 9, rows),
        "rate": rng.random(rows),
        "gappy": np.where(rng.random(rows) < 0.2, np.nan, rng.normal(size=rows)),
        "constant": np.zeros(rows),
    }
    words = {"service": ["http", "ftp", "dns", ""], "flag": ["ok", "reset"]}
    return {name: column.astype("float32") for name, column in numbers.items()} | {
        name: rng.choice(np.array(values, object), rows) for name, values in words.items()
    }


TRAIN = table(1000, 0)
ROWS = table(24, 1)
# What training never had: an outlier, a fraction, a gap and a new category.
ROWS["bytes"][:3], ROWS["service"][3], ROWS["constant"][4] = [3e12, 7.5, np.nan], "ssh", 2


def threat_for(epsilon, columns=None, x=TRAIN):
    return TABLE.threat(ThreatSettings(epsilon=epsilon, columns=columns), x)


def is_valid_change(name, old, new, epsilon, rules):
    """The manual's definition, for one cell, by counting."""
    if old == new or (old != old and new != new):
        return True
    if rules is not None and name not in rules:
        return False
    rule, seen = (rules or {}).get(name, {}), TRAIN[name]
    if seen.dtype == object:
        return new in rule.get("values", [new])
    if new != new and (rule or not np.isnan(seen).any()):
        return False
    seen = np.sort(seen[~np.isnan(seen)])
    old, new = (seen[(len(seen) - 1) // 2] if value != value else value for value in (old, new))
    return bool(
        ((seen > min(old, new)) & (seen < max(old, new))).sum() <= epsilon * len(seen) + 1e-9
        and rule.get("min", min(old, seen[0])) <= new <= rule.get("max", max(old, seen[-1]))
        and {"up": new >= old, "down": new <= old}.get(rule.get("direction"), True)
        and (new % 1 == 0 or (seen % 1).any())
    )


def oracle(x, x_adv, epsilon, rules):
    return np.array(
        [
            all(is_valid_change(name, x[name][row], x_adv[name][row], epsilon, rules) for name in x)
            for row in range(inputs.count(x))
        ]
    )


properties = settings(derandomize=True, deadline=None, max_examples=20)
cases = given(st.sampled_from([0.001, 0.05, 0.3, 1.0]), st.sampled_from([None, RULES]), st.integers(0, 999))


@properties
@cases
def test_every_point_of_the_region_is_a_valid_row(epsilon, rules, seed):
    threat, rng = threat_for(epsilon, rules), np.random.default_rng(seed)
    region = threat.region(ROWS)
    points = (region.random_point(rng), region.low, region.high, region.shrunk(0.01).random_point(rng))
    for x_adv in [threat.sample(ROWS, rng), *(threat.realise(ROWS, z) for z in points)]:
        assert oracle(ROWS, x_adv, epsilon, rules).all()
        assert threat.allows(ROWS, x_adv).all()
        assert threat.distortion(ROWS, x_adv).max() <= epsilon


@properties
@cases
def test_the_judge_agrees_with_counting(epsilon, rules, seed):
    threat, rng = threat_for(epsilon, rules), np.random.default_rng(seed)
    wider = threat_for(min(1, 1.05 * epsilon + 0.001)).sample(ROWS, rng)
    for name in ROWS:
        for column in (wider[name], rng.permutation(ROWS[name])):
            x_adv = ROWS | {name: column}
            assert (threat.allows(ROWS, x_adv) == oracle(ROWS, x_adv, epsilon, rules)).all(), name


@properties
@cases
def test_edits_change_one_column_and_stay_valid(epsilon, rules, seed):
    threat, rng = threat_for(epsilon, rules), np.random.default_rng(seed)
    current = threat.sample(ROWS, rng)
    edited, rows = threat.edits(ROWS, current, most=5, rng=rng)
    assert np.bincount(rows).tolist() == [5] * 24
    assert oracle(inputs.take(ROWS, rows), edited, epsilon, rules).all()
    assert (sum(edited[name].astype(str) != current[name][rows].astype(str) for name in ROWS) == 1).all()


@pytest.mark.parametrize("rules", [None, RULES])
def test_the_centre_is_exactly_the_row_itself(rules):
    threat = threat_for(0.1, rules)
    np.testing.assert_equal(threat.realise(ROWS, threat.embed(ROWS)), ROWS)


def test_the_region_reaches_the_furthest_allowed_value():
    threat, rows = threat_for(0.1), inputs.take(TRAIN, slice(24))
    highest = threat.realise(rows, threat.region(rows).high)["bytes"]
    for old, new in zip(rows["bytes"], highest, strict=True):
        assert new == max(
            v for v in TRAIN["bytes"] if ((TRAIN["bytes"] > old) & (TRAIN["bytes"] < v)).sum() <= 100
        )


def test_a_heavy_tie_can_be_left_and_joined_but_not_crossed():
    x = {"a": np.repeat(np.float32([-3, 0, 1, 50]), [5, 985, 5, 5])}
    threat = threat_for(0.02, x=x)
    old, new = np.float32([[0, 0, 50, 1], [50, -3, 0, -3]])
    assert threat.allows({"a": old}, {"a": new}).tolist() == [True, True, True, False]


def test_random_changes_use_every_category_evenly():
    chosen = threat_for(0.1).sample(TRAIN, np.random.default_rng(0))["service"]
    counts = np.unique(chosen, return_counts=True)[1]
    assert len(counts) == 5 and counts.min() > 160


def test_unbounded_drops_every_constraint():
    threat, others = threat_for(0.01, RULES), inputs.take(TRAIN, slice(24, 48))
    rows = inputs.take(TRAIN, slice(24))
    assert threat.unbounded(rows).allows(rows, others).all()
    assert not threat.allows(rows, others).any()


def test_a_members_summary_misjudges_a_shift_by_under_half_a_percent():
    rng = np.random.default_rng(0)
    scale = Scale.fit(np.where(rng.random(20_000) < 0.3, 0, rng.lognormal(size=20_000)).astype("float32"))
    start, end = rng.choice(scale.values, (2, 500))
    assert len(scale.thinned().values) < 700
    assert np.abs(scale.thinned().shift(start, end) - scale.shift(start, end)).max() < 0.005


@pytest.mark.parametrize(
    ("epsilon", "columns", "message"),
    [
        (5, None, "at most 1"),
        (0.1, {"byte": {}}, "Did you mean 'bytes'"),
        (0.1, {"constant": {}}, "allows no change"),
        (0.1, {"rate": {"direction": "up", "max": -1}, "flag": {"values": []}}, "allows no change"),
        (0.1, {"rate": {"min": 1, "max": 0}}, "above its max"),
        (0.1, {"rate": {"values": ["one"]}}, "holds numbers"),
        (0.1, {"flag": {"direction": "up"}}, "holds categories"),
        (0.1, {"flag": {"values": ["rest"]}}, "Did you mean 'reset'"),
    ],
)
def test_a_threat_that_cannot_be_meant_is_refused(epsilon, columns, message):
    with pytest.raises(InputError, match=message):
        threat_for(epsilon, columns)
