"""Poisoned training data: a partitioned pool's certificate, and exact figures for 0 to n poisoned members."""

from collections.abc import Callable
from itertools import combinations
from math import comb
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from mtd_tf.auditing.report import Certificate, Report
from mtd_tf.auditing.task import AuditTask
from mtd_tf.defense.vote_rule import VoteRule, chance_right
from mtd_tf.measuring.section import Audit, ReportSection
from mtd_tf.reports import plots
from mtd_tf.reports.blocks import (
    Block,
    Chart,
    Heading,
    Note,
    Paragraph,
    SideBySide,
    Table,
    percent,
    percent_up,
)
from mtd_tf.reports.findings import Findings

_MOST_CHOICES = 20
_TITLES = {
    "flip": "Labels flipped to the next class",
    "flip-random": "Labels flipped at random",
    "collision": "Feature collision",
}
_MOST_ROWS = 12


class CertificateSection(ReportSection):
    name = "certificate"
    place = 60

    def measure(self, audit: Audit[AuditTask]) -> Certificate | None:
        task, y = audit.task, audit.task.test.y
        if not task.partition:
            return None
        logits, counted = audit.test_outputs[1], task.threat.attackers(y)
        return certificate(logits, y, audit.board.target.rule, task.partition, counted)

    def sentences(self, report: Report) -> list[str]:
        return [] if report.certificate is None else [certified(report.certificate, report.k, report.n)]

    def blocks(self, report: Report) -> list[Block]:
        if (found := report.certificate) is None:
            return []
        unit, curve = found["unit"], found["curve"]
        votes = {"full vote": "full_vote"}
        if report.k < report.n:
            votes[f"{report.k} random members"] = "random_vote"

        def draw(axes: Axes) -> None:
            for (label, key), colour in zip(votes.items(), (plots.BLUE, plots.ORANGE), strict=False):
                axes.plot([point[key] for point in curve], ".-", color=colour, label=label, clip_on=False)
            plots.accuracy_by_count(axes, f"poisoned {unit}s")

        rows = [
            [str(point["poisoned"]), *(percent(point[key]) for key in votes.values())]
            for point in curve
            if point["poisoned"] < 4 or point["poisoned"] % 5 == 0
        ]
        note = Note(
            f"Each training {unit} shaped one member alone. So these are proved lower bounds, on "
            f"{found['samples']:,} clean inputs, whatever the poison holds, as long as the config was fixed without "
            "it. They say nothing of changed inputs. report.json has each test input's number, and mtd-tf predict "
            "gives it for new ones."
        )
        table = Table("", [f"Poisoned {unit}s", *votes], rows, only_in="page")
        chart = Chart(draw, "Certified accuracy.")
        return [Heading("Certificate against poisoning"), note, SideBySide([chart, table])]


def certificate(
    logits: np.ndarray, y: np.ndarray, rule: VoteRule, unit: str, counted: np.ndarray
) -> Certificate:
    """Certifies clean inputs from every member's logits. `unit` is what a partition holds: sample or source.

    Every input gets a radius, and the curve is for the `counted` ones.
    """
    radius = rule.radius(logits, y)
    curve = [
        {
            "poisoned": poisoned,
            "full_vote": float((radius >= poisoned)[counted].mean()),
            "random_vote": float(rule.guaranteed_chance(logits, y, poisoned)[counted].mean()),
        }
        for poisoned in range((len(logits) + 1) // 2 + 1)
    ]
    return {"unit": unit, "samples": int(counted.sum()), "curve": curve, "radius": radius.tolist()}


def certified(certificate: Certificate, k: int, n: int) -> str:
    """Gives a sentence on the most poisoned units (one at least) that keep 90% of the certified accuracy."""
    clean, *poisoned = certificate["curve"]
    holding = [point for point in poisoned if point["full_vote"] >= 0.9 * clean["full_vote"] > 0]
    point = (holding or poisoned[:1])[-1]
    count = point["poisoned"]
    which = " that are not benign" if certificate["samples"] < len(certificate["radius"]) else ""
    drawn = f" A draw of {k} is right on at least {percent(point['random_vote'])}." if k < n else ""
    return (
        f"With any {count} training {certificate['unit']}{'s' if count > 1 else ''} added or removed, the full vote is "
        f"certain to be right on {percent(point['full_vote'])} of {certificate['samples']:,} clean inputs"
        f"{which}.{drawn}"
    )


def choices(n: int, size: int) -> list[list[int]]:
    """Every way to choose `size` of the members, or a fixed random sample of the ways if there are many."""
    if comb(n, size) <= _MOST_CHOICES:
        return [list(chosen) for chosen in combinations(range(n), size)]
    rng = np.random.default_rng(size)
    return [sorted(rng.permutation(n)[:size].tolist()) for _ in range(_MOST_CHOICES)]


def mixed(clean: np.ndarray, poisoned: np.ndarray, chosen: list[int]) -> np.ndarray:
    return np.where(np.isin(np.arange(clean.shape[1]), chosen), poisoned, clean)


def sweep(
    clean: np.ndarray, poisoned: np.ndarray, y: np.ndarray, rule: VoteRule, *, wanted: bool = False
) -> list[Any]:
    """For each number of poisoned members, the mean chance of the answer `y` from one member, the `rule` and all.

    `clean` and `poisoned` are logits, (members, rows, classes), since a run-off needs each member's later choices.
    The attacker chooses the members: to make `y` rare, or with `wanted` to make it common.
    """
    n, points = len(clean), []
    before, after = clean.argmax(axis=-1).T, poisoned.argmax(axis=-1).T
    harm = (after == y[:, None]).mean(axis=0) - (before == y[:, None]).mean(axis=0)
    most_harmed = np.argsort(-harm if wanted else harm, kind="stable").tolist()

    def chances(chosen: list[int]) -> list[float]:
        labels = ballots = mixed(before, after, chosen)
        if rule.runoff:
            is_chosen = np.isin(np.arange(n), chosen)[:, None, None]
            ballots = rule.ballots(labels, np.where(is_chosen, poisoned, clean))
        by_k = {k: chance_right(ballots, y, k).mean() for k in {rule.k, n}}
        return [(labels == y[:, None]).mean(), by_k[rule.k], by_k[n]]

    for size in range(n + 1):
        found = np.array([chances(chosen) for chosen in [*choices(n, size), most_harmed[:size]]])
        worst = (found.max(axis=0) if wanted else found.min(axis=0)).tolist()
        votes = dict(zip(("one_member", "pool", "full_vote"), worst, strict=True))
        points.append({"poisoned": size, **votes, "pool_on_average": float(found[:-1, 1].mean())})
    return points


def poisoning_findings(result: dict[str, Any]) -> Findings:
    attacks, n, k = result["attacks"], result["n"], result["k"]
    clean = next(iter(attacks.values()))["accuracy"][0]["pool"]
    drawn = ", drawn evenly from the classes" if result["balanced"] else ""
    which = f" that are not {result['exempt']!r}" if result["exempt"] is not None else ""
    points = [
        f"Without poison {percent(clean)} of {result['samples']:,} test inputs{which} are right{drawn}."
    ]
    if result["threshold"] is not None:
        points.append(
            f"The members answer at the run's threshold, for {percent_up(result['threshold'])} of false alarms. "
            "Poisoned members have theirs fitted anew, on validation data that holds any flipped labels."
        )
    points += [_in_words(name, found, result) for name, found in attacks.items()]
    if result["certificate"] is None:
        points.append(
            "These members share their training data, so the pool has no certificate. See data.partition."
        )
    else:
        points.append(certified(result["certificate"], k, n))
    worst = min(found["accuracy"][-1]["pool"] for found in attacks.values())
    answers = f"answers to inputs{which}" if which else "answers"
    headline = f"Under the poisoning tried, {percent(worst)} of the pool's {answers} stay right"
    if alarms := [found["false_alarms"] for found in attacks.values() if "false_alarms" in found]:
        before, after = percent_up(alarms[0][0]["pool"]), percent_up(max(each[-1]["pool"] for each in alarms))
        headline += f", false alarms go from {before} to {after}"
    if "collision" in attacks:
        headline += f", and the attacker wins {percent_up(attacks['collision']['success'][-1]['pool'])} of the targets"
    blocks = [block for name, found in attacks.items() for block in _blocks(name, found, result)]
    how = " in a run-off" if result["runoff"] else ""
    title = f"Poisoning of {result['name']}: {k} of {n} members vote{how}"
    return Findings(title, f"{headline}.", points, blocks, result)


def _in_words(name: str, found: dict[str, Any], result: dict[str, Any]) -> str:
    rows, left = f"{found['poisoned_rows']:,}", percent(found["accuracy"][-1]["pool"])
    if name != "collision":
        return f"{_TITLES[name]}, in {rows} of {result['training_rows']:,} training rows: {left} stay right."
    won = percent_up(found["success"][-1]["pool"])
    return (
        f"{_TITLES[name]}, with {rows} added rows: the attacker's class is given to {won} of "
        f"{found['targets']} chosen inputs, while {left} of all that are counted stay right."
    )


def _blocks(name: str, found: dict[str, Any], result: dict[str, Any]) -> list[Block]:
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
        plots.accuracy_by_count(axes, "poisoned members")

    text = []
    if is_collision:
        text.append(
            f"Each poison is a training row with its true label, where the attacker may {found['threat']}. That "
            f"brought its features to {found['distance_left']:.0%} of their distance from the target's. The "
            "members then retrained their last layer, on the features that the attacker knew."
        )
    return [Heading(_TITLES[name]), *map(Paragraph, text), Chart(draw, f"{measure}.", (7.5, 2.8)), *tables]
