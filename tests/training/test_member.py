from dataclasses import replace

import numpy as np
import pytest

import mtd_tf
from mtd_tf import InputError
from mtd_tf.attacks.catalog import APGD, PerByte
from mtd_tf.data.splits import Split
from mtd_tf.training.fitting import _row_order
from mtd_tf.training.member import train_member
from mtd_tf.training.settings import TrainingSettings
from tests.training.sample import job


def under_attack(member, digits, attack):
    return mtd_tf.attack(member, *digits[1], attack, epsilon=0.1).chance.mean()


def test_both_ways_of_hardening_beat_plain_training(digits):
    trained = {method: train_member(job(digits, method=method)) for method in ("plain", "pgd", "trades")}
    left = {method: under_attack(member, digits, APGD(steps=20)) for method, (member, _) in trained.items()}
    assert min(left["pgd"], left["trades"]) > left["plain"] + 0.15
    assert "validation_robust_accuracy" in trained["pgd"][1][-1]


def test_hardening_works_through_a_key(digits):
    plain, hardened = (train_member(job(digits, keyed=True, method=method))[0] for method in ("plain", "pgd"))
    assert (
        under_attack(hardened, digits, PerByte(steps=20))
        > under_attack(plain, digits, PerByte(steps=20)) + 0.15
    )


def test_a_member_that_collapses_is_retried_and_then_refused(digits, caplog):
    blank = job(digits, epochs=1, method="plain")
    blank = replace(blank, train=Split(np.zeros_like(blank.train.x), blank.train.y))
    with pytest.raises(InputError, match=r"member collapsed.*in each of 3 tries"):
        train_member(blank)
    assert "try 2 of 3" in caplog.text


def test_a_member_that_diverges_is_refused(digits):
    with pytest.raises(InputError, match="diverged"):
        train_member(job(digits, epochs=1, method="plain", optimizer="sgd", learning_rate=1e30))


def test_learnt_rows_are_skipped_at_the_stated_rate_and_the_others_never():
    last_loss, settings = np.repeat([0.0, 1.0], 100), TrainingSettings(skip_learnt=0.75)
    order = _row_order(np.zeros(200, int), last_loss, settings, 12_500, np.random.default_rng(0))
    visits = np.bincount(next(order))
    assert np.ptp(visits[100:]) <= 1
    assert visits[:100].mean() / visits[100:].mean() == pytest.approx(0.25, abs=0.02)
