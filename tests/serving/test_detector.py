import gc
import itertools
import pickle
import secrets
import sys
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import mtd_tf
from mtd_tf.core.saved_models import refuse_impure
from mtd_tf.defense.classifiers import as_tensors
from mtd_tf.modalities.catalog import MODALITIES
from mtd_tf.serving.detector import ProbeDetector
from mtd_tf.serving.watching import (
    ANSWER,
    CALIBRATION_FILE,
    DIGEST,
    FINGERPRINT,
    LEAD,
    Calibration,
    describe,
    plain_fingerprint,
    pop_seen,
)


def seen(points, leads):
    points = np.float32(points)
    leads, answers = np.broadcast_to(leads, len(points)), np.zeros(len(points), int)
    return {FINGERPRINT: points, LEAD: leads, DIGEST: points.view(np.uint8), ANSWER: answers}


def honest(rows, seed):
    """The voters disagree on a tenth of them."""
    rng = np.random.default_rng(seed)
    return seen(rng.normal(size=(rows, 40)), rng.normal(1.28, size=rows))


def probes(rows, lead=-1.0, seed=0):
    centre = np.random.default_rng(99).normal(size=40)
    return seen(centre + 0.1 * np.random.default_rng(seed).normal(size=(rows, 40)), lead)


def row(batch, place):
    return {name: values[place : place + 1] for name, values in batch.items()}


@pytest.fixture(autouse=True)
def seeded_sketches(monkeypatch):
    """A detector draws its projections in secret, so a verdict near a limit would vary between runs."""
    seeds = itertools.count()
    monkeypatch.setattr(secrets, "randbits", lambda bits: next(seeds))


@pytest.fixture(scope="module")
def calibration():
    return Calibration.fit(honest(500, 0))


def test_a_heavy_honest_caller_raises_no_alarm(calibration):
    traffic = honest(10_000, 1)
    verdict = ProbeDetector().observe("gateway", traffic, calibration)
    assert verdict == (False, False, False, "", (traffic[LEAD] < 0).sum(), False)


def test_doubt_alone_flags_the_caller_once_and_for_an_hour(calibration):
    now = [0.0]
    detector, scattered = ProbeDetector(clock=lambda: now[0]), honest(40, 2) | {LEAD: np.tile([-1, 3], 20)}
    verdicts = [detector.observe("eve", row(scattered, place), calibration) for place in range(40)]
    assert sum(verdict.is_new for verdict in verdicts) == 1 and verdicts[-1].is_probing
    assert detector.is_flagged("eve") and not detector.is_flagged("alice")
    now[0] = 3601
    assert not detector.is_flagged("eve")


def test_easy_inputs_do_not_dilute_doubtful_near_repeats(calibration):
    detector, attack = ProbeDetector(), probes(30)
    for place in range(30):
        detector.observe("eve", honest(50, place) | {LEAD: np.full(50, 3.0)}, calibration)
        verdict = detector.observe("eve", row(attack, place), calibration)
    assert verdict.is_probing and "near-repeats" in verdict.reason


def test_easy_inputs_do_not_dilute_probes_that_noise_keeps_apart(calibration):
    detector, noisy = ProbeDetector(), seen(3 * honest(20, 50)[FINGERPRINT], -1)
    for place in range(20):
        detector.observe("eve", honest(20, place) | {LEAD: np.full(20, 3.0)}, calibration)
        detector.observe("eve", row(noisy, place), calibration)
    assert detector.is_flagged("eve")


def test_spread_probes_are_noticed_and_get_nobody_else_flagged(calibration):
    detector, attack = ProbeDetector(), probes(300)
    verdicts = [detector.observe(f"eve {place}", row(attack, place), calibration) for place in range(300)]
    assert not verdicts[5].is_spread and verdicts[30].is_spread
    # Alice's one doubtful input in twenty is each time next to Eve's.
    for place in range(30):
        detector.observe("alice", honest(19, place) | {LEAD: np.full(19, 3.0)}, calibration)
        target = honest(1, 100 + place)[FINGERPRINT]
        detector.observe("eve", seen(target + np.linspace(0.01, 0.1, 30)[:, None], -1), calibration)
        assert not detector.observe("alice", seen(target, -1), calibration).is_probing
    assert detector.is_flagged("eve")


def test_retries_and_popular_inputs_raise_no_alarm(calibration):
    detector, hard = ProbeDetector(), seen(np.full((1, 40), 9), -1)
    for place in range(100):
        for caller in ("retrier", f"fan {place}"):
            assert detector.observe(caller, hard, calibration)[:3] == (False, False, False)


def test_a_retry_stays_one_after_others_have_flushed_the_sketches(calibration, monkeypatch):
    monkeypatch.setattr("mtd_tf.serving.detector._MOST_SKETCHES", 8)
    detector = ProbeDetector()
    for place in range(30):
        detector.observe("eve", probes(8, seed=place + 1), calibration)
        assert not detector.observe("monitor", probes(1), calibration).is_probing


@pytest.mark.parametrize("shows_scores", [False, True])
def test_easy_near_repeats_count_only_where_scores_teach_something(shows_scores):
    calibration = Calibration.fit(honest(500, 0), shows_scores=shows_scores)
    assert ProbeDetector().observe("camera", probes(200, 3.0), calibration).is_probing == shows_scores


@pytest.mark.parametrize(("run", "is_probing"), [(1, True), (150, False)])
def test_sure_near_repeats_are_flagged_if_their_answers_keep_changing(calibration, run, is_probing):
    frames = probes(600, 3.0) | {ANSWER: np.arange(600) // run % 2}
    assert ProbeDetector().observe("eve", frames, calibration).is_probing == is_probing


@pytest.mark.parametrize(("changes", "is_probing"), [(11, False), (20, True)])
def test_each_change_of_a_cameras_answer_counts_once_toward_the_budget(calibration, changes, is_probing):
    rows = 8 * (changes + 1)
    for seed in range(5):
        frames = probes(rows, 3.0, seed) | {ANSWER: np.arange(rows) // 8 % 2}
        assert ProbeDetector().observe("camera", frames, calibration).is_probing == is_probing


def test_probes_as_far_apart_as_dull_honest_inputs_are_near_repeats():
    def photographs(rows, seed):
        contrast = np.random.default_rng(seed).uniform(0.2, 1.5, (rows, 1))
        return seen(contrast * honest(rows, seed)[FINGERPRINT], honest(rows, seed)[LEAD])

    calibration, detector = Calibration.fit(photographs(500, 0)), ProbeDetector()
    # Too few are doubtful for the test on doubt.
    attack = seen(
        probes(1)[FINGERPRINT] + 0.3 * honest(150, 7)[FINGERPRINT], np.resize([-1, 3, 3, 3, 3], 150)
    )
    assert "near-repeats" in detector.observe("eve", attack, calibration).reason
    assert not detector.observe("alice", photographs(2000, 1), calibration).is_probing


@pytest.mark.parametrize("inputs", [probes(200, 3.0), seen(3 * honest(200, 5)[FINGERPRINT], 3.0)])
def test_a_streak_of_easy_copies_or_strange_inputs_is_suspect_once_and_not_flagged(calibration, inputs):
    verdicts = ProbeDetector().observe_all([("eve", row(inputs, place)) for place in range(200)], calibration)
    assert sum(verdict.is_suspect for verdict in verdicts) == 1 and not verdicts[-1].is_probing


def test_a_burst_of_spread_probes_is_noticed_on_a_busy_server(calibration):
    detector, attack = ProbeDetector(), probes(60)
    detector.observe("crowd", honest(4000, 6) | {LEAD: np.full(4000, -1.0)}, calibration)
    verdicts = detector.observe_all([(str(place), row(attack, place)) for place in range(60)], calibration)
    assert verdicts[-1].is_spread


def test_runs_of_alike_and_hard_inputs_in_the_validation_data_are_normal():
    def patients(seed):
        rng = np.random.default_rng(seed)
        points = np.repeat(rng.normal(size=(20, 40)), 25, axis=0) + 0.1 * rng.normal(size=(500, 40))
        return seen(points, np.repeat(np.where(np.arange(20) % 10 == 3, -1.0, 2.0), 25))

    assert not any(ProbeDetector().observe("ward", patients(1), Calibration.fit(patients(0)))[:3])


def test_memory_is_flat_and_holds_no_input_or_name(calibration, monkeypatch):
    monkeypatch.setattr("mtd_tf.serving.detector._MOST_CALLERS", 200)
    detector, traffic, blocks = ProbeDetector(), honest(3000, 3) | {LEAD: np.full(3000, -1.0)}, []
    for place in range(3000):
        detector.observe(f"caller {place}", row(traffic, place), calibration)
        if place in (999, 2999):
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    assert blocks[1] - blocks[0] < 500
    held = pickle.dumps({name: part for name, part in vars(detector).items() if name != "_lock"})
    assert b"caller 2999" not in held and traffic[FINGERPRINT][-1, :2].tobytes() not in held


def test_a_flood_of_new_callers_does_not_free_a_flagged_one(calibration, monkeypatch):
    monkeypatch.setattr("mtd_tf.serving.detector._MOST_CALLERS", 3)
    detector = ProbeDetector()
    detector.observe("eve", probes(40), calibration)
    for place in range(10):
        detector.observe(str(place), honest(1, place), calibration)
    assert detector.is_flagged("eve")


def test_a_batch_of_requests_gets_the_verdicts_of_one_at_a_time(calibration):
    attack, traffic, one, other = probes(80), honest(80, 4), ProbeDetector(), ProbeDetector()
    for name in ("_directions", "_offsets"):
        setattr(other, name, getattr(one, name))
    requests = [pair for i in range(80) for pair in (("eve", row(attack, i)), ("alice", row(traffic, i)))]
    verdicts = one.observe_all(requests, calibration)
    assert verdicts == [other.observe(*request, calibration) for request in requests]
    assert verdicts[-2].is_probing and not verdicts[-1].is_probing


def test_a_calibration_that_was_stored_without_a_horizon_keeps_its_distances(calibration, tmp_path):
    (tmp_path / CALIBRATION_FILE).parent.mkdir()
    np.savez(tmp_path / CALIBRATION_FILE, **{k: v for k, v in vars(calibration).items() if k != "horizon"})
    stored, x = Calibration.read(tmp_path), honest(5, 1)[FINGERPRINT]
    np.testing.assert_allclose(stored.locate(x)[0], (x - stored.centre) @ stored.axes * stored.scales)
    assert ProbeDetector().observe("eve", probes(40), stored).is_probing


def test_the_padding_of_answers_by_position_is_not_watched():
    outputs = honest(3, 0) | {ANSWER: np.array([[2, -1], [0, 1]])}
    assert pop_seen(outputs)[ANSWER].tolist() == [2, 0, 1] and list(outputs) == [ANSWER]


def test_threads_announce_each_prober_once(calibration):
    detector, attack = ProbeDetector(), probes(400)
    with ThreadPoolExecutor(8) as threads:
        verdicts = threads.map(
            lambda i: detector.observe(str(i % 4), row(attack, i), calibration), range(400)
        )
    assert sum(verdict.is_new for verdict in verdicts) == 4


RNG = np.random.default_rng(0)
PICTURES, WAVES = (
    RNG.integers(250, size=(2, 50, 37, 3), dtype=np.uint8),
    np.float32(RNG.normal(size=(2, 700, 2))),
)
TEXTS = ["Claim your free prize now", "claim your fr ee prise now", "See you at the café at six"]
TRIPLES = {
    "image": np.stack([PICTURES[0], PICTURES[0] + 2, PICTURES[1]]),
    "signal": np.stack([WAVES[0], WAVES[0] + 5, WAVES[1]]),
    "table": {"size": np.float32([1e6, 1.1e6, np.nan]), "kind": np.array(["a", "a", "b"], object)},
    "text": np.array(TEXTS, object),
    "plugin": np.array([[1, 2, 6], [1, 2, 5], [6, 6, 1]]),
}


@pytest.mark.parametrize("name", TRIPLES)
def test_a_near_repeat_has_a_near_fingerprint_and_another_digest(name):
    hook = plain_fingerprint if name == "plugin" else MODALITIES[name].serving.fingerprint
    described = describe(as_tensors(TRIPLES[name]), hook)
    first, near, far = described[FINGERPRINT].numpy()
    assert np.linalg.norm(first - near) < 0.5 * np.linalg.norm(first - far)
    assert len(np.unique(described[DIGEST], axis=0)) == 3


def linear(weights):
    member = keras.Sequential([keras.Input((8,)), keras.layers.Dense(2, use_bias=False)])
    member.set_weights([np.stack([weights, -weights], axis=1)])
    return member


@pytest.mark.parametrize("members", [3, 1])
def test_an_export_shows_dissent_to_the_detector_alone(members, tmp_path):
    rng = np.random.default_rng(0)
    weights = np.eye(8)[0] + 0.1 * rng.normal(size=(members, 8))
    pool = mtd_tf.RandomSubsetVotingModel([*map(linear, weights)], members)
    version = mtd_tf.export(pool, tmp_path, validation=rng.normal(size=(400, 8)))

    refuse_impure(version)
    named = SavedModel.FromString((version / "saved_model.pb").read_bytes()).meta_graphs[0].signature_def
    assert {name: set(part.outputs) for name, part in named.items() if part.inputs} == {
        "serving_default": {"class_id", "label"}
    }
    assert list(tf.saved_model.load(str(version)).signatures) == ["serving_default"]

    detector, x = mtd_tf.ProbeDetector(tmp_path), rng.normal(size=(500, 8))
    outputs, verdict = detector.predict("alice", {"inputs": x})
    votes = (x @ weights.T < 0).sum(axis=1)
    assert sorted(outputs) == ["class_id", "label"] and (outputs["class_id"] == (votes > members / 2)).all()
    assert verdict == (False, False, False, "", (votes % members > 0).sum(), False)
    assert detector.predict("eve", {"inputs": 0.01 * x[:40] * np.eye(8)[1]})[1].is_probing
    with pytest.raises(mtd_tf.InputError, match="must hold"):
        detector.predict("alice", {"x": x})


def test_a_version_without_validation_data_says_how_to_get_one(tmp_path):
    with pytest.raises(mtd_tf.InputError, match="give `validation`"):
        mtd_tf.ProbeDetector(tmp_path)
