"""Listing every allowed input, for a threat that gives each column a few values to choose from."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from mtd_tf.core.inputs import Inputs, batches
from mtd_tf.threats.base import Changes, ColumnChoices, Cuts
from mtd_tf.threats.geometry import Region

NOT_FINITE = np.array([-np.inf, np.inf, np.nan], np.float32)
_MOST_WHOLE_NUMBERS = 100_000
_LARGEST_EXACT = 2**24
"""Beyond it, float32 skips whole numbers."""
_MOST_VALUES = 256
_CELLS_AT_ONCE = 500_000


def other_numbers(
    original: float, low: float, high: float, cuts: np.ndarray | None, *, whole: bool
) -> np.ndarray | None:
    """The numbers from `low` to `high` that must be tried besides `original`, or `None` if they are too many.

    With `cuts`, that is the middle of each stretch between them, in their dtype. Without, it is every number.
    """
    low, high = float(low), float(high)
    if low > high:
        return np.zeros(0, np.float32)
    if cuts is not None:
        if cuts.dtype == np.float64:
            low, high = _widened(np.array([low, high]), np.array(original), np.array([-np.inf, np.inf]))
        # A stretch that has no end is tried near its start, since a model may overflow further out.
        far = 2 + 2 * np.abs(np.append(cuts, 0).astype(float).clip(low, high)).max()
        low, high = max(low, -far), min(high, far)
        starts = np.array([low, *cuts[(low < cuts) & (cuts <= high)]], cuts.dtype)
        ends = np.array([*np.nextafter(starts[1:], cuts.dtype.type(-np.inf)), high], cuts.dtype)
        if whole:
            starts, ends = np.ceil(starts), np.floor(ends)
        middles = ((starts.astype(float) + ends) / 2)[starts <= ends]
        values = (np.floor(middles) if whole else middles).astype(cuts.dtype)
        stretch = np.searchsorted(cuts, cuts.dtype.type(original), "right")
        return values[(np.searchsorted(cuts, values, "right") != stretch) | np.isnan(original)]
    is_countable = whole and high - low <= _MOST_WHOLE_NUMBERS and max(-low, high) <= _LARGEST_EXACT
    if low < high and not is_countable:
        return None
    values = np.unique(np.arange(np.ceil(low), np.floor(high) + 1) if low < high else low).astype(np.float32)
    return values[values != original]


def number_choices(
    place: int,
    column: np.ndarray,
    origin: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    cuts: np.ndarray,
    *,
    whole: bool,
    listed: np.ndarray | None = None,
) -> ColumnChoices:
    """For numbers that may each stay, or go from `low` to `high` in float32. The cells are the stretches between
    `cuts` and then those of `NOT_FINITE`, which are left for the caller to allow. A move from a gap or
    an infinity is measured from `origin`. With `listed`, only those numbers are allowed."""
    with np.errstate(over="ignore", invalid="ignore"):
        here, is_open = column.astype(cuts.dtype)[:, None], (low <= high)[:, None]
        low, high = low[:, None], high[:, None]
        if cuts.dtype == np.float64:
            low, high = _widened(low, here, -np.inf), _widened(high, here, np.inf)
        first = np.maximum(low, np.append(-np.inf, cuts).astype(cuts.dtype))
        last = np.minimum(high, np.append(np.nextafter(cuts, -np.inf), np.inf).astype(cuts.dtype))
        if whole:
            first, last = np.ceil(first), np.floor(last)
        origin = np.where(np.isfinite(here), here, origin[:, None])
        nearest = np.clip(np.rint(origin) if whole else origin, first, last)
        if listed is not None:
            points = np.unique([*listed, -np.inf, np.inf]).astype(cuts.dtype)
            nearest = np.clip(origin, first, last)
            below, above = (
                points[np.searchsorted(points, nearest, side) - (side == "right")]
                for side in ("right", "left")
            )
            nearest = np.where(
                (below < first) | (above <= last) & (above - origin < origin - below), above, below
            )
            first, last = np.maximum(first, nearest), np.minimum(last, nearest)
        short = nearest.astype(np.float32)  # Most of the audit holds numbers so.
        short = np.where(short < first, np.nextafter(short, np.inf), short)
        short = np.where(short > last, np.nextafter(short, -np.inf), short)
        nearest = np.where((first <= short) & (short <= last), short, nearest)
    rows, odd = np.arange(len(column)), [column == -np.inf, column == np.inf, np.isnan(column)]
    values = np.hstack([nearest, np.tile(NOT_FINITE, (len(rows), 1))]).astype(column.dtype)
    is_allowed = np.pad(is_open & (first <= last), [(0, 0), (0, len(NOT_FINITE))])
    start = np.select(odd, len(cuts) + 1 + np.arange(len(odd)), np.searchsorted(cuts, here[:, 0], "right"))
    values[rows, start], is_allowed[rows, start] = column, True
    return ColumnChoices({place: values}, is_allowed, start)


def cuts_above(thresholds: np.ndarray, dtype: type = np.float32) -> np.ndarray:
    """The cuts of a column of that `dtype`, for splits that ask whether a number is at most one of `thresholds`."""
    thresholds = thresholds[np.abs(thresholds) < np.finfo(np.float32).max]
    near: np.ndarray = thresholds.astype(dtype)
    return np.unique(np.where(near > thresholds, near, np.nextafter(near, np.inf)))


def _widened(edge: np.ndarray, here: np.ndarray, outward: np.ndarray | float) -> np.ndarray:
    """The furthest float64 that rounds to a float32 bound. A bound at the number itself keeps its digits."""
    edge = edge.astype(np.float32)
    halfway = (edge.astype(float) + np.nan_to_num(np.nextafter(edge, np.asarray(outward, np.float32)))) / 2
    furthest = np.where(halfway.astype(np.float32) == edge, halfway, np.nextafter(halfway, -outward))
    return np.where(edge == here.astype(np.float32), here, furthest)


def combinations(
    original: Sequence[np.ndarray],
    others: Sequence[np.ndarray],
    most_changed: int,
    as_inputs: Callable[[list[np.ndarray]], Inputs],
) -> Changes:
    """Every row in which at most `most_changed` columns take one of their `others`, and the rest their `original`."""
    # ways[i][j]: how many rows the columns from i on can make, with at most j of them changed.
    ways = [[1] * (most_changed + 1)]
    for values in reversed(others):
        later = ways[0]
        ways.insert(0, [1, *(later[j + 1] + len(values) * later[j] for j in range(most_changed))])

    def numbered(rank: np.ndarray) -> Inputs:
        left, columns = np.full(len(rank), most_changed), []
        for first, values, later in zip(original, others, map(np.array, ways[1:]), strict=True):
            changes = rank >= later[left]
            rank = rank - changes * later[left]
            left = left - changes
            choice, rank = np.divmod(rank, later[left])
            columns.append(np.concatenate([first, values])[choice + changes])
        return as_inputs(columns)

    def listed() -> Iterator[Inputs]:
        for part in batches(ways[0][-1], max(1, _CELLS_AT_ONCE // len(original))):
            yield numbered(np.arange(part.start, part.stop))

    return Changes(ways[0][-1], listed())


def every_array(row: np.ndarray, region: Region, cuts: Cuts | None) -> Changes | None:
    """As `Threat.every_change`, for an array whose values each move within separate bounds."""
    if row.size > _MOST_VALUES or (row.astype(np.float32) != row).any():
        return None
    others, is_whole = [], row.dtype.kind in "iu"
    cuts = cuts or [None] * row.size
    for original, low, high, known in zip(row.flat, region.low.flat, region.high.flat, cuts, strict=True):
        if (values := other_numbers(original, low, high, known, whole=is_whole)) is None:
            return None
        others.append(values)

    def as_inputs(columns: list[np.ndarray]) -> np.ndarray:
        return np.stack(columns, 1).reshape(-1, *row.shape[1:]).astype(row.dtype)

    return combinations([*row.reshape(-1, 1)], others, row.size, as_inputs)
