import csv
import gzip
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mtd_tf.core.errors import InputError
from mtd_tf.data import delimited
from mtd_tf.data import sheets as records
from mtd_tf.data.sheets import (
    find_column,
    find_label,
    holds_text,
    looks_like_text,
    read_sheet,
    read_sheet_in_chunks,
)

CELLS = {"size": ["1", "2"], "note": ["a b", ""], "label": ["NA", "None"]}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="data.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("size,note,label\n1,a b,NA\n2,,None\n", [2, 3]),
        ("size;note;label\r\n1;a b;NA\r\n2;;None", [2, 3]),
        ("\ufeffsize\tnote\tlabel\n1\ta b\tNA\n2\t\tNone\n", [2, 3]),
        (' size , note,label \n1, "a b", NA\n2 , ,None\n', [2, 3]),
        ("Orders, May\n\nsize,note,label\n1,a b,NA\n\n2,,None\n\n", [4, 6]),
        ("Orders;;\n;;\nsize;note;label\n1;a b;NA\n2;;None\n", [4, 5]),
        ("size,note,label,,\n1,a b,NA,,\n2,,None,,\n", [2, 3]),
        ("size,note,label\n1,a b,NA,\n2,,None,\n", [2, 3]),
        ("size,note,label\n1,a b,NA\nsize,note,label\n2,,None\n", [2, 4]),
    ],
)
def test_ordinary_files_give_the_same_cells_under_their_row_numbers(saved, content, rows):
    frame = read_sheet(saved(content))
    assert frame.to_dict("list") == CELLS
    assert list(frame.index) == rows


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(st.lists(st.text('ab,;\t"\n é1', max_size=6), min_size=3, max_size=3), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
)
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([["x", "y", "z"], *rows])
    path = tmp_path_factory.mktemp("sheet") / "data.csv"
    path.write_bytes(text.getvalue().encode())
    assert read_sheet(path).to_numpy().tolist() == [[cell.strip() for cell in row] for row in rows]


def test_decimal_commas_are_not_taken_for_the_separator(saved):
    assert read_sheet(saved("a;b\n1,5;2,5\n3,5;4,5\n")).to_dict("list") == {
        "a": ["1,5", "3,5"],
        "b": ["2,5", "4,5"],
    }


def test_a_row_of_empty_cells_is_kept(saved):
    assert read_sheet(saved("a,b\n1,2\n,\n3,4\n"))["a"].tolist() == ["1", "", "3"]


def test_a_file_of_one_column_keeps_its_blank_lines_and_its_commas(saved):
    path = saved("Text\nhello, you\n\nbye, now\n")
    assert read_sheet(path, ["text"])["Text"].tolist() == ["hello, you", "", "bye, now"]


def test_tsv_may_hold_bare_quotation_marks(saved):
    path = saved('text\tlabel\n"Great" she said\ta\n"never closed\tb\nfine\tc\n', "data.tsv")
    assert read_sheet(path)["text"].tolist() == ['"Great" she said', '"never closed', "fine"]


def test_short_rows_are_padded_aloud(saved, caplog):
    assert read_sheet(saved("a,b,c\n1,2,3\n4,5\n6,7,8\n"))["c"].tolist() == ["3", "", "8"]
    assert "the first in row 3" in caplog.text


def test_gzip_and_parquet_read_like_csv(saved, tmp_path):
    assert read_sheet(saved(gzip.compress(b"a,b\n1.5,x\n,\n"), "data.csv.gz")).to_numpy().tolist() == [
        ["1.5", "x"],
        ["", ""],
    ]
    pd.DataFrame({"a": [1.5, np.nan], "b": pd.Categorical(["x", None])}, index=[7, 3]).to_parquet(
        tmp_path / "data.parquet"
    )
    assert read_sheet(tmp_path / "data.parquet").to_numpy().tolist() == [["1.5", "x"], ["", ""]]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "data.csv", "is empty"),
        ("a,b\n", "data.csv", "no rows"),
        ("a,b\n1,2\n1,2,3\n4,5\n", "data.csv", "row 3 has 3 cells"),
        ('a,b\n1,2\n"open,3\n4,5\n', "data.csv", "row 3: a quoted cell"),
        ("a,a\n1,2\n", "data.csv", "more than one column named 'a'"),
        ("5.1,3.5,iris\n4.9,3.0,iris\n", "data.csv", "Add a header"),
        ("a,b\né,2\n".encode("latin-1"), "data.csv", "UTF-8"),
        ("a,b\n1,2\n", "data.csv.gz", "Cannot read"),
        ("a,b\n1,2\n", "data.parquet", "not a Parquet file"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(saved, content, name, message):
    with pytest.raises(InputError, match=message):
        read_sheet(saved(content, name))


def test_columns_are_found_whatever_their_case_and_spaces():
    frame = pd.DataFrame(columns=["Src Bytes", "a", "A"])
    assert find_column(frame, "src_bytes", "f.csv") == "Src Bytes"
    assert find_column(frame, "A", "f.csv") == "A"
    with pytest.raises(InputError, match="Did you mean 'Src Bytes'"):
        find_column(frame, "Src Byte", "f.csv")


@pytest.mark.parametrize(
    "names",
    [
        ["Label", "category", "a"],
        ["airline_sentiment", "airline_sentiment_confidence"],
        ["species", "x", "y"],
    ],
)
def test_the_label_is_inferred_from_usual_names(names):
    assert find_label(pd.DataFrame(columns=names[::-1]), None, "f.csv") == names[0]


@pytest.mark.parametrize("names", [["class", "target"], ["category", "churn"], ["a", "b"]])
def test_an_unclear_label_is_asked_for(names):
    with pytest.raises(InputError, match="--label"):
        find_label(pd.DataFrame(columns=names), None, "f.csv")


def test_prose_is_text_unless_it_is_a_remark_beside_measurements():
    numbers = {name: range(50) for name in "abc"}
    prose = [f"we waited {n} hours at the gate for nothing" for n in range(50)]
    assert looks_like_text(pd.DataFrame({"said": prose, "likes": range(50)}))
    assert looks_like_text(pd.DataFrame({"review": prose, **numbers}))
    assert not looks_like_text(pd.DataFrame({"memo": prose, **numbers}))
    assert not looks_like_text(pd.DataFrame({"name": [f"Mr John Smith {n}" for n in range(50)], **numbers}))


@pytest.mark.parametrize("name", ["airline/Tweets.csv", "Twitter_Data.csv"])
def test_real_tweets_are_text(real_data, name):
    assert holds_text(real_data / "twitter" / name, None)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(delimited, "_CHARACTERS_AT_ONCE", 1)
    monkeypatch.setattr(records, "_JSON_LINES_AT_ONCE", 1)
    monkeypatch.setattr(records, "_PARQUET_ROWS_AT_ONCE", 1)


@pytest.mark.parametrize(
    ("content", "name", "cells", "rows"),
    [
        ('May\na,b\n1,"x\ny"\n\na,b\n"2", "z"\n', "f.csv", {"a": ["1", "2"], "b": ["x\ny", "z"]}, [3, 6]),
        (
            gzip.compress(b"a,,\n1,,\n2,x,\n", mtime=0),
            "f.csv.gz",
            {"a": ["1", "2"], "unnamed 2": ["", "x"]},
            [2, 3],
        ),
        ('a\tb\n"x"\t1\n"y" z\t2\n', "f.tsv", {"a": ['"x"', '"y" z'], "b": ["1", "2"]}, [2, 3]),
        (
            '{"a": 1.50, "c": 1}\n\n{"b": {"x": true}, "c": [1]}\n',
            "f.jsonl",
            {"a": ["1.50", ""], "b.x": ["", "True"]},
            [1, 3],
        ),
        (
            pd.DataFrame({"a": [1, 2], "b": [b"x", b"\xff"]}).to_parquet(),
            "f.parquet",
            {"a": ["1", "2"]},
            [1, 2],
        ),
    ],
    ids=["csv", "gzip", "tsv", "jsonl", "parquet"],
)
def test_a_late_row_shapes_the_early_chunks_too(saved, small_chunks, content, name, cells, rows):
    frames = list(read_sheet_in_chunks(saved(content, name), ["a"]))
    assert [list(frame) for frame in frames] == [list(cells)] * 2
    assert pd.concat(frames).to_dict("list") == cells
    assert list(pd.concat(frames).index) == rows


def test_chunks_come_before_the_rest_of_the_file_is_parsed(saved, small_chunks):
    frames = read_sheet_in_chunks(saved('a,b\n1,2\n3,4\n"open,5\n'))
    assert next(frames).to_dict("list") == {"a": ["1"], "b": ["2"]}
    with pytest.raises(InputError, match="row 4: a quoted cell"):
        list(frames)


def test_a_note_counts_over_all_chunks(saved, small_chunks, caplog):
    read_sheet(saved("a,b,c\n1,2,3\n4,5\n6,7,8\n9,0\n"))
    assert caplog.text.count("fewer cells") == 1
    assert "2 rows have fewer cells than the header, the first in row 3" in caplog.text


def test_a_cell_of_several_lines_may_end_the_rows_that_are_sampled(saved):
    assert not holds_text(saved("a,label\n" + '1,"x\ny"\n' * 2001), None)
