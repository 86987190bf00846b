"""A table file a chunk at a time, with the decimal marks of the whole file. This module imports no TensorFlow."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from mtd_tf.data.sheets import find_column, read_sheet_in_blocks
from mtd_tf.modalities.table.reading.numerals import Numerals
from mtd_tf.modalities.table.settings import TableSettings


def frames_with_evidence(path: Path, settings: TableSettings) -> Iterator[tuple[pd.DataFrame, int]]:
    """Each chunk, and its length. After that come the rows from elsewhere in the file that show a column's decimal
    mark, so that a chunk reads 1.234 as the whole file would."""
    expected = list(settings.file_columns)
    evidence, has_looked_ahead = None, False
    for frame in read_sheet_in_blocks(path, expected):
        if evidence is None:
            numbers = [name for name, kind in settings.file_columns.items() if kind == "number"]
            evidence = _Evidence(frame, [find_column(frame, name, path) for name in numbers])
        if not has_looked_ahead and evidence.gather(frame):
            has_looked_ahead = True
            for other in read_sheet_in_blocks(path, expected, quietly=True):
                evidence.gather(other)
        yield pd.concat([frame, evidence.rows]), len(frame)


class _Evidence:
    """For each column of numbers, the first row whose cell is a number under only one decimal mark."""

    def __init__(self, frame: pd.DataFrame, columns: list[str]) -> None:
        self.rows, self._undecided = frame.iloc[:0], columns

    def gather(self, frame: pd.DataFrame) -> bool:
        """Keeps the frame's evidence, and says whether it has a cell that only other rows can decide."""
        is_in_doubt, found = False, set()
        for name in list(self._undecided):
            cells = frame[name].str
            if not (has_mark := cells.contains(".", regex=False) | cells.contains(",", regex=False)).any():
                continue
            marked = frame[name][has_mark].drop_duplicates()
            numerals = Numerals.of(np.arange(len(marked)), marked.astype("string[pyarrow]"))
            if (shows := numerals.unread(".") != numerals.unread(",")).any():
                found.add(marked.index[shows.argmax()])
                self._undecided.remove(name)
            else:
                is_in_doubt |= bool(numerals.ambiguous.any())
        if found:
            self.rows = pd.concat([self.rows, frame.loc[sorted(found)]])
        return is_in_doubt
