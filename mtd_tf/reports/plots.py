"""The page's charts, as SVG in data URIs."""

import base64
import io
import warnings
from collections.abc import Callable

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from mtd_tf.auditing.result import Report
from mtd_tf.reports.proofs import feature_name

BLUE, ORANGE, GREEN, GREY = "#1f5fa8", "#c8551b", "#2b7a4b", "#8a919c"
_STYLE = {
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans", "Arial", "Helvetica"],
    "svg.fonttype": "none",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def chart(draw: Callable[[Axes], object], size: tuple[float, float] = (4.6, 3.0)) -> str:
    # The browser sets the text, so a glyph that Matplotlib's font lacks is no matter.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
        figure = Figure(figsize=size, layout="constrained")
        draw(figure.subplots())
        content = io.BytesIO()
        figure.savefig(content, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return data_uri(content.getvalue(), "svg+xml")


def accuracy_axis(axes: Axes) -> None:
    axes.set_ylim(0, 1.03)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y", color="#e6e8ec")
    axes.set_axisbelow(True)


def accuracy_by(axes: Axes, label: str) -> None:
    """Finishes a chart of accuracies: the label of its x axis, its legend and its y axis."""
    axes.set_xlabel(label)
    axes.legend(frameon=False)
    accuracy_axis(axes)


def budget_curve(report: Report) -> str | None:
    if report.curve is None:
        return None
    points = report.curve["points"]
    budgets, accuracies = ([point[key] for point in points] for key in ("epsilon", "accuracy"))

    def draw(axes: Axes) -> None:
        axes.axvline(report.epsilon, color=ORANGE, linestyle="--", label="audited budget")
        axes.plot(budgets, accuracies, "o-", color=BLUE, clip_on=False, label="found")
        if "proved" in points[0]:
            floors = [point["proved"] for point in points]
            axes.plot(budgets, floors, "s-", color=GREEN, markersize=4, clip_on=False, label="proved")
            axes.fill_between(budgets, floors, accuracies, color=GREY, alpha=0.15, linewidth=0)
        axes.xaxis.set_major_locator(MaxNLocator(5))
        accuracy_by(axes, "budget (epsilon)")

    return chart(draw)


def resend_curve(report: Report) -> str | None:
    if report.k == report.n:
        return None
    attempts = np.geomspace(1, 100, 30)
    accuracies = [(report.chances[report.counted] ** times).mean() for times in attempts]
    fixed = [row for row in report.comparisons if row.k == report.n > 1 or row.name.startswith("undef")]

    def draw(axes: Axes) -> None:
        axes.semilogx(attempts, accuracies, color=BLUE, label="this pool")
        for row, colour in zip(fixed, (GREY, ORANGE), strict=False):
            axes.axhline(row.worst_case_accuracy, color=colour, linestyle="--", label=row.name)
        axes.set_xticks([1, 10, 100], ["1", "10", "100"])
        accuracy_by(axes, "attempts per input")

    return chart(draw)


def detection_curve(report: Report) -> str | None:
    if (found := report.detection) is None or not (curve := found["curve"]):
        return None
    alarms = [point["false_alarm_rate"] for point in curve]
    served = {"clean": found["clean_detection_rate"], "attacked": found["detection_rate"]}

    def draw(axes: Axes) -> None:
        for (key, rate), colour in zip(served.items(), (BLUE, ORANGE), strict=True):
            axes.plot(alarms, [point[key] for point in curve], color=colour, label=key)
            axes.plot([found["false_alarm_rate"] or 0.0], [rate], "o", color=colour, clip_on=False)
        # Logarithmic, with room for a rate of zero.
        axes.set_xscale("symlog", linthresh=0.001, linscale=0.4)
        axes.set_xticks([0, 0.001, 0.01, 0.1, 1], ["0", "0.1%", "1%", "10%", "100%"])
        axes.set_xlim(0, 1)
        axes.set_ylabel("detected")
        accuracy_by(axes, "false alarms")

    return chart(draw)


def certificate_curve(report: Report) -> str | None:
    if report.certificate is None:
        return None
    unit, curve = report.certificate["unit"], report.certificate["curve"]
    lines = {"full vote": "full_vote"}
    if report.k < report.n:
        lines[f"{report.k} random members"] = "random_vote"

    def draw(axes: Axes) -> None:
        for (label, key), colour in zip(lines.items(), (BLUE, ORANGE), strict=False):
            axes.plot([point[key] for point in curve], ".-", color=colour, label=label, clip_on=False)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        accuracy_by(axes, f"poisoned {unit}s")

    return chart(draw)


def feature_curve(report: Report) -> str | None:
    if report.proof is None or (found := report.proof["features"]) is None:
        return None

    def draw(axes: Axes) -> None:
        axes.plot(
            [point["accuracy"] for point in found["curve"]], ".-", color=GREEN, label="proved", clip_on=False
        )
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        accuracy_by(axes, f"changed {feature_name(report)}s")

    return chart(draw)


def training_curves(report: Report, *keys: str) -> str | None:
    """One line per member for each key: solid for the first, dashed for the second."""
    histories = [history for history in report.training.values() if history]
    if not histories:
        return None

    def draw(axes: Axes) -> None:
        for key, style, colour in zip(keys, ("-", "--"), (BLUE, ORANGE), strict=False):
            for number, history in enumerate(history for history in histories if key in history[0]):
                label = key.replace("_", " ") if number == 0 else None
                series = ([point[name] for point in history] for name in ("epoch", key))
                axes.plot(*series, style, color=colour, alpha=0.6, linewidth=1, label=label)
        axes.set_xlabel("epoch")
        axes.legend(frameon=False)
        if "accuracy" in keys[0]:
            accuracy_axis(axes)

    return chart(draw)
