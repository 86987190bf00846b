"""`predict` reads a chunk at a time, and must give what one whole read gives."""

import numpy as np
import pandas as pd
import pytest

from mtd_tf.core import inputs
from mtd_tf.core.errors import InputError
from mtd_tf.modalities.table import TABLE
from mtd_tf.modalities.table.settings import TableSettings
from mtd_tf.modalities.text.reader import read_unlabelled
from mtd_tf.runs.config.resolving import modality_of
from mtd_tf.runs.store.folder import RunFolder
from tests.networks import STORED


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    for name, size in {
        "data.sheets._BLOCK_BYTES": 1,
        "data.delimited._CHARACTERS_AT_ONCE": 2000,
        "modalities.image.reading.reader._MOST_FILES_AT_ONCE": 7,
        "modalities.signal.ecg.reader._VALUES_AT_ONCE": 2000,
        "modalities.text.reader._LINES_AT_ONCE": 2,
    }.items():
        monkeypatch.setattr(f"mtd_tf.{name}", size)


def assert_same_rows(chunks, whole):
    inputs.each(np.testing.assert_array_equal, inputs.join([rows.x for rows in chunks]), whole.x)
    if whole.ids is not None:
        assert pd.concat(rows.ids for rows in chunks).values.tolist() == whole.ids.values.tolist()


@pytest.mark.parametrize("kind", ["table", "text", "signal", "keyed"])
def test_chunks_join_to_the_whole_read(kind):
    folder = RunFolder(STORED / f"format_1_{kind}")
    reader, path = modality_of(folder.config()).reader, folder.path / folder.manifest().pool.source
    chunks = list(reader.read_in_chunks(path))
    assert len(chunks) > 1
    assert_same_rows(chunks, reader.read(path, labelled=False))


def test_a_decimal_mark_is_that_of_the_whole_file_wherever_the_row_that_shows_it(tmp_path, monkeypatch):
    monkeypatch.setattr("mtd_tf.data.delimited._CHARACTERS_AT_ONCE", 1)
    settings = TableSettings(columns={"a": "number", "b": "number"}, other_columns="ignore")
    reader, path, rng = TABLE.with_settings(settings).reader, tmp_path / "rows.csv", np.random.default_rng(0)
    refused = []
    for separator in ";\t" * 10:
        cells = rng.choice(["7", "1.234", "1,234", "2.5", "2,5"], (3, 2), p=[0.35, 0.25, 0.1, 0.15, 0.15])
        path.write_text("".join(separator.join(row) + "\n" for row in ["ab", *cells]))
        try:
            whole = reader.read(path, labelled=False)
        except InputError:
            whole = None
            with pytest.raises(InputError, match=r"decimal mark|not a number"):
                list(reader.read_in_chunks(path))
        else:
            assert_same_rows(list(reader.read_in_chunks(path)), whole)
        refused.append(whole is None)
    assert 2 < sum(refused) < 18


def test_the_column_of_texts_is_chosen_from_the_whole_file(tmp_path):
    early, late = ["hello there,a"] * 200, [f"hi,a much longer remark number {n}" for n in range(200)]
    (tmp_path / "texts.csv").write_text("\n".join(["first,second", *early, *late]))
    assert read_unlabelled(tmp_path / "texts.csv", None).column == "second"


def test_a_fault_in_the_last_row_leaves_no_output(cli, tmp_path):
    run, path = STORED / "format_1_table", tmp_path / "rows.csv"
    lines = (run / "rows.csv").read_text().splitlines()
    assert len(cli("predict", run, run / "rows.csv").stdout.splitlines()) == len(lines)
    path.write_text("\n".join([*lines, lines[-1] + ",surplus"]))
    result = cli("predict", run, path)
    assert (result.exit_code, result.stdout) == (2, "")
    assert f"row {len(lines) + 1}" in result.stderr
