"""Clean figures by the length of a text, which show a model that goes by length alone."""

from typing import Any, TypedDict

import numpy as np

from mtd_tf.measuring.result import Result
from mtd_tf.measuring.section import Audit, ReportSection
from mtd_tf.reports.blocks import Block, Heading, Table, percent, percent_up

_LONGEST = (50, 200, 1000, 5000)
_NOTABLE_SHARE, _NOTABLE_COUNT = 0.05, 5


class LengthBand(TypedDict):
    """The clean texts of `shortest` to `longest` characters; the last band has no end.

    With a benign class, `benign` of the `texts` are of it. A rate is `None` where it has no texts to count.
    """

    shortest: int
    longest: int | None
    texts: int
    accuracy: float
    benign: int
    detection_rate: float | None
    false_alarm_rate: float | None


class ByLength(ReportSection):
    name = "by_length"

    def measure(self, audit: Audit[Any]) -> list[LengthBand] | None:
        board, benign = audit.board, audit.benign
        if not audit.is_full or audit.task.figure_only:
            return None
        if board.target.is_costly:
            x, y, labels = board.x, board.goal.y, board.clean.labels
        else:
            x, y, labels = audit.task.test.x, audit.task.test.y, audit.test_labels
        odds = board.target.rule.odds(labels, board.target.classes)
        return length_bands(np.array([*map(len, np.ravel(x))]), y, odds, benign)

    def sentences(self, report: Result) -> list[str]:
        bands: list[LengthBand] = report.sections.get(self.name, [])
        alarms = [(band["false_alarm_rate"], band["benign"], band) for band in bands]
        misses: list[tuple[float | None, int, LengthBand]] = [
            (1 - rate, band["texts"] - band["benign"], band)
            for band in bands
            if (rate := band["detection_rate"]) is not None
        ]
        said = []
        if band := _outlier(alarms):
            said.append(
                f"False alarms depend on length: {percent_up(band['false_alarm_rate'] or 0)} of the "
                f"{band['benign']:,} harmless texts of {_span(band)} characters raise one."
            )
        if band := _outlier(misses):
            said.append(
                f"Detection depends on length: {percent(band['detection_rate'])} of the "
                f"{band['texts'] - band['benign']:,} harmful texts of {_span(band)} characters are caught."
            )
        return said

    def blocks(self, report: Result) -> list[Block]:
        if not (bands := report.sections.get(self.name)):
            return []
        header = ["texts", "accuracy"]
        rows = [[f"{band['texts']:,}", percent(band["accuracy"])] for band in bands]
        if any(band["benign"] or band["detection_rate"] is not None for band in bands):
            header, rows = ["harmful", "detected", "harmless", "false alarms"], [*map(_detector_cells, bands)]
        rows = [[_span(band), *cells] for band, cells in zip(bands, rows, strict=True)]
        return [Heading("By length"), Table("", ["Characters", *header], rows, "Without attack.")]


def length_bands(
    lengths: np.ndarray, y: np.ndarray, odds: np.ndarray, benign: int | None
) -> list[LengthBand]:
    """The bands that have texts. `odds` holds each text's chance of each answer."""

    def alarm_rate(rows: np.ndarray) -> float | None:
        return float(1 - odds[rows, benign].mean()) if benign is not None and rows.any() else None

    places, is_benign = np.searchsorted(_LONGEST, lengths), y == benign
    return [
        {
            "shortest": _LONGEST[place - 1] + 1 if place else 0,
            "longest": _LONGEST[place] if place < len(_LONGEST) else None,
            "texts": int((rows := places == place).sum()),
            "accuracy": float(odds[rows, y[rows]].mean()),
            "benign": int((rows & is_benign).sum()),
            "detection_rate": alarm_rate(rows & ~is_benign),
            "false_alarm_rate": alarm_rate(rows & is_benign),
        }
        for place in np.unique(places)
    ]


def _outlier(errors: list[tuple[float | None, int, LengthBand]]) -> LengthBand | None:
    """From each band's rate of errors and number of texts: the worst, if it is clearly worse than the whole."""
    known = [(rate, count, band) for rate, count, band in errors if rate is not None]
    usual = sum(rate * count for rate, count, _ in known) / max(1, sum(count for _, count, _ in known))
    worse = [
        (rate, band)
        for rate, count, band in known
        if rate > max(usual + _NOTABLE_SHARE, 2 * usual) and rate * count >= _NOTABLE_COUNT
    ]
    return max(worse, key=lambda pair: pair[0])[1] if worse else None


def _detector_cells(band: LengthBand) -> list[str]:
    caught, alarms = band["detection_rate"], band["false_alarm_rate"]
    return [
        f"{band['texts'] - band['benign']:,}",
        "-" if caught is None else percent(caught),
        f"{band['benign']:,}",
        "-" if alarms is None else percent_up(alarms),
    ]


def _span(band: LengthBand) -> str:
    if band["longest"] is None:
        return f"over {band['shortest'] - 1:,}"
    return (
        f"{band['shortest']:,} to {band['longest']:,}" if band["shortest"] else f"up to {band['longest']:,}"
    )
