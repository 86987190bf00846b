"""The XOR paper's tables and figures, beside ours."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from mtd_tf.papers import published
from mtd_tf.papers.xor import GENERATORS, adaptive_for
from mtd_tf.reports import plots
from mtd_tf.reports.blocks import Chart, Heading, Paragraph, SideBySide, Table, percent, percent_up
from mtd_tf.reports.findings import Findings

_OPTIMISING = {"fgsm": "FGSM", "igsm": "IGSM", "pgd": "PGD", "cw": "C&W"}
_GENERATING = {name: f"generator, {epochs} epochs" for name, epochs in GENERATORS.items()}
_ATTACKERS = ("paper_attacker", "adaptive")
_COLUMNS = ("Published", "Paper's attacker", "Adaptive attacker")
_CHOICES = (
    "SGD has a momentum of 0.9, as in Carlini and Wagner's code for this network. Table III lists none, and without "
    "it a keyed member is 4 points short of the paper's.",
    "Keyed inputs are centred on their training mean, and each model keeps its best checkpoint on validation data.",
    "The paper's attacker gets the gradient of a member redrawn at every step, and takes XOR for the identity. The "
    "paper does not say how its gradients pass XOR.",
    "Each image has one random wrong class as its target, where the paper tries every label and repeats five times. "
    "Success is the exact chance that a random member gives that class.",
    "Our copy of Table V lacks IGSM's budget, PGD's step and all of C&W's settings. IGSM and PGD take steps of 0.01 "
    "within the budget. C&W has no budget.",
    "The adaptive attacker holds the keys and runs the per-byte attack on all members, or APGD where there is no "
    "key. Beside C&W and the generator, which have no budget, it also runs without one. The highest success "
    "counts, the paper's attack included.",
    "The paper does not say how long a generator's epoch is: here it is one batch of 32. One generator makes all "
    "classes and ends in a sigmoid, and it learns at 0.001, since it saturates at the paper's 0.01.",
    "A pool of r keys is the first r members, for even r.",
)
_CAUSES = (
    "The paper's attacker does not know the keys, and its low success reproduces. It measures that ignorance: "
    "with the keys, two of them stop nothing.",
    "A generator's output resembles no digit, so about one in ten gets the wanted class by chance.",
)


def findings(by_dataset: dict[str, dict[str, Any]]) -> Findings:
    cells = by_dataset["mnist"]
    clean, counts = cells["clean"], range(0, len(cells["clean"]["keyed"]) + 1, 2)
    rows = [_row(cells, name, keys) for name in published.XOR_SUCCESS for keys in counts]
    headline = "Only clean accuracy has been measured so far."
    at_two = [row for row in rows if row["attack"] in _OPTIMISING and row["keys"] == 2 and row["samples"]]
    if at_two:
        paper, adaptive = (percent_up(max(row[key] for row in at_two)) for key in _ATTACKERS)
        headline = (
            f"With two keys, the paper's attacker reaches its target {paper} of the time at best, "
            f"and one who holds the keys {adaptive}."
        )
    points = [
        f"After {published.XOR}.",
        f"Each model had {clean['epochs']:g} epochs of {clean['optimizer']} on {clean['training_rows']:,} images. "
        f"The budget is {clean['epsilon']:g}. Every cell is one run.",
    ]
    sweeps = {"Figure 5": _OPTIMISING}
    sweeps |= {f"Figure {number}": {name: _GENERATING[name]} for number, name in enumerate(_GENERATING, 6)}
    targeted = [
        _table("Table VI: attack success", rows, _OPTIMISING, (0, 2)),
        _table("Table IX: the generator's success", rows, _GENERATING, (0, 2)),
    ]
    tables, charts = [], []
    for title, names in sweeps.items():
        if len(counts) > 2:
            tables.append(_table(f"{title}: success by the number of keys", rows, names, counts[2:]))
        charts.append(_chart(rows, names, f"{title}: attack success ({', '.join(names.values())})."))
    lacking = "Our copy of the paper lacks these figures. Its text gives a few of their values."
    blocks = [
        Heading("Clean accuracy"),
        _table_iv(clean),
        Heading("Targeted attacks"),
        *targeted,
        Heading("More keys"),
        Paragraph(lacking),
        SideBySide(charts),
        *tables,
        Heading("Why figures may differ"),
        *map(Paragraph, _CAUSES),
        Heading("What we chose"),
        *map(Paragraph, _CHOICES),
    ]
    figures = {"paper": "xor", "clean": clean | {"published": published.XOR_TABLE_IV}, "success": rows}
    return Findings("The XOR paper, reproduced", headline, points, blocks, figures)


def _row(cells: dict[str, Any], name: str, keys: int) -> dict[str, Any]:
    found = cells.get(f"{name}/{keys}", {})
    adaptive = [cells.get(f"{cell}/{keys}", {}).get("success") for cell in adaptive_for(name)]
    return {
        "attack": name,
        "keys": keys,
        "samples": found.get("samples"),
        "published": published.XOR_SUCCESS[name].get(keys),
        "paper_attacker": found.get("success"),
        "accuracy_left_by_paper_attacker": found.get("accuracy"),
        "adaptive": max(*adaptive, found["success"]) if found and None not in adaptive else None,
    }


def _table_iv(clean: dict[str, Any]) -> Table:
    keyed = np.array(clean["keyed"])
    ours = {"undefended": clean["undefended"], "min": keyed.min(), "max": keyed.max(), "mean": keyed.mean()}
    names = {"undefended": "No defense", "min": "Lowest key", "max": "Highest key", "mean": "Mean over keys"}
    printed = {key: f"{100 * share:g}%" for key, share in published.XOR_TABLE_IV.items()}
    rows = [[title, printed[key], percent(ours[key])] for key, title in names.items()]
    rows.append(["Standard deviation", printed["std"], f"{keyed.std(ddof=1):.2%}"])
    note = f"{len(keyed)} keys, on {clean['samples']:,} validation images."
    return Table("Table IV: validation accuracy", ("Model", "Published", "Ours"), rows, note)


def _table(title: str, rows: list[dict[str, Any]], names: dict[str, str], counts: Any) -> Table:
    cells = []
    for row in rows:
        if row["attack"] in names and row["keys"] in counts:
            printed = "not available" if row["published"] is None else f"{100 * row['published']:g}%"
            ours = ("not run" if row[key] is None else percent_up(row[key]) for key in _ATTACKERS)
            samples = f"{row['samples']:,}" if row["samples"] else ""
            cells.append([names[row["attack"]], str(row["keys"] or "none"), printed, *ours, samples])
    return Table(title, ("Attack", "Keys", *_COLUMNS, "Images"), cells, labels=2)


def _chart(rows: list[dict[str, Any]], names: dict[str, str], caption: str) -> Chart:
    def series(name: str, key: str) -> list[list[float]]:
        found = [row for row in rows if row["attack"] == name and row["keys"] and row[key] is not None]
        return [[row["keys"] for row in found], [row[key] for row in found]]

    def draw(axes: Axes) -> None:
        for number, ((name, title), marker) in enumerate(zip(names.items(), "os^D", strict=False)):
            first = "" if number == 0 else "_"
            label = title if len(names) > 1 else "paper's attacker"
            paper, adaptive = (series(name, attacker) for attacker in _ATTACKERS)
            axes.plot(*paper, marker=marker, ms=4, lw=1, color=plots.BLUE, label=label)
            axes.plot(*adaptive, ".-", color=plots.ORANGE, label=f"{first}adaptive", clip_on=False)
            axes.plot(*series(name, "published"), "x", color="black", label=f"{first}published")
        axes.set_xticks(sorted({row["keys"] for row in rows} - {0}))
        axes.set_xlabel("keys (r)")
        axes.figure.legend(frameon=False, loc="outside upper center", ncols=3)
        plots.accuracy_axis(axes)

    return Chart(draw, caption)
