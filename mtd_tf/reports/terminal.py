"""An audit as a few lines and a short table."""

from __future__ import annotations

import shutil
import textwrap
from collections.abc import Sequence

from mtd_tf.auditing.result import Comparison, Report
from mtd_tf.reports.verdict import KNOWLEDGE, findings, headline, percent


def summary(report: Report) -> str:
    width = min(100, shutil.get_terminal_size().columns)
    blocks = [
        textwrap.fill(headline(report), width),
        "\n".join(
            textwrap.fill(line, width, initial_indent="- ", subsequent_indent="  ")
            for line in findings(report)
        ),
    ]
    if report.checks or (report.attacks[-1:] and report.attacks[-1].cumulative):
        levels = [(KNOWLEDGE[level], percent(figure)) for level, figure in report.by_knowledge.items()]
        blocks.append(_table(("The attacker", "accuracy"), levels))
    else:
        alone = [(row.name, percent(row.accuracy), percent(row.within_budget)) for row in report.attacks]
        blocks.append(_table(("Attack", "accuracy", "in budget"), alone))
    blocks += [_comparisons(rows) for rows in (report.comparisons, report.by_k) if rows]
    return "\n\n".join(blocks)


def _comparisons(rows: Sequence[Comparison]) -> str:
    cells = [
        (
            row.name,
            *map(percent, (row.clean_accuracy, row.worst_case_accuracy, row.resend["100"])),
            f"{row.members_run:.2f}",
        )
        for row in rows
    ]
    return _table(("Model", "clean", "worst case", "100 attempts", "members run"), cells)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]

    def line(cells: Sequence[str]) -> str:
        figures = (cell.rjust(width) for cell, width in zip(cells[1:], widths[1:], strict=True))
        return "  ".join([cells[0].ljust(widths[0]), *figures])

    return "\n".join([line(header), line(["-" * width for width in widths]), *map(line, rows)])
