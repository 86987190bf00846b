"""A report says what the attacker may do to a table, and on which rows that is measured."""

import numpy as np
import pytest

from mtd_tf.modalities.table import TABLE
from mtd_tf.subjects.catalog import open_subject
from mtd_tf.subjects.intake import read_scenario
from mtd_tf.threats.settings import ThreatSettings
from tests.modalities.table.sample import own_network, table

X, Y = table(np.arange(40), ["a", "b"] * 20), np.arange(40) % 2


@pytest.mark.parametrize(("train", "source"), [(None, "audited"), ((X, Y), "training")])
def test_the_default_threat_names_the_rows_that_give_its_percentiles(train, source):
    subject = open_subject(own_network(["a", "b"]))
    assert read_scenario(subject, (X, Y), ThreatSettings(), 40, train=train).threat.describe() == (
        "move rate by up to 5 percentiles, and change kind to any category, even an empty or unseen one. "
        f"Percentiles are those of the {source} data, not counting ties, and numbers stay within its range"
    )


@pytest.mark.parametrize(
    ("stated", "words"),
    [
        ({"epsilon": 0.05, "columns": {"kind": {"values": ["a"]}}}, "change kind (to a)"),
        (
            {"epsilon": 0.5, "norm": "l2", "columns": {"rate": {"min": -3}}},
            "move rate (min -3), by an L2 length of up to 0.5 in all. A column's range in the training data counts "
            "as 1, and numbers stay within it where no min or max is given",
        ),
    ],
)
def test_stated_limits_are_described(stated, words):
    assert TABLE.threat(ThreatSettings(**stated), X).describe() == words
