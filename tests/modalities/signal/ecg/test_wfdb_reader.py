import numpy as np
import pytest
import wfdb
from hypothesis import given, settings
from hypothesis import strategies as st

import mtd_tf
from mtd_tf.core.errors import InputError
from mtd_tf.data.labels import find_classes
from mtd_tf.data.settings import DataSettings
from mtd_tf.modalities.loading import make_dataset
from mtd_tf.modalities.signal import SIGNAL
from mtd_tf.modalities.signal.ecg import reader
from mtd_tf.modalities.signal.ecg.strips import detected_beats, windows
from tests.modalities.signal.sample import BEATS, read, trace, write_record, write_sample, write_signals


def test_windows_hold_the_unfiltered_record_centred_on_each_beat(tmp_path):
    rows = read(write_record(tmp_path, "a"))
    signal, samples = trace(BEATS)
    assert rows.x.shape == (10, 320, 1) and rows.x.dtype == np.float32
    assert "".join(rows.labels) == "NNVNSNNVNN"
    assert rows.ids.to_dict("list") == {"record": ["a"] * 10, "sample": list(samples)}
    np.testing.assert_allclose(rows.x[4, :, 0], signal[samples[4] - 160 : samples[4] + 160], atol=1e-3)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(1, 30), st.integers(1, 40), st.data())
def test_windows_repeat_the_end_values_past_a_records_ends(samples, length, data):
    signal = np.arange(2.0 * samples).reshape(samples, 2)
    centre = data.draw(st.integers(0, samples))
    expected = [signal[min(max(centre - length // 2 + i, 0), samples - 1)] for i in range(length)]
    np.testing.assert_array_equal(windows(signal, np.array([centre]), length)[0], expected)


@pytest.mark.parametrize(
    "form",
    [{"unit": "uV"}, {"unit": "V"}, {"rate": 250}, {"rate": 1000}, {"lead": "MLII"}, {"annotator": "ecg"}],
    ids=str,
)
def test_another_form_of_the_same_recording_gives_the_same_windows(tmp_path, form):
    usual = read(write_record(tmp_path / "usual", "a", rate=360))
    other = SIGNAL.with_settings(usual.settings).reader.read(
        write_record(tmp_path / "other [1]", "a", **{"rate": 360, **form}), labelled=True
    )
    np.testing.assert_allclose(other.x, usual.x, atol=0.02)
    assert list(other.labels) == list(usual.labels)
    assert list(other.ids["sample"]) == list(trace(BEATS, form.get("rate", 360))[1])


def test_leads_are_chosen_by_name_not_by_place(tmp_path):
    signal, samples = trace(BEATS)
    for name, leads in (("a", {"V5": -signal, "MLII": signal}), ("b", {"MLII": signal, "V5": -signal})):
        write_signals(tmp_path, name, leads)
        wfdb.wrann(name, "atr", samples, list(BEATS), write_dir=str(tmp_path))
    rows, both = read(tmp_path), read(tmp_path, leads=["v5", "MLII"])
    assert rows.settings.leads == ["MLII"]
    np.testing.assert_allclose(rows.x[:, 160, 0], np.tile(signal[samples], 2), atol=1e-3)
    np.testing.assert_array_equal(both.x, np.concatenate([-rows.x, rows.x], axis=2))


def test_a_record_without_the_lead_is_left_out_aloud_but_never_from_predictions(tmp_path, caplog):
    write_record(tmp_path, "a")
    write_record(tmp_path, "b", lead="V2")
    assert set(read(tmp_path).ids["record"]) == {"a"}
    assert "Left out 1 records that do not have II: b" in caplog.text
    with pytest.raises(InputError, match=r"b\.hea does not have II\. It has: V2"):
        read(tmp_path, labelled=False, leads=["II"])


def test_only_beats_become_rows_and_each_once(tmp_path):
    write_record(tmp_path, "a")
    samples, channels = np.array([0, 40, 40, 90, 200, 5000]), np.array([0, 0, 1, 0, 0, 0])
    wfdb.wrann("a", "atr", samples, list("+NN~VN"), chan=channels, write_dir=str(tmp_path))
    assert list(read(tmp_path).ids["sample"]) == [40, 200]


def test_annotations_with_their_own_clock_are_brought_to_the_records(tmp_path):
    write_record(tmp_path, "a")
    wfdb.wrann("a", "atr", np.array([400, 2000]), ["N", "V"], fs=1000, write_dir=str(tmp_path))
    assert list(read(tmp_path).ids["sample"]) == [40, 200]


def test_symbols_that_differ_only_in_case_stay_different_classes(tmp_path):
    rows = read(write_record(tmp_path, "a", "AaFfJjEe"), classes="symbols")
    assert [name[0] for name in find_classes(rows.labels)] == sorted("AaFfJjEe")


@pytest.mark.parametrize("rate", [128, 1000])
def test_beats_are_found_in_a_record_without_annotations(tmp_path, rate):
    header = write_record(tmp_path, "a", BEATS * 2, rate=rate, annotator=None)
    rows = read(header, labelled=False, rate=360)
    np.testing.assert_allclose(rows.ids["sample"], trace(BEATS * 2, rate)[1], atol=0.02 * rate)
    with pytest.raises(InputError, match=r"no annotation files, such as a\.atr"):
        read(header)


def test_a_flat_record_has_no_beats(tmp_path):
    with pytest.raises(InputError, match="Found no beats in a"):
        read(write_signals(tmp_path, "a", {"II": np.zeros(500)}), labelled=False)


def test_beats_with_invalid_samples_are_not_trained_on_but_are_predicted(tmp_path, caplog):
    signal, samples = trace(BEATS)
    write_record(tmp_path, "a")
    signal[samples[3] - 5 : samples[3] + 5] = np.nan
    write_signals(tmp_path, "a", {"II": signal})
    assert list(read(tmp_path).ids["sample"]) == list(np.delete(samples, 3))
    every = read(tmp_path, labelled=False)
    assert len(every.x) == 10 and np.isfinite(every.x).all()
    assert f"their labels are guesses. The first is at sample {samples[3]}" in caplog.text


def test_several_kinds_of_annotation_need_a_choice_and_stray_files_do_not(tmp_path):
    write_record(tmp_path, "a", "NV", annotator="man")
    (tmp_path / "a.txt").write_text("notes\n")
    (tmp_path / "._a.hea").write_bytes(b"\0\5\26\7")
    assert list(read(tmp_path).labels) == ["N", "V"]
    write_record(tmp_path, "a", "NN", annotator="qrs")
    with pytest.raises(InputError, match="several kinds: man, qrs"):
        read(tmp_path)
    assert list(read(tmp_path, annotator="man").labels) == ["N", "V"]


def test_a_record_in_segments_is_read_once(tmp_path):
    signal, samples = trace(BEATS)
    whole = read(write_record(tmp_path, "a"))
    write_signals(tmp_path, "a_1", {"II": signal[:300]})
    write_signals(tmp_path, "a_2", {"II": signal[300:]})
    (tmp_path / "a.hea").write_text("a/2 1 100 800\na_1 300\na_2 500\n")
    rows = read(tmp_path, labelled=False)
    assert list(rows.ids["sample"]) == list(samples)
    np.testing.assert_array_equal(rows.x, whole.x)


def replacing(old, new):
    return lambda file: file.write_bytes(file.read_bytes().replace(old.encode(), new.encode()))


def halved(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 4 * 2])


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("a.dat", lambda file: file.unlink(), r"a\.hea needs a\.dat"),
        ("a.dat", halved, r"a\.hea cannot be read"),
        ("a.atr", halved, r"a\.atr is cut short"),
        ("a.hea", lambda file: file.write_text(""), r"a\.hea cannot be read"),
        ("a.hea", replacing("/mV", "/mmHg"), "II is in 'mmHg'"),
        ("a.hea", replacing("/mV", "/\u03a9V"), r"II is in '\?V'"),
        ("a.hea", replacing("a 1 100", "Exported today\na 1 100"), "starts with 'Exported today'"),
        ("a.hea", replacing("a 1 100", "a 1 100,5"), "Its first line must give"),
        ("a.hea", replacing("/mV", "/V"), "must be in mV"),
        ("a.hea", replacing("a 1 100", "a 1 10"), "10 samples a second"),
    ],
)
def test_a_faulty_record_is_refused_with_its_cause(tmp_path, name, damage, message):
    write_record(tmp_path, "a")
    damage(tmp_path / name)
    with pytest.raises(InputError, match=message):
        read(tmp_path)


def first_line(form):
    def rewrite(text):
        line, rest = text.split("\n", 1)
        return f"{form.format(line.split()[3])}\n{rest}".encode()

    return rewrite


HEADERS = {
    "comments first": lambda text: f"\n  # Gerät 7\n\n{text}".encode(),
    "UTF-8 mark": lambda text: f"# note\n{text}".encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "micro sign": lambda text: text.replace("uV", "\u00b5V").encode(),
    "micro sign in Latin-1": lambda text: text.replace("uV", "\u00b5V").encode("latin-1"),
    "Greek mu": lambda text: text.replace("uV", "\u03bcV").encode(),
    **{
        form: first_line(form)
        for form in (
            *("a 1 100", "a 1 100 0", "a.mat 1 100 {}", "a\t1\t1e2\t{} # by hand", "a 1 100.0/1000(5) {}"),
            *("a 1 100 {} 05-Feb-2020 11:39:16", "a 1 100 {} 25:00:00 12/31/2020", "a 1 100 {} 0:0:0 0/0/0"),
        )
    },
}


@pytest.mark.parametrize("form", HEADERS)
def test_a_header_as_people_save_it_gives_the_same_windows(tmp_path, form):
    usual, header = read(write_record(tmp_path, "a", unit="uV")), tmp_path / "a.hea"
    header.write_bytes(HEADERS[form](header.read_text()))
    other = read(tmp_path)
    np.testing.assert_array_equal(other.x, usual.x)
    assert list(other.labels) == list(usual.labels) and other.settings == usual.settings


def test_more_windows_than_the_limit_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "MAX_CUT_VALUES", 3199)
    with pytest.raises(InputError, match="Give fewer records"):
        read(write_record(tmp_path, "a"))


def test_no_patient_is_in_two_splits(tmp_path):
    rows = read(write_sample(tmp_path))
    data = make_dataset(SIGNAL.with_settings(rows.settings), rows, DataSettings())
    record_of = {window.tobytes(): record for window, record in zip(rows.x, rows.ids["record"], strict=True)}
    splits = [{record_of[w.tobytes()] for w in split.x} for split in (data.train, data.validation, data.test)]
    assert all(splits) and sum(map(len, splits)) == 10


@pytest.mark.parametrize(("pattern", "comment"), [("^(p.)_", "day {day}"), (None, "Patient: {patient}")])
def test_records_of_one_patient_are_one_group(tmp_path, pattern, comment):
    for patient, day in np.ndindex(3, 2):
        write_record(tmp_path, f"p{patient}_{day}", comments=[comment.format(patient=patient, day=day)])
    groups = read(tmp_path, patient=pattern).groups.reshape(3, 20)
    assert (groups == groups[:, :1]).all() and len(set(groups[:, 0])) == 3


def test_one_record_is_split_by_time_with_a_warning(tmp_path, caplog):
    rows = read(write_record(tmp_path, "a", BEATS * 5))
    assert len(make_dataset(SIGNAL.with_settings(rows.settings), rows, DataSettings()).test) == 10
    assert (rows.groups[1:] != rows.groups[:-1]).sum() == 9
    assert "hold for these patients only" in caplog.text


def test_real_ventricular_beats_are_found_where_the_cardiologists_marked_them(real_data):
    base = str(real_data / "mitdb" / "119")
    lead = wfdb.rdrecord(base, sampto=21_600, channels=[0]).p_signal[:, 0]
    notes = wfdb.rdann(base, "atr", sampto=21_600)
    marked = notes.sample[np.isin(notes.symbol, ["N", "V"])]
    assert notes.symbol.count("V") > 10
    seconds_off = np.abs(detected_beats(lead, 360) - marked) / 360
    assert seconds_off.max() < 0.15 and np.median(seconds_off) < 0.005


def test_beats_are_detected_where_the_annotations_mark_only_a_rhythm(tmp_path):
    header = write_record(tmp_path, "af", BEATS * 2, annotator=None)
    detected = read(header, labelled=False).ids["sample"].tolist()
    wfdb.wrann("af", "atr", np.array([10]), ["+"], aux_note=["(AFIB"], write_dir=str(tmp_path))
    assert len(detected) > 10 and read(header, labelled=False).ids["sample"].tolist() == detected


@pytest.mark.usefixtures("bare_reports", "reused_models")
def test_a_patient_is_never_both_trained_and_tested_on(tmp_path):
    records = write_sample(tmp_path)
    settings = {"pool.n": 1, "training.method": "plain", "training.epochs": 20, "pool.architectures": ["mlp"]}
    run = mtd_tf.train(data=records, out=tmp_path / "run", overrides=settings, jobs=1)
    for patient in range(10):
        write_record(tmp_path / "later", f"p{patient}", "NNVNNVNN", seed=100 + patient)
    assert mtd_tf.evaluate(run, data=tmp_path / "later", attacks=["noise"]).samples == 2 * 8
    with pytest.raises(InputError, match="10 patients, such as"):
        mtd_tf.train(data=records, out=tmp_path / "other", overrides={"data.test": str(tmp_path / "later")})
