import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from mtd_tf.core.errors import InputError
from mtd_tf.modalities.table import TABLE
from mtd_tf.modalities.table.reading.giveaways import giveaways
from mtd_tf.modalities.table.settings import MAX_COLUMNS, TableSettings
from tests.modalities.table.sample import sample_frame, write_sample


@pytest.fixture
def read(tmp_path):
    def read(content, settings=None, *, labelled=False):
        path = tmp_path / "data.csv"
        path.write_text(content, encoding="utf-8")
        return TABLE.with_settings(settings or TableSettings()).reader.read(path, labelled=labelled)

    return read


def test_types_are_inferred_and_an_id_is_left_out_aloud(tmp_path, caplog):
    rows = TABLE.reader.read(write_sample(tmp_path), labelled=True)
    assert list(rows.settings.columns.values()) == ["ignore", *["number"] * 4, "category"]
    assert "'order id'" in caplog.text
    assert_array_equal(rows.x["moisture"], sample_frame()["moisture"].astype("float32"))
    assert_array_equal(rows.labels, sample_frame()["label"])


def test_csv_german_csv_parquet_and_memory_agree(tmp_path):
    frame, modality = sample_frame(), TABLE
    frame["dry"] = frame["knots"] > 3
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_csv(tmp_path / "b.csv", index=False, sep=";", decimal=",", na_rep="NA")
    frame.to_parquet(tmp_path / "c.parquet")
    expected = modality.reader.convert(frame.drop(columns="label"))
    for path in tmp_path.iterdir():
        rows = modality.reader.read(path, labelled=True)
        assert rows.settings == expected.settings
        np.testing.assert_equal(rows.x, expected.x)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1.234,5", "2,5", "1.000"], [1234.5, 2.5, 1000]),
        (["1,234.5", "2.5", "1,000"], [1234.5, 2.5, 1000]),
        (["0,125", "1,250"], [0.125, 1.25]),
        (["1 234", "\u22125", "1e3", "+.5"], [1234, -5, 1000, 0.5]),
        (["$5.50", "($2.00)", "50%"], [5.5, -2, 0.5]),
        (["7", "?", "N/A", ""], [7, np.nan, np.nan, np.nan]),
    ],
)
def test_numbers_are_read_as_people_write_them(read, cells, values):
    assert_array_equal(read("a;b\n" + "".join(f"{cell};x\n" for cell in cells)).x["a"], np.float32(values))


def test_a_number_that_reads_both_ways_is_settled_by_the_file_or_the_user_and_never_guessed(read):
    assert read("a;b\n1.234;0,5\n").x["a"] == 1234
    assert read("a,b\n1.250,5\n").x["a"] == 1.25
    assert read("a;b\n1,250;5\n", TableSettings(decimal=",")).x["a"] == 1.25
    for content in ("a;b\n7;5\n1.234;5\n", 'a,b\n7,5\n"1,234",5\n'):
        with pytest.raises(InputError, match=r"row 3, column 'a'.*table\.decimal"):
            read(content)


@pytest.mark.parametrize(("cell", "message"), [("12kg", "is not a number"), ("1e40", "is beyond")])
def test_one_bad_cell_among_numbers_is_named(read, cell, message):
    with pytest.raises(InputError, match=f"data.csv, row 8, column 'a': '{cell}' {message}"):
        read("a,b\n" + "".join(f"{value},x\n" for value in [5, 3, 8, 1, 9, 2, cell]))


def test_new_rows_may_have_any_column_order_extras_gaps_and_unseen_categories(read):
    trained = read("size,colour,label\n1,red,a\n2,blue,b\n", labelled=True).settings
    rows = read("ID,extra,Colour,SIZE\n7,?,green,\n,,,\n9,!,NA,3\n", trained)
    np.testing.assert_equal(
        rows.x, {"size": [np.nan, np.nan, 3], "colour": np.array(["green", "", "NA"], object)}
    )
    assert list(rows.x) == ["size", "colour"]
    assert rows.ids["ID"].tolist() == ["7", "", "9"]
    with pytest.raises(InputError, match="no column 'colour'"):
        read("size,color\n1,red\n", trained)


def test_a_declared_type_wins_and_codes_match_between_file_and_memory(read):
    settings = TableSettings(columns={"port": "category"})
    from_file = read("Port,size\n80,1\n,2\n", settings)
    in_memory = TABLE.with_settings(settings).reader.convert(
        pd.DataFrame({"port": [80, np.nan], "size": [1, 2]})
    )
    assert from_file.x["port"].tolist() == in_memory.x["port"].tolist() == ["80", ""]
    assert from_file.settings.columns == {"port": "category", "size": "number"}


def test_the_label_cannot_be_an_input(read):
    with pytest.raises(InputError, match="is the label"):
        read("a,label\n1,0\n2,1\n", TableSettings(columns={"label": "number"}), labelled=True)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.zeros((2, MAX_COLUMNS + 1)), "at most 2,000"),
        ({"a": [1, 2], "b": [1]}, "one value per row"),
        ({"class_name": [1], "config": [1]}, "Rename one"),
        (np.zeros((2, 2, 2)), "rows, columns"),
        ({"a": [np.nan, np.nan]}, "no column to learn from"),
    ],
)
def test_what_is_no_table_is_refused(x, message):
    with pytest.raises(InputError, match=message):
        TABLE.reader.convert(x)


def test_only_columns_that_give_the_label_away_are_pointed_out():
    rng = np.random.default_rng(0)
    y = (rng.random(1000) < 0.05).astype(int)
    x = {
        "refund": np.where(y, rng.random(1000), np.nan).astype("float32"),
        "reason": np.array(["", "late"], object)[y],
        "helpful": (y + rng.normal(size=1000)).astype("float32"),
        "constant": np.zeros(1000, "float32"),
    }
    assert giveaways(x, y) == ["refund", "reason"]
