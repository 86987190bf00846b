"""The page's charts and pictures, as data URIs."""

import base64
import io
import warnings

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from PIL import Image

from mtd_tf.reports.blocks import Chart

BLUE, ORANGE, GREEN, GREY = "#1f5fa8", "#c8551b", "#2b7a4b", "#8a919c"
_STYLE = {
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans", "Arial", "Helvetica"],
    "svg.fonttype": "none",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def _data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def png(image: np.ndarray) -> str:
    content = io.BytesIO()
    Image.fromarray(image).save(content, "PNG")
    return _data_uri(content.getvalue(), "png")


def svg(chart: Chart) -> str:
    # The browser sets the text, so a glyph that Matplotlib's font lacks is no matter.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
        figure = Figure(figsize=chart.inches, layout="constrained")
        chart.draw(figure.subplots())
        content = io.BytesIO()
        figure.savefig(content, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return _data_uri(content.getvalue(), "svg+xml")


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


def accuracy_by_count(axes: Axes, label: str) -> None:
    """As `accuracy_by`, for an x axis of whole numbers."""
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    accuracy_by(axes, label)
