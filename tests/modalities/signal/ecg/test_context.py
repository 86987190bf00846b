"""Beats in their patient's context: the inputs, the threat to them, and the way from a strip to labels."""

import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import wfdb

import mtd_tf
from mtd_tf.core.errors import InputError
from mtd_tf.modalities.signal import SIGNAL
from mtd_tf.modalities.signal.ecg import strips
from mtd_tf.modalities.signal.ecg.context import VALUE, Layout
from mtd_tf.modalities.signal.ecg.context_members import recombined, rescaled
from mtd_tf.modalities.signal.settings import SignalSettings
from mtd_tf.threats.settings import ThreatSettings
from tests.modalities.signal.sample import write_signals

RATE = 100


def modality(rate=RATE, leads=("II",)):
    shape = Layout(rate, len(leads)).shape
    return SIGNAL.with_settings(SignalSettings(ecg=True, context=True, rate=rate, leads=leads, shape=shape))


def inputs_of(signal, beats, rate=RATE):
    leads = ("II", "V1")[: signal[0].size]
    return modality(rate, leads).reader.convert({"signal": signal, "beats": beats}).x


def noisy_strip(rng, count, rate=RATE, leads=1):
    """Intervals that are steady at first and then wild, with some around the 3 s at which they are cut off."""
    seconds = rng.choice([0.3, 0.8, 1.1, 2.99, 3.01, 7], count, p=[0.3, 0.3, 0.2, 0.08, 0.08, 0.04])
    seconds[: count // 2] = rng.normal(0.8, 0.02, count // 2)
    beats = np.rint((seconds.cumsum() - seconds[0] + 0.05) * rate).astype(int)
    return rng.normal(0, 0.5, (beats[-1] + rate // 10, leads)), beats


def patient(symbols, interval, rate=RATE):
    """An `A` beat is early for this patient, and otherwise like an `N`."""
    peaks = np.cumsum([interval * (1 if symbol == "N" else 0.65) for symbol in symbols])
    times = np.arange(round((peaks[-1] + 0.6) * rate))[:, None] / rate - peaks
    is_wide = np.array([*symbols]) == "V"
    waves = np.where(is_wide, -1.5, 1.2) * np.exp(-0.5 * (times / np.where(is_wide, 0.04, 0.015)) ** 2)
    return waves.sum(axis=1), np.rint(peaks * rate).astype(int)


def write_patient(folder, name, symbols, interval):
    signal, beats = patient(symbols, interval)
    header = write_signals(folder, name, {"II": signal})
    wfdb.wrann(name, "atr", beats, list(symbols), write_dir=str(folder))
    return header


def test_the_context_is_the_median_beat_and_the_mean_intervals_before():
    signal, beats = noisy_strip(np.random.default_rng(0), 330, leads=2)
    x, layout = inputs_of(signal, beats), Layout(RATE, 2)
    shapes, seconds = layout.shapes(x)[..., VALUE], np.minimum(np.diff(beats) / RATE, 3)
    for beat in (60, 100, 328):
        np.testing.assert_allclose(
            shapes[beat, 0, layout.qrs], np.sort(signal[beats[beat] - 10 :][:22], axis=0), 1e-6
        )
        earlier = shapes[[*range(beat - 60, beat), beat - 1], 0]
        np.testing.assert_array_equal(shapes[beat, 1], np.median(earlier, axis=0))
        expected = [
            seconds[beat - 1],
            seconds[beat],
            seconds[:beat][-10:].mean(),
            seconds[:beat][-300:].mean(),
        ]
        np.testing.assert_allclose(np.exp(x[beat, -5:-1, VALUE]), expected, 1e-5)
    assert x[100, -1, VALUE] < 0.03 and x[328, -1, VALUE] == pytest.approx(0.06)


def test_an_input_needs_only_the_next_beat_and_the_last_300_however_it_is_batched(monkeypatch):
    signal, beats = noisy_strip(np.random.default_rng(1), 700)
    whole = inputs_of(signal, beats)
    np.testing.assert_array_equal(
        inputs_of(signal[: beats[650] + 45], beats[350:652][:-1])[-1, :-5], whole[650, :-5]
    )
    np.testing.assert_array_equal(inputs_of(signal, beats[350:652])[-2], whole[650])
    monkeypatch.setattr(strips, "_BEATS_AT_ONCE", 1)
    np.testing.assert_array_equal(inputs_of(signal, beats), whole)


@pytest.mark.parametrize(
    ("rate", "jitter", "count", "leads"), [(360, 3, 130, 1), (128, 2, 9, 2), (100, 1, 1, 1)]
)
def test_the_threat_allows_every_changed_strip_that_is_read_again(rate, jitter, count, leads):
    rng = np.random.default_rng(2)
    signal, beats = noisy_strip(rng, count, rate, leads)
    x = inputs_of(signal, beats, rate)
    threat = modality(rate, ("II", "V1")[:leads]).threat(ThreatSettings(epsilon=0.1), x)
    turns = np.arange(count)
    shifts = [1 + 0 * turns, (-1) ** turns, (-1) ** (turns // 2), *rng.choice([-1, 1], (5, count))]
    changes = [1, -1, *rng.choice([-1, 1], (6, *signal.shape))]
    for shift, change in zip(shifts, changes, strict=True):
        assert threat.allows(x, inputs_of(signal + 0.1 * change, beats + jitter * shift, rate)).all()
    assert not threat.allows(x, inputs_of(signal + 0.12, beats + jitter, rate)).any()
    if count > 1:
        assert not threat.allows(x, inputs_of(signal, beats + (jitter + 1) * (-1) ** turns, rate)).all()


def test_members_read_only_the_values_and_the_attacker_can_move_the_difference_by_twice_the_budget():
    x = inputs_of(np.zeros(900), np.arange(1, 9) * 100)
    encoder, layout = modality().builder.encoder(x, None, keyed=False, shared=False), Layout(RATE, 1)
    np.testing.assert_array_equal(encoder(x + np.float32([0, 5, 7])), encoder(x))
    signs = np.zeros_like(x)
    signs[:, : layout.voltages, VALUE] = np.outer([1, -1], (-1) ** np.arange(layout.steps)).ravel()
    moved = encoder(modality().threat(ThreatSettings(epsilon=0.1), x).region(x).corner(signs)).numpy()
    np.testing.assert_allclose(
        np.ptp(moved[0, : layout.voltages].reshape(-1, 2), axis=0), [0.2, 0.4], atol=1e-3
    )


def test_labels_shape_no_input_and_beats_that_are_left_out_are_still_context(tmp_path):
    signal, beats = patient("NNNNANNVNN", 0.8)
    signal[beats[3]] = np.nan
    header, reader = write_signals(tmp_path, "a", {"II": signal}), SIGNAL.reader
    wfdb.wrann("a", "atr", beats, list("NNNNANNVNN"), write_dir=str(tmp_path))
    trained_on = reader.read(header, labelled=True).x
    wfdb.wrann("a", "atr", beats, list("Q/FVVNQ?AA"), write_dir=str(tmp_path))
    np.testing.assert_array_equal(np.delete(reader.read(header, labelled=False).x, 3, axis=0), trained_on)


def test_the_context_starts_afresh_after_a_gap():
    signal, beats = patient("N" * 30, 0.8)
    signal[beats[9] + 50 : beats[20] - 30] = np.nan
    x = inputs_of(signal, np.r_[beats[:10], beats[20:]])
    np.testing.assert_array_equal(x[10:], inputs_of(signal, beats[20:]))
    np.testing.assert_allclose(np.exp(x[:, -5:-1, VALUE]), 0.8, 1e-5)


def test_a_rescaled_input_is_that_of_the_rescaled_signal_or_its_inverse():
    rng = np.random.default_rng(3)
    signal, beats = noisy_strip(rng, 40)
    varied = rescaled(inputs_of(signal, beats), np.full(40, 1.5, np.float32), Layout(RATE, 1), rng)
    fits = [
        np.isclose(varied, inputs_of(gain * signal, beats), atol=1e-5).all(axis=(1, 2))
        for gain in (1.5, -1.5)
    ]
    assert (fits[0] ^ fits[1]).all() and all(map(np.any, fits))


def test_recombining_keeps_what_makes_a_beat_ectopic():
    rng, layout = np.random.default_rng(4), Layout(RATE, 1)
    x, names = inputs_of(*noisy_strip(rng, 90)), np.array([*"NSV"] * 30)
    varied = recombined(x, names, layout, rng)
    before, after = (np.diff(layout.shapes(rows)[..., VALUE], axis=1) for rows in (x, varied))
    np.testing.assert_allclose(after, before, atol=1e-5)
    np.testing.assert_array_equal(varied[names != "N", -5:-1], x[names != "N", -5:-1])
    assert (layout.shapes(varied) != layout.shapes(x))[names == "S"].any(axis=(1, 2, 3, 4)).all()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"beats": [0.5, 1.3]}, "must count samples"),
        ({"beats": [100, 5000]}, "from 0 to 859"),
        ({"beats": [200, 100]}, "must ascend"),
        ({"beats": []}, "Found no beats"),
        ({"peaks": [100]}, "no 'peaks'"),
        ({"rate": 1}, "`rate` must be from 50"),
        ({"signal": np.ones((7, 320, 1))}, r"signal\.context=false"),
        ({"signal": 1000 * patient("N" * 10, 0.8)[0]}, "must be in mV"),
    ],
)
def test_a_faulty_strip_is_refused_with_its_cause(given, message):
    signal, beats = patient("N" * 10, 0.8)
    with pytest.raises(InputError, match=message):
        modality().reader.convert({"signal": signal, "beats": beats} | given)


def test_settings_that_the_context_would_void_are_refused(tmp_path):
    header = write_patient(tmp_path, "a", "NNVN" * 30, 0.8)
    with pytest.raises(InputError, match=r"takes no threat\.norm"):
        mtd_tf.init(data=header, overrides={"threat.norm": "l2"})
    with pytest.raises(InputError, match="context of others"):
        mtd_tf.init({"signal": {"context": True}, "data": {"partition": "sample"}})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """One patient's early beat comes later than another's normal one."""
    folder, rng = tmp_path_factory.mktemp("context"), np.random.default_rng(0)
    for number in range(10):
        symbols = "NNN" + "".join(rng.choice(["NNNNA", "NNNNV"], 16)) + "NN"
        write_patient(folder / "records", f"p{number}", symbols, 0.6 + 0.07 * number)
    recipe = {"seed": 0, "pool.n": 1, "pool.architectures": ["mlp"], "training.epochs": 20}
    recipe |= {"audit.effort": "quick", "audit.samples": 12, "training.method": "plain"}
    return mtd_tf.train(data=folder / "records", out=folder / "run", overrides=recipe, jobs=1)


@pytest.mark.usefixtures("reused_models")
def test_predict_and_the_export_find_a_new_patients_early_beats(run, tmp_path):
    symbols = "NNNNNNANNNNVNNNNANN"
    expected, (signal, beats) = [*symbols.replace("A", "S")], patient(symbols, 1.4)
    fast, fast_beats = patient(symbols, 1.4, 250)
    np.savez(tmp_path / "strip.npz", signal=fast, beats=fast_beats, rate=250)
    assert mtd_tf.predict(run, tmp_path / "strip.npz").iloc[:, :2].values.T.tolist() == [
        [*fast_beats],
        expected,
    ]
    assert mtd_tf.predict(run, signal)["label"].tolist() == expected

    served = tf.saved_model.load(mtd_tf.publish(run)).signatures["serving_default"]
    both = np.float32([signal, signal])[..., None]

    def ask(beats, signal=both):
        return served(signal=tf.constant(signal), beats=tf.constant(beats, tf.int32))

    answer = ask([[*beats[:8], *[-1] * 11], beats])
    assert answer["label"].numpy().astype(str).tolist() == [[*expected[:8], *[""] * 11], expected]
    assert (answer["class_id"][0, 8:] == -1).numpy().all()
    for bad, message in (([[9, 5]] * 2, "ascend"), ([[5, 9999]] * 2, "count samples"), ([[5]], "the shape")):
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            ask(bad)
    with pytest.raises(tf.errors.InvalidArgumentError, match="finite"):
        ask([[5], [5]], both * np.nan)


@pytest.mark.usefixtures("bare_reports", "brief_audits", "reused_models")
def test_the_report_counts_beats_by_record_as_predict_labels_them(run, tmp_path):
    # The annotations of `b` call two normal beats S, and miss one.
    truths = {"a": "NNNNANNNV" * 32 + "NN", "b": "NNNNNANNNNANNNNNNNNNNN"}
    write_patient(tmp_path / "new", "a", truths["a"], 0.85)
    write_patient(tmp_path / "new", "b", "N" * 23, 0.9)
    wfdb.wrann("b", "atr", patient("N" * 23, 0.9)[1][:-1], list(truths["b"]), write_dir=str(tmp_path / "new"))
    folder = Path(mtd_tf.evaluate(run, data=tmp_path / "new", out=tmp_path / "audit").folder)
    found, page = (
        json.loads((folder / "report.json").read_text())["records"],
        (folder / "report.html").read_text(),
    )
    for name, rows in mtd_tf.predict(run, tmp_path / "new").groupby("record"):
        expected = np.zeros((4, 4))
        np.add.at(expected, ([*map("NAV".index, truths[name])], [*map("NSV".index, rows["label"])]), 1)
        assert found["by_record"][name]["confusion"] == expected.tolist()
    assert found["annotated"]["per_class"]["S"]["recall"] == pytest.approx(32 / 34)
    assert (found["without_largest"]["S"]["record"], found["without_largest"]["S"]["recall"]) == ("a", 0)
    detected = np.array(found["detected"]["confusion"])
    assert detected.sum(axis=1).tolist() == [246, 34, 32, 1] and detected.trace() > 300
    assert "S without a" in page and "S, read as N. Record b" in page
