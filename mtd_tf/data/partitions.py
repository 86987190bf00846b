"""Splits and partitions in which a row's place depends on that row alone, as a poisoning certificate needs."""

import numpy as np
import pandas as pd

from mtd_tf.core.errors import InputError
from mtd_tf.data.labels import as_text
from mtd_tf.data.rows import Rows
from mtd_tf.data.settings import DataSettings
from mtd_tf.data.sheets import find_column
from mtd_tf.data.splits import Split, by_part, row_hashes

_FEW_SOURCES_A_MEMBER = 20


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
