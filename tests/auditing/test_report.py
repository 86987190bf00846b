"""A stored report."""

import pytest

from mtd_tf.auditing.report import is_partial


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({"doubts": ["Only the chosen attacks ran, and others may do better."]}, True),
        ({"doubts": ["Self-check failed."]}, False),
        ({"doubts": ["Reworded."], "doubt_codes": ["only_chosen_attacks"]}, True),
        ({"doubts": [], "doubt_codes": []}, False),
    ],
)
def test_a_partial_report_is_known_by_its_code_and_an_older_one_by_its_sentence(stored, expected):
    assert is_partial(stored) == expected
