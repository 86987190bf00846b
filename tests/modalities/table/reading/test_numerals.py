import numpy as np
import pandas as pd

from mtd_tf.modalities.table.reading.numerals import Numerals


def test_the_shortcut_for_plain_numbers_changes_no_reading():
    rng = np.random.default_rng(0)
    cells = ["".join(rng.choice(list("0011223789..,-e %\n"), rng.integers(7))) for _ in range(5000)]
    cells = pd.Series(
        [*cells, "NA", "inf", "9" * 400, *map(repr, rng.random(99).tolist())], dtype="string[pyarrow]"
    )
    quick, slow = (read(np.arange(len(cells)), cells) for read in (Numerals.of, Numerals._of_any))
    np.testing.assert_array_equal(quick.missing, slow.missing)
    for mark in ".,":
        np.testing.assert_array_equal(quick.readings[mark], slow.readings[mark])
