from collections import Counter

import pandas as pd
import pytest

from mtd_tf.core.errors import InputError
from mtd_tf.data.settings import DataSettings
from mtd_tf.modalities.catalog import MODALITIES
from mtd_tf.modalities.text import named_sets


def load(protocol="realistic"):
    return named_sets.twitter(DataSettings(source="twitter", protocol=protocol), MODALITIES["text"])


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("MTD_TF_DATA", str(tmp_path))
    (tmp_path / "twitter").mkdir()
    return tmp_path / "twitter" / "Twitter_Data.csv"


def test_only_the_papers_protocol_keeps_repeated_tweets(file):
    file.write_text('clean_text,category\ngood day,1.0\n"Good\nday ",1.0\n,0.0\nbad,\nbad,-1.0\n')
    assert load("paper").labels.tolist() == ["positive", "positive", "", "negative"]
    rows = load()
    assert (rows.x.tolist(), rows.labels.tolist()) == (
        ["good day", "bad", "bad"],
        ["positive", "", "negative"],
    )


def test_a_missing_file_says_where_to_get_it(file):
    with pytest.raises(InputError, match=r"kaggle\.com.*MTD_TF_DATA/twitter/Twitter_Data\.csv"):
        load()


def test_another_file_of_that_name_is_refused(file):
    file.write_text("clean_text,category\ngood day,4\n")
    with pytest.raises(InputError, match="must hold -1, 0 or 1, and holds '4'"):
        load()


def test_the_real_tweets_match_an_independent_reading(real_data):
    frame = pd.read_csv(real_data / "twitter/Twitter_Data.csv").dropna(subset="clean_text")
    frame = frame[frame["clean_text"].str.strip() != ""]
    rows = load("paper")
    assert rows.x.tolist() == frame["clean_text"].str.strip().tolist()
    assert Counter(rows.labels)["negative"] == (frame["category"] == -1).sum()


def test_sst2_keeps_its_own_split_and_a_missing_set_says_where_to_get_it(file):
    folder = file.parents[1] / "sst2"
    folder.mkdir()
    for part in ("train", "validation", "test"):
        (folder / f"{part}.csv").write_text(f"label,text\npositive,a {part} sentence\n")
    rows = named_sets.load(DataSettings(source="sst2"), MODALITIES["text"])
    assert [f"a {part} sentence" for part in rows.part] == rows.x.tolist() and len(rows.x) == 3
    with pytest.raises(InputError, match=r"doi\.org.*MTD_TF_DATA/sms_spam/messages\.csv"):
        named_sets.load(DataSettings(source="sms-spam"), MODALITIES["text"])
