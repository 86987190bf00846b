"""Groups of 0/1 columns that together stand for one category."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mtd_tf.core.errors import InputError
from mtd_tf.data.delimited import name_key
from mtd_tf.data.sheets import find_column
from mtd_tf.modalities.table.schema import Schema
from mtd_tf.modalities.table.threat.relations import differ


@dataclass(frozen=True)
class Group:
    """One of the columns at `places` is set. Its methods take cells, as `Space.cells` gives them."""

    name: str
    places: list[int]
    may_be_empty: bool
    """Whether real rows may have none set, as they do where the first level was dropped."""

    @property
    def levels(self) -> np.ndarray:
        """The valid values of its columns, (levels, columns)."""
        return np.eye(len(self.places) + self.may_be_empty, len(self.places), dtype=np.float32)

    def holds(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """A real row that is no valid level may stay as it is."""
        old, new = old[:, self.places], new[:, self.places]
        count = new.sum(axis=1)
        is_level = np.isin(new, (0, 1)).all(axis=1) & ((count == 1) | ((count == 0) & self.may_be_empty))
        return np.asarray(is_level | ~differ(old, new).any(axis=1))

    def level_for(self, old: np.ndarray, new: np.ndarray, priority: np.ndarray) -> np.ndarray:
        """Its columns, of which only the set one of the highest `priority` stays set."""
        old, new = old[:, self.places], new[:, self.places]
        merit = np.where(new == 1, np.nan_to_num(priority[:, self.places].astype(float)), -np.inf)
        has_one = (new == 1).any(axis=1, keepdims=True)
        level = (np.arange(len(self.places)) == merit.argmax(axis=1)[:, None]) & has_one
        changes = differ(old, new).any(axis=1, keepdims=True) & (has_one | self.may_be_empty)
        return np.where(changes, level, old)


def checked_groups(
    declared: Mapping[str, list[str]], schema: Schema, data: Mapping[str, np.ndarray]
) -> tuple[Group, ...]:
    """The groups of `threat.one_hot`, which every row of `data` must bear out."""
    known, groups = pd.DataFrame(columns=schema.names), []
    taken, seen = {*map(name_key, [*schema.names, *schema.dates.values()])}, set()
    for group, given in declared.items():
        if name_key(group) in taken:
            raise InputError(f"threat.one_hot: {group!r} is the name of a column or a group. Choose another.")
        if not given:
            raise InputError(f"threat.one_hot: {group!r} lists no columns.")
        taken.add(name_key(group))
        names = [find_column(known, name, "threat.one_hot: the model's input") for name in given]
        for name in names:
            if name in seen:
                raise InputError(f"threat.one_hot names the column {name!r} twice.")
            if name not in schema.numbers or name in schema.dates or not np.isin(data[name], (0, 1)).all():
                raise InputError(f"threat.one_hot: {name!r} must hold the number 0 or 1 in every row.")
            seen.add(name)
        counts = np.sum([data[name] for name in names], axis=0)
        if several := int((counts > 1).sum()):
            raise InputError(
                f"threat.one_hot: {several:,} of the {len(counts):,} rows have several columns of {group!r} "
                "set, so those are not one category. Correct the group or take it out."
            )
        groups.append(Group(group, sorted(map(schema.names.index, names)), bool((counts == 0).any())))
    return tuple(groups)
