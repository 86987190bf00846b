from collections import Counter
from itertools import combinations

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose
from scipy.special import expit, softmax

import mtd_tf
from mtd_tf.core.errors import InputError
from mtd_tf.defense.calibration import fit_decision
from mtd_tf.defense.vote_rule import VoteRule, leads
from tests.networks import linear, read, vote_by_brute_force


def unflagged_by_brute_force(logits, k, margin):
    """For one input's (members, classes) logits: each class's chance, from every subset of k."""
    subsets, odds = list(combinations(logits, k)), np.zeros(logits.shape[1])
    for subset in subsets:
        counts = Counter(own.argmax() for own in subset)
        tied = [answer for answer, count in counts.items() if count == max(counts.values())]
        for answer in tied:
            if all(own[answer] - np.delete(own, answer).max() >= margin for own in subset):
                odds[answer] += 1 / len(tied) / len(subsets)
    return odds


def noisy_logits(rows, classes, seed):
    """Five members of very different scales, which share most of their noise."""
    rng = np.random.default_rng(seed)
    y = rng.integers(classes, size=rows)
    shared = 2.5 * np.eye(classes)[y] + rng.standard_normal((rows, classes))
    own = 0.4 * rng.standard_normal((5, rows, classes))
    return np.array([0.01, 1, 1, 5, 300])[:, None, None] * (shared + own), y


@pytest.mark.parametrize("margin", [-0.7, 0, 0.5])
@pytest.mark.parametrize(("n", "k", "classes"), [(5, 3, 3), (6, 4, 4), (4, 2, 2), (3, 1, 3), (4, 4, 3)])
def test_the_odds_of_an_unflagged_answer_are_those_over_every_subset(n, k, classes, margin):
    rng = np.random.default_rng(n * k)
    logits = rng.standard_normal((60, classes)) + 0.6 * rng.standard_normal((n, 60, classes))
    found = VoteRule(k, margin).unflagged_odds(logits.argmax(axis=-1).T, leads(logits))
    assert_allclose(found, [unflagged_by_brute_force(logits[:, row], k, margin) for row in range(60)])


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("review", [0.01, 0.3])
def test_the_fitted_shares_hold_on_validation_data_and_carry_over_to_new_data(classes, review):
    """The voters disagree on more than the smaller share, and on less than the larger."""
    logits, y = noisy_logits(1500, classes, 0)
    decision = fit_decision(logits, y, 3, benign=1, false_alarms=0.05, review=review)
    assert (decision.margin > 0) == (review == 0.3)
    labels = read(decision, logits).argmax(axis=-1).T
    alarms = 1 - np.mean([vote_by_brute_force(row, 1, 3) for row in labels[y == 1]])
    assert 0.05 - 3 / (y == 1).sum() < alarms <= 0.05 + 1e-9

    def flagged(logits):
        odds = decision.rule.unflagged_odds(logits.argmax(axis=-1).T, leads(logits))
        return 1 - odds.sum(axis=1).mean()

    assert review - 0.001 < flagged(read(decision, logits)) <= review + 1e-9
    new = read(decision, noisy_logits(5000, classes, 1)[0])
    assert flagged(new) == pytest.approx(review, abs=3 * np.sqrt(review / 1500))


def test_copies_of_one_row_never_lie_on_the_threshold():
    logits, y = noisy_logits(1000, 2, 0)
    logits[:, np.flatnonzero(y == 0)[:200]] = np.array([0.01, 1, 1, 5, 300])[:, None, None] * [0, 1.0]
    decision = fit_decision(logits, y, 3, benign=0, false_alarms=0.2)
    lead = leads(read(decision, logits[:, y == 0]))
    assert np.abs(lead).min() > 4e-5
    assert (lead[..., 1] > 0).mean() <= 0.2


def test_scores_are_the_true_chances_whatever_the_members_scales_priors_and_threshold():
    rng = np.random.default_rng(0)
    truth = 2 * rng.standard_normal(6000) - 2
    y = (rng.random(6000) < expit(truth)).astype(int)
    logits = np.stack([np.c_[0 * truth, scale * (truth + 2)] for scale in (0.1, 1, 30)])
    for outputs, false_alarms in (
        (logits, 0.01),
        (logits, None),
        (softmax(logits[[0, 1, 1]], axis=-1), None),
    ):
        decision = fit_decision(outputs, y, 3, benign=0, false_alarms=false_alarms)
        seen = read(decision, np.log(outputs) if decision.readings[0].takes_log else outputs)
        answers = decision.rule.decide(tf.constant(seen.argmax(axis=-1).T, tf.int32), tf.constant(seen))
        scores, alarm = answers.scores.numpy()[:, 1], answers.class_id.numpy() == 1
        assert np.abs(scores - expit(truth)).max() < 0.04
        assert scores[alarm].min() > scores[~alarm].max()


def test_a_share_that_the_data_cannot_measure_is_refused():
    logits, y = noisy_logits(100, 2, 0)
    with pytest.raises(InputError, match="at least 1,000 benign validation inputs"):
        fit_decision(logits, y, 3, benign=0, false_alarms=0.001)


@pytest.fixture(scope="module")
def pool():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=400)
    x = np.float32(1.5 * np.eye(3)[y] + rng.standard_normal((400, 3)))
    members = [linear(np.eye(3) + 0.25 * rng.standard_normal((3, 3)), [0, 0, 0]) for _ in range(5)]
    model = mtd_tf.RandomSubsetVotingModel(members, 3)
    return model.calibrated(x, y, benign=0, false_alarms=0.1, review=0.1), x, y


def test_the_export_of_a_saved_pool_draws_by_the_exact_odds(pool, tmp_path):
    model, x, _ = pool
    model.save(tmp_path / "pool.keras")
    loaded = keras.saving.load_model(tmp_path / "pool.keras")
    assert loaded.decision == model.decision
    version = mtd_tf.export(loaded, tmp_path / "base", outputs=["unsure", "scores"])
    served = tf.saved_model.load(str(version))
    call = served.signatures["serving_default"]
    (name,) = call.structured_input_signature[1]
    answer = call(**{name: tf.constant(np.repeat(x[:100], 1500, axis=0))})
    given = np.eye(3)[answer["class_id"]].reshape(100, 1500, 3)
    logits = read(model._decision, np.stack([member(x[:100]) for member in model.members]))
    exact = np.array([unflagged_by_brute_force(logits[:, row], 3, model.rule.margin) for row in range(100)])
    assert ((exact > 0.05) & (exact < 0.95)).sum() > 10
    assert_allclose((given * ~answer["unsure"].numpy().reshape(100, -1, 1)).mean(axis=1), exact, atol=0.08)
    assert_allclose(given.mean(axis=1), model.rule.odds(logits.argmax(axis=-1).T, 3), atol=0.08)
    assert_allclose(answer["scores"].numpy().sum(axis=1), 1, atol=1e-5)


def test_an_export_refuses_outputs_that_it_cannot_give(pool, tmp_path):
    with pytest.raises(InputError, match="calibrated"):
        mtd_tf.export(pool[0].with_decision(None), tmp_path, outputs=["scores"])
    with pytest.raises(InputError, match="may hold"):
        mtd_tf.export(pool[0], tmp_path, outputs=["votes"])
