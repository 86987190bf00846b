"""Records with several samples a frame, skew or segments give the windows of the same plain record."""

import numpy as np
import pytest
import wfdb

from mtd_tf.core.errors import InputError
from mtd_tf.modalities.signal.ecg.records import open_record, read_leads
from tests.modalities.signal.sample import BEATS, read, trace, write_record, write_signals

FRAME_RATE, RATE = 90, 360
SIGNAL, SAMPLES = trace(BEATS, RATE)
SLOW = np.sin(np.arange(len(SIGNAL) // 4) / FRAME_RATE)


def write_frames(folder, name="a", fast=SIGNAL, slow=SLOW, *, skew=None, fmt="16"):
    """Lead V1 with one sample a frame, and lead II with four."""
    folder.mkdir(exist_ok=True)
    record = wfdb.Record(
        record_name=name,
        fs=FRAME_RATE,
        sig_name=["V1", "II"],
        units=["mV"] * 2,
        e_p_signal=[slow, fast],
        samps_per_frame=[1, 4],
        skew=[None, skew],
        fmt=[fmt] * 2,
        adc_gain=[1000] * 2,
        baseline=[0] * 2,
    )
    record.set_d_features(do_adc=True, expanded=True)
    record.set_defaults()
    record.wrsamp(expanded=True, write_dir=str(folder))
    return folder / f"{name}.hea"


def annotate(folder, samples=SAMPLES // 4, fs=None):
    wfdb.wrann("a", "atr", samples, list(BEATS), fs=fs, write_dir=str(folder))


@pytest.fixture
def plain(tmp_path):
    return read(write_record(tmp_path / "plain", "a", rate=RATE))


@pytest.mark.parametrize("fmt", ["16", "212"])
@pytest.mark.parametrize(
    ("samples", "fs"), [(SAMPLES // 4, None), (SAMPLES, RATE)], ids=["frames", "samples"]
)
def test_every_sample_of_a_frame_is_read_at_the_leads_own_rate(tmp_path, plain, samples, fs, fmt):
    write_frames(tmp_path, fmt=fmt)
    annotate(tmp_path, samples, fs)
    rows = read(tmp_path)
    assert rows.settings.rate == RATE and list(rows.ids["sample"]) == list(SAMPLES)
    np.testing.assert_array_equal(rows.x, plain.x)
    assert read(tmp_path, leads=["V1"]).settings.rate == FRAME_RATE


def test_beats_are_found_at_the_leads_own_rate(tmp_path):
    plain = read(write_record(tmp_path / "plain", "a", rate=RATE, annotator=None), labelled=False)
    np.testing.assert_array_equal(read(write_frames(tmp_path), labelled=False).x, plain.x)


def test_a_slower_lead_is_brought_to_the_rate_of_the_fastest(tmp_path):
    slow = np.where(np.arange(len(SLOW)) == 100, np.nan, SLOW)
    signal, invalid = read_leads(open_record(write_frames(tmp_path, slow=slow)), ["II", "V1"])
    expected = np.column_stack([SIGNAL, np.sin(np.arange(len(SIGNAL)) / RATE)])
    np.testing.assert_allclose(signal, expected, atol=0.003)
    assert list(np.flatnonzero(invalid)) == [400, 401, 402, 403]


def test_annotations_that_count_samples_without_saying_so_are_refused(tmp_path):
    write_frames(tmp_path)
    annotate(tmp_path, SAMPLES)
    with pytest.raises(InputError, match=r"samples in place of frames.*fs=360"):
        read(tmp_path)


@pytest.mark.parametrize("fmt", ["16", "212"])
def test_a_skewed_lead_is_moved_back_and_its_missing_end_is_invalid(tmp_path, fmt):
    header = write_frames(tmp_path, fast=np.roll(SIGNAL, 4 * 5), skew=5, fmt=fmt)
    signal, invalid = read_leads(open_record(header), ["II"])
    np.testing.assert_allclose(signal[:-20, 0], SIGNAL[:-20], atol=0.001)
    assert invalid[-20:].all() and not invalid[:-20].any()


@pytest.mark.parametrize("layout", ["", "a_0 0\n"], ids=["fixed", "variable"])
def test_segments_with_several_samples_a_frame_are_joined_across_a_gap(tmp_path, layout):
    write_frames(tmp_path, "a_1", SIGNAL[:1200], SLOW[:300])
    write_frames(tmp_path, "a_2", SIGNAL[1280:], SLOW[320:])
    (tmp_path / "a_0.hea").write_text("a_0 2 90 0\n~ 0x4 1/mV 16 0 0 0 0 II\n~ 0 1/mV 16 0 0 0 0 V1\n")
    (tmp_path / "a.hea").write_text(f"a/{3 + bool(layout)} 2 90 720\n{layout}a_1 300\n~ 20\na_2 400\n")
    signal, invalid = read_leads(open_record(tmp_path / "a.hea"), ["II"])
    assert list(np.flatnonzero(invalid)) == list(range(1200, 1280))
    np.testing.assert_allclose(signal[~invalid, 0], SIGNAL[~invalid], atol=0.001)


def test_each_segment_has_its_own_unit_but_not_its_own_rate(tmp_path, plain):
    write_signals(tmp_path, "a_1", {"II": SIGNAL[:1000]}, RATE)
    write_signals(tmp_path, "a_2", {"II": SIGNAL[1000:]}, RATE, "uV")
    (tmp_path / "a.hea").write_text("a/2 1 360 2880\na_1 1000\na_2 1880\n")
    annotate(tmp_path, SAMPLES)
    np.testing.assert_allclose(read(tmp_path).x, plain.x, atol=1e-6)
    write_signals(tmp_path, "a_2", {"II": SIGNAL[1000:]}, 250)
    with pytest.raises(InputError, match=r"a_2\.hea has another sampling rate"):
        read(tmp_path)
