"""The figures that the papers print, as shares from 0 to 1."""

import csv
from importlib import resources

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


def hybridmtd_table_2() -> dict[str, dict[str, dict[str, dict[str, float]]]]:
    """By data set, attack, defense and metric. The paper's Table 1 and Figure 2 follow from it."""
    table: dict[str, dict[str, dict[str, dict[str, float]]]] = {}
    text = (resources.files("mtd_tf.papers") / "hybridmtd_table_2.csv").read_text()
    for row in csv.DictReader(text.splitlines()):
        by_defense = table.setdefault(row["dataset"], {}).setdefault(row["attack"], {})
        by_defense[row["defense"]] = {name: round(float(row[name]) / 100, 6) for name in METRICS}
    return table
