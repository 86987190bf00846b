"""An experiment's result as JSON, one page and terminal text: for `poison` and `reproduce`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from mtd_tf.auditing.result import REPORT_FORMAT
from mtd_tf.reports import terminal
from mtd_tf.reports.page import template
from mtd_tf.reports.saving import save_pair


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    labels: int = 1
    """How many of the first columns name the row."""


@dataclass(frozen=True)
class Part:
    title: str
    text: Sequence[str] = ()
    tables: Sequence[Table] = ()
    charts: Sequence[tuple[str, str]] = ()
    """Each one's data URI and caption."""


@dataclass(frozen=True)
class Findings:
    title: str
    headline: str
    points: Sequence[str] = field(repr=False)
    parts: Sequence[Part] = field(repr=False)
    figures: dict[str, Any] = field(repr=False)
    """What the JSON file holds."""
    page: Path | None = None

    def saved(self, stem: Path) -> Self:
        """Writes `<stem>.json` and `<stem>.html`."""
        save_pair(
            stem, {"format": REPORT_FORMAT, **self.figures}, template("findings.html.j2").render(f=self)
        )
        return replace(self, page=stem.with_suffix(".html"))

    def text(self) -> str:
        tables = (table for part in self.parts for table in part.tables)
        blocks = [f"{one.title}\n{terminal.table(one.header, one.rows, one.labels)}" for one in tables]
        return "\n\n".join([terminal.lead(self.headline, self.points), *blocks])
