"""What a report is made of. Every string in a block is plain text, which each view escapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import numpy as np
    from matplotlib.axes import Axes


def percent(share: float | None) -> str:
    """Rounds down, so that 99.96% never shows as 100%."""
    if share is None:
        return "not run"
    return f"{math.floor(share * 1000 + 1e-6) / 10:.1f}%" if math.isfinite(share) else "unknown"


def percent_up(share: float) -> str:
    """Rounds up, for the attacker's successes and false alarms, so that 0.04% never shows as 0%."""
    return f"{math.ceil(share * 1000 - 1e-6) / 10:.1f}%"


def needed_columns(
    header: Sequence[str], rows: Sequence[Sequence[str]], repeats: Mapping[str, str] | None = None
) -> tuple[list[str], list[list[str]]]:
    """Leaves out empty columns, and each key of `repeats` that has the same cells as the column that it maps to."""
    cells = {name: [row[place] for row in rows] for place, name in enumerate(header)}
    repeated = {name for name, other in (repeats or {}).items() if cells.get(name) == cells.get(other)}
    kept = [place for place, name in enumerate(header) if any(cells[name]) and name not in repeated]
    return [header[place] for place in kept], [[row[place] for place in kept] for row in rows]


class Block:
    """One piece of a report. The page shows every kind, and the terminal the tables and remarks."""


@dataclass(frozen=True)
class Heading(Block):
    text: str
    level: Literal[2, 3] = 2


@dataclass(frozen=True)
class Paragraph(Block):
    text: str


@dataclass(frozen=True)
class Remark(Block):
    """A paragraph that the terminal shows too, without its heading: findings that the summary has no room for."""

    text: str


def remark(sentences: Sequence[str]) -> list[Block]:
    """One remark of all the sentences, if there are any."""
    return [Remark(" ".join(sentences))] if sentences else []


@dataclass(frozen=True)
class Note(Block):
    """A paragraph in small print."""

    text: str


@dataclass(frozen=True)
class Bullets(Block):
    items: Sequence[str]


@dataclass(frozen=True)
class KeyFigures(Block):
    """Large figures under the headline, each with its label."""

    figures: Sequence[tuple[str, str]]
    main: int
    """The place of the one that matters most."""


@dataclass(frozen=True)
class Table(Block):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    labels: int = 1
    """How many of the first columns name the row."""
    only_in: Literal["page", "terminal"] | None = None
    highlighted: Collection[int] = ()
    """The places of the rows to stress, such as the audited model's."""
    failed: Collection[int] = ()
    """The places of the rows to warn of."""
    text_columns: Collection[str] = ()
    """The headers of the columns that hold words."""
    minor_columns: Collection[str] = ()
    """The headers of the columns that a narrow screen leaves out."""


@dataclass(frozen=True)
class HeatMap(Block):
    """A table whose cells are shaded. Each row is its label and then its cells, as text and a shade from 0 to 1."""

    title: str
    header: Sequence[str]
    rows: Sequence[tuple[str, Sequence[tuple[str, float]]]]
    colour: Literal["blue", "orange"] = "blue"

    @classmethod
    def of_counts(
        cls,
        title: str,
        truths: Sequence[str],
        answers: Sequence[str],
        matrix: Sequence[Sequence[float]],
        written: Callable[[float], str],
    ) -> HeatMap:
        """Makes a confusion matrix, in which a count is shaded by its share of its row."""
        cells = ([(written(count), count / (sum(row) or 1)) for count in row] for row in matrix)
        return cls(title, ["", *answers], list(zip(truths, cells, strict=True)))


@dataclass(frozen=True)
class Chart(Block):
    """A Matplotlib chart, which is drawn only for the page. `reports.plots` has the colours and the axes."""

    draw: Callable[[Axes], object]
    caption: str
    inches: tuple[float, float] = (4.6, 3.0)


@dataclass(frozen=True)
class Pictures(Block):
    """Images in a row, by their descriptions. Each is a uint8 array, grey or RGB."""

    images: dict[str, np.ndarray]


@dataclass(frozen=True)
class EditedText(Block):
    runs: Sequence[tuple[str, str]]
    """Runs of words, each after its mark: "same", "del" or "ins"."""


@dataclass(frozen=True)
class SideBySide(Block):
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Cards(Block):
    """A grid of framed blocks, each with its caption."""

    cards: Sequence[tuple[Block, str]]
