"""A result as its readers get it: a JSON file, a page and terminal text."""

import html
import json
import shutil
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from mtd_tf.core.errors import InputError, printable
from mtd_tf.core.files import json_text, locked_folder, staged, write_atomically
from mtd_tf.reports.blocks import Block, Bullets, KeyFigures, Remark, SideBySide, Table
from mtd_tf.reports.signed_png import STICKER, is_signed, signed_png

REPORT_FORMAT = 2
"""In format 1, the accuracies also counted the inputs of an exempt class."""
AUDIT = "audit"
_IN_EVERY_PAGE = b"content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">\n<title>"
_JSON_START = b'{\n "format": '


@dataclass(frozen=True)
class Findings:
    """A headline, the main points, and the blocks that give the details."""

    title: str
    headline: str
    points: Sequence[str] = field(repr=False)
    blocks: Sequence[Block] = field(repr=False)
    figures: dict[str, Any] = field(repr=False)
    """What the JSON file holds."""
    page: Path | None = None
    advice: str = field(default="", repr=False)
    """What to do next."""
    is_inconclusive: bool = field(default=False, repr=False)
    sticker: Any = field(default=None, repr=False, compare=False)
    """A grey or RGB array of bytes, to save beside the page."""

    def text(self) -> str:
        """Gives the headline, the points, the tables and the remarks, for a terminal."""
        return "\n\n".join([lead(self.headline, self.points, self.advice), *_for_terminal(self.blocks)])

    def html(self) -> str:
        """Gives one page that needs no other file, no network and no script."""
        # Commands that draw no page should not wait for these imports.
        from jinja2 import Environment, PackageLoader, StrictUndefined

        from mtd_tf.reports import plots

        loader = PackageLoader("mtd_tf.reports", ".")
        environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
        blocks = sorted([Bullets(self.points), *self.blocks], key=lambda one: not isinstance(one, KeyFigures))
        template = environment.get_template("page.html.j2")
        return template.render(findings=self, blocks=blocks, svg=plots.svg, png=plots.png)

    def framed_html(self) -> str:
        """Gives the page for a notebook. The empty sandbox keeps its styles in and lets nothing run."""
        style = "width: 100%; height: 44rem; border: 1px solid #8884; resize: vertical"
        page = html.escape(self.html())
        return f'<iframe sandbox="" title="Audit report" style="{style}" srcdoc="{page}"></iframe>'

    def saved(self, stem: Path) -> Self:
        """Writes `<stem>.json` and `<stem>.html`, and any sticker as `<stem>.sticker.png`. If it fails, no page or
        sticker is left beside another result's JSON."""
        data, page = stem.with_suffix(".json"), stem.with_suffix(".html")
        figures, content = json_text({"format": REPORT_FORMAT, **self.figures}), self.html()
        with locked_folder(stem.parent):
            check_replaceable(stem, _kind(self.figures))
            with staged(data, figures) as commit_data, staged(page, content) as commit_page:
                page.unlink(missing_ok=True)
                stem.with_suffix(STICKER).unlink(missing_ok=True)
                commit_data()
                commit_page()
            if self.sticker is not None:
                write_atomically(stem.with_suffix(STICKER), signed_png(self.sticker))
        return replace(self, page=page)


def _for_terminal(blocks: Sequence[Block]) -> Iterator[str]:
    for block in blocks:
        if isinstance(block, SideBySide):
            yield from _for_terminal(block.blocks)
        elif isinstance(block, Remark):
            yield textwrap.fill(printable(block.text), _width(), break_on_hyphens=False)
        elif isinstance(block, Table) and block.only_in != "page":
            lines = text_table(block.header, block.rows, block.labels)
            yield f"{one_line(block.title)}\n{lines}" if block.title else lines


def _width() -> int:
    return min(100, shutil.get_terminal_size().columns)


def check_replaceable(stem: Path, kind: str = AUDIT) -> None:
    """Refuses to overwrite anything but an earlier result of this `kind`: an audit, "poisoning", or a paper."""
    data, html = stem.with_suffix(".json"), stem.with_suffix(".html")
    if data.exists() and not _is_result(data.read_bytes(), kind):
        other = data
    elif html.exists() and _IN_EVERY_PAGE not in html.read_bytes():
        other = html
    elif (sticker := stem.with_suffix(STICKER)).exists() and not is_signed(sticker):
        other = sticker
    else:
        return
    raise InputError(
        f"{other} is not an earlier {kind} report of mtd-tf, so it is not overwritten. "
        "Move it, or choose another folder with --out."
    )


def _is_result(content: bytes, kind: str) -> bool:
    try:
        figures = json.loads(content)
    except ValueError:
        return content.startswith(_JSON_START)  # One of ours that was cut short.
    return isinstance(figures, dict) and "format" in figures and _kind(figures) == kind


def _kind(figures: dict[str, Any]) -> str:
    if "worst_case_accuracy" in figures:
        return AUDIT
    return "poisoning" if "training_rows" in figures else str(figures.get("paper"))


def lead(first: str, points: Sequence[str], advice: str = "") -> str:
    width = _width()
    first, *points = map(printable, (first, *points))
    bullets = (textwrap.fill(point, width, initial_indent="- ", subsequent_indent="  ") for point in points)
    step = [textwrap.fill(f"Next: {printable(advice)}", width, break_on_hyphens=False), ""] if advice else []
    return "\n".join([textwrap.fill(first, width), "", *step, *bullets])


def one_line(text: str) -> str:
    return " ".join(printable(text).splitlines())


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]], labels: int = 1) -> str:
    header, *rows = ([*map(one_line, row)] for row in (header, *rows))
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]

    def line(cells: Sequence[str]) -> str:
        sides = [str.ljust] * labels + [str.rjust] * (len(widths) - labels)
        return "  ".join(side(cell, width) for side, cell, width in zip(sides, cells, widths, strict=True))

    return "\n".join([line(header), line(["-" * width for width in widths]), *map(line, rows)])
