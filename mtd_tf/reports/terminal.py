"""An audit as a few lines and a short table."""

import shutil
import textwrap
from collections.abc import Sequence

from mtd_tf.auditing.result import Report
from mtd_tf.core.errors import printable
from mtd_tf.reports import ecg
from mtd_tf.reports.blocks import percent
from mtd_tf.reports.edit_kinds import edit_table
from mtd_tf.reports.verdict import attackers, comparison_table, findings, flag_rows, headline


def lead(first: str, points: Sequence[str]) -> str:
    width = min(100, shutil.get_terminal_size().columns)
    first, *points = map(printable, (first, *points))
    bullets = (textwrap.fill(point, width, initial_indent="- ", subsequent_indent="  ") for point in points)
    return "\n".join([textwrap.fill(first, width), "", *bullets])


def summary(report: Report) -> str:
    blocks = [lead(headline(report), [*findings(report), *ecg.notes(report)])]
    if beats := ecg.class_table(report):
        blocks.append(table(beats[0], beats[1:]))
    if report.checks or (report.attacks[-1:] and report.attacks[-1].cumulative):
        levels = [
            (attackers(report)[level], percent(figure)) for level, figure in report.by_knowledge.items()
        ]
        blocks.append(table(("The attacker", "accuracy"), levels))
    else:
        alone = [(row.name, percent(row.accuracy), percent(row.within_budget)) for row in report.attacks]
        blocks.append(table(("Attack", "accuracy", "in budget"), alone))
    if kinds := edit_table(report):
        blocks.append(table(kinds[0], kinds[1:]))
    for rows in filter(None, (report.comparisons, report.by_k)):
        header, *cells = comparison_table(report, rows, ["100"])
        blocks.append(table(header, cells))
    if flags := flag_rows(report):
        blocks.append(
            table(("With a flag", "cost", "clean flagged", "wrong, unflagged", "100 attempts"), flags)
        )
    return "\n\n".join(blocks)


def table(header: Sequence[str], rows: Sequence[Sequence[str]], labels: int = 1) -> str:
    header, *rows = ([" ".join(printable(cell).splitlines()) for cell in row] for row in (header, *rows))
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]

    def line(cells: Sequence[str]) -> str:
        sides = [str.ljust] * labels + [str.rjust] * (len(widths) - labels)
        return "  ".join(side(cell, width) for side, cell, width in zip(sides, cells, widths, strict=True))

    return "\n".join([line(header), line(["-" * width for width in widths]), *map(line, rows)])
