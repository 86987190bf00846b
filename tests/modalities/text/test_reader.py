import logging

import numpy as np
import pandas as pd
import pytest

from mtd_tf.core.errors import InputError
from mtd_tf.modalities.text import TEXT
from mtd_tf.modalities.text.parts import TextReader
from mtd_tf.modalities.text.reader import from_memory, read_labelled, read_unlabelled
from mtd_tf.modalities.text.settings import MAX_CHARACTERS, TextSettings
from mtd_tf.runs.store.manifest import earlier_settings
from tests.modalities.text.sample import sample_frame


@pytest.fixture
def write(tmp_path):
    def written(content, name="texts.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return written


def test_a_spreadsheets_file_is_read_and_empty_texts_are_counted(write, caplog):
    content = '\ufeffID;Verdict ;What they said\r\n1;NA;"two\nlines; ""quoted"""\r\n2;ok;\r\n3;ok;None\r\n'
    found = read_labelled(write(content), None, "verdict")
    assert (found.column, found.label_column) == ("What they said", "Verdict")
    assert (found.texts.tolist(), found.labels.tolist()) == (['two\nlines; "quoted"', "None"], ["NA", "ok"])
    assert "Left out 1 rows that have no text, the first in row 3" in caplog.text


def test_two_likely_columns_are_not_guessed_between(write):
    frame = sample_frame().rename(columns={"text": "asked"}).assign(answered=lambda frame: frame["asked"])
    path = write(frame.to_csv(index=False))
    with pytest.raises(InputError, match=r"asked, answered with --set text\.column"):
        read_labelled(path, None, None)
    assert read_labelled(path, "Answered", None).column == "answered"


def test_a_column_that_gives_one_class_away_is_pointed_out(write, caplog):
    frame = sample_frame().assign(airline=np.random.default_rng(1).choice(["north", "south"], 300))
    frame["complaint"] = np.where(frame["label"] == "angry", frame["airline"] + " desk", "")
    assert read_labelled(write(frame.to_csv(index=False)), None, None).column == "text"
    (warning,) = (record.message for record in caplog.records if record.levelno == logging.WARNING)
    assert "'complaint' gives the label away: it tells 'angry'" in warning


def test_a_txt_file_has_one_text_on_each_line(write):
    path = write('\ufeffwell, "fine\r\n\r\nthe text; again\u2028and on\r\n', "new.txt")
    assert read_unlabelled(path, "text").texts.tolist() == ['well, "fine', "", "the text; again\u2028and on"]


def test_a_txt_file_with_the_trained_columns_is_a_sheet(write):
    path = write("label\tText\nhappy\tgreat\n", "new.txt")
    assert read_unlabelled(path, "text").texts.tolist() == ["great"]


@pytest.mark.parametrize(
    "lines",
    [
        ["call me, text, or write", "thanks"],
        ["call me, text, or write"],
        ["Call, text, or write", "yes, well, maybe", "thanks"],
        ["stop,text", "ok,fine", "thanks", "bye"],
        ["hello, you", "bye, now"],
    ],
)
def test_a_first_line_that_only_mentions_the_column_is_a_text(write, lines):
    assert read_unlabelled(write("\n".join(lines), "new.txt"), "text").texts.tolist() == lines


@pytest.mark.parametrize(
    "content", ["Call, text, or write\nyes, well, maybe\n", "id,text\n1,well, no\n2,ok\n"]
)
def test_a_first_line_that_could_be_a_header_or_a_text_is_asked_about(write, content):
    with pytest.raises(InputError, match="is a header or a text"):
        read_unlabelled(write(content, "new.txt"), "text")


@pytest.mark.parametrize("column", ["text", None])
@pytest.mark.parametrize("name", ["new.csv", "new.txt"])
def test_ids_stay_with_their_texts(write, name, column):
    path = write('Message ID,stars,text\n007,1,"well,\nno"\n008,5,\n', name)
    (rows,) = TEXT.with_settings(TextSettings(column=column)).reader.read_in_chunks(path)
    assert (rows.x.tolist(), rows.ids.to_dict("list")) == (["well,\nno", ""], {"Message ID": ["007", "008"]})


def test_new_rows_are_all_kept_in_order(write):
    path = write("extra,TEXT\n1,first\n2,\n3,=third\n")
    assert read_unlabelled(path, "text").texts.tolist() == ["first", "", "=third"]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (
            "text\nok\n" + "a" * (MAX_CHARACTERS + 1),
            "new.csv",
            "row 3, column 'text' has 2,000,001 characters",
        ),
        ("ok\n" + "a" * (MAX_CHARACTERS + 1), "new.txt", "row 2 has 2,000,001 characters"),
        (b"caf\xe9", "new.txt", "not UTF-8"),
        ("", "new.txt", "is empty"),
        ("id,texts\n1,hello\n", "new.csv", "Did you mean 'texts'"),
    ],
    ids=["long cell", "long line", "encoding", "empty", "column"],
)
def test_a_bad_file_is_refused_with_its_cause(write, content, name, message):
    with pytest.raises(InputError, match=message):
        read_unlabelled(write(content, name), "text")


@pytest.mark.parametrize(
    "x",
    [
        ["café", None],
        np.array([["café"], [""]]),
        np.array(["café".encode(), b""]),
        pd.Series(["café", np.nan], index=[7, 3]),
        pd.DataFrame({"stars": [1, 2], "said": ["café", None]}),
    ],
)
def test_strings_in_memory_become_one_column(x):
    texts = from_memory(x, None).texts
    assert (texts.dtype, texts.tolist()) == (object, ["café", ""])


@pytest.mark.parametrize(
    ("x", "message"),
    [(["a", 3], "Input 1 .* must be a string"), ([b"\xff"], "UTF-8"), ([["a", "b"]], "one string per input")],
)
def test_what_is_not_text_is_refused(x, message):
    with pytest.raises(InputError, match=message):
        from_memory(x, None)


def test_the_airline_file_needs_only_its_label_named(real_data, caplog):
    found = read_labelled(real_data / "twitter/airline/Tweets.csv", None, "airline_sentiment")
    assert (found.column, len(found.texts)) == ("text", 14_640)
    (warning,) = (record.message for record in caplog.records if record.levelno == logging.WARNING)
    assert "'negativereason' gives the label away" in warning


def test_a_stored_run_still_leaves_out_the_long_texts_that_it_did_and_so_keeps_its_split(write):
    path = write("label,text\n" + "ham,hello there\nspam,win cash\n" * 15 + f"spam,{'a' * 20_001}\n")
    stored = earlier_settings({"text": {"longest": 8}})["text.leave_out_over"]
    counts = [
        len(TextReader(settings).read(path, labelled=True).x)
        for settings in (TextSettings(leave_out_over=stored), TextSettings())
    ]
    assert counts == [30, 31]
