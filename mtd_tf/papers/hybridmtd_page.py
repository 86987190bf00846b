"""HybridMTD's Tables 1 and 2 and Figure 2, beside ours."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from mtd_tf.papers import published
from mtd_tf.reports import plots
from mtd_tf.reports.blocks import Block, Chart, Heading, Paragraph, Table, percent, percent_up
from mtd_tf.reports.findings import Findings

_DATASETS = {"mnist": "MNIST", "twitter": "Twitter", "kdd99": "KDD99", "mitdb": "MIT-BIH"}
_ATTACKS = {
    "clean": "None",
    "fgsm": "FGSM",
    "bim": "BIM",
    "jsma": "JSMA",
    "cw": "C&W",
    "transfer": "Transfer",
    "flip": "Flipping",
    "collision": "Collision",
}
_DEFENSES = {"single": "Single model", "mtd": "MTD", "hybrid": "HybridMTD"}
_SIDES = {"published": "Published", "paper_attacker": "Paper's attacker", "adaptive": "Adaptive attacker"}
_CHOICES = (
    "The paper gives no layer sizes or training settings; ours are in the paper-hybrid presets. Its only budget is "
    "0.1 on MNIST. We also take 0.1 mV for MIT-BIH, and 0.1 on KDD99's scaled features and the tweets' embeddings, "
    "where the results need not be real rows or texts.",
    "Figures come from the exact odds of every answer. F1 and recall are means over the classes, weighted by size "
    "for KDD99 and MIT-BIH, as the published values imply.",
    "FGSM, BIM (20 steps), JSMA and C&W are untargeted. The paper's attacker aims them at four random members, or at "
    "the single model itself. JSMA may change 15% of the features, and at most 120. C&W has no budget, and makes 3 "
    "to 7 searches of 40 steps.",
    "The adaptive attacker adds the quick audit's adaptive attacks within the budget. In the rows of JSMA and C&W it "
    "also aims that attack at all ten members, JSMA with twice the features. For each input its worst find counts.",
    "Transfer is BIM on four surrogates, of other architectures where we have such. The adaptive attacker has no "
    "weights either, but adds PGD on the surrogates and queries for labels.",
    "Flipping gives half of the labels a random other class, in four members; the single model is one of them. The "
    "adaptive attacker moves half of the labels to the next class, in the training set that all ten share.",
    "Collision crafts clean-label poisons against all members, which then retrain their last layer: four "
    "random ones for the paper's attacker, and all for the adaptive one. Accuracy hides its effect.",
)
_CAUSES = (
    "The paper's undefended MNIST model keeps 98% under BIM at 0.1, and 79% under C&W, which working attacks would "
    "not allow. Its budget may have been on pixels from 0 to 255, its gradients lost, or its search too short.",
    "The paper does not say to which class it flips labels, nor how many collision poisons it adds.",
    "Its tweets are 162,980, with embeddings that it does not describe. Ours are fitted to the labels.",
)


def findings(by_dataset: dict[str, dict[str, Any]]) -> Findings:
    table: dict[str, dict[str, Any]] = {}
    for dataset, rows in published.hybridmtd_table_2().items():
        ours = by_dataset.get(dataset, {})
        table[dataset] = {attack: {"published": row} | ours.get(attack, {}) for attack, row in rows.items()}
    bim = [cells["bim"] for dataset, cells in table.items() if "adaptive" in cells["bim"]]
    headline = "BIM, which the verdict rests on, has not been measured yet."
    if bim:
        means = (np.mean([cell[side]["hybrid"]["accuracy"] for cell in bim]) for side in _SIDES)
        sentence = "Under BIM, HybridMTD keeps {} in the paper, {} here, and {} once the attacker adapts."
        headline = sentence.format(*map(percent, means))
    missing = [title for dataset, title in _DATASETS.items() if dataset not in by_dataset]
    points = [f"After {published.HYBRIDMTD}.", "Every cell is one run."]
    if len(bim) > 1:
        points.append(f"The first line is a mean over {len(bim)} data sets.")
    if missing:
        points.append(f"Not run: {', '.join(missing)}.")
    blocks = [
        *(block for dataset in by_dataset for block in _blocks(_DATASETS[dataset], table[dataset])),
        Heading("Why figures may differ"),
        *map(Paragraph, _CAUSES),
        Heading("What we chose"),
        *map(Paragraph, _CHOICES),
    ]
    figures = {"paper": "hybridmtd", "datasets": table}
    return Findings("HybridMTD, reproduced", headline, points, blocks, figures)


def _blocks(name: str, cells: dict[str, Any]) -> list[Block]:
    clean = cells["clean"]
    tables = [_table_2(name, cells), _table_1(name, cells)]
    if "success" in (collision := cells["collision"]):
        rows = [
            [title, *(percent_up(by_defense[defense]) for by_defense in collision["success"].values())]
            for defense, title in _DEFENSES.items()
        ]
        note = (
            f"{collision['poisoned_rows']:,} poisons for {collision['targets']} targets, at "
            f"{collision['distance_left']:.0%} of their first distance. The paper gives no such figure."
        )
        header = ["Defense", _SIDES["paper_attacker"], _SIDES["adaptive"]]
        tables.append(Table(f"{name}: collision's success on its targets", header, rows, note))
    text = (
        f"Members had {clean['epochs']:g} epochs on {clean['training_rows']:,} rows. "
        f"The single model is the {clean['single_model']} member."
    )
    caption = "Figure 2: accuracy. Pale bars: the paper's attacker. Solid: the adaptive one. Black marks: published."
    return [Heading(name), Paragraph(text), _figure_2(cells, caption), *tables]


def _table_2(name: str, cells: dict[str, Any]) -> Table:
    def shown(attack: str, side: str, defense: str) -> str:
        cell = cells[attack]
        if side not in cell:
            return "not run"
        values = [cell[side][defense][metric] for metric in published.METRICS]
        texts = (f"{100 * value:.2f}" if side == "published" else percent(value)[:-1] for value in values)
        return " / ".join(texts)

    samples = {attack: f"{cell.get('samples', 0):,}" for attack, cell in cells.items()}
    rows = [
        [title, label, *(shown(attack, side, defense) for side in _SIDES), samples[attack]]
        for attack, title in _ATTACKS.items()
        for defense, label in _DEFENSES.items()
    ]
    header = ["Attack", "Defense", *_SIDES.values(), "Inputs"]
    return Table(f"{name}, Table 2: accuracy / F1 / recall, in percent", header, rows, labels=2)


def _table_1(name: str, cells: dict[str, Any]) -> Table:
    def leads(figures: dict[str, Any] | None) -> str:
        if figures is None:
            return "not run"
        hybrid, *others = (figures[name]["accuracy"] for name in ("hybrid", "mtd", "single"))
        return " / ".join(f"{100 * (hybrid - other):+.2f}" for other in others)

    rows = [
        [title, *(leads(cells[attack].get(side)) for side in _SIDES)]
        for attack, title in [*_ATTACKS.items()][1:]
    ]
    heading = f"{name}, Table 1: HybridMTD's lead over MTD / over the single model, in points"
    return Table(heading, ["Attack", *_SIDES.values()], rows)


def _figure_2(cells: dict[str, Any], caption: str) -> Chart:
    def accuracies(side: str, defense: str) -> list[float]:
        return [cell[side][defense]["accuracy"] if side in cell else np.nan for cell in cells.values()]

    def draw(axes: Axes) -> None:
        width, colours = 0.27, (plots.ORANGE, plots.GREY, plots.BLUE)
        for defense, colour, shift in zip(_DEFENSES, colours, (-width, 0, width), strict=True):
            places = np.arange(len(cells)) + shift
            printed, paper, adaptive = (accuracies(side, defense) for side in _SIDES)
            axes.bar(places, paper, 0.9 * width, color=colour, alpha=0.35)
            axes.bar(places, adaptive, 0.5 * width, color=colour, label=_DEFENSES[defense])
            axes.hlines(printed, places - 0.45 * width, places + 0.45 * width, color="black")
        axes.set_xticks(range(len(cells)), [_ATTACKS[attack] for attack in cells])
        axes.figure.legend(frameon=False, loc="outside upper center", ncols=3)
        plots.accuracy_axis(axes)

    return Chart(draw, caption, (9, 3))
