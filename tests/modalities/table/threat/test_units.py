"""Threats in a column's own unit, against a plain reading of the manual."""

import numpy as np
import pytest

from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.modalities.table import TABLE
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
