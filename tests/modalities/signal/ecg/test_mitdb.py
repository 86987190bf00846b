from collections import Counter

import pytest

from mtd_tf.core.errors import InputError
from mtd_tf.data.settings import DataSettings
from mtd_tf.modalities.signal import SIGNAL
from mtd_tf.modalities.signal.ecg import mitdb
from mtd_tf.modalities.signal.ecg.reader import patient_of
from mtd_tf.modalities.signal.ecg.records import open_record
from mtd_tf.modalities.signal.settings import SignalSettings
from tests.modalities.signal.sample import write_record


def load(protocol="realistic"):
    narrow = SignalSettings(shape=(40, 1))
    return mitdb.load(DataSettings(source="mitdb", protocol=protocol), SIGNAL.with_settings(narrow))


def write_database(folder):
    for number in mitdb.RECORDS:
        write_record(folder, str(number), "NaA", lead="V5" if number in (102, 104) else "MLII")


@pytest.fixture
def no_copy(tmp_path, monkeypatch):
    monkeypatch.delenv("MTD_TF_DATA", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "mtd-tf" / "mitdb"


def test_a_download_is_repeated_until_it_has_once_finished(no_copy, monkeypatch):
    calls = []

    def download(name, folder, annotators):
        calls.append((name, folder))
        if len(calls) == 1:
            write_database(no_copy)
            raise ConnectionError

    monkeypatch.setattr(mitdb.wfdb, "dl_database", download)
    with pytest.raises(InputError, match=r"Could not download mitdb.*\$MTD_TF_DATA/mitdb"):
        load()
    realistic, paper = load(), load("paper")
    assert calls == [("mitdb", str(no_copy))] * 2
    assert set(realistic.labels) == {"N", "S"} and realistic.ids["record"].nunique() == 44
    assert len(set(paper.labels)) == 3 and paper.ids["record"].nunique() == 48 and paper.part is None


def test_an_incomplete_copy_is_refused(tmp_path, monkeypatch):
    write_record(tmp_path / "mitdb", "100")
    monkeypatch.setenv("MTD_TF_DATA", str(tmp_path))
    with pytest.raises(InputError, match=r"lacks 141 files of the database, such as 101\.hea"):
        load()


def test_the_real_test_split_is_ds2_and_shares_no_patient_with_training(real_data):
    rows = load()
    assert Counter(rows.labels[rows.part == "test"]) == {"N": 44259, "S": 1837, "V": 3221, "F": 388, "Q": 7}
    train, validation, test = (
        set(rows.groups[rows.part == name]) for name in ("train", "validation", "test")
    )
    assert not train & (validation | test)
    assert len(train | validation | test) == 43


def test_the_real_records_come_from_47_people(real_data):
    headers = (real_data / "mitdb").glob("*.hea")
    assert len({patient_of(open_record(header), None) for header in headers}) == 47


def test_the_papers_protocol_has_every_real_beat_under_its_symbol(real_data):
    counts = Counter(label[0] for label in load("paper").labels)
    assert counts.total() == 109_494 and len(counts) == 15
    assert [counts[symbol] for symbol in "AaFf/"] == [2546, 150, 803, 982, 7028]
