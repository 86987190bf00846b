"""Train, validation and test splits that stay apart, and the partitions of a poisoning certificate.

None depends on a run's seed. Under partitions, a row's place depends on that row alone.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.core.inputs import Inputs
from mtd_tf.data.labels import as_text
from mtd_tf.data.rows import Rows
from mtd_tf.data.settings import DataSettings
from mtd_tf.data.sheets import find_column

_LARGEST_CHAIN = 0.1
_FEW_SOURCES_A_MEMBER = 20


@dataclass(frozen=True)
class Split:
    x: Inputs
    y: np.ndarray
    sources: np.ndarray | None = None
    """Who supplied each row, where members are partitioned by that."""
    groups: np.ndarray | None = None
    """Each row's value of `data.group`."""
    origins: np.ndarray | None = None
    """As in `Rows`."""
    unrounded: Inputs | None = None
    """As in `Rows`. The training split has none."""

    @cached_property
    def hashes(self) -> np.ndarray:
        return row_hashes(self.x)

    @property
    def fingerprint(self) -> bytes:
        sources = b"" if self.sources is None else row_hashes(self.sources).tobytes()
        return self.hashes.tobytes() + self.y.astype("<i4").tobytes() + sources

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: np.ndarray | slice) -> Self:
        """The given rows of every field."""
        every = ((field.name, getattr(self, field.name)) for field in fields(self))
        return replace(
            self, **{name: inputs.take(values, rows) for name, values in every if values is not None}
        )

    def loaded(self) -> Self:
        """The same rows in memory."""
        return replace(self, x=inputs.loaded(self.x))

    def sample(self, size: int | None) -> Self:
        """A fixed random subset, in the data's own order. A smaller sample lies inside a larger one."""
        if size is None or size >= len(self):
            return self
        return self.take(np.sort(np.random.default_rng(0).permutation(len(self))[:size]))

    def sample_evenly(self, size: int | None) -> Self:
        """A fixed random subset with as many rows of each class as it can have."""
        order = np.random.default_rng(0).permutation(len(self))
        turn = pd.Series(self.y[order]).groupby(self.y[order]).cumcount().to_numpy()
        return self.take(np.sort(order[np.argsort(turn, kind="stable")[:size]]))


def joined(parts: Sequence[Split]) -> Split:
    sources = [part.sources for part in parts if part.sources is not None]
    x, y = inputs.join([part.x for part in parts]), np.concatenate([part.y for part in parts])
    return Split(x, y, np.concatenate(sources) if sources else None)


def row_hashes(x: Inputs) -> np.ndarray:
    """A stable 64-bit hash of each input."""
    if isinstance(x, dict) or x.ndim == 1:
        frame = pd.DataFrame(dict(enumerate(inputs.columns(x))))
        return pd.util.hash_pandas_object(frame, index=False).to_numpy()
    return np.frombuffer(b"".join(hashlib.blake2b(row.tobytes(), digest_size=8).digest() for row in x), "<u8")


def split_rows(rows: Rows, y: np.ndarray, settings: DataSettings) -> tuple[Split, Split, Split]:
    """Keeps the source's own splits, and draws the others class by class."""
    part = np.full(len(y), "train", object) if rows.part is None else rows.part.astype(object)
    groups = _groups(rows, y, settings)
    for name, share in (("test", settings.test_share), ("validation", settings.validation_share)):
        if not (part == name).any():
            rest = np.flatnonzero(part == "train")
            part[rest[_held_out(y[rest], groups[rest], share)]] = name
    is_named = rows.group_column or rows.origins is not None
    everything = Split(rows.x, y, None, rows.groups if is_named else None, rows.origins, rows.unrounded)
    train, validation, test = by_part(everything, part)
    if min(len(validation), len(test)) == 0 or len(np.unique(train.y)) < 2:
        raise InputError(
            f"There is too little data to split: {len(train)} rows for training, {len(validation)} for "
            f"validation and {len(test)} for testing. Each class needs at least 3 different "
            + (f"values of {rows.group_column!r} (data.group)." if rows.group_column else "inputs.")
            + (" The earliest rows must hold two classes (data.time)." if rows.time_column else "")
        )
    return train.sample(settings.limit), validation, test


def by_part(everything: Split, part: np.ndarray) -> tuple[Split, Split, Split]:
    """The rows that `part` names for training, validation and testing."""
    train = replace(everything, unrounded=None).take(part == "train")
    return train, everything.take(part == "validation"), everything.take(part == "test")


def split_in_words(settings: DataSettings) -> str:
    """Completes "The test rows are ...", for resolved settings."""
    if settings.time:
        return f"the latest by {settings.time!r}"
    if settings.test:
        return f"those of {Path(settings.test).name}"
    if settings.split:
        return f"those that column {settings.split!r} names"
    if settings.group:
        return f"drawn by {settings.group!r}, so that none of its values is also in training"
    is_sheet = Path(settings.source).suffix not in ("", ".npz")
    return "drawn at random" if is_sheet else "the source's own, or else drawn at random"


def _groups(rows: Rows, y: np.ndarray, settings: DataSettings) -> np.ndarray:
    if rows.groups is not None and rows.group_column:
        return _with_copies(rows.groups, row_hashes(rows.x))
    if settings.protocol == "paper":
        return np.arange(len(y))
    if rows.groups is not None:
        return pd.factorize(rows.groups)[0]
    # A copy of a training row in the test split would flatter the model. Where only a handful of inputs
    # exist, though, holding some out would hide whole cases from training.
    copies = pd.factorize(row_hashes(rows.x))[0]
    return copies if copies.max() >= min(len(y) // 2, 50 * len(np.unique(y))) else np.arange(len(y))


def _with_copies(names: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """The named groups, joined where they share an input, unless that chains too many rows together."""
    copies = pd.factorize(hashes)[0]
    groups = np.where(names == "", copies, len(names) + pd.factorize(names)[0])
    links = sparse.coo_array((np.ones(len(names)), (copies, groups)), (2 * len(names),) * 2)
    linked = connected_components(links, directed=False)[1][groups]
    is_usable = np.bincount(linked).max() <= max(np.bincount(groups).max(), _LARGEST_CHAIN * len(names))
    return pd.factorize(linked if is_usable else groups)[0]


def _held_out(y: np.ndarray, groups: np.ndarray, share: float) -> np.ndarray:
    """Whole groups that make up about `share` of each class, and never all of one."""
    table = pd.DataFrame({"y": y, "group": groups}).groupby("group")["y"].agg(["median", "size"])
    table = table.iloc[np.random.default_rng(0).permutation(len(table))]
    held = []
    for _, alike in table.groupby(table["median"].round()):
        wanted = int(np.abs(alike["size"].cumsum().to_numpy() - share * alike["size"].sum()).argmin()) + 1
        held.extend(alike.index[: min(wanted, len(alike) - 1)])
    return np.isin(groups, held)


def split_by_hash(rows: Rows, y: np.ndarray, settings: DataSettings) -> tuple[Split, Split, Split]:
    """An ordinary draw would move many rows when one is added. So would a draw that is made only where a split
    is empty: a source with splits must bring its own test rows, and validation rows are always drawn."""
    hashes = test_hashes = row_hashes(rows.x)
    if rows.groups is not None and rows.group_column:
        test_hashes = np.where(rows.groups == "", hashes, row_hashes(rows.groups))
    elif rows.groups is not None and rows.details is not None and settings.protocol != "paper":
        test_hashes = row_hashes(rows.details["patient"].to_numpy(object))
    drawn = np.where(_uniform(test_hashes, 48) < settings.test_share, "test", "train")
    part = (drawn if rows.part is None else rows.part).astype(object)
    part[(part == "train") & (_uniform(hashes, 32) < settings.validation_share)] = "validation"
    groups = rows.groups if rows.group_column else None
    everything = Split(rows.x, y, _sources(rows, settings), groups, rows.origins, rows.unrounded)
    train, validation, test = by_part(everything, part)
    if not (len(train) and len(validation) and len(test)):
        raise InputError(
            f"Split by hash, the data gives {len(train)} rows for training, {len(validation)} for validation "
            f"and {len(test)} for testing. Change data.test_share or data.validation_share, or add data."
        )
    return train, validation, test


def _uniform(hashes: np.ndarray, lowest_bit: int) -> np.ndarray:
    """16 bits of each hash, as a number from 0 to 1."""
    return (hashes >> np.uint64(lowest_bit)).astype(np.uint16) / 2**16


def _sources(rows: Rows, settings: DataSettings) -> np.ndarray | None:
    if settings.partition_column is None:
        return None
    if rows.details is None or rows.details.columns.empty:
        raise InputError(
            f"This data has no column {settings.partition_column!r} to partition by. Give a table, texts in a "
            "table, WFDB records, or a .npz file with an array of that name; or set data.partition to sample."
        )
    column = rows.details[find_column(rows.details, settings.partition_column, "The data")]
    return pd.Series(as_text(column)).str.casefold().to_numpy(object)


def few_sources(train: Split, n: int) -> list[str] | None:
    """The sources, the largest first, if they are so few that a hash would fill the partitions unevenly."""
    if train.sources is None:
        return None
    counts = pd.Series(train.sources).value_counts()
    is_few = len(counts) <= _FEW_SOURCES_A_MEMBER * n
    return sorted(counts.index, key=lambda name: (-counts[name], name)) if is_few else None


def partition(train: Split, settings: DataSettings, n: int, slot: int) -> Split:
    """One member's rows, in an order that does not depend on the file's."""
    places = (train.hashes if train.sources is None else row_hashes(train.sources)) % np.uint64(n)
    if train.sources is not None:
        dealt = {name.casefold(): turn % n for turn, name in enumerate(settings.partition_sources or [])}
        listed = pd.Series(train.sources).map(dealt)
        places = np.where(listed.isna(), places, listed)
    rows = np.flatnonzero(places == slot)
    if not len(rows):
        raise InputError(
            f"Partition {slot} of {n} has no training rows. Lower pool.n, or give more {settings.partition}s."
        )
    return train.take(rows[np.lexsort((train.y[rows], train.hashes[rows]))])
