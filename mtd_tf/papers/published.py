"""Each paper's data sets, attacks and printed figures, as shares from 0 to 1. This module imports no TensorFlow."""

import csv
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from importlib import resources

from mtd_tf.core.errors import InputError, suggest

HYBRIDMTD = (
    '"HybridMTD: Enhancing Robustness Against Adversarial Attacks with Ensemble Neural Networks and Moving Target '
    'Defense" by Kimia Tahayori, Sherif Saad, Mohammad Mamun and Saeed Samet'
)
XOR = '"Adversarial Attacks Neutralization via Data Set Randomization" by Mouna Rabhi and Roberto Di Pietro'

METRICS = ("accuracy", "f1", "recall")

XOR_TABLE_IV = {"undefended": 0.991, "min": 0.9697, "max": 0.9809, "mean": 0.9792, "std": 0.00019}
XOR_SUCCESS = {
    "fgsm": {0: 0.5687, 2: 0.0164},
    "igsm": {0: 0.7153, 2: 0.063},
    "pgd": {0: 0.8534, 2: 0.0741},
    "cw": {0: 0.921, 2: 0.0945, 12: 0.0825},
    "generator-64": {0: 1.0, 2: 0.0968},
    "generator-128": {0: 1.0, 2: 0.2103},
}
"""Tables VI and IX, by the number of keys. Of Figures 5 to 7, the text gives only C&W's value at 12."""


@dataclass(frozen=True)
class Scope:
    presets: dict[str, str]
    """By data set."""
    attacks: tuple[str, ...]


PAPERS = {
    "hybridmtd": Scope(
        # The tweets come last, since they alone must be fetched by hand.
        {name: f"paper-hybrid-{name}" for name in ("mnist", "kdd99", "mitdb", "twitter")},
        ("clean", "fgsm", "bim", "jsma", "cw", "transfer", "flip", "collision"),
    ),
    "xor": Scope({"mnist": "paper-xor"}, ("clean", "fgsm", "igsm", "pgd", "cw", "generator")),
}


def checked_scope(paper: str, datasets: Sequence[str] = (), attacks: Sequence[str] = ()) -> Scope:
    """The part of a paper that was asked for. Clean accuracy is always measured."""
    whole = PAPERS[_known("paper", [paper], PAPERS)[0]]
    presets = {name: whole.presets[name] for name in _known("data set", datasets, whole.presets)}
    return Scope(presets, tuple(dict.fromkeys(["clean", *_known("attack", attacks, whole.attacks)])))


def _known(kind: str, names: Sequence[str], known: Collection[str]) -> list[str]:
    for name in names:
        if name.lower() not in known:
            raise InputError(f"Unknown {kind} {name!r}. {suggest(name, known)}")
    return [name.lower() for name in names] or list(known)


def hybridmtd_table_2() -> dict[str, dict[str, dict[str, dict[str, float]]]]:
    """By data set, attack, defense and metric. The paper's Table 1 and Figure 2 follow from it."""
    table: dict[str, dict[str, dict[str, dict[str, float]]]] = {}
    text = (resources.files("mtd_tf.papers") / "hybridmtd_table_2.csv").read_text()
    for row in csv.DictReader(text.splitlines()):
        by_defense = table.setdefault(row["dataset"], {}).setdefault(row["attack"], {})
        by_defense[row["defense"]] = {name: round(float(row[name]) / 100, 6) for name in METRICS}
    return table
