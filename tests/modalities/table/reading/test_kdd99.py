import gzip
from collections import Counter

import keras
import pytest

from mtd_tf.core.errors import InputError
from mtd_tf.data.settings import DataSettings
from mtd_tf.modalities.catalog import MODALITIES
from mtd_tf.modalities.table.reading import named_sets
from mtd_tf.runs.config.loading import load_config


def connection(size, label):
    return ",".join(["0", "tcp", "http", "SF", str(size), *["0"] * 36, f"{label}."]) + "\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MTD_TF_DATA", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(keras.utils, "get_file", lambda *args, **kwargs: pytest.fail("It tried to download"))
    folder = tmp_path / "kdd99"
    folder.mkdir()
    for name, rows in (
        (named_sets.TRAINING_FILE, [(1, "normal"), (2, "smurf"), (2, "smurf"), (3, "spy")]),
        (named_sets.TEST_FILE, [(4, "mscan"), (4, "mscan"), (5, "xterm")]),
    ):
        (folder / name).write_bytes(gzip.compress("".join(connection(*row) for row in rows).encode()))
    return folder


def load(protocol):
    return named_sets.kdd99(DataSettings(source="kdd99", protocol=protocol), MODALITIES["table"])


def test_the_realistic_protocol_drops_training_duplicates_and_keeps_the_test_file_whole(folder):
    rows = load("realistic")
    assert rows.x["src_bytes"].tolist() == [1, 2, 3, 4, 4, 5]
    assert rows.labels.tolist() == ["normal", "dos", "r2l", "probe", "probe", "u2r"]
    assert rows.part.tolist() == ["train"] * 3 + ["test"] * 3


def test_the_papers_protocol_is_the_training_file_as_it_is(folder):
    rows = load("paper")
    assert rows.labels.tolist() == ["normal", "smurf", "smurf", "spy"]
    assert rows.part is None
    assert Counter(rows.settings.columns.values()) == {"number": 38, "category": 3}


@pytest.mark.parametrize(
    "content",
    [b"not gzip", gzip.compress(b"1,2,3\n"), gzip.compress(connection(1, "what").encode())],
    # gzip stamps the time into its bytes, and parallel workers must agree on the tests' names.
    ids=["not gzip", "too few columns", "unknown label"],
)
def test_a_damaged_file_is_named(folder, content):
    (folder / named_sets.TEST_FILE).write_bytes(content)
    with pytest.raises(InputError, match=r"corrected\.gz is damaged"):
        load("realistic")


def test_a_missing_file_is_fetched_with_a_checksum(folder, monkeypatch):
    moved = (folder / named_sets.TEST_FILE).rename(folder / "elsewhere.gz")
    asked = []
    monkeypatch.setattr(
        keras.utils,
        "get_file",
        lambda name, origin, file_hash, **_: asked.append((origin, len(file_hash))) or moved,
    )
    assert len(load("realistic").labels) == 6
    assert asked == [("https://kdd.ics.uci.edu/databases/kddcup99/corrected.gz", 64)]


def test_a_failed_download_says_where_to_put_the_file(folder, monkeypatch):
    def fail(*args, **kwargs):
        raise Exception("URL fetch failure")

    (folder / named_sets.TRAINING_FILE).unlink()
    monkeypatch.setattr(keras.utils, "get_file", fail)
    with pytest.raises(InputError, match=r"put the file in \$MTD_TF_DATA/kdd99/"):
        load("paper")


def test_the_real_files_match_their_published_facts_and_the_presets_threat(real_data):
    rows = load("realistic")
    described = (real_data / "kdd99" / "kddcup.names").read_text().splitlines()[1:]
    assert list(rows.x) == [line.partition(":")[0] for line in described]
    assert Counter(rows.part) == {"train": 145_586, "test": 311_029}
    shares = {
        name: round(100 * n / 311_029, 2) for name, n in Counter(rows.labels[rows.part == "test"]).items()
    }
    assert shares == {"normal": 19.48, "probe": 1.34, "dos": 73.90, "u2r": 0.07, "r2l": 5.20}
    threat = load_config("kdd99").threat
    assert MODALITIES["table"].threat(threat, rows.x).depth == len(threat.columns)
