"""Sentences and tables as text that is safe to print."""

import shutil
import textwrap
from collections.abc import Sequence

from mtd_tf.core.errors import printable


def lead(first: str, points: Sequence[str]) -> str:
    width = min(100, shutil.get_terminal_size().columns)
    first, *points = map(printable, (first, *points))
    bullets = (textwrap.fill(point, width, initial_indent="- ", subsequent_indent="  ") for point in points)
    return "\n".join([textwrap.fill(first, width), "", *bullets])


def one_line(text: str) -> str:
    return " ".join(printable(text).splitlines())


def table(header: Sequence[str], rows: Sequence[Sequence[str]], labels: int = 1) -> str:
    header, *rows = ([*map(one_line, row)] for row in (header, *rows))
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]

    def line(cells: Sequence[str]) -> str:
        sides = [str.ljust] * labels + [str.rjust] * (len(widths) - labels)
        return "  ".join(side(cell, width) for side, cell, width in zip(sides, cells, widths, strict=True))

    return "\n".join([line(header), line(["-" * width for width in widths]), *map(line, rows)])
