"""What a stored run did in place of a setting that is newer than it."""

from typing import Any

EARLIER_VALUES: dict[str, Any] = {
    "data.group": False,
    "data.split": False,
    "data.check_labels": False,
    "pool.start": "fresh",
    "threat.max_columns": "all",
    "threat.benign_attacks": True,
    "signal.context": False,
    "table.spelling": "exact",
    "table.infinity": "refuse",
    "text.longest": 5,
}
"""By dotted key. Only settings whose default would read, split or attack the data otherwise are listed."""


def earlier_settings(trained_with: dict[str, Any]) -> dict[str, Any]:
    """The earlier values of the settings that a run's record lacks, by dotted key."""

    def is_lacking(section: str, key: str) -> bool:
        return section in trained_with and key not in trained_with[section]

    earlier = {key: value for key, value in EARLIER_VALUES.items() if is_lacking(*key.split("."))}
    if is_lacking("threat", "max_columns"):  # The other kinds of edit came together with that key.
        earlier["threat.edits"] = ["swap", "character"]
    if is_lacking("table", "date_order"):  # Such a run's dates, counters and ids may now be typed otherwise.
        earlier["table.columns"] = trained_with["table"]["columns"]
    return earlier
