"""An audit in plain words, for the terminal and the page alike."""

import math
from collections.abc import Sequence

from mtd_tf.auditing.result import SEEN_TEST_ROWS, UNDEFENDED, Comparison, Report
from mtd_tf.auditing.sections import ColumnControl
from mtd_tf.measuring.metrics import FEWEST_ROWS
from mtd_tf.reports.blocks import percent, percent_up
from mtd_tf.reports.proofs import certified, proved

KNOWLEDGE = {
    "data": "knows the data only",
    "queries": "can query",
    "everything": "holds the weights and keys",
}
_NOTICEABLE = 0.005
_MOST_NAMED = 8


def attackers(report: Report) -> dict[str, str]:
    """`KNOWLEDGE`, with the number of queries that stands behind the second figure."""
    if report.queries is None:
        return KNOWLEDGE
    uncounted = dict.fromkeys(
        row.name for row in report.attacks if row.knowledge == "queries" and not row.queries
    )
    besides = "".join(f", plus {name}" for name in uncounted)
    return KNOWLEDGE | {"queries": f"can query (up to {report.queries:,} queries an input{besides})"}


def counted_in(report: Report, metric: str = "accuracy") -> str:
    """Follows the name of a figure, where that leaves out some classes."""
    rare = report.rare_classes if metric.startswith("macro") else []
    left_out = rare if report.exempt is None else [report.exempt, *rare]
    return f" without {' and '.join(map(repr, left_out))}" if left_out else ""


def headline(report: Report) -> str:
    return " ".join([_worst_case(report), *_false_alarms(report), *_worse_than_undefended(report)])


def _undefended(report: Report) -> Comparison | None:
    return next((row for row in report.comparisons if row.name == UNDEFENDED), None)


def _at_threshold(row: Comparison) -> str:
    """Follows a figure of a compared detector."""
    if row.detection is None or (rate := row.detection["false_alarm_rate"]) is None:
        return ""
    is_equal = row.detection["equal_false_alarms"]
    return " at equal false alarms" if is_equal else f" at {percent_up(rate)} false alarms"


def _worse_than_undefended(report: Report) -> list[str]:
    if (plain := _undefended(report)) is None:
        return []
    figures = [("keeps", plain.worst_case_accuracy, report.worst_case_accuracy)]
    if plain.detection is not None and report.detection is not None:
        figures.insert(0, ("detects", plain.detection["detection_rate"], report.detection["detection_rate"]))
    return [
        f"The defended model is worse under attack than the undefended one, which {verb} {percent(other)} "
        f"against {percent(own)}{_at_threshold(plain)}."
        for verb, other, own in figures
        if other > own and percent(other) != percent(own)
    ][:1]


def _false_alarms(report: Report) -> list[str]:
    """The accuracies leave the exempt inputs out, so alone they would flatter a model that flags everything."""
    if report.exempt is None:
        return []
    if (rate := report.false_alarm_rate) is None:
        return [f"False alarms were not measured, since no input is {report.exempt!r}."]
    return [f"Of the {report.exempt!r} inputs, {percent_up(rate)} raise a false alarm."]


def _worst_case(report: Report) -> str:
    worst = percent(report.worst_case_accuracy)
    if not report.beats_majority:
        whole = report.whole_test_set
        return (
            f"Not measurably better than always answering the commonest class: without attack "
            f"{percent(whole['accuracy'])} of {whole['samples']:,} answers are right, and that would give "
            f"{percent(whole['majority_baseline'])}."
        )
    answers = "the answers" + f" to inputs that are not {report.exempt!r}" * (report.exempt is not None)
    if report.status != "ok":
        lower = (
            f"as low as the proved {percent(floor)}" if (floor := report.proved_accuracy) else "much lower"
        )
        return f"Inconclusive: the attacks left {worst} of {answers} right, but the true worst case may be {lower}."
    floor = 0.0 if report.exhaustive else report.figure(proved=True)
    certain = f", and at least {percent(floor)} are proved to" * (floor >= 0.001)
    stay = f"{worst} of {answers} stay right{certain}."
    if report.worst_case_accuracy / max(report.clean_accuracy, 1e-9) < 0.1:
        return f"Broken: under attack only {stay}"
    if report.records:  # A mean over the classes of beats would hide the one that falls.
        judged = (name for name in report.records["classes"] if name not in report.records["few"])
        recalls = (
            f"{percent(row['worst_case_recall'])} of {name}"
            for name in judged
            if (row := report.per_class.get(name))
        )
        stay = f"these shares of beats stay right: {', '.join(recalls)}."
    return f"Under {'every allowed change' if report.exhaustive else 'the strongest attacks tried'}, {stay}"


def findings(report: Report) -> list[str]:
    low, high = report.confidence_interval
    drawn = ", drawn evenly from the classes" if report.balanced else ""
    which = f" that are not {report.exempt!r}" * (report.exempt is not None)
    said = [
        f"The attacker may {report.threat}.",
        f"Without attack {percent(report.clean_accuracy)} are right. Measured on {report.samples:,} {report.split} "
        f"inputs{which}{drawn}; the worst case's 95% interval is {percent(low)} to {percent(high)}.",
    ]
    if report.exempt is not None:
        said.append(f"No accuracy below counts the {report.exempt!r} inputs, which do not change.")
    elif report.balanced:
        samples, accuracy = report.whole_test_set["samples"], percent(report.whole_test_set["accuracy"])
        said.append(f"Of all {samples:,} clean inputs, as they come, {accuracy} are right.")
    if report.k < report.n:
        left = percent(report.resend["100"])
        said.append(f"An attacker who may resend each input 100 times leaves {left}.")
    if report.certificate is not None:
        said.append(certified(report.certificate, report.k, report.n))
    return [
        *report.doubts,
        *said,
        *proved(report),
        *[SEEN_TEST_ROWS] * bool(report.held_out and report.held_out["may_be_known"]),
        *_held_out(report),
        *_backbone(report),
        *_cost_of_hardening(report),
        *_columns(report),
        *_imbalance(report),
        *_rare_classes(report),
        *_detection(report),
        *_review(report),
        *_gain_from_randomness(report),
        *_queries_only(report),
        *_thresholds(report),
    ]


def _queries_only(report: Report) -> list[str]:
    return [
        f"The figure for {row.name}, {percent(row.worst_case_accuracy)}, comes from queries alone. "
        "Its true worst case may be lower."
        for row in report.comparisons
        if row.basis == "queries"
    ]


def _thresholds(report: Report) -> list[str]:
    rows = [(row.name, row.detection) for row in report.comparisons[:-1] if row.detection is not None]
    if not rows or (rate := report.false_alarm_rate) is None:
        return ["No benign input was given, so the compared models keep their own thresholds."] * bool(rows)
    moved = f"Compared models are attacked at the threshold that gives the same {percent_up(rate)} of false alarms."
    return [moved] * any(found["equal_false_alarms"] for _, found in rows) + [
        f"The threshold of {name} cannot be moved to {percent_up(rate)} of false alarms: it gives only labels, or too "
        f"few different scores. It is shown at its own {percent_up(own)}, so its detection is not directly comparable."
        for name, found in rows
        if not found["equal_false_alarms"] and (own := found["false_alarm_rate"]) is not None
    ]


def comparison_table(report: Report, rows: Sequence[Comparison], attempts: Sequence[str]) -> list[list[str]]:
    """The header and the rows. Detectors are compared by what they catch and by their false alarms."""
    resent = [f"{times} attempts" for times in attempts]
    # With one harmful class, which alone attacks, the accuracy is the detection rate.
    has_accuracy = report.exempt is None or len(report.classes) > 2

    def cells(row: Comparison) -> list[str]:
        if (found := row.detection) is None:
            shares = row.clean_accuracy, row.worst_case_accuracy, *(row.resend[times] for times in attempts)
            return [*map(percent, shares)]
        shares = (
            found["clean_detection_rate"],
            found["detection_rate"],
            *(found["resend"][n] for n in attempts),
        )
        rate, mark = found["false_alarm_rate"], "its own: " * (not found["equal_false_alarms"])
        alarms = "-" if rate is None else mark + percent_up(rate)
        return [alarms, *map(percent, shares), *[percent(row.worst_case_accuracy)] * has_accuracy]

    header = ["clean", "worst case", *resent]
    if rows[0].detection is not None:
        header = ["false alarms", "detected", "under attack", *resent, *["accuracy left"] * has_accuracy]
    body = ([row.title, *cells(row), f"{row.members_run:g}"] for row in rows)
    return [["Model", *header, "members run"], *body]


def _held_out(report: Report) -> list[str]:
    if (found := report.held_out) is None or (report.modality != "table" and not found["also_in_training"]):
        return []
    repeated = f"{found['also_in_training']:,} of the {found['rows']:,} also occur in training"
    return [f"The {report.split} rows are {found['method']}; {repeated}."]


def _backbone(report: Report) -> list[str]:
    if (found := report.backbone) is None:
        return []
    return [
        f"All members share the layers up to {found['layer']!r}, which hold {found['share']:.0%} of a member's "
        "weights. A rotation renews only the rest, unless it is for a leak or for new data."
    ]


def _cost_of_hardening(report: Report) -> list[str]:
    plain = _undefended(report)
    if plain is None or plain.clean_accuracy - report.clean_accuracy < 2 * _NOTICEABLE:
        return []
    return [
        f"The defense costs {100 * (plain.clean_accuracy - report.clean_accuracy):.1f} points without attack: the "
        f"undefended model has {percent(plain.clean_accuracy)}, and keeps {percent(plain.worst_case_accuracy)}"
        f"{_at_threshold(plain)}."
    ]


def _columns(report: Report) -> list[str]:
    if (found := report.columns) is None:
        return []

    def listed(columns: list[ColumnControl]) -> str:
        return ", ".join(f"{column['name']!r} {percent(column['any_value'])}" for column in columns[:3])

    harmful = [column for column in found["ranking"] if column["any_value"] < found["clean_accuracy"] - 0.02]
    fixed = [column for column in harmful if column["within_threat"] is None]
    said = [
        f"Of {found['samples']} rows that may change, {percent(found['clean_accuracy'])} are right. Free control of "
        f"one column would leave: {listed(harmful)}.",
        f"The worst case assumes that the attacker cannot set these columns: {listed(fixed)}. If they can, allow "
        "that in threat.columns.",
    ]
    return said[: bool(harmful) + bool(fixed)]


def _imbalance(report: Report) -> list[str]:
    is_even = report.whole_test_set["majority_baseline"] < 1.2 / len(report.per_class) + 0.05
    worst = report.worst_case_accuracy
    if report.records or (is_even and (worst > report.majority_baseline or worst < 0.01)):
        return []
    attacked = report.metrics["attacked"]
    judged = [
        item for item in report.per_class.items() if item[0] not in (report.exempt, *report.rare_classes)
    ]
    if len(judged) < 2:
        return []
    name, weakest = min(judged, key=lambda item: item[1]["worst_case_recall"])
    constant = f"Always answering the commonest class would score {percent(report.majority_baseline)}. "
    return [
        f"{constant * bool(report.majority_baseline)}Under attack the "
        f"macro-recall is {percent(attacked['macro_recall'])} and the macro-F1 {percent(attacked['macro_f1'])}; "
        f"the weakest class, {name!r}, keeps {percent(weakest['worst_case_recall'])} of its {weakest['support']:,}."
    ]


def _rare_classes(report: Report) -> list[str]:
    def described(name: str) -> str:
        row = report.per_class.get(name)
        kept = f", which keeps {percent(row['worst_case_recall'])} of its {row['support']}" if row else ""
        return f"{name!r}{kept}"

    if not (rare := report.rare_classes):
        return []
    more = f"; and {len(rare) - _MOST_NAMED} more" * (len(rare) > _MOST_NAMED)
    return [
        f"The macro averages and their gates leave out classes of under {FEWEST_ROWS} {report.split} inputs: "
        f"{'; '.join(map(described, rare[:_MOST_NAMED]))}{more}."
    ]


def _detection(report: Report) -> list[str]:
    if (found := report.detection) is None:
        return []
    alarms = found["false_alarm_rate"]
    false_alarms = "" if alarms is None else f" The false-alarm rate is {percent_up(alarms)}."
    if (asked := report.served.get("decision.false_alarms")) and alarms is not None:
        false_alarms = f"{false_alarms[:-1]}, at a threshold set for {100 * asked:g}%."
    if found["auc"] is not None and found["average_precision"] is not None:
        auc, precision = (
            math.floor(1000 * figure) / 1000 for figure in (found["auc"], found["average_precision"])
        )
        false_alarms += f" Without attack the AUC is {auc:.3f}, and the average precision {precision:.3f}."
    return [
        f"Of the inputs that are not {found['benign']!r}, {percent(found['clean_detection_rate'])} are detected, "
        f"and {percent(found['detection_rate'])} when they try to pass as it.{false_alarms}"
    ]


def _review(report: Report) -> list[str]:
    if (found := report.review) is None:
        return []
    once, resent = found["wrong_unflagged"], found["resend"]["100"]
    again = f", and {percent_up(resent)} with 100 attempts" if report.k < report.n else ""
    said = [
        f"{percent_up(found['clean_rate'])} of clean inputs are flagged as unsure. The attacker can make "
        f"{percent_up(once)} wrong and unflagged{again}."
    ]
    if found["one_network"]:
        best = min(found["one_network"], key=lambda row: row["wrong_unflagged"])
        # A few inputs either way are chance.
        lead, noticeable = best["wrong_unflagged"] - once, max(_NOTICEABLE, 2.5 / report.samples)
        through = percent_up(best["wrong_unflagged"])
        other = f"one network ({best['name']}) that flags the same share lets {through} through"
        undone = " Resending undoes that gain." * (best["wrong_unflagged"] - resent <= noticeable)
        gain = f"The pool's flag gains {100 * lead:.1f} points at one attempt: {other}.{undone}"
        said.append(gain if lead > noticeable else f"The flag needs no pool: {other}.")
    return said


def flag_rows(report: Report) -> list[tuple[str, ...]]:
    """For the pool and each single network: the cost, the clean share flagged, and what gets through."""
    if (found := report.review) is None or not found["one_network"]:
        return []
    rows = [
        (row["name"], row["cost"], row["clean_rate"], row["wrong_unflagged"], row["wrong_unflagged"])
        for row in found["one_network"]
    ]
    rows.append(("this pool", 1, found["clean_rate"], found["wrong_unflagged"], found["resend"]["100"]))
    return [(name, f"{cost:.2f}", *map(percent_up, shares)) for name, cost, *shares in rows]


def _gain_from_randomness(report: Report) -> list[str]:
    fixed = [row for row in report.comparisons if row.name in ("best single member", "full vote")]
    if not fixed or report.k == report.n:
        return []
    best = max(fixed, key=lambda row: row.worst_case_accuracy)
    lead = report.worst_case_accuracy - best.worst_case_accuracy
    other = f"the {best.name}, which never moves, keeps {percent(best.worst_case_accuracy)}"
    if lead <= _NOTICEABLE:
        return [f"Drawing at random does not help against this attacker: {other}."]
    is_undone = report.resend["100"] <= best.worst_case_accuracy + _NOTICEABLE
    undone = " Resending undoes that gain." if is_undone else ""
    return [f"Drawing at random gains {100 * lead:.1f} points at one attempt: {other}.{undone}"]
