"""Another package's kind of model: a file that holds the largest amount that may be spent."""

from pathlib import Path

from mtd_tf.subjects.function import Function


class SpendingLimit(Function):
    name = "spending limit"

    @classmethod
    def open(cls, given, limits):
        if not str(given).endswith(".limit"):
            return None
        most = float(Path(given).read_text())
        return cls(lambda x: (x["amount"] > most).astype(int))
