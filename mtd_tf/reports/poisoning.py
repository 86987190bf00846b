"""What poisoning did, in words, tables and charts."""

from collections.abc import Callable
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from mtd_tf.reports import plots
from mtd_tf.reports.blocks import percent, percent_up
from mtd_tf.reports.findings import Findings, Part, Table
from mtd_tf.reports.proofs import certified

_TITLES = {
    "flip": "Labels flipped to the next class",
    "flip-random": "Labels flipped at random",
    "collision": "Feature collision",
}
_MOST_ROWS = 12


def poisoning_findings(result: dict[str, Any]) -> Findings:
    attacks, n, k = result["attacks"], result["n"], result["k"]
    clean = next(iter(attacks.values()))["accuracy"][0]["pool"]
    drawn = ", drawn evenly from the classes" if result["balanced"] else ""
    which = f" that are not {result['exempt']!r}" * (result["exempt"] is not None)
    points = [
        f"Without poison {percent(clean)} of {result['samples']:,} test inputs{which} are right{drawn}."
    ]
    if result["without_threshold"]:
        points.append(
            "The members answer as trained, without the run's threshold, so its audit has other figures."
        )
    points += [_in_words(name, found, result) for name, found in attacks.items()]
    if result["certificate"] is None:
        points.append(
            "These members share their training data, so the pool has no certificate. See data.partition."
        )
    else:
        points.append(certified(result["certificate"], k, n))
    worst = min(found["accuracy"][-1]["pool"] for found in attacks.values())
    answers = "answers" + f" to inputs{which}" * bool(which)
    headline = f"Under the poisoning tried, {percent(worst)} of the pool's {answers} stay right"
    if alarms := [found["false_alarms"] for found in attacks.values() if "false_alarms" in found]:
        before, after = percent_up(alarms[0][0]["pool"]), percent_up(max(each[-1]["pool"] for each in alarms))
        headline += f", false alarms go from {before} to {after}"
    if "collision" in attacks:
        headline += f", and the attacker wins {percent_up(attacks['collision']['success'][-1]['pool'])} of the targets"
    parts = [_part(name, found, result) for name, found in attacks.items()]
    title = f"Poisoning of {result['name']}: {k} of {n} members vote" + " in a run-off" * result["runoff"]
    return Findings(title, f"{headline}.", points, parts, result)


def _in_words(name: str, found: dict[str, Any], result: dict[str, Any]) -> str:
    rows, left = f"{found['poisoned_rows']:,}", percent(found["accuracy"][-1]["pool"])
    if name != "collision":
        return f"{_TITLES[name]}, in {rows} of {result['training_rows']:,} training rows: {left} stay right."
    won = percent_up(found["success"][-1]["pool"])
    return (
        f"{_TITLES[name]}, with {rows} added rows: the attacker's class is given to {won} of "
        f"{found['targets']} chosen inputs, while {left} of all that are counted stay right."
    )


def _part(name: str, found: dict[str, Any], result: dict[str, Any]) -> Part:
    is_collision = name == "collision"
    measure = "Success on the targets" if is_collision else "Accuracy"
    points = found["success" if is_collision else "accuracy"]
    shown, n, k = percent_up if is_collision else percent, result["n"], result["k"]
    votes = {"pool": f"{k} of {n}", "one_member": "one random member", "full_vote": "full vote"}
    header = ["Poisoned members", *votes.values(), f"{k} of {n}, by chance"]
    note = "For the most harmful choice of members, among up to 21 tried. The last column is their mean."

    def table(measure: str, points: list[Any], shown: Callable[[float], str]) -> Table:
        rows = []
        for point in points:
            if (count := point["poisoned"]) == n or count % (n // _MOST_ROWS + 1) == 0:
                label = f"{n} (the training set)" if count == n else str(count)
                rows.append([label, *(shown(point[key]) for key in (*votes, "pool_on_average"))])
        return Table(f"{_TITLES[name]}: {measure.lower()}", header, rows, note)

    tables = [table(measure, points, shown)]
    if "false_alarms" in found:
        tables.append(table("False alarms", found["false_alarms"], percent_up))

    def draw(axes: Axes) -> None:
        for (key, label), colour in zip(votes.items(), (plots.BLUE, plots.GREY, plots.ORANGE), strict=True):
            shares = [point[key] for point in points]
            axes.plot(shares, ".-", color=colour, label=label, clip_on=False, zorder=3 + (key == "pool"))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        plots.accuracy_by(axes, "poisoned members")

    text = []
    if is_collision:
        text.append(
            f"Each poison is a training row with its true label, where the attacker may {found['threat']}. That "
            f"brought its features to {found['distance_left']:.0%} of their distance from the target's. The "
            "members then retrained their last layer, on the features that the attacker knew."
        )
    return Part(_TITLES[name], text, tables, [(plots.chart(draw, (7.5, 2.8)), f"{measure}.")])
